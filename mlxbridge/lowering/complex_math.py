"""Primitives on complex values."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlxbridge.graph import Node
from mlxbridge.graph.primitives import MOVEMENT
from mlxbridge.lowering import expr
from mlxbridge.lowering import functions as real
from mlxbridge.lowering.arithmetic import SMALL_POWERS, natural_log, of_operands
from mlxbridge.lowering.arithmetic import as_type as real_as_type
from mlxbridge.lowering.expr import Var, select
from mlxbridge.lowering.integers import repeated_product
from mlxbridge.lowering.pairs import Complex, bilinear, partwise
from mlxbridge.lowering.reductions import doubling_scan, shifted
from mlxbridge.lowering.table import COMPLEX_RULES, RULES, Unsupported, lowers

lowers_complex = partial(lowers, table=COMPLEX_RULES)


@lowers_complex(*MOVEMENT, "Add", "Hadamard", "MaskedScatter", "Negative", "Round", "Select", "Subtract")
def part_by_part(node: Node, *operands: Any, **attrs: Any) -> Any:
    return partwise(RULES[node.op], node, *operands, **attrs)


@lowers_complex("Scatter", "ScatterAxis", "SliceUpdate")
def update(node: Node, *operands: Any, kind: str, **attrs: Any) -> Any:
    if kind not in ("set", "sum"):
        raise Unsupported(f"FORMAT has no complex {kind} at indices")
    return part_by_part(node, *operands, kind=kind, **attrs)


@lowers_complex("Convolution", "GatherMM", "Matmul")
def product(node: Node, a: Complex, b: Complex, *indices: Var, **attrs: Any) -> Complex:
    return bilinear(lambda x, y: RULES[node.op](node, x, y, *indices, **attrs), a, b)


@lowers_complex("AsType")
def as_type(node: Node, x: Any) -> Any:
    if isinstance(x, Var):
        return Complex.real(x)
    return x.re.differs(0) | x.im.differs(0) if node.output.dtype == mx.bool_ else real_as_type(node, x.re)


@lowers_complex("View")
def view(node: Node, x: Any) -> Any:
    source, target = node.inputs[0].dtype, node.output.dtype
    if source == target:
        return x
    if mx.float32 not in (source, target):
        raise Unsupported("FORMAT can read complex64 only as float32")
    shape = node.output.shape
    return expr.reshape(x.stacked(), shape) if target == mx.float32 else Complex.unstacked(x, shape)


def _magnitude(z: Complex) -> Var:
    return real.hypot(z.re, z.im)


def _divide(a: Complex, b: Complex) -> Complex:
    """Scaling the divisor first keeps its squared magnitude in range."""
    if b.im.scalar == 0:
        return Complex(a.re / b.re, a.im / b.re)
    scale = expr.maximum(abs(b.re), abs(b.im))
    unit = Complex(b.re / scale, b.im / scale)
    y, norm = a * unit.conjugate(), unit.re * unit.re + unit.im * unit.im
    return Complex(y.re / norm / scale, y.im / norm / scale)


def _exp(z: Complex) -> Complex:
    return Complex(real.cos(z.im), real.sin(z.im)) * real.exp(z.re)


def _log(z: Complex, base: str = "e") -> Complex:
    return Complex(real.log(_magnitude(z)), real.arctan2(z.im, z.re)) * (1 / natural_log(base))


def _log1p(z: Complex) -> Complex:
    far = _log(z + 1)
    near = real.log1p(z.re * (z.re + 2) + z.im * z.im) * 0.5
    return Complex(select(_magnitude(z) < 0.5, near, far.re), far.im)


def _sqrt(z: Complex, reciprocal: bool = False) -> Complex:
    """The larger part comes from a sum without cancellation, and the smaller from it."""
    large = real.sqrt(_magnitude(z) * 0.5 + abs(z.re) * 0.5)
    small = select(large.equals(0), 0, abs(z.im) / (large * 2))
    rise = select(z.re < 0, large, small)
    root = Complex(select(z.re < 0, small, large), select(real.has_sign_bit(z.im), -rise, rise))
    return _divide(Complex.constant(1, z.dtype), root) if reciprocal else root


def _power(base: Complex, exponent: Complex) -> Complex:
    if exponent.im.scalar == 0 and exponent.re.scalar in SMALL_POWERS:
        return repeated_product(base, int(exponent.re.scalar))
    at_zero = Complex.real(expr.cast(_magnitude(exponent).equals(0), base.dtype))
    return partwise(select, _magnitude(base).equals(0), at_zero, _exp(_log(base) * exponent))


def _sign(z: Complex) -> Complex:
    size = _magnitude(z)
    return _divide(z, Complex.real(select(size.equals(0), 1, size)))


def _sinh(z: Complex) -> Complex:
    return Complex(real.sinh(z.re) * real.cos(z.im), real.cosh(z.re) * real.sin(z.im))


def _cosh(z: Complex) -> Complex:
    return Complex(real.cosh(z.re) * real.cos(z.im), real.sinh(z.re) * real.sin(z.im))


def _tanh(z: Complex) -> Complex:
    """By the addition formula, since sinh and cosh overflow long before their ratio moves."""
    slope, cos, sin = real.tanh(z.re), real.cos(z.im), real.sin(z.im)
    return _divide(Complex(slope * cos, sin), Complex(cos, slope * sin))


def _arcsin(z: Complex) -> Complex:
    """Kahan's form, which is right on both sides of the branch cuts."""
    below, above = _sqrt(z * -1 + 1), _sqrt(z + 1)
    return Complex(real.arctan2(z.re, (below * above).re), real.arcsinh((below.conjugate() * above).im))


