"""Ops that work along axes: slicing, joining, indexing, reducing and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Any

import mlx.core as mx

from mlxbridge.lowering.expr.elementwise import cast, hull
from mlxbridge.lowering.expr.var import INT32, MAX_RANK, Bounds, Var, full
from mlxbridge.lowering.expr.views import (
    around,
    broadcast,
    reshape,
    resized,
    stored_axes,
    transpose,
    untransposed,
)


def along(xs: Sequence[Var], axis: int, build: Callable[..., Var]) -> Var:
    """Call `build(axis, *xs)`, which may resize `axis` alone, at a legal rank and before transposes."""
    axis %= xs[0].rank
    lead = next((x for x in xs if x.op == "transpose"), xs[0])
    if plain := untransposed(xs, lead):
        perm = lead.params["perm"]
        return transpose(along(plain, perm[axis], build), perm)
    if lead.rank <= MAX_RANK:
        return build(axis, *xs)
    y = build(1, *(reshape(x, around(x.shape, axis)) for x in xs))
    return reshape(y, resized(lead.shape, axis, y.shape[1]))


def _like(op: str, x: Var, axis: int, size: int, params: dict[str, Any], **inputs: Var) -> Var:
    """An op that picks `size` of x's values along `axis`."""
    return Var(op, resized(x.shape, axis, size), x.dtype, {"x": x, **inputs}, params, x.bounds)


def _numeric(x: Var) -> Var:
    return cast(x, "int32") if x.dtype == "bool" else x


def slicing(x: Var, axis: int, start: int, stop: int, step: int) -> dict[str, Any]:
    """The parameters of a slice along one axis."""
    begin, stride = resized((0,) * x.rank, axis, start), resized((1,) * x.rank, axis, step)
    return {"begin": begin, "end": resized(x.shape, axis, stop), "stride": stride}


def take_range(x: Var, axis: int, start: int, count: int, step: int = 1) -> Var:
    """`count` elements along `axis`, from `start`."""
    if step < 0:
        return reverse(take_range(x, axis, start + (count - 1) * step, count, -step), axis)
    if count == x.shape[axis]:
        return x
    axis, stop = axis % x.rank, start + (count - 1) * step + 1
    shape = resized(x.shape, axis, count)
    if isinstance(x.data, mx.array):
        return replace(x, shape=shape, data=x.data[(slice(None),) * axis + (slice(start, stop, step),)])
    if x.op == "tile":
        return broadcast(x.x if x.x.shape[axis] == 1 else take_range(x.x, axis, start, count, step), shape)

    def build(axis: int, x: Var) -> Var:
        return _like("slice_by_index", x, axis, count, slicing(x, axis, start, stop, step))

    return along([x], axis, build)


def reverse(x: Var, axis: int) -> Var:
    if x.shape[axis] == 1:
        return x
    if isinstance(x.data, mx.array):
        return replace(x, data=x.data[(slice(None),) * (axis % x.rank) + (slice(None, None, -1),)])
    return along([x], axis, lambda axis, x: _like("reverse", x, axis, x.shape[axis], {"axes": (axis,)}))


