"""Ops that move values: at fixed positions, or at indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
    size_of,
    sizes_of,
    sub,
    summed,
    unsigned,
    where,
    writes,
)
from mlxbridge.lowering.expr import INT32, Var

OPS.update(
    concat=lambda result, values, axis, interleave: ai.concat(axis, list(values)),
    pad=lambda result, x, pad, mode, constant_val: ai.pad(x, unsigned(pad), number(constant_val, result)),
    range_1d=lambda result, start, end, step: ai.range_(start, end, step),
    reshape=lambda result, x, shape: ai.reshape(x, signed(shape)),
    reverse=lambda result, x, axes: ai.reverse(x, signed(axes)),
    shape=lambda result, x: sizes_of(x),
    slice_by_index=lambda result, x, **region: ai.slice_(x, *_region(**region)),
    slice_update=lambda result, x, update, **region: ai.slice_update(x, *_region(**region), update),
    squeeze=lambda result, x: ai.shrink_dims(x, [0]),
    tile=lambda result, x, reps: ai.tile(x, unsigned(reps)),
    transpose=lambda result, x, perm: ai.transpose(x, unsigned(perm)),
)


def _region(begin: Any, end: Any, stride: Sequence[int], end_mask: Sequence[bool] = ()) -> list[Value]:
    """Core AI has no mask, but cuts an end that is too large."""
    if any(end_mask):
        end = (where if isinstance(end, ai.Value) else np.where)(np.array(end_mask), INT32[1], end)
    return [signed(begin), signed(end), signed(stride)]


def _taken(x: Value, indices: Value, axis: int) -> Value:
    """As `numpy.take`."""
    count = rank_of(indices)
    rows = ai.gather_nd(moved(x, axis, 0), ai.expand_dims(indices, [count]))
    order = [*range(count, count + axis), *range(count), *range(count + axis, rank_of(rows))]
    return ai.transpose(rows, unsigned(order)) if axis else rows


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
    length = size_of(x, axis)
    stop = length - (size - 1) if isinstance(length, int) else sub(length, size - 1)
    places = add(ai.expand_dims(ai.range_(0, stop, stride), [1]), ai.range_(0, size, 1))
    return _taken(x, places, axis)


@writes("scatter", "scatter_along_axis")
def _scatter(
    result: Var, data: Value, indices: Value, updates: Value, axis: int, mode: str, **defaults: Any
) -> Value:
    """The runtime's scatter would write outside its tensor. So a gather, which checks, comes first."""
    indices = _taken(ai.range_(0, size_of(data, axis), 1), _not_negative(result, indices), 0)
    if result.op == "scatter" and result.rank > 1:
        others = [other for other in range(result.rank) if other != axis]
        indices = ai.broadcast_to(ai.expand_dims(indices, others), ai.get_shape(updates))

    def scattered(data: Value, updates: Value, mode: str = mode) -> Value:
        return ai.scatter_along_axis(data.type, data, indices, updates, axis, scatter_mode=mode)

    if mode == "add":
        *_, terms = result.operands()
        return summed(result, scattered, [data, updates], terms.shape[axis])
    if mode not in ("max", "min") or not result.is_float:
        return scattered(data, updates)
    # Those two pass over a NaN.
    nans = where(equal(updates, updates), number(-0.0, result), updates)
    return where(equal(data, data), scattered(scattered(data, updates), nans, "add"), data)
