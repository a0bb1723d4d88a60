"""Ops on tensors whose sizes vary. An array of shapes, or of settings, has a row for each sample."""

from contextlib import suppress
from typing import Any

import numpy as np

from mlxbridge.flexible.laws import Inexpressible, Laws, varies
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var

# An op's tensors and its constant settings, by parameter name.
Arguments = tuple[dict[str, Any], dict[str, Any]]


def shape_of(shapes: np.ndarray) -> tuple[Any, ...]:
    return tuple(None if varies(sizes) else int(sizes[0]) for sizes in shapes.T)


def settings(laws: Laws, **given: np.ndarray) -> Arguments:
    """Those that vary become tensors."""
    tensors = {name: laws.integers(rows) for name, rows in given.items() if varies(rows)}
    return tensors, {name: tuple(rows[0].tolist()) for name, rows in given.items() if name not in tensors}


def reshaping(shapes: np.ndarray, laws: Laws) -> Arguments:
    """One size is left to the op, so a reshape with one that varies is constant."""
    *others, last = [axis for axis, size in enumerate(shape_of(shapes)) if size is None] or [-1]
    for axis in others:
        with suppress(Inexpressible):
            return settings(laws, shape=np.where(np.arange(shapes.shape[1]) == axis, -1, shapes))
    return settings(laws, shape=np.where(np.arange(shapes.shape[1]) == last, -1, shapes))


def slicing(shapes: np.ndarray, begins: np.ndarray, ends: np.ndarray, laws: Laws) -> Arguments:
    """A place that keeps its distance from the end of its axis is counted from there."""

    def counted(places: np.ndarray) -> np.ndarray:
        behind = places - shapes
        return np.where((behind == behind[0]).all(0) & (shapes != shapes[0]).any(0), behind, places)

    tensors, params = settings(laws, begin=counted(begins), end=counted(ends))
    return tensors, {**params, "end_mask": tuple((ends == shapes).all(0).tolist())}


def tiled(x: Var, shape: tuple[Any, ...], counts: np.ndarray, laws: Laws) -> Var:
    tensors, params = settings(laws, reps=counts)
    return Var("tile", shape, x.dtype, {"x": x, **tensors}, params)


def cast(x: Var, dtype: str) -> Var:
    if x.is_constant or x.dtype == dtype:
        return expr.cast(x, dtype)
    return Var("cast", x.shape, dtype, {"x": x}, {"dtype": dtype})


def with_number(op: str, x: Var, number: Var) -> Var:
    """A constant of no axes gains one."""
    return Var(op, x.shape or (1,), x.dtype, {"x": x, "y": number})


def from_diagonals(diagonals: Var, main: int, rows: Var, columns: Var) -> Var:
    """Matrices whose element [i, j] is `diagonals[..., main + j - i]`."""
    unknown: Any = None

    def counting(start: int, count: Var, step: int) -> Var:
        end = Var("squeeze", (), "int32", {"x": count * step + start})
        return Var("range_1d", (unknown,), "int32", {"end": end}, {"start": start, "step": step})

    down = Var("reshape", (unknown, 1), "int32", {"x": counting(main, rows, -1)}, {"shape": (-1, 1)})
    places = Var("add", (unknown, unknown), "int32", {"x": down, "y": counting(0, columns, 1)})
    table = cast(diagonals, "int32") if diagonals.dtype == "bool" else diagonals
    params = {"axis": table.rank - 1, "batch_dims": 0, "validate_indices": False}
    y = Var(
        "gather", (*table.shape[:-1], *places.shape), table.dtype, {"x": table, "indices": places}, params
    )
    return cast(y, diagonals.dtype)
