"""Primitives that read or write at positions computed at run time."""

import math
from collections.abc import Sequence

from mlxbridge.coreml import mil
from mlxbridge.coreml.lowering.integers import from_start
from mlxbridge.coreml.lowering.layout import region, with_region
from mlxbridge.coreml.lowering.table import lowers
from mlxbridge.coreml.mil import Var
from mlxbridge.graph import Node

_MODES = {"set": "update", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _positions(indices: Sequence[Var], sizes: Sequence[int], widths: Sequence[int]) -> Var:
    """Flat positions among axes of `sizes`, for a window of `widths` at each index: [*index, *widths]."""
    places: Var | None = None
    for i, (index, size, width) in enumerate(zip(indices, sizes, widths, strict=True)):
        index = mil.reshape(from_start(index, size), index.shape + (1,) * len(sizes))
        if width > 1:
            index = index + mil.iota(width, len(sizes) - 1 - i)
        places = index if places is None else places * size + index
    assert places is not None
    return places


def _indexed_first(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _leading(x: Var, axes: Sequence[int], window: Sequence[int]) -> Var:
    """The part of `x` that windows can reach: along an axis with no index, they start at zero."""
    shape = tuple(x.shape[axis] if axis in axes else width for axis, width in enumerate(window))
    return region(x, (0,) * x.rank, (1,) * x.rank, shape)


@lowers("Gather")
def gather(node: Node, x: Var, *indices: Var, axes: Sequence[int], slice_sizes: Sequence[int]) -> Var:
    axes = [axis % x.rank for axis in axes]
    x = _leading(x, axes, slice_sizes)
    if not axes:
        return x
    places = _positions(indices, [x.shape[axis] for axis in axes], [slice_sizes[axis] for axis in axes])
    order = _indexed_first(x.rank, axes)
    x = mil.transpose(x, order)
    rows = mil.reshape(x, (-1, *x.shape[len(axes) :]))
    picked = mil.reshape(mil.gather(rows, places, 0), (-1, *(slice_sizes[axis] for axis in order)))
    return mil.reshape(mil.transpose(picked, [0, *(1 + i for i in mil.inverse(order))]), node.output.shape)


@lowers("Scatter")
def scatter(node: Node, x: Var, *rest: Var, kind: str, axes: Sequence[int]) -> Var:
    *indices, updates = rest
    axes, window = [axis % x.rank for axis in axes], updates.shape[updates.rank - x.rank :]
    part, order = _leading(x, axes, window), _indexed_first(x.rank, axes)
    if axes:
        places = _positions(indices, [x.shape[axis] for axis in axes], [window[axis] for axis in axes])
    else:
        places = mil.full((updates.size // part.size,), 0, "int32")
    moved = mil.transpose(part, order)
    tail = moved.shape[len(axes) :]
    updates = mil.transpose(mil.reshape(updates, (-1, *window)), [0, *(1 + axis for axis in order)])
    rows, updates = mil.reshape(moved, (-1, *tail)), mil.reshape(updates, (-1, *tail))
    rows = mil.scatter(rows, mil.reshape(places, (-1,)), updates, 0, _MODES[kind])
    part = mil.transpose(mil.reshape(rows, moved.shape), mil.inverse(order))
    return with_region(x, (0,) * x.rank, (1,) * x.rank, part)


@lowers("GatherAxis")
def gather_axis(node: Node, x: Var, indices: Var, axis: int) -> Var:
    return mil.gather_along_axis(x, from_start(indices, x.shape[axis]), axis)


@lowers("ScatterAxis")
def scatter_axis(node: Node, x: Var, indices: Var, updates: Var, kind: str, axis: int) -> Var:
    return mil.scatter(x, from_start(indices, x.shape[axis]), updates, axis, _MODES[kind])


@lowers("MaskedScatter")
def masked_scatter(node: Node, x: Var, mask: Var, source: Var) -> Var:
    mask, source = (mil.reshape(y, (x.shape[0], -1)) for y in (mask, source))
    turn = mil.minimum(mil.cumsum(mask, 1) - mask, source.shape[1] - 1)
    filled = mil.select(mask, mil.gather_along_axis(source, turn, 1), mil.reshape(x, mask.shape))
    return mil.reshape(filled, x.shape)


@lowers("DynamicSlice")
def dynamic_slice(node: Node, x: Var, start: Var, axes: Sequence[int]) -> Var:
    shape, axes = node.output.shape, [axis % x.rank for axis in axes]
    x = _leading(x, axes, shape)
    for i, axis in enumerate(axes):
        x = mil.gather(x, _start(start, i) + mil.iota(shape[axis]), axis)
    return x


@lowers("DynamicSliceUpdate")
def dynamic_slice_update(node: Node, x: Var, update: Var, start: Var, axes: Sequence[int]) -> Var:
    """A choice between old and new values, since run-time offsets can crash the Neural Engine's compiler."""
    axes = [axis % x.rank for axis in axes]
    part, inside = _leading(x, axes, update.shape), []
    for i, axis in enumerate(axes):
        size, count = x.shape[axis], update.shape[axis]
        offsets = mil.iota(size) - _start(start, i)
        nearest = mil.minimum(mil.maximum(offsets, 0), count - 1)
        inside.append(mil.reshape(offsets.equals(nearest), (size, *(1,) * (x.rank - 1 - axis))))
        if count > 1:
            update = mil.gather(update, nearest, axis)
    if inside:
        update = mil.select(mil.cast(math.prod(inside[1:], start=inside[0]), "bool"), update, part)
    return with_region(x, (0,) * x.rank, (1,) * x.rank, update)


def _start(start: Var, i: int) -> Var:
    return mil.take_range(mil.reshape(start, (-1,)), 0, i, 1)