def concat(xs: Sequence[Var], axis: int) -> Var:
    def build(axis: int, *xs: Var) -> Var:
        shape = resized(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
        return Var(
            "concat", shape, xs[0].dtype, {"values": xs}, {"axis": axis, "interleave": False}, hull(xs)
        )

    return along(xs, axis, build) if len(xs) > 1 else xs[0]


def pad(x: Var, axis: int, low: int, high: int, fill: "Var | float" = 0) -> Var:
    """A negative width crops."""
    axis, size = axis % x.rank, x.shape[axis]
    fill = fill if isinstance(fill, Var) else full((), fill, x.dtype)
    kept = size + min(low, 0) + min(high, 0)
    if kept <= 0:
        return broadcast(fill, resized(x.shape, axis, size + low + high))
    x, low, high = take_range(x, axis, max(-low, 0), kept), max(low, 0), max(high, 0)
    if not low and not high:
        return x
    value = fill.scalar
    if value is None or not x.is_float:
        before, after = ([broadcast(fill, resized(x.shape, axis, n))] if n else [] for n in (low, high))
        return concat([*before, x, *after], axis)

    def build(axis: int, x: Var) -> Var:
        widths = (0, 0) * axis + (low, high) + (0, 0) * (x.rank - axis - 1)
        params = {"pad": widths, "mode": "constant", "constant_val": float(value)}
        return _like("pad", x, axis, low + kept + high, params)

    return along([x], axis, build)


def windows(x: Var, axis: int, count: int, size: int, step: int) -> Var:
    """`axis` as two: `count` windows that are `step` apart, and the `size` elements of each."""
    axis %= x.rank
    shape = resized(x.shape, axis, count, size)
    if size == 1:
        return reshape(take_range(x, axis, 0, count, step), shape)
    x = take_range(x, axis, 0, (count - 1) * step + size)
    if count == 1 or step == size:
        return reshape(x, shape)
    x = reshape(x, around(x.shape, axis))
    params = {"axis": 1, "size": size, "stride": step}
    return reshape(
        Var("sliding_windows", resized(x.shape, 1, count, size), x.dtype, {"x": x}, params, x.bounds), shape
    )


def gather(x: Var, indices: Var, axis: int) -> Var:
    """As `numpy.take`, for indices that are not negative."""
    flat = reshape(indices, (-1,))

    def build(axis: int, x: Var) -> Var:
        params = {"axis": axis, "batch_dims": 0, "validate_indices": False}
        return _like("gather", x, axis, flat.size, params, indices=flat)

    return cast(reshape(along([_numeric(x)], axis, build), resized(x.shape, axis, *indices.shape)), x.dtype)


def gather_along_axis(x: Var, indices: Var, axis: int) -> Var:
    def build(axis: int, x: Var, indices: Var) -> Var:
        params = {"axis": axis, "validate_indices": False}
        return _like("gather_along_axis", x, axis, indices.shape[axis], params, indices=indices)

    return cast(along([_numeric(x), indices], axis, build), x.dtype)


def scatter(x: Var, indices: Var, updates: Var, axis: int, mode: str) -> Var:
    """Indices of the updates' shape place single elements; a vector of them places whole slices."""
    data, updates = _numeric(x), _numeric(updates)
    bounds = hull([data, updates])
    if mode in ("add", "mul"):
        bounds = _accumulated(bounds, updates.shape[axis] + 1, "sum" if mode == "add" else "prod")

    def build(axis: int, data: Var, updates: Var, places: Var | None = None) -> Var:
        inputs: dict[str, Any] = {"data": data, "indices": places or indices, "updates": updates}
        params = {"axis": axis, "mode": mode, "validate_indices": False}
        return Var(
            "scatter_along_axis" if places else "scatter", data.shape, data.dtype, inputs, params, bounds
        )

    return cast(
        along([data, updates] if indices.rank == 1 else [data, updates, indices], axis, build), x.dtype
    )


def reduce(kind: str, x: Var, axes: Sequence[int]) -> Var:
    """The "sum", "mean", "prod", "min" or "max" over `axes`, which stay, with one element."""
    x = _numeric(x)
    axes = sorted(axis % x.rank for axis in axes if x.shape[axis] > 1)
    if not axes:
        return x
    source, stored, restore = stored_axes(x, axes)
    if source is not x:
        return restore(reduce(kind, source, stored))
    if x.rank > MAX_RANK:
        return fold(lambda x, axis: along([x], axis, lambda axis, x: reduce(kind, x, [axis])), axes, x)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    params = {"axes": tuple(axes), "keep_dims": True}
    y = Var(f"reduce_{kind}", shape, x.dtype, {"x": x}, params)
    y.bounds = _accumulated(x.bounds, x.size // y.size, kind)
    return y


def cumsum(x: Var, axis: int, backwards: bool = False) -> Var:
    def build(axis: int, x: Var) -> Var:
        params = {"axis": axis, "exclusive": False, "reverse": backwards}
        return Var("cumsum", x.shape, x.dtype, {"x": x}, params, _accumulated(x.bounds, x.shape[axis], "sum"))

    return along([_numeric(x)], axis, build)


def argsort(x: Var, axis: int) -> Var:
    """Ascending. Equal values and NaNs come in any order."""

    def build(axis: int, x: Var) -> Var:
        params = {"axis": axis, "ascending": True}
        return Var("argsort", x.shape, "int32", {"x": x}, params, (0, x.shape[axis] - 1))

    return along([_numeric(x)], axis, build)


def softmax(x: Var, axis: int) -> Var:
    return along([x], axis, lambda axis, x: Var("softmax", x.shape, x.dtype, {"x": x}, {"axis": axis}))


def _accumulated(bounds: Bounds, count: int, kind: str) -> Bounds:
    """The range of a reduction of up to `count` integers."""
    low, high = bounds
    if kind == "sum":
        return min(low, 0) * count, max(high, 0) * count
    if kind == "prod":
        # Far enough to pass int32's range, if the product can.
        peak = max(-low, high, 1) ** min(count, INT32[1].bit_length() + 1)
        return -peak if low < 0 else 0, peak
    return bounds
