"""Primitives that rearrange values at fixed positions."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import dtype_name
from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.expr.axes import slicing
from mlxbridge.lowering.expr.elementwise import hull
from mlxbridge.lowering.table import Unsupported, lowers

_COMBINE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
# Cutting windows may hold this many times the elements of its input and result; a table of indices is next.
_WINDOW_OVERHEAD = 4


@lowers("Reshape")
def reshape(node: Node, x: Var) -> Var:
    return expr.reshape(x, node.output.shape)


@lowers("Broadcast")
def broadcast(node: Node, x: Var) -> Var:
    return expr.broadcast(x, node.output.shape)


@lowers("Transpose")
def transpose(node: Node, x: Var, axes: Sequence[int]) -> Var:
    return expr.transpose(x, axes)


@lowers("Concatenate")
def concatenate(node: Node, *parts: Var, axis: int) -> Var:
    return expr.concat(parts, axis)


@lowers("Split")
def split(node: Node, x: Var, indices: Sequence[int], axis: int) -> list[Var]:
    starts = zip((0, *indices), node.outputs, strict=True)
    return [expr.take_range(x, axis, start, y.shape[axis]) for start, y in starts]


@lowers("Pad")
def pad(node: Node, x: Var, fill: Var, axes: Sequence[int], low: Sequence[int], high: Sequence[int]) -> Var:
    for axis, before, after in zip(axes, low, high, strict=True):
        x = expr.pad(x, axis, before, after, expr.reshape(fill, ()))
    return x


@lowers("Slice")
def slice_(node: Node, x: Var, start: Sequence[int], stop: Sequence[int], strides: Sequence[int]) -> Var:
    return region(x, start, strides, node.output.shape)


def region(x: Var, start: Sequence[int], strides: Sequence[int], shape: expr.Shape) -> Var:
    for axis, (first, step, count) in enumerate(zip(start, strides, shape, strict=True)):
        x = expr.take_range(x, axis, first, count, step)
    return x


@lowers("SliceUpdate")
def slice_update(
    node: Node,
    x: Var,
    update: Var,
    kind: str,
    start: Sequence[int],
    stop: Sequence[int],
    strides: Sequence[int],
) -> Var:
    if kind != "set":
        update = expr.cast(
            expr.apply(_COMBINE[kind], region(x, start, strides, update.shape), update), x.dtype
        )
    return with_region(x, start, strides, update)


def with_region(x: Var, start: Sequence[int], strides: Sequence[int], update: Var) -> Var:
    """`x` with `update` in place of one region. Each step updates a single axis, so rank is no limit."""
    partial = [axis for axis in range(x.rank) if update.shape[axis] < x.shape[axis] or strides[axis] < 0]
    wholes = [x]
    for axis in partial[:-1]:
        wholes.append(expr.take_range(wholes[-1], axis, start[axis], update.shape[axis], strides[axis]))
    for axis, whole in reversed(list(zip(partial, wholes, strict=False))):
        update = _with_range(whole, axis, start[axis], strides[axis], update)
    return update


def _with_range(x: Var, axis: int, start: int, step: int, update: Var) -> Var:
    count = update.shape[axis]
    if step < 0:
        return _with_range(x, axis, start + (count - 1) * step, -step, expr.reverse(update, axis))
    stop, size = start + (count - 1) * step + 1, x.shape[axis]
    if stop - start == count:
        before = [expr.take_range(x, axis, 0, start)] if start else []
        after = [expr.take_range(x, axis, stop, size - stop)] if stop < size else []
        return expr.concat([*before, update, *after], axis)

    def build(axis: int, x: Var, update: Var) -> Var:
        params = slicing(x, axis, start, stop, step)
        return Var("slice_update", x.shape, x.dtype, {"x": x, "update": update}, params, hull([x, update]))

    return expr.along([x, update], axis, build)


@lowers("AsStrided")
def as_strided(node: Node, x: Var, strides: Sequence[int], offset: int) -> Var:
    """Windows of windows of the flat input, from the widest stride to the narrowest."""
    shape, flat = node.output.shape, expr.reshape(x, (-1,))
    axes = sorted(
        (i for i, size in enumerate(shape) if size > 1 and strides[i]), key=lambda i: -abs(strides[i])
    )
    reaches = [(shape[axis] - 1) * abs(strides[axis]) for axis in axes]
    first = offset - sum(reach for axis, reach in zip(axes, reaches, strict=True) if strides[axis] < 0)
    if first < 0 or first + sum(reaches) >= x.size:
        raise Unsupported("it reads memory outside its input")
    spans = [sum(reaches[i + 1 :]) + 1 for i in range(len(axes))]
    held = [math.prod(shape[axis] for axis in axes[: i + 1]) * span for i, span in enumerate(spans)]
    if max(held, default=0) > _WINDOW_OVERHEAD * (x.size + node.output.size):
        grids = np.indices([shape[axis] for axis in axes], sparse=True)
        places = sum(grid * abs(strides[axis]) for grid, axis in zip(grids, axes, strict=True))
        y = expr.gather(flat, expr.constant(first + places, "int32"), 0)
    else:
        y = expr.take_range(flat, 0, first, sum(reaches) + 1)
        for axis, span in zip(axes, spans, strict=True):
            y = expr.windows(y, -1, shape[axis], span, abs(strides[axis]))
    y = expr.transpose(expr.reshape(y, [shape[axis] for axis in axes]), expr.inverse(axes))
    y = expr.reshape(y, [size if axis in axes else 1 for axis, size in enumerate(shape)])
    for axis in (axis for axis in axes if strides[axis] < 0):
        y = expr.reverse(y, axis)
    return expr.broadcast(y, shape)


@lowers("View")
def view(node: Node, x: Var) -> Var:
    """Between integers of one width, wrapping the result is all there is to do."""
    source, target = node.inputs[0].dtype, node.output.dtype
    if source != target and (
        x.is_float or not mx.issubdtype(target, mx.integer) or source.size != target.size
    ):
        raise Unsupported(f"FORMAT cannot read the bits of {dtype_name(source)} as {dtype_name(target)}")
    return x
