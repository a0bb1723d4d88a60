"""Elementwise primitives on real numbers and booleans."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import dtype_name
from mlxbridge.graph import Node
from mlxbridge.lowering import expr, functions, integers
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.table import RULES, Rule, Unsupported, lowers

_SAME_IN_MIL = {
    "Abs": "abs",
    "Add": "add",
    "ArcCos": "acos",
    "ArcSin": "asin",
    "ArcTan": "atan",
    "ArcTanh": "atanh",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Gelu": "gelu",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "LogicalAnd": "logical_and",
    "LogicalNot": "logical_not",
    "LogicalOr": "logical_or",
    "Minimum": "minimum",
    "Multiply": "mul",
    "NotEqual": "not_equal",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "Sinh": "sinh",
    "Subtract": "sub",
    "Tan": "tan",
    "Tanh": "tanh",
}
_COMPOSED: dict[str, Callable[..., Var]] = {
    "ArcCosh": functions.arccosh,
    "ArcSinh": functions.arcsinh,
    "ArcTan2": functions.arctan2,
    "Ceil": lambda x: expr.apply("ceil", x) if x.is_float else x,
    "ErfInv": functions.erfinv,
    "Expm1": functions.expm1,
    "Floor": lambda x: expr.apply("floor", x) if x.is_float else x,
    "Log1p": functions.log1p,
    "LogAddExp": functions.log_add_exp,
    "Negative": operator.neg,
    "Round": lambda x: functions.round_half_even(x) if x.is_float else x,
    "Select": expr.select,
    "Sign": functions.sign,
    "Square": lambda x: x * x,
}
# These powers are products, which are exact and are defined for negative bases on every device.
SMALL_POWERS = range(1, 9)


def of_operands(function: Callable[..., Any]) -> Rule:
    """The rule for a primitive that has no use for its node."""
    return lambda node, *operands, **attrs: function(*operands, **attrs)


RULES.update({name: of_operands(partial(expr.apply, op)) for name, op in _SAME_IN_MIL.items()})
RULES.update({name: of_operands(function) for name, function in _COMPOSED.items()})


@lowers("AsType")
def as_type(node: Node, x: Var) -> Var:
    """Every result is cast to its node's dtype, so this only adds what that cast leaves out."""
    source, target = node.inputs[0].dtype, node.output.dtype
    if x.is_float and target in integers.WIDE and source != mx.float16:
        raise Unsupported(f"{integers.RANGE_REASON}: a float can be any {dtype_name(target)}")
    if x.dtype == "fp32" and target == mx.float16:
        return expr.cast(x, "fp16")
    if x.dtype == "fp32" and target == mx.bfloat16:
        return functions.leading_bits(x, 8)
    if x.dtype == "int32" and target in (mx.float16, mx.bfloat16) and max(map(abs, x.bounds)) > 256:
        return as_type(node, expr.cast(x, "fp32"))
    return x


@lowers("Equal")
def equal(node: Node, a: Var, b: Var, equal_nan: bool) -> Var:
    return a.equals(b) | (functions.is_nan(a) & functions.is_nan(b)) if equal_nan else a.equals(b)


@lowers("Maximum")
def maximum(node: Node, a: Var, b: Var) -> Var:
    if a.is_float and 0 in (a.scalar, b.scalar):
        return expr.apply("relu", a if b.scalar == 0 else b)
    return expr.maximum(a, b)


@lowers("Log")
def log(node: Node, x: Var, base: str) -> Var:
    return functions.log(x) / natural_log(base)


def natural_log(base: str) -> float:
    return 1 if base == "e" else math.log(int(base))


@lowers("Sqrt")
def sqrt(node: Node, x: Var, reciprocal: bool) -> Var:
    return functions.rsqrt(x) if reciprocal else functions.sqrt(x)


@lowers("Divide")
def divide(node: Node, x: Var, y: Var) -> Var:
    if not x.is_float:
        raise Unsupported("FORMAT has no division of integers that rounds towards zero")
    return x / y


@lowers("FloorDivide")
def floor_divide(node: Node, x: Var, y: Var) -> Var:
    return expr.apply("floor", x / y) if x.is_float else x // y


@lowers("Remainder")
def remainder(node: Node, x: Var, y: Var) -> Var:
    return functions.remainder(x, y) if x.is_float else integers.remainder(x, y)


@lowers("DivMod")
def div_mod(node: Node, x: Var, y: Var) -> list[Var]:
    return [floor_divide(node, x, y), remainder(node, x, y)]


@lowers("Power")
def power(node: Node, base: Var, exponent: Var) -> Var:
    if not base.is_float:
        return integers.power(base, exponent)
    if base.is_all(2):
        # Core ML's `pow` with a constant base of two squares the exponent.
        return expr.apply("exp2", exponent)
    if exponent.scalar in SMALL_POWERS:
        return integers.repeated_product(base, int(exponent.scalar))
    return expr.apply("pow", base, exponent)
