"""Integers of every width, carried in Core ML's int32.

Narrower types wrap explicitly. Wider ones run in Core ML only where their bounds prove that they fit.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import dtype_name
from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import INT32, Bounds, Var
from mlxbridge.lowering.table import Unsupported, lowers

WIDE = (mx.uint32, mx.int64, mx.uint64)
# What an input of those types is limited to when arithmetic on it needs room, as `ids + 1` does.
WITH_HEADROOM = (-(2**24), 2**24)
RANGE_REASON = "FORMAT's integers are int32"


def limits(dtype: mx.Dtype) -> Bounds:
    info = np.iinfo(dtype_name(dtype))
    return info.min, info.max


def carried(dtype: mx.Dtype) -> Bounds:
    """The values of `dtype` that int32 holds."""
    return overlap(limits(dtype), INT32)


def overlap(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def require_fit(bounds: Bounds, dtype: mx.Dtype) -> None:
    if not within(bounds, carried(dtype)):
        raise Unsupported(
            f"{RANGE_REASON}, which these {dtype_name(dtype)} values may not fit; cast them to int32"
        )


def wrapped(x: Var, dtype: mx.Dtype) -> Var:
    """An exact result, as `dtype` holds it."""
    if dtype in WIDE:
        require_fit(x.bounds, dtype)
    low, high = limits(dtype)
    if within(x.bounds, (low, high)):
        return x
    if dtype != mx.int32:
        modulus = high - low + 1
        x = _low_bits(x, modulus)
        x = x - x // (high + 1) * modulus if low else x
    return expr.bounded(x, (low, high))


def _low_bits(x: Var, modulus: int) -> Var:
    return expr.bounded(x - x // modulus * modulus, (0, modulus - 1))


def from_start(indices: Var, size: int) -> Var:
    """MLX counts a negative index from the end. To Core ML it is out of bounds."""
    return indices if indices.bounds[0] >= 0 else indices + (indices < 0) * size


def remainder(x: Var, y: Var) -> Var:
    """With the sign of `y`. MIL's `mod` does not say which sign it gives."""
    x, y = expr.cast(x, "int32"), expr.cast(y, "int32")
    return expr.bounded(x - x // y * y, (min(y.bounds[0] + 1, 0), max(y.bounds[1] - 1, 0)))


def repeated_product(x: Any, count: int) -> Any:
    """`x` to a positive power, by squaring."""
    if count == 1:
        return x
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def power(base: Var, exponent: Var) -> Var:
    """As in MLX, a negative exponent gives zero."""
    base, exponent = expr.cast(base, "int32"), expr.cast(exponent, "int32")
    peak = max(-base.bounds[0], base.bounds[1], 1) ** min(max(exponent.bounds[1], 0), 32)
    bounds = (-peak if base.bounds[0] < 0 else 0), peak
    result = expr.cast(exponent >= 0, "int32")
    for bit in range(max(exponent.bounds[1], 0).bit_length()):
        factor = expr.select(_low_bits(exponent // 2**bit, 2) > 0, base, 1)
        # Cutting the bounds short keeps them from growing with every squaring.
        result, base = expr.bounded(result * factor, bounds), expr.bounded(base * base, bounds)
    return result


@lowers("BitwiseBinary")
def bitwise(node: Node, a: Var, b: Var, kind: str) -> Var:
    if kind.endswith("shift"):
        return _shift(expr.cast(a, "int32"), expr.cast(b, "int32"), kind, node.output.dtype)
    if a.dtype == "bool":
        return expr.apply(f"logical_{kind}", a, b)
    a, b = (b, a) if b.scalar is None else (a, b)
    mask = b.scalar
    if kind == "xor" and mask == -1:
        return -1 - a
    if kind == "and" and mask is not None and 0 <= mask < INT32[1] and not mask & (mask + 1):
        return _low_bits(a, mask + 1)
    return _bit_by_bit(a, b, kind)


def _shift(x: Var, count: Var, kind: str, dtype: mx.Dtype) -> Var:
    """A count outside the type's width is undefined in MLX. 2^31 is not an int32, so there are two steps."""
    width = max(8 * dtype.size, 32)
    if kind == "left_shift" and dtype in WIDE and count.bounds[1] > 30:
        require_fit((0, 2**width), dtype)
    powers = 2 ** np.minimum(np.arange(width), 30), 2 ** (np.arange(width) > 30)
    for table in powers[: 1 + (count.bounds[1] > 30)]:
        if count.scalar is None:
            factor = expr.gather(
                expr.constant(table, "int32"), expr.minimum(expr.maximum(count, 0), width - 1), 0
            )
            factor = expr.bounded(factor, (1, int(table[min(max(count.bounds[1], 0), width - 1)])))
        else:
            factor = expr.constant(table[count.scalar % width], "int32")
        x = x * factor if kind == "left_shift" else x // factor
    return x


def _bit_by_bit(a: Var, b: Var, kind: str) -> Var:
    """Spread the bits along a new axis, combine them as booleans, and add them up with the sign."""
    combine = f"logical_{kind}"
    width = max(max(-x.bounds[0] - 1, x.bounds[1], 1).bit_length() for x in (a, b))
    places = expr.constant(2 ** np.arange(width), "int32")
    bits = (_low_bits(expr.reshape(x, (*x.shape, 1)) // places, 2) > 0 for x in (a, b))
    total = expr.reduce("sum", places * expr.apply(combine, *bits), [-1])
    total = expr.bounded(expr.reshape(total, total.shape[:-1]), (0, 2**width - 1))
    signed = [x.bounds[0] < 0 for x in (a, b)]
    if not (all(signed) if kind == "and" else any(signed)):
        return total
    return total + expr.apply(combine, a < 0, b < 0) * -(2**width)
