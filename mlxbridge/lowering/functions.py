"""Real functions that MIL lacks, or that Core ML gets wrong, in terms of ops that it gets right."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var, select

exp, log, sqrt, rsqrt, sin, cos, sinh, cosh, tanh = (
    partial(expr.apply, op) for op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "sinh", "cosh", "tanh")
)

# From here on, x * x + 1 rounds to x * x.
_HUGE = 8192.0
# M. Giles, "Approximating the erfinv function": polynomials for the centre and for the tails.
_ERFINV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04),
    *(-1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941),
)
_ERFINV_TAIL = (
    *(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03),
    *(-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682),
)


def is_nan(x: Var) -> Var:
    return x.differs(x)


def is_finite(x: Var) -> Var:
    return abs(x) < math.inf


def has_sign_bit(x: Var) -> Var:
    return (x < 0) | (1 / x < 0)


def sign(x: Var) -> Var:
    return expr.cast(x > 0, x.dtype) - expr.cast(x < 0, x.dtype)


def round_half_even(x: Var) -> Var:
    """MIL's `round` does not promise which way a tie goes."""
    nearest = expr.apply("round", x)
    return select(abs(x - nearest).equals(0.5), expr.apply("round", x * 0.5) * 2, nearest)


def log1p(x: Var) -> Var:
    return select(abs(x) < 0.5, _log1p_of_small(x), log(x + 1))


def _log1p_of_small(x: Var) -> Var:
    """The second term puts back what rounding 1 + x lost."""
    total = x + 1
    return log(total) + (x - (total - 1)) / total


def expm1(x: Var) -> Var:
    return tanh(x * 0.5) * (exp(x) + 1)


def log_add_exp(a: Var, b: Var) -> Var:
    """MIL's `softplus` gives zero above about 10.4 on the Neural Engine, so that is this too."""
    if b.scalar == 0:
        return expr.apply("relu", a) + _log1p_of_small(exp(-abs(a)))
    # The difference of equal infinities would be NaN.
    gap = select(a.equals(b), 0, abs(a - b))
    return expr.maximum(a, b) + _log1p_of_small(exp(-gap))


def log_sum_exp(x: Var, axis: int) -> Var:
    """MIL's own op does not subtract the maximum on the Neural Engine."""
    peak = expr.reduce("max", x, [axis])
    shift = select(is_finite(peak), peak, 0)
    return log(expr.reduce("sum", exp(x - shift), [axis])) + shift


def arcsinh(x: Var) -> Var:
    size = abs(x)
    moderate = log1p(size + size * size / (sqrt(size * size + 1) + 1))
    magnitude = select(size > _HUGE, log(size) + math.log(2), moderate)
    return select(x < 0, -magnitude, magnitude)


def arccosh(x: Var) -> Var:
    return select(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def arctan2(y: Var, x: Var) -> Var:
    rise, run = abs(y), abs(x)
    slope = select(rise.equals(run), expr.cast(rise > 0, x.dtype), rise / run)
    acute = expr.apply("atan", slope)
    angle = select(has_sign_bit(x), math.pi - acute, acute)
    return select(has_sign_bit(y), -angle, angle)


def hypot(x: Var, y: Var) -> Var:
    """Without squaring either, which could overflow."""
    large, small = expr.maximum(abs(x), abs(y)), expr.minimum(abs(x), abs(y))
    ratio = select(large.equals(small), 1, small / large)
    return large * sqrt(ratio * ratio + 1)


def erfinv(x: Var) -> Var:
    w = -log((1 - x) * (x + 1))
    ratio = select(w < 5, _polynomial(_ERFINV_CENTRE, w - 2.5), _polynomial(_ERFINV_TAIL, sqrt(w) - 3))
    return select(abs(x).equals(1), math.inf, ratio) * x


def _polynomial(coefficients: Sequence[float], x: Var) -> Var:
    return reduce(lambda total, c: total * x + c, coefficients[2:], x * coefficients[0] + coefficients[1])


def remainder(x: Var, y: Var) -> Var:
    """With the sign of `y`, and exact for quotients up to about 2^46."""
    rest = select(abs(x) < abs(y), x, _nearest_remainder(_nearest_remainder(x, y), y))
    return select(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _nearest_remainder(x: Var, y: Var) -> Var:
    """Dekker's product gives the rounding error of quotient * y, which would swamp the remainder."""
    quotient = expr.apply("round", x / y)
    product, q_high, y_high = quotient * y, leading_bits(quotient, 12), leading_bits(y, 12)
    q_low, y_low = quotient - q_high, y - y_high
    return x - product - (q_high * y_high - product + q_high * y_low + q_low * y_high + q_low * y_low)


def leading_bits(x: Var, bits: int) -> Var:
    """A float32 rounded to `bits` significant bits, by Veltkamp's splitting."""
    scaled = x * (2 ** (24 - bits) + 1)
    return select(is_finite(scaled), scaled - (scaled - x), x)
