"""MLX's indexing primitives, which Python reaches only through subscripts, in terms of those subscripts."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import alias
from mlxbridge.graph.ir import Node

_UPDATERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def slices(start: Sequence[int], strides: Sequence[int], counts: Sequence[int]) -> Any:
    """A subscript that takes `counts` elements along each axis."""
    ends = (first + count * step for first, step, count in zip(start, strides, counts, strict=True))
    return tuple(
        slice(first, end if end >= 0 else None, step)
        for first, end, step in zip(start, ends, strides, strict=True)
    )


def updated(x: mx.array, subscript: Any, update: mx.array, kind: str) -> mx.array:
    if kind != "set":
        return getattr(x.at[subscript], _UPDATERS[kind])(update)
    x = alias(x)
    x[subscript] = update
    return x


def _windows(x: mx.array, indices: Sequence[mx.array], axes: Sequence[int], sizes: Sequence[int]) -> Any:
    """One index array for each axis of `x`, covering a window of `sizes` at each of the `indices`."""
    starts, subscript = dict(zip(axes, indices, strict=True)), []
    for axis, size in enumerate(sizes):
        offsets = mx.arange(size).reshape(size, *(1,) * (x.ndim - 1 - axis))
        if axis in starts:
            start = starts[axis].astype(mx.int32).reshape(*starts[axis].shape, *(1,) * x.ndim)
            offsets = offsets + mx.where(start < 0, start + x.shape[axis], start)
        subscript.append(offsets)
    return tuple(subscript)


def gather(x: mx.array, *indices: mx.array, axes: Sequence[int], slice_sizes: Sequence[int]) -> mx.array:
    if len(axes) == 1 and tuple(slice_sizes) == (*x.shape[: axes[0]], 1, *x.shape[axes[0] + 1 :]):
        return mx.moveaxis(x, axes[0], 0)[indices[0]]
    return x[_windows(x, indices, axes, slice_sizes)]


def scatter(x: mx.array, *rest: mx.array, kind: str, axes: Sequence[int]) -> mx.array:
    *indices, update = rest
    return updated(x, _windows(x, indices, axes, update.shape[update.ndim - x.ndim :]), update, kind)


def scatter_axis(x: mx.array, indices: mx.array, update: mx.array, kind: str, axis: int) -> mx.array:
    subscript = [mx.arange(size).reshape(size, *(1,) * (x.ndim - 1 - i)) for i, size in enumerate(x.shape)]
    subscript[axis] = indices
    return updated(x, tuple(subscript), update, kind)


def masked_scatter(x: mx.array, mask: mx.array, source: mx.array) -> mx.array:
    """In each row, the places that `mask` selects take the source's values in turn."""
    mask, source = mask.reshape(x.shape[0], -1), source.reshape(x.shape[0], -1)
    turn = mx.minimum(mx.cumsum(mask.astype(mx.int32), axis=1, inclusive=False), source.shape[1] - 1)
    return mx.where(mask, mx.take_along_axis(source, turn, axis=1), x.reshape(mask.shape))


def check_indices(node: Node, operands: Sequence[mx.array]) -> None:
    """Raise IndexError where MLX would read or write outside an array. This evaluates the indices."""
    for indices, least, most in _allowed(node, operands):
        host = np.asarray(indices)
        for index in (int(host.min()), int(host.max())) if host.size else ():
            if not least <= index <= most:
                raise IndexError(f"index {index} is out of bounds for {node}, which takes {least} to {most}")


def _allowed(node: Node, operands: Sequence[mx.array]) -> list[tuple[mx.array, int, int]]:
    """Each of the node's arrays of indices, with the least and the greatest that it may hold."""
    if node.op in ("GatherMM", "GatherQMM"):
        counts = (math.prod(x.shape[:-2]) for x in operands[:2])
        return [(indices, 0, count - 1) for indices, count in zip(operands[-2:], counts, strict=True)]
    if node.op in ("GatherAxis", "ScatterAxis"):
        size = operands[0].shape[node.attrs["axis"]]
        return [(operands[1], -size, size - 1)]
    if node.op not in ("DynamicSlice", "DynamicSliceUpdate", "Gather", "Scatter"):
        return []
    shape, axes = operands[0].shape, node.attrs["axes"]
    if node.op.startswith("Dynamic"):
        window = (node.output if node.op == "DynamicSlice" else operands[1]).shape
        starts = operands[-1].reshape(-1)
        return [(starts[i], 0, shape[axis] - window[axis]) for i, axis in enumerate(axes)]
    window = node.attrs["slice_sizes"] if node.op == "Gather" else operands[-1].shape[-len(shape) :]
    return [(operands[1 + i], -shape[axis], shape[axis] - window[axis]) for i, axis in enumerate(axes)]
