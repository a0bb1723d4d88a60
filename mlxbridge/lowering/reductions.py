"""Reductions and scans."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxbridge import scans
from mlxbridge.graph import Node
from mlxbridge.lowering import expr, functions, integers
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.pairs import partwise
from mlxbridge.lowering.table import lowers

_STEPS: dict[str, Callable[[Var, Var], Var]] = {
    "logaddexp": functions.log_add_exp,
    "max": expr.maximum,
    "min": expr.minimum,
    "prod": operator.mul,
}


@lowers("Reduce")
def reduce(node: Node, x: Var, kind: str, axes: Sequence[int]) -> Var:
    if kind in ("and", "or"):
        return expr.reduce("min" if kind == "and" else "max", expr.cast(x, "bool"), axes)
    return expr.reduce(kind, x, axes)


@lowers("Mean")
def mean(node: Node, x: Var, axes: Sequence[int], factor: float) -> Var:
    return expr.reshape(expr.reduce("mean", x, axes) * factor, node.output.shape)


@lowers("Softmax")
def softmax(node: Node, x: Var, precise: bool) -> Var:
    return expr.softmax(x, -1)


@lowers("LogSumExp")
def log_sum_exp(node: Node, x: Var) -> Var:
    return functions.log_sum_exp(x, -1)


@lowers("ArgReduce")
def arg_reduce(node: Node, x: Var, kind: str, axis: int) -> Var:
    """The first NaN, or else the first of equal values: MIL's own ops promise neither."""
    size = x.shape[axis]
    places = expr.iota(size, x.rank - 1 - axis)
    scores = expr.select(x.equals(expr.reduce(kind, x, [axis])), places, size - 1)
    if x.is_float:
        scores = expr.select(functions.is_nan(x), places - size, scores)
    first = expr.reduce("min", scores, [axis])
    return expr.bounded(expr.reshape(integers.from_start(first, size), node.output.shape), (0, size - 1))


@lowers("Scan")
def scan(node: Node, x: Var, kind: str, axis: int, reverse: bool, inclusive: bool) -> Var:
    x = x if x.is_float else expr.cast(x, "int32")
    # The range of a running product is that of the whole one; squaring it at each step would never end.
    bounds = expr.reduce("prod", x, [axis]).bounds if kind == "prod" else x.bounds
    if kind == "sum":
        y = expr.cumsum(x, axis, reverse)
    else:
        y = doubling_scan(lambda a, b: expr.bounded(_STEPS[kind](a, b), bounds), x, axis, reverse)
    return y if inclusive else shifted(y, _identity(kind, node.output.dtype), axis, reverse)


def doubling_scan(step: Callable[[Any, Any], Any], x: Any, axis: int, reverse: bool) -> Any:
    """An inclusive scan of real or complex values, in a number of steps logarithmic in the length."""
    return scans.scan(lambda earlier, later, _: step(earlier, later), x, _Axis(axis), reverse=reverse)


@dataclass(frozen=True)
class _Axis(scans.Layout):
    axis: int

    def length(self, items: Any) -> int:
        return items.shape[self.axis]

    def take(self, items: Any, places: range) -> Any:
        return partwise(expr.take_range, items, self.axis, places.start, len(places))

    def join(self, parts: Sequence[Any]) -> Any:
        return partwise(lambda *xs: expr.concat(xs, self.axis), *parts)

    def interleave(self, even: Any, odd: Any) -> Any:
        raise NotImplementedError("a doubling scan takes no pairs")


def shifted(x: Any, fill: Any, axis: int, reverse: bool) -> Any:
    """An inclusive scan as an exclusive one."""
    return partwise(expr.pad, x, axis, *((-1, 1) if reverse else (1, -1)), fill)


def _identity(kind: str, dtype: mx.Dtype) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == mx.bool_:
        return int(kind == "min")
    low, high = integers.limits(dtype) if mx.issubdtype(dtype, mx.integer) else (-math.inf, math.inf)
    return high if kind == "min" else low
