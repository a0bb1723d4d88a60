"""Recursive filters in state-space forms that float32 can run.

SciPy's direct form loses a digit for every digit that two poles share. The functions here change its
basis, on NumPy arrays for a fixed filter and on MLX arrays for one that is being differentiated.
"""

from functools import reduce
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.signal.coefficients import Values, holds_complex, library

LARGEST = 3e38  # near float32's limit, and still finite in a matrix unit's fewer bits


class System(NamedTuple):
    """state' = a @ state + b x, and y = c @ state + d x."""

    a: Values
    b: Values
    c: Values
    d: Values


class Basis(NamedTuple):
    """state = zi @ enter, and SciPy's zf = state @ leave."""

    enter: Values
    leave: Values


def constant_like(values: np.ndarray, like: Values) -> Values:
    return mx.array(values.astype(np.float32)).astype(like.dtype) if library(like) is mx else values


class Powers:
    """The powers of a square matrix, by repeated squaring."""

    def __init__(self, matrix: Values) -> None:
        self._squares = [matrix]

    def square(self, times: int) -> Values:
        while len(self._squares) <= times:
            self._squares.append(_product(self._squares[-1], self._squares[-1]))
        return self._squares[times]

    def __getitem__(self, exponent: int) -> Values:
        return reduce(_product, [self.square(k) for k in range(exponent.bit_length()) if exponent >> k & 1])

    def orbit(self, vector: Values, count: int, transposed: bool = False) -> Values:
        """The rows `vector @ matrix^k` for k below `count`."""
        rows = vector[None]
        for k in range((count - 1).bit_length()):
            later = _product(rows, self.square(k).T if transposed else self.square(k))
            rows = library(rows).concatenate([rows, later])
        return rows[:count]


def _product(left: Values, right: Values) -> Values:
    """An unstable filter's powers overflow, and infinity would turn silence into NaN."""
    product = left @ right
    if library(product) is mx or holds_complex(product):
        return product
    return product.clip(-LARGEST, LARGEST)


class Sheared(NamedTuple):
    """Sections in the states (z1, m2 z1 + z2), where z is SciPy's, with the state matrix [[m1, 1], [d, m2]].

    For complex poles m1 = m2, and up to a scaling of the states, which floating point ignores, the matrix is
    a rotation. For real ones d = 0 and m2 is the slower, so no rounding of the faster mode leaks into it.
    Either way the matrix's powers are as well-conditioned as can be.
    """

    side: Values  # the nearer of ±1 to the poles
    shift1: Values  # m1 − side
    shift2: Values  # m2 − side
    d: Values
    b1: Values
    b2: Values
    gain: Values


def sheared(*terms: Values) -> Sheared:
    """Of biquads `[..., 2, 3]`, given whole or as a rounded term and its residue."""
    xp = library(terms[0])
    first = terms[0]
    side = settled(xp.where((first[..., 1, 1] / first[..., 1, 0]).real > 0, -1.0, 1.0))

    def about_side(row: int) -> list[Values]:
        """A polynomial's value, slope and curvature. The subtractions that cancel are exact."""
        each = [[term[..., row, k] for k in range(3)] for term in terms]
        value = sum((c0 + side * c1) + c2 for c0, c1, c2 in each)
        slope = sum(2 * side * c0 + c1 for c0, c1, _ in each)
        return [part / first[..., 1, 0] for part in (value, slope, first[..., row, 0])]

    (b_value, b_slope, gain), (value, slope, _) = about_side(0), about_side(1)
    # Any basis gives the same filter, so its choice needs no gradient.
    shift = settled(_nearer_root(settled(value), settled(slope)))
    d = -(value + shift * (slope + shift))
    b2 = b_value + shift * (b_slope + shift * gain) + d * gain
    return Sheared(side, -slope - shift, shift, d, b_slope - slope * gain, b2, gain)


def _nearer_root(value: Values, slope: Values) -> Values:
    """The real root of t² + slope·t + value that is nearer to zero, or else the mean of the two."""
    xp = library(value)
    mean = -slope / 2
    if holds_complex(value):
        return mean
    spread = xp.sqrt(xp.maximum(mean * mean - value, 0))
    farther = mean + xp.where(mean < 0, -spread, spread)
    return xp.where(spread > 0, value / xp.where(spread > 0, farther, 1), mean)


def settled(values: Values) -> Values:
    return mx.stop_gradient(values) if isinstance(values, mx.array) else values


def coupled_sections(biquads: Values) -> Values:
    """Biquads `[count, 2, 3]` as rows (m1, m2, d, b1, b2, c1, c2, gain), as `Sheared` describes."""
    xp = library(biquads)
    form = sheared(biquads)
    diagonal = form.side + form.shift1, form.side + form.shift2
    output = xp.ones_like(form.d), xp.zeros_like(form.d)
    return xp.stack([*diagonal, form.d, form.b1, form.b2, *output, form.gain], axis=1)