def _arctanh(z: Complex) -> Complex:
    return (_log1p(z) - _log1p(z * -1)) * 0.5


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """From f(z) to f(iz) / i, which swaps circular and hyperbolic functions."""
    return lambda z: _times_i(function(_times_i(z))) * -1


def _equal(a: Complex, b: Complex, equal_nan: bool = False) -> Var:
    same = a.re.equals(b.re) & a.im.equals(b.im)
    return same | (_is_nan(a) & _is_nan(b)) if equal_nan else same


def _is_nan(z: Complex) -> Var:
    return real.is_nan(z.re) | real.is_nan(z.im)


def _less(a: Complex, b: Complex) -> Var:
    return (a.re < b.re) | (a.re.equals(b.re) & (a.im < b.im))


def _maximum(a: Complex, b: Complex) -> Complex:
    return partwise(select, _less(b, a) | _is_nan(a), a, b)


def _minimum(a: Complex, b: Complex) -> Complex:
    return partwise(select, _less(a, b) | _is_nan(a), a, b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": lambda z: Complex.real(_magnitude(z)),
    "ArcCos": lambda z: _arcsin(z) * -1 + math.pi / 2,
    "ArcSin": _arcsin,
    "ArcSinh": _turned(_arcsin),
    "ArcTan": _turned(_arctanh),
    "ArcTanh": _arctanh,
    "Conjugate": Complex.conjugate,
    "Cos": lambda z: _cosh(_times_i(z)),
    "Cosh": _cosh,
    "Divide": _divide,
    "Equal": _equal,
    "Exp": _exp,
    "Greater": lambda a, b: _less(b, a),
    "GreaterEqual": lambda a, b: _less(b, a) | _equal(a, b),
    "Imag": lambda z: z.im,
    "Less": _less,
    "LessEqual": lambda a, b: _less(a, b) | _equal(a, b),
    "Log": _log,
    "Log1p": _log1p,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Multiply": operator.mul,
    "NotEqual": lambda a, b: ~_equal(a, b),
    "Power": _power,
    "Real": lambda z: z.re,
    "Sign": _sign,
    "Sin": _turned(_sinh),
    "Sinh": _sinh,
    "Sqrt": _sqrt,
    "Square": lambda z: z * z,
    "Tan": _turned(_tanh),
    "Tanh": _tanh,
}
COMPLEX_RULES.update({name: of_operands(function) for name, function in _FUNCTIONS.items()})

_STEPS: dict[str, Callable[[Complex, Complex], Complex]] = {
    "prod": operator.mul,
    "max": _maximum,
    "min": _minimum,
}


@lowers_complex("Reduce")
def reduce(node: Node, z: Complex, kind: str, axes: Sequence[int]) -> Any:
    if kind == "sum":
        return part_by_part(node, z, kind=kind, axes=axes)
    if kind not in _STEPS:
        return RULES["Reduce"](node, as_type(node, z), kind, axes)
    for axis in axes:
        z = partwise(expr.take_range, doubling_scan(_STEPS[kind], z, axis, True), axis, 0, 1)
    return z


@lowers_complex("Scan")
def scan(node: Node, z: Complex, kind: str, axis: int, reverse: bool, inclusive: bool) -> Complex:
    if kind == "sum":
        return part_by_part(node, z, **node.attrs)
    if kind not in _STEPS or not (inclusive or kind == "prod"):
        raise Unsupported(f"FORMAT has no complex running {kind}")
    y = doubling_scan(_STEPS[kind], z, axis, reverse)
    return y if inclusive else shifted(y, Complex.constant(1, z.dtype), axis, reverse)
