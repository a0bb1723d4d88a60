"""Elementwise ops, with NumPy's broadcasting and with the ranges of integer results."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from mlxbridge.lowering.expr.var import INT32, MAX_RANK, Bounds, Operand, Shape, Var, constant
from mlxbridge.lowering.expr.views import (
    aligned,
    broadcast,
    reshape,
    transpose,
    unmerged,
    unmerging,
    untransposed,
)

_COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
_LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
# The default epsilons change results. Adding -0.0 changes nothing, not even the sign of a zero.
_PARAMS: dict[str, dict[str, Any]] = {
    "gelu": {"mode": "EXACT"},
    "log": {"epsilon": -0.0},
    "rsqrt": {"epsilon": -0.0},
}
# A right operand that changes nothing. Adding zero to a float does change the sign of a zero.
_NEUTRAL = {"mul": 1, "real_div": 1, "floor_div": 1, "sub": 0}
# Arithmetic on constant indices is done here.
_FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "less": np.less}
# Core ML may carry integers through `select` as floats.
_EXACT_IN_FLOAT = 2**24


def apply(op: str, *operands: Operand) -> Var:
    """A MIL op of one or two operands. Numbers take the other's dtype; booleans count as integers."""
    xs = _typed(operands, counting=op not in _LOGICAL)
    if not isinstance(operands[-1], Var) and _NEUTRAL.get(op) == operands[-1]:
        return xs[0]
    dtype = "bool" if op in _COMPARISONS else xs[0].dtype
    if op in _FOLDED and xs[0].dtype == "int32" and all(x.is_constant for x in xs):
        return constant(_FOLDED[op](*(np.asarray(x.data, np.int64) for x in xs)), dtype)
    bounds = _RANGES[op](*(x.bounds for x in xs)) if dtype == "int32" else INT32
    return _build(op, ("x", "y"), xs, dtype, {**_PARAMS.get(op, {})}, bounds)


def maximum(x: Operand, y: Operand) -> Var:
    return apply("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Var:
    return apply("minimum", x, y)


def select(condition: Var, a: Operand, b: Operand) -> Var:
    a, b = _typed((a, b), counting=False)
    bounds = hull([a, b])
    if a.dtype == "int32" and max(-bounds[0], bounds[1]) > _EXACT_IN_FLOAT:
        chosen = cast(condition, "int32")
        return _build("add", ("x", "y"), [a * chosen, b * (1 - chosen)], "int32", {}, bounds)
    return _build("select", ("cond", "a", "b"), [condition, a, b], a.dtype, {}, bounds)


def cast(x: Var, dtype: str) -> Var:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return x.differs(0)
    bounds = (0, 1) if x.dtype == "bool" else INT32
    if x.is_constant and not (x.is_float and dtype == "int32"):
        return replace(x, dtype=dtype, bounds=bounds)
    if x.op == "cast" and x.dtype == "fp32" and x.x.dtype == dtype == "fp16":
        return x.x
    return _build("cast", ("x",), [x], dtype, {"dtype": dtype}, bounds)


def hull(xs: Sequence[Var]) -> Bounds:
    return min(x.bounds[0] for x in xs), max(x.bounds[1] for x in xs)


def _typed(operands: Sequence[Operand], counting: bool) -> list[Var]:
    dtype = next(x.dtype for x in operands if isinstance(x, Var))
    dtype = "int32" if counting and dtype == "bool" else dtype
    return [cast(x, dtype) if isinstance(x, Var) else constant(x, dtype) for x in operands]


def _build(
    op: str, names: Sequence[str], operands: list[Var], dtype: str, params: dict[str, Any], bounds: Bounds
) -> Var:
    """Emit the op on its operands as they were before their pending views."""

    def build(xs: list[Var]) -> Var:
        shape = xs[0].shape if len(xs) == 1 else np.broadcast_shapes(*(x.shape for x in xs))
        if any(x.op == "tile" for x in xs):
            return broadcast(build([x.unrepeated for x in xs]), shape)
        xs = [reshape(x, ()) if x.is_constant and x.size == 1 else aligned(x, len(shape)) for x in xs]
        lead = max(xs, key=_leads)
        if plain := untransposed(xs, lead):
            return reshape(transpose(build(plain), lead.params["perm"]), shape)
        if parts := next(filter(None, (unmerging(x) for x in xs if x.shape == shape)), None):
            split = [unmerged(x, parts) if x.rank else x for x in xs]
            if untransposed(split, max(split, key=_leads)):
                return reshape(build(split), shape)
        fitted, result = (xs, shape) if 0 < len(shape) <= MAX_RANK else _in_legal_rank(xs, shape)
        if op == "select" or not any(x.rank for x in fitted):
            # Core ML fails to broadcast the operands of `select` in a package of several functions.
            fitted = [broadcast(x, result) for x in fitted]
        return reshape(Var(op, result, dtype, dict(zip(names, fitted, strict=False)), params, bounds), shape)

    return build(operands)


def _leads(x: Var) -> tuple[bool, int]:
    """The largest transposed operand chooses the layout."""
    return x.op == "transpose", x.size


def _in_legal_rank(xs: list[Var], shape: Shape) -> tuple[list[Var], Shape]:
    """Merge neighbouring axes that broadcast alike; failing that, spell the broadcast out."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    runs = [list(run) for _, run in groupby(axes, lambda axis: [x.shape[axis] == 1 for x in xs if x.rank])]
    if len(runs) > MAX_RANK:
        xs, runs = [broadcast(x, shape) if x.rank else x for x in xs], [axes]

    def merged(sizes: Shape) -> Shape:
        return tuple(math.prod(sizes[axis] for axis in run) for run in runs) or (1,)

    return [x if x.is_constant and not x.rank else reshape(x, merged(x.shape)) for x in xs], merged(shape)


def _at_corners(op: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    def bounds(x: Bounds, y: Bounds) -> Bounds:
        corners = [op(a, b) for a in x for b in y]
        return min(corners), max(corners)

    return bounds


def _quotient_range(x: Bounds, y: Bounds) -> Bounds:
    quotients = [a // b for a in x for b in (*y, -1, 1) if b and y[0] <= b <= y[1]] or [0]
    return min(quotients), max(quotients)


_RANGES: dict[str, Callable[..., Bounds]] = {
    "abs": lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    "add": _at_corners(operator.add),
    "floor_div": _quotient_range,
    "maximum": _at_corners(max),
    "minimum": _at_corners(min),
    "mul": _at_corners(operator.mul),
    "sub": _at_corners(operator.sub),
}