def coupled_basis(sections: Values) -> Basis:
    """Each section's states are (z1, m2 z1 + z2)."""
    count = sections.shape[0]
    first, second = (constant_like(np.kron(np.eye(count), unit), sections) for unit in np.eye(2))
    shear = first.T @ (sections[:, 1:2] * second)
    identity = constant_like(np.eye(2 * count), sections)
    return Basis(identity + shear, identity - shear)


def in_series(sections: Values) -> System:
    """Coupled sections as one system."""
    xp = library(sections)
    count = sections.shape[0]
    units = constant_like(np.eye(2 * count + 1), sections)
    # Each signal is a row of weights, on the states and then on the input.
    signal, rows = units[-1], []
    for i in range(count):
        m1, m2, d, b1, b2, c1, c2, gain = (sections[i, k] for k in range(8))
        s1, s2 = units[2 * i], units[2 * i + 1]
        rows += [m1 * s1 + s2 + b1 * signal, d * s1 + m2 * s2 + b2 * signal]
        signal = c1 * s1 + c2 * s2 + gain * signal
    update = xp.stack(rows)
    return System(update[:, :-1], update[:, -1], signal[:-1], signal[-1])


def dense_form(factors: Values) -> tuple[System, Basis]:
    """One monic transfer function `[1, 2, taps]`, or biquads `[count, 2, 3]`, as a single system."""
    if factors.shape[2] != 3:
        # One axis at a time: under mx.vmap, the gradient of `factors[0, 0]` writes out of bounds.
        b, a = factors[0]
        # Even in float64, the direct form's high powers are lost to rounding until a first pass tames it.
        return orthonormalised(*orthonormalised(*_direct_form(b, a), strides=()))
    sections = coupled_sections(factors)
    form = in_series(sections), coupled_basis(sections)
    return form if len(factors) == 1 else orthonormalised(*form)


def _direct_form(b: Values, a: Values) -> tuple[System, Basis]:
    order = a.shape[0] - 1
    identity = constant_like(np.eye(order), a)
    companion = constant_like(np.eye(order, k=1), a) - a[1:, None] * identity[0]
    return System(companion, b[1:] - a[1:] * b[0], identity[0], b[0]), Basis(identity, identity)


def orthonormalised(
    system: System, basis: Basis, strides: tuple[int, ...] = (32, 1024)
) -> tuple[System, Basis]:
    """The same filter in states whose responses are about orthonormal, so that no two of them cancel."""
    a, b, c, d = system
    # Any basis gives the same filter, so this one needs no gradient.
    forward, inverse = _triangular_factor(_responses(settled(a), settled(c), strides))
    changed = System(forward @ a @ inverse, forward @ b, c @ inverse, d)
    return changed, Basis(basis.enter @ forward.T, inverse.T @ basis.leave)


def _responses(a: Values, c: Values, strides: tuple[int, ...]) -> Values:
    """Each state's response as a column, sampled ever more thinly and weighted to make up for it."""
    # An unstable mode would swamp the others.
    powers = Powers(a / _growth(a))
    xp = library(a)
    count = max(64, 2 * len(c))
    later = [Powers(powers[stride]).orbit(c, count)[2:] * stride**0.5 for stride in strides]
    rows = xp.concatenate([powers.orbit(c, count), *later])
    # A state that a zero hides has no response of its own.
    return xp.concatenate([rows, constant_like(np.eye(len(c)), a) * (1e-9 * abs(rows).max(axis=0) + 1e-18)])


def _growth(matrix: Values) -> Values:
    """The spectral radius, or one if that is more, from the size of a high power."""
    xp = library(matrix)
    logarithm = 0
    for k in range(21):
        size = abs(matrix).max() + 1e-30
        matrix = (matrix / size) @ (matrix / size)
        logarithm = logarithm + xp.log(size) / 2**k
    return xp.exp(xp.maximum(logarithm, 0))


def _triangular_factor(columns: Values) -> tuple[Values, Values]:
    """R of a QR factorisation, and its inverse. MLX's own can be neither mapped nor converted."""
    xp = library(columns)
    (height, width) = columns.shape
    work = xp.concatenate([columns, constant_like(np.eye(width), columns)])
    upper = constant_like(np.triu(np.ones((width, width))), columns)
    rows, inverse = [], []
    for k in range(width):
        unit = work[:, k] / xp.sqrt((abs(work[:height, k]) ** 2).sum())
        rows.append(upper[k] * (unit[:height].conj() @ work[:height]))
        inverse.append(unit[height:])
        work = work - unit[:, None] * rows[-1]
    return xp.stack(rows), xp.stack(inverse, axis=1)
