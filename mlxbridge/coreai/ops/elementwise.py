"""Elementwise ops."""

from collections.abc import Iterator

from mlxbridge.coreai.ops.table import (
    OPS,
    Value,
    add,
    ai,
    divide,
    equal,
    fenced,
    greater,
    mul,
    number,
    sub,
    where,
    writes,
)
from mlxbridge.lowering.expr import Var
from mlxbridge.weights.blobs import NUMPY_TYPES


def _floor(result: Var, x: Value) -> Value:
    """Core AI's own way, a floor division by one, turns infinities into NaN."""
    nearest = ai.round_(x)
    return sub(nearest, ai.cast(greater(nearest, x), NUMPY_TYPES[result.dtype]))


def _ceil(result: Var, x: Value) -> Value:
    minus_one = number(-1, result)
    return mul(_floor(result, mul(x, minus_one)), minus_one)


def _at_least(x: Value, y: Value) -> Value:
    """The opposite of `y > x` would hold for NaN."""
    return ai.broadcasting_or(greater(x, y), equal(x, y))


_SAME_NAME = "acos asin atan atanh cos cosh erf exp log relu rsqrt sigmoid sin sinh sqrt tan tanh"
_UNARY = {
    **{name: getattr(ai, name) for name in _SAME_NAME.split()},
    "abs": ai.abs_,
    "identity": lambda x: x,
    "logical_not": ai.not_,
    "round": ai.round_,
}
_BINARY = {
    "add": add,
    "equal": equal,
    "greater": greater,
    "greater_equal": _at_least,
    "less": lambda x, y: greater(y, x),
    "less_equal": lambda x, y: _at_least(y, x),
    "logical_and": ai.broadcasting_and,
    "logical_or": ai.broadcasting_or,
    "logical_xor": ai.broadcasting_xor,
    "maximum": ai.broadcasting_maximum,
    "minimum": ai.broadcasting_minimum,
    "mul": mul,
    "not_equal": ai.broadcasting_not_equal,
    "pow": ai.broadcasting_pow,
    "real_div": divide,
    "sub": sub,
}
OPS.update(dict.fromkeys(_UNARY, lambda result, x, epsilon=0: _UNARY[result.op](x)))
OPS.update(
    ceil=_ceil,
    exp2=lambda result, x: ai.broadcasting_pow(number(2, result), x),
    floor=_floor,
    gelu=lambda result, x, mode: ai.gelu(x),
    select=lambda result, cond, a, b: where(cond, a, b),
)


_ARITHMETIC = ("add", "sub", "mul", "real_div")
_SUMS = ("add", "sub")
_VIEWS = ("cast", "identity", "reshape", "tile", "transpose")


@writes(*_BINARY)
def _binary(result: Var, x: Value, y: Value) -> Value:
    return _BINARY[result.op](*_operands(result, x, y))


def _operands(result: Var, *values: Value) -> Iterator[Value]:
    """Those of a broadcasting op, out of reach of two of the compiler's rewrites."""
    for operand, value in zip(result.operands(), values, strict=True):
        # It joins the constants of two steps in a row. That would make x of (x + 1) - 1, on which `log1p`
        # depends, and zero of two small factors in float16.
        if result.is_float and _joins(operand, result):
            value = fenced(value)
        # Where two sizes vary, it moves an operand's reshape to the result, and keeps the operand's shape.
        # A reshape passes through any elementwise op, but not through this reversal of one element.
        if result.shape.count(None) > 1 and operand.shape != result.shape and 1 in operand.shape:
            value = value if operand.is_constant else ai.reverse(value, [operand.shape.index(1)])
        yield value


def _joins(earlier: Var, later: Var) -> bool:
    while earlier.op in _VIEWS:
        earlier = earlier.x
    are_steps = all(
        step.op in _ARITHMETIC and any(x.unrepeated.is_constant for x in step.operands())
        for step in (earlier, later)
    )
    return are_steps and (earlier.op in _SUMS) == (later.op in _SUMS)


@writes("cast")
def _cast(result: Var, x: Value, dtype: str) -> Value:
    """The compiler merges a cast to an integer with the casts around it, and loses the rounding."""
    if result.x.is_float and dtype == "int32":
        x = sub(x, ai.broadcasting_modulo(x, number(1, result.x)))
    return ai.cast(x, NUMPY_TYPES[dtype])


@writes("floor_div")
def _floor_div(result: Var, x: Value, y: Value) -> Value:
    """The runtime crashes on a divisor of 0, and on -2³¹ over -1. For both, the product is MLX's result."""
    _, divisor = result.operands()
    x, y = _operands(result, x, y)
    if divisor.is_constant and (divisor.bounds[0] > 0 or divisor.bounds[1] < -1):
        return ai.broadcasting_floor_divide(x, y)
    is_fatal = ai.broadcasting_or(equal(y, 0), equal(y, -1))
    return where(is_fatal, mul(x, y), ai.broadcasting_floor_divide(x, where(is_fatal, 1, y)))
