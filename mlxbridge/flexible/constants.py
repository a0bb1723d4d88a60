"""Constants that change with the size: repeats, parts of the largest one's table, and multiples of those."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import product
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import RESOLUTION, on_host
from mlxbridge.arrays import host_view
from mlxbridge.flexible import ops
from mlxbridge.flexible.laws import Inexpressible, Laws, varies
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var

_FLOAT32 = 2.0**-22
# A larger table, such as a causal mask, is stored as one value for each diagonal if it can be.
_LARGEST_SQUARE = 1 << 18


def share_constants(holders: Iterable[Any], others: Iterable[Any]) -> None:
    """Give each holder the `data` of its counterpart where that is equal, so that one copy is kept."""
    for holder, other in zip(holders, others, strict=True):
        if holder.data is not None and _is_same(holder.data, other.data):
            holder.data = other.data


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if is_dataclass(a):
        return all(_is_same(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))
    if not isinstance(a, mx.array):
        return bool(np.array_equal(a, b))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    x, y = host_view(a), host_view(b)
    return x.__array_interface__ == y.__array_interface__ or np.array_equal(x, y, equal_nan=True)


def joined(xs: Sequence[Var], largest: Sequence[Var], laws: Laws) -> Var:
    """A tensor that is each of `xs` at its own size. `largest` are the constants at the end of the range."""
    first = xs[0]
    if all(_is_same(x.data, first.data) for x in xs):
        return first
    if not isinstance(first.data, mx.array):
        raise Inexpressible("a compressed weight")
    wholes = [on_host(x.data) for x in xs]  # type: ignore[arg-type]
    repeated = [axis for axis in range(first.rank) if all(_repeats(y, axis) for y in wholes)]
    core = tuple(slice(1 if axis in repeated else None) for axis in range(first.rank))
    parts = [y[(*core, ...)] for y in wholes]
    alike = [x for x in largest if (x.dtype, x.rank) == (first.dtype, first.rank) and _could_hold(x, xs)]
    tables = [on_host(x.data)[(*core, ...)] for x in alike]  # type: ignore[arg-type]
    resolution = RESOLUTION.get(first.data.dtype, _FLOAT32)
    y = _from_table(parts, [*tables, max(parts, key=np.size)], first.dtype, resolution, laws)
    shapes = np.array([x.shape for x in xs], int)
    counts = shapes // np.array([part.shape for part in parts], int)
    return y if (counts == 1).all() else ops.tiled(y, ops.shape_of(shapes), counts, laws)


def _repeats(y: np.ndarray, axis: int) -> bool:
    return bool((y == y.take([0], axis)).all())


def _could_hold(table: Var, xs: Sequence[Var]) -> bool:
    shapes = np.array([x.shape for x in xs], int)
    pairs = zip(table.shape, shapes.T, strict=True)
    fits = all(n >= sizes.max() if varies(sizes) else n == sizes[0] for n, sizes in pairs)
    return fits and isinstance(table.data, mx.array) and None in ops.shape_of(shapes)


def _from_table(
    parts: list[np.ndarray], tables: list[np.ndarray], dtype: str, resolution: float, laws: Laws
) -> Var:
    shapes = np.array([part.shape for part in parts], int)
    cuts = [
        (table, starts, [_part(table, a, n) for a, n in zip(starts, shapes, strict=True)])
        for table in tables
        if (shapes <= table.shape).all()
        for starts in _starts(table, shapes)
    ]
    for table, starts, pieces in cuts:
        if all(_is_close(a, b, resolution) for a, b in zip(pieces, parts, strict=True)):
            return _cut(table, starts, shapes, dtype, laws)
    for table, starts, pieces in cuts:
        pairs = list(zip(pieces, parts, strict=True))
        if dtype == "int32":
            shifts = np.array([int(b.flat[0]) - int(a.flat[0]) for a, b in pairs])
            if all((a.astype(int) + shift == b).all() for (a, b), shift in zip(pairs, shifts, strict=True)):
                return ops.with_number("add", _cut(table, starts, shapes, dtype, laws), laws.integer(shifts))
        elif dtype != "bool":
            with np.errstate(all="ignore"):
                factors = np.array([float(b.flat[i := np.abs(a).argmax()]) / a.flat[i] for a, b in pairs])
            if all(_is_close(a * k, b, resolution) for (a, b), k in zip(pairs, factors, strict=True)):
                y = _cut(table, starts, shapes, "fp32", laws)
                return ops.cast(
                    ops.with_number("mul", y, laws.real(factors.astype(float), resolution)), dtype
                )
    raise Inexpressible("a constant")


def _part(table: np.ndarray, start: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.asarray(table[tuple(map(slice, start, start + shape))])


def _starts(table: np.ndarray, shapes: np.ndarray) -> Iterator[np.ndarray]:
    """Where in the table each sample may start: along each axis, at its front, its back or its middle."""
    spare = np.array(table.shape, int) - shapes
    for shares in product(*([0, 2, 1] if room.any() else [0] for room in spare.T)):
        yield spare * np.array(shares, int) // 2


def _is_close(a: np.ndarray, b: np.ndarray, resolution: float) -> bool:
    """The last elements of a vectorised loop may round otherwise."""
    if np.array_equal(a, b) or a.dtype.kind != "f":
        return np.array_equal(a, b)
    scale = min(1, np.abs(b).max())
    return np.allclose(a, b, rtol=2 * resolution, atol=2 * resolution * scale, equal_nan=True)


def _cut(table: np.ndarray, starts: np.ndarray, shapes: np.ndarray, dtype: str, laws: Laws) -> Var:
    shape = ops.shape_of(shapes)
    if None not in shape:
        return expr.constant(table, dtype)
    is_square = shape[-2:] == (None, None) and None not in shape[:-2] and not starts.any()
    if is_square and table.size > _LARGEST_SQUARE and (table[..., 1:, 1:] == table[..., :-1, :-1]).all():
        diagonals = np.concatenate([table[..., :0:-1, 0], table[..., 0, :]], -1)
        rows, columns = (laws.integer(sizes) for sizes in shapes.T[-2:])
        return ops.from_diagonals(expr.constant(diagonals, dtype), table.shape[-2] - 1, rows, columns)
    x, ones = expr.constant(table, dtype), (1,) * table.ndim
    whole = np.broadcast_to(table.shape, shapes.shape)
    tensors, params = ops.slicing(whole, starts, starts + shapes, laws)
    return Var("slice_by_index", shape, dtype, {"x": x, **tensors}, {**params, "stride": ones})
