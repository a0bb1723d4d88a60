"""Sorting, partitioning and searching. As in MLX, equal values keep their order and NaNs come last."""

import math

from mlxbridge.graph import Node
from mlxbridge.lowering import expr, functions, integers
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.table import Unsupported, lowers


@lowers("ArgSort", "ArgPartition")
def argsort(node: Node, x: Var, axis: int, kth: int = 0) -> Var:
    """MIL leaves the order of equal values open, so each run of them is sorted again by position."""
    axis %= x.rank
    size = x.shape[axis]
    if size == 1:
        return expr.full(x.shape, 0, "int32")
    keys, tie_breaks = x, expr.broadcast(expr.iota(size, x.rank - 1 - axis), x.shape)
    if x.is_float:
        keys, tie_breaks = (
            expr.select(functions.is_nan(x), math.inf, x),
            tie_breaks + functions.is_nan(x) * size,
        )
    # A key holds the number of its run and as many digits of the tie-break as int32 has room for.
    radix = min(expr.INT32[1] // size, 2 * size)
    if radix < 2:
        raise Unsupported(f"{integers.RANGE_REASON}, too few to sort {size} values stably")
    units = [1]
    while units[-1] * radix < 2 * size:
        units.append(units[-1] * radix)
    order = expr.argsort(keys, axis)
    keys = expr.gather_along_axis(keys, order, axis)
    for unit in reversed(units):
        digits = expr.gather_along_axis(tie_breaks, order, axis) // unit
        keys = _run_numbers(keys, axis) * radix + (
            digits if unit == units[-1] else digits - digits // radix * radix
        )
        again = expr.argsort(keys, axis)
        order, keys = (expr.gather_along_axis(y, again, axis) for y in (order, keys))
    return order


def _run_numbers(ordered: Var, axis: int) -> Var:
    size = ordered.shape[axis]
    changes = expr.take_range(ordered, axis, 1, size - 1).differs(expr.take_range(ordered, axis, 0, size - 1))
    return expr.pad(expr.cumsum(changes, axis), axis, 1, 0)


@lowers("Sort", "Partition")
def sort(node: Node, x: Var, axis: int, kth: int = 0) -> Var:
    return expr.gather_along_axis(x, argsort(node, x, axis), axis)


@lowers("SearchSorted")
def search_sorted(node: Node, table: Var, x: Var, right: bool) -> Var:
    """Bisection, a bit of the answer at a time."""
    size = table.size
    found = expr.full(x.shape, 0, "int32")
    for step in (1 << bit for bit in reversed(range(size.bit_length()))):
        tried = expr.minimum(found + step, size)
        entry = expr.gather(table, tried - 1, 0)
        found = expr.select(~_precedes(x, entry) if right else _precedes(entry, x), tried, found)
    return found


def _precedes(a: Var, b: Var) -> Var:
    return (a < b) | (functions.is_nan(b) & ~functions.is_nan(a)) if a.is_float else a < b
