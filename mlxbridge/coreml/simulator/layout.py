"""Ops that create, reshape, cut and join tensors."""

import math
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, on_axis, op


@op(exact=True)
def reshape(x: Array, shape: Array) -> Array:
    # A zero copies the input's size at the same distance from the end.
    inherited = ((1,) * len(shape) + x.shape)[x.ndim :]
    return x.reshape([size or old for size, old in zip(shape.tolist(), inherited, strict=True)])


@op(exact=True)
def reshape_like(
    x: Array, ref_tensors: list[Array], begins: list[Any], ends: list[Any], end_masks: list[Any]
) -> Array:
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return x.reshape([n for ref, begin, end, rest in parts for n in ref.shape[begin : None if rest else end]])


@op(exact=True)
def flatten2d(x: Array, axis: Any = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), -1)


@op(exact=True)
def expand_dims(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, axes.tolist())


@op(exact=True)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axis for axis in axes if x.shape[axis] == 1))


@op(exact=True)
def transpose(x: Array, perm: Array) -> Array:
    return x.transpose(perm)


@op(exact=True)
def reverse(x: Array, axes: Array | None = None) -> Array:
    return np.flip(x, None if axes is None else tuple(axes))


@op(exact=True)
def tile(x: Array, reps: Array) -> Array:
    if len(reps) != x.ndim:
        raise ValueError(f"{len(reps)} repetitions do not fit rank {x.ndim}")
    return np.tile(x, reps)


@op(exact=True)
def concat(values: list[Array], axis: Any, interleave: Any = False) -> Array:
    values = [np.atleast_1d(value) for value in values]
    if not interleave:
        return np.concatenate(values, int(axis))
    axis, shape = axis % values[0].ndim, values[0].shape
    return np.stack(values, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])


@op(exact=True)
def stack(values: list[Array], axis: Any) -> Array:
    return np.stack(values, int(axis))


@op(exact=True)
def split(x: Array, axis: Any, num_splits: Any = None, split_sizes: Array | None = None) -> tuple[Array, ...]:
    return tuple(
        np.split(x, int(num_splits) if split_sizes is None else split_sizes.cumsum()[:-1], int(axis))
    )


def _index(
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> tuple[Any, ...]:
    index = []
    for axis in range(len(begin)):
        start = None if begin_mask is not None and begin_mask[axis] else int(begin[axis])
        stop = None if end_mask is not None and end_mask[axis] else int(end[axis])
        squeezed = squeeze_mask is not None and squeeze_mask[axis]
        index.append((start or 0) if squeezed else slice(start, stop, 1 if stride is None else stride[axis]))
    return (*index, ...)


@op(exact=True, narrow=("x",))
def slice_by_index(x: Array, **where: Any) -> Array:
    return x[_index(**where)]


@op(exact=True, narrow=("x",))
def slice_by_size(x: Array, begin: Array, size: Array) -> Array:
    starts = np.where(begin < 0, begin + x.shape, begin)
    return x[tuple(map(slice, starts, np.where(size < 0, x.shape, starts + size)))]


@op(exact=True)
def slice_update(x: Array, update: Array, **where: Any) -> Array:
    result = x.copy()
    region = result[_index(**where)]
    if region.shape != update.shape:
        raise ValueError(f"an update of shape {update.shape} does not fit a slice of shape {region.shape}")
    region[...] = update
    return result


@op(exact=True)
def sliding_windows(x: Array, axis: Any, size: Any, stride: Any = 1) -> Array:
    axis = int(axis) % x.ndim
    windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(x, int(size), axis), -1, axis + 1)
    return windows[on_axis(axis, slice(None, None, stride))]


@op(exact=True)
def pad(x: Array, pad: Array, mode: str = "constant", constant_val: Any = 0) -> Array:
    widths = [[0, 0]] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    return np.pad(x, widths, "reflect") if mode == "reflect" else np.pad(x, widths, "edge")


@op(exact=True)
def band_part(x: Array, lower: Any = -1, upper: Any = -1) -> Array:
    x = x if lower < 0 else np.triu(x, -int(lower))
    return x if upper < 0 else np.tril(x, int(upper))


@op(exact=True)
def depth_to_space(x: Array, block_size: Any) -> Array:
    (n, _, h, w), b = x.shape, int(block_size)
    return x.reshape(n, b, b, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * b, w * b)


@op(exact=True)
def space_to_depth(x: Array, block_size: Any) -> Array:
    (n, c, h, w), b = x.shape, int(block_size)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // b, w // b)


@op(exact=True)
def pixel_shuffle(x: Array, upscale_factor: Any) -> Array:
    (n, _, h, w), b = x.shape, int(upscale_factor)
    return x.reshape(n, -1, b, b, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, h * b, w * b)


@op(exact=True)
def pixel_unshuffle(x: Array, downscale_factor: Any) -> Array:
    (n, c, h, w), b = x.shape, int(downscale_factor)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(0, 1, 3, 5, 2, 4).reshape(n, -1, h // b, w // b)


@op()
def shape(x: Array) -> Array:
    return np.array(x.shape)


@op()
def fill(shape: Array, value: Any = 0.0) -> Array:
    return np.full(shape, value)


@op()
def fill_like(ref_tensor: Array, value: Any = 0.0) -> Array:
    return np.full(ref_tensor.shape, value)


@op()
def range_1d(start: Array, end: Array, step: Array) -> Array:
    return np.arange(start.item(), end.item(), step.item())


@op()
def one_hot(
    indices: Array, one_hot_vector_size: Array, axis: Any = -1, on_value: Any = 1, off_value: Any = 0
) -> Array:
    hot = indices[..., None] == np.arange(one_hot_vector_size.item())
    return np.moveaxis(np.where(hot, on_value, off_value), -1, int(axis))


@op()
def non_zero(x: Array) -> Array:
    return np.argwhere(x)
