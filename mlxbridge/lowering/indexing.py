"""Primitives that read or write at positions computed at run time."""

import math
from collections.abc import Sequence

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.integers import from_start
from mlxbridge.lowering.layout import region, with_region
from mlxbridge.lowering.table import lowers

_MODES = {"set": "update", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _positions(indices: Sequence[Var], sizes: Sequence[int], widths: Sequence[int]) -> Var:
    """Flat positions among axes of `sizes`, for a window of `widths` at each index: [*index, *widths]."""
    places: Var | None = None
    for i, (index, size, width) in enumerate(zip(indices, sizes, widths, strict=True)):
        index = expr.reshape(from_start(index, size), index.shape + (1,) * len(sizes))
        if width > 1:
            index = index + expr.iota(width, len(sizes) - 1 - i)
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
    x = expr.transpose(x, order)
    rows = expr.reshape(x, (-1, *x.shape[len(axes) :]))
    picked = expr.reshape(expr.gather(rows, places, 0), (-1, *(slice_sizes[axis] for axis in order)))
    return expr.reshape(expr.transpose(picked, [0, *(1 + i for i in expr.inverse(order))]), node.output.shape)


@lowers("Scatter")
def scatter(node: Node, x: Var, *rest: Var, kind: str, axes: Sequence[int]) -> Var:
    *indices, updates = rest
    axes, window = [axis % x.rank for axis in axes], updates.shape[updates.rank - x.rank :]
    part, order = _leading(x, axes, window), _indexed_first(x.rank, axes)
    if axes:
        places = _positions(indices, [x.shape[axis] for axis in axes], [window[axis] for axis in axes])
    else:
        places = expr.full((updates.size // part.size,), 0, "int32")
    moved = expr.transpose(part, order)
    tail = moved.shape[len(axes) :]
    updates = expr.transpose(expr.reshape(updates, (-1, *window)), [0, *(1 + axis for axis in order)])
    rows, updates = expr.reshape(moved, (-1, *tail)), expr.reshape(updates, (-1, *tail))
    rows = expr.scatter(rows, expr.reshape(places, (-1,)), updates, 0, _MODES[kind])
    part = expr.transpose(expr.reshape(rows, moved.shape), expr.inverse(order))
    return with_region(x, (0,) * x.rank, (1,) * x.rank, part)


@lowers("GatherAxis")
def gather_axis(node: Node, x: Var, indices: Var, axis: int) -> Var:
    return expr.gather_along_axis(x, from_start(indices, x.shape[axis]), axis)


@lowers("ScatterAxis")
def scatter_axis(node: Node, x: Var, indices: Var, updates: Var, kind: str, axis: int) -> Var:
    return expr.scatter(x, from_start(indices, x.shape[axis]), updates, axis, _MODES[kind])


@lowers("MaskedScatter")
def masked_scatter(node: Node, x: Var, mask: Var, source: Var) -> Var:
    mask, source = (expr.reshape(y, (x.shape[0], -1)) for y in (mask, source))
    turn = expr.minimum(expr.cumsum(mask, 1) - mask, source.shape[1] - 1)
    filled = expr.select(mask, expr.gather_along_axis(source, turn, 1), expr.reshape(x, mask.shape))
    return expr.reshape(filled, x.shape)


@lowers("DynamicSlice")
def dynamic_slice(node: Node, x: Var, start: Var, axes: Sequence[int]) -> Var:
    shape, axes = node.output.shape, [axis % x.rank for axis in axes]
    x = _leading(x, axes, shape)
    for i, axis in enumerate(axes):
        x = expr.gather(x, _start(start, i) + expr.iota(shape[axis]), axis)
    return x


@lowers("DynamicSliceUpdate")
def dynamic_slice_update(node: Node, x: Var, update: Var, start: Var, axes: Sequence[int]) -> Var:
    """A choice between old and new values, since run-time offsets can crash the Neural Engine's compiler."""
    axes = [axis % x.rank for axis in axes]
    part, inside = _leading(x, axes, update.shape), []
    for i, axis in enumerate(axes):
        size, count = x.shape[axis], update.shape[axis]
        offsets = expr.iota(size) - _start(start, i)
        nearest = expr.minimum(expr.maximum(offsets, 0), count - 1)
        inside.append(expr.reshape(offsets.equals(nearest), (size, *(1,) * (x.rank - 1 - axis))))
        if count > 1:
            update = expr.gather(update, nearest, axis)
    if inside:
        update = expr.select(expr.cast(math.prod(inside[1:], start=inside[0]), "bool"), update, part)
    return with_region(x, (0,) * x.rank, (1,) * x.rank, update)


def _start(start: Var, i: int) -> Var:
    return expr.take_range(expr.reshape(start, (-1,)), 0, i, 1)
