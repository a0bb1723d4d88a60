"""Ops that move values: at fixed positions, or at indices."""

from typing import Any

from mlxbridge.coreai.ops.table import (
    OPS,
    Value,
    add,
    ai,
    equal,
    greater,
    moved,
    number,
    rank_of,
    signed,
    summed,
    unsigned,
    where,
    writes,
)
from mlxbridge.lowering.expr import INT32, Var

OPS.update(
    concat=lambda result, values, axis, interleave: ai.concat(axis, list(values)),
    pad=lambda result, x, pad, mode, constant_val: ai.pad(x, unsigned(pad), number(constant_val, result)),
    reshape=lambda result, x, shape: ai.reshape(x, signed(shape)),
    reverse=lambda result, x, axes: ai.reverse(x, signed(axes)),
    slice_by_index=lambda result, x, begin, end, stride: ai.slice_(x, *map(signed, (begin, end, stride))),
    slice_update=lambda result, x, update, begin, end, stride: ai.slice_update(
        x, *map(signed, (begin, end, stride)), update
    ),
    tile=lambda result, x, reps: ai.tile(x, unsigned(reps)),
    transpose=lambda result, x, perm: ai.transpose(x, unsigned(perm)),
)


def _taken(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take`, for a vector of indices."""
    rows = ai.gather_nd(moved(x, axis, 0), ai.expand_dims(indices, [1]))
    return moved(rows, 0, axis)


def _not_negative(result: Var, indices: Value) -> Value:
    """An index that is still negative is out of range, but the runtime would count it from the end again."""
    given = result.inputs["indices"]
    assert isinstance(given, Var)
    return indices if given.bounds[0] >= 0 else where(greater(0, indices), INT32[1], indices)


@writes("gather")
def _gather(result: Var, x: Value, indices: Value, axis: int, **defaults: Any) -> Value:
    return _taken(x, _not_negative(result, indices), axis)


@writes("gather_along_axis")
def _gather_along_axis(result: Var, x: Value, indices: Value, axis: int, **defaults: Any) -> Value:
    return ai.gather_along_axis(x, _not_negative(result, indices), axis)


@writes("sliding_windows")
def _sliding_windows(result: Var, x: Value, axis: int, size: int, stride: int) -> Value:
    starts = ai.range_(0, result.shape[axis] * stride, stride)
    places = add(ai.expand_dims(starts, [1]), ai.range_(0, size, 1))
    windows = ai.gather_nd(moved(x, axis, 0), ai.expand_dims(places, [2]))
    return ai.transpose(windows, unsigned([*range(2, axis + 2), 0, 1, *range(axis + 2, result.rank)]))


@writes("scatter", "scatter_along_axis")
def _scatter(
    result: Var, data: Value, indices: Value, updates: Value, axis: int, mode: str, **defaults: Any
) -> Value:
    """The runtime's scatter would write outside its tensor. So a gather, which checks, comes first."""
    every_index = ai.range_(0, result.shape[axis], 1)
    indices = ai.gather_nd(every_index, ai.expand_dims(_not_negative(result, indices), [rank_of(indices)]))
    if result.op == "scatter" and result.rank > 1:
        others = [other for other in range(result.rank) if other != axis]
        indices = ai.broadcast_to(ai.expand_dims(indices, others), ai.get_shape(updates))

    def scattered(data: Value, updates: Value, mode: str = mode) -> Value:
        return ai.scatter_along_axis(data.type, data, indices, updates, axis, scatter_mode=mode)

    if mode == "add":
        *_, terms = result.operands()
        return summed(result, scattered, [data, updates], terms.shape[axis] + 1)
    if mode not in ("max", "min") or not result.is_float:
        return scattered(data, updates)
    # Those two pass over a NaN.
    nans = where(equal(updates, updates), number(-0.0, result), updates)
    return where(equal(data, data), scattered(scattered(data, updates), nans, "add"), data)
