"""Fourier transforms of any length, from products with small tables that are computed in float64."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.pairs import Complex, bilinear, partwise
from mlxbridge.lowering.table import COMPLEX_RULES, lowers

# The longest transform that is one matrix.
_DIRECT = 512


@lowers("FFT", table=COMPLEX_RULES)
def fft(node: Node, x: Any, axes: Sequence[int], inverse: bool, real: bool) -> Any:
    # The last axis is the one that a real transform halves: first on the way in, last on the way out.
    for axis in axes if inverse else reversed(axes):
        x = partwise(expr.move_axis, x, axis, -1)
        if not real or axis != axes[-1]:
            x = _transform(x, inverse)
        else:
            x = _to_real(x, node.output.shape[axis]) if inverse else _from_real(x)
        x = partwise(expr.move_axis, x, -1, axis)
    return x


def _roots(rows: int, columns: int, n: int, inverse: bool) -> np.ndarray:
    """exp(∓2πi·row·column / n), with the product reduced first, and with exact zeros."""
    circle = np.round(np.exp((2j if inverse else -2j) * np.pi * np.arange(n) / n), 15)
    return circle[np.outer(np.arange(rows), np.arange(columns)) % n]


def _times(z: Complex, matrix: np.ndarray) -> Complex:
    return bilinear(expr.linear, z, Complex.constant(matrix, z.dtype))


def _transform(z: Complex, inverse: bool) -> Complex:
    """Along the last axis. Each step of an inverse divides by its own length, to stay in float16's range."""
    n = z.shape[-1]
    if n <= _DIRECT:
        return _times(z, _roots(n, n, n, inverse) / (n if inverse else 1))
    factors = [size for size in range(2, _DIRECT + 1) if n % size == 0]
    if not factors:
        return _bluestein(z, inverse)
    first = min(factors, key=lambda size: abs(math.log(size * size / n)))
    # Cooley and Tukey: down the columns of a [first, n / first] grid, twiddle, then along its rows.
    grid = _swapped(partwise(expr.reshape, z, (-1, first, n // first)))
    grid = _transform(grid, inverse) * Complex.constant(_roots(n // first, first, n, inverse), z.dtype)
    return partwise(expr.reshape, _swapped(_transform(_swapped(grid), inverse)), z.shape)


def _swapped(z: Complex) -> Complex:
    return partwise(expr.move_axis, z, -1, -2)


def _bluestein(z: Complex, inverse: bool) -> Complex:
    """A length with no small factor, as a circular convolution with a chirp."""
    n = z.shape[-1]
    size = 1 << (2 * n - 2).bit_length()
    chirp = np.exp((1j if inverse else -1j) * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    # The kernel's spectrum is about √n in size. Taking that out until the end keeps the product in range.
    spectrum = Complex.constant(np.fft.fft(kernel) / math.sqrt(n), z.dtype)
    y = partwise(expr.pad, z * Complex.constant(chirp, z.dtype), -1, 0, size - n)
    y = partwise(expr.take_range, _transform(_transform(y, False) * spectrum, True), -1, 0, n)
    return y * Complex.constant(chirp * n ** (-0.5 if inverse else 0.5), z.dtype)


def _from_real(x: Var) -> Complex:
    n = x.shape[-1]
    if n <= _DIRECT:
        return _times(Complex.real(x), _roots(n // 2 + 1, n, n, False))
    return partwise(expr.take_range, _transform(Complex.real(x), False), -1, 0, n // 2 + 1)


def _to_real(z: Complex, n: int) -> Var:
    """Each bin stands for its mirror image too, except the first and, at an even length, the last."""
    bins = z.shape[-1]
    counts = np.where(2 * np.arange(bins) % n, 2, 1)
    if n <= _DIRECT:
        return _times(z, _roots(n, bins, n, True) * counts / n).re
    return _transform(partwise(expr.pad, z * expr.constant(counts, z.dtype), -1, 0, n - bins), True).re
