"""Convolution and pooling, in one to three dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlxbridge.coreml.simulator.table import Array, along, on_axis, op, trailing

Padding = list[tuple[int, int]]

_PATCH_VALUES_AT_ONCE = 1 << 22


def _per_axis(values: Array | None, x: Array) -> list[int]:
    return [1] * (x.ndim - 2) if values is None else values.tolist()


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _padding(
    pad_type: str, pad: Array | None, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> Padding:
    if pad_type == "custom" and pad is not None:
        return [(before, after) for before, after in pad.reshape(-1, 2).tolist()]
    if pad_type in ("valid", "custom"):
        return [(0, 0)] * len(sizes)
    totals = [max(0, (n - 1) // s * s + k - n) for n, k, s in zip(sizes, spans, strides, strict=True)]
    extra_before = {"same": 0, "same_lower": 1}[pad_type]
    return [((total + extra_before) // 2, (total + 1 - extra_before) // 2) for total in totals]


def _padded(x: Array, padding: Padding, value: float = 0) -> Array:
    if not any(map(any, padding)):
        return x
    return np.pad(x, [(0, 0), (0, 0), *padding], constant_values=value)


def _windows(x: Array, spans: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Array:
    """A view of shape [batch, channel, *positions, *kernel]."""
    view = sliding_window_view(x, tuple(spans), tuple(range(2, x.ndim)))
    return view[trailing(*(slice(None, None, step) for step in (*strides, *dilations)))]


@op()
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    dilations: Array | None = None,
    groups: Any = 1,
) -> Array:
    steps, gaps, rank = _per_axis(strides, x), _per_axis(dilations, x), x.ndim - 2
    spans = _spans(weight.shape[2:], gaps)
    if x.shape[1] != weight.shape[1] * groups:
        raise ValueError(f"{x.shape[1]} channels do not fit {groups} groups of {weight.shape[1]}")
    windows = _windows(_padded(x, _padding(pad_type, pad, x.shape[2:], spans, steps)), spans, steps, gaps)
    positions = windows.shape[2 : 2 + rank]
    patches = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
    filters = weight.reshape(int(groups), len(weight) // groups, -1)
    result = np.empty((len(x), len(weight), *positions), np.float32)
    # Patches repeat the input once per kernel tap, so they are laid out a few rows at a time.
    rows = max(1, _PATCH_VALUES_AT_ONCE * positions[0] // max(1, patches.size))
    for start in range(0, positions[0], rows):
        part = trailing(slice(start, start + rows), *[slice(None)] * (rank - 1))
        columns = np.ascontiguousarray(patches[part]).reshape(len(x), int(groups), filters.shape[2], -1)
        result[part] = (filters @ columns).reshape(result[part].shape)
    return result if bias is None else result + along(bias, 1, x.ndim)


@op()
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    pad: Array | None = None,
    output_shape: Array | None = None,
    pad_type: str = "valid",
    strides: Array | None = None,
    dilations: Array | None = None,
    groups: Any = 1,
) -> Array:
    steps, gaps = np.array(_per_axis(strides, x)), _per_axis(dilations, x)
    spans = _spans(weight.shape[2:], gaps)
    reach = (np.array(x.shape[2:]) - 1) * steps + 1
    asked: Array = steps * x.shape[2:] if output_shape is None else output_shape[2:]
    before, after = np.array(_padding(pad_type, pad, asked.tolist(), spans, steps.tolist()), int).T
    whole = reach + spans - 1
    sizes = whole - before - after if output_shape is None and pad_type != "same" else asked

    result = np.zeros((len(x), weight.shape[1] * groups, *np.maximum(whole, before + sizes)), np.float32)
    grouped = x.reshape(len(x), int(groups), -1, math.prod(x.shape[2:]))
    for tap in np.ndindex(weight.shape[2:]):
        filters = np.ascontiguousarray(weight[(..., *tap)]).reshape(int(groups), -1, weight.shape[1])
        first = np.multiply(tap, gaps)
        landing = result[trailing(*map(slice, first, first + reach, steps))]
        landing += (filters.mT @ grouped).reshape(landing.shape)
    result = result[trailing(*map(slice, before, before + sizes))]
    return result if bias is None else result + along(bias, 1, x.ndim)


def _pool(
    combine: np.ufunc,
    x: Array,
    padding_value: float,
    beyond_padding: float,
    kernel_sizes: Array,
    pad_type: str,
    strides: Array | None = None,
    pad: Array | None = None,
    ceil_mode: Any = False,
) -> Array:
    spans, steps = kernel_sizes.tolist(), _per_axis(strides, x)
    padding = _padding(pad_type, pad, x.shape[2:], spans, steps)
    x = _padded(x, padding, padding_value)
    if ceil_mode:
        overhang = []
        for size, span, step, (_, after) in zip(x.shape[2:], spans, steps, padding, strict=True):
            extra = (span - size) % step
            starts_in_padding = after > 0 and size + extra - span >= size - after
            overhang.append((0, 0 if starts_in_padding else extra))
        x = _padded(x, overhang, beyond_padding)
    for axis, (span, step) in enumerate(zip(spans, steps, strict=True), 2):
        windows = sliding_window_view(x, span, axis)[on_axis(axis, slice(None, None, step))]
        x = combine.reduce(windows, -1)
    return x


@op(exact=True)
def max_pool(x: Array, **window: Any) -> Array:
    return _pool(np.maximum, x, -np.inf, -np.inf, **window)


@op()
def avg_pool(x: Array, exclude_padding_from_average: Any = False, **window: Any) -> Array:
    counts = _pool(np.add, np.ones_like(x[:1, :1]), 0 if exclude_padding_from_average else 1, 0, **window)
    return _pool(np.add, x, 0, 0, **window) / counts


@op()
def l2_pool(x: Array, **window: Any) -> Array:
    return np.sqrt(_pool(np.add, x * x, 0, 0, **window))
