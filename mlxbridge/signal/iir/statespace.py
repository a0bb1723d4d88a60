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


def constant(values: np.ndarray, like: Values) -> Values:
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
    return (
        product.clip(-LARGEST, LARGEST) if library(product) is np and not holds_complex(product) else product
    )


def coupled_sections(biquads: Values) -> Values:
    """Monic biquads `[count, 2, 3]` as rows (m, d, b1, b2, c1, c2, gain), with state matrix [[m, 1], [d, m]].

    The poles are m ± √d. Up to a scaling of the states, which floating point ignores, the matrix is a
    rotation or is symmetric, so its powers are as well-conditioned as can be, wherever the poles lie.
    """
    xp = library(biquads)
    (n0, n1, n2), (a1, a2) = (biquads[:, 0, k] for k in range(3)), (biquads[:, 1, k] for k in (1, 2))
    m = -a1 / 2
    # Expanding about the nearer of ±1 makes the subtractions that cancel exact.
    side = xp.where(m.real < 0, -1.0, 1.0) * (abs(m) > 0.5)
    shift = m - side
    d = shift * shift - ((side * side + side * a1) + a2)
    value, slope = (side * side * n0 + side * n1) + n2, 2 * side * n0 + n1
    b1, b2 = slope + 2 * shift * n0, value + shift * slope + (shift * shift + d) * n0
    return xp.stack([m, d, b1, b2, xp.ones_like(m), xp.zeros_like(m), n0], axis=1)


def coupled_basis(sections: Values) -> Basis:
    """Each section's states are (z1, m z1 + z2)."""
    count = sections.shape[0]
    first, second = (constant(np.kron(np.eye(count), unit), sections) for unit in np.eye(2))
    shear, identity = first.T @ (sections[:, :1] * second), constant(np.eye(2 * count), sections)
    return Basis(identity + shear, identity - shear)


def in_series(sections: Values) -> System:
    """Coupled sections as one system."""
    xp, count = library(sections), sections.shape[0]
    units = constant(np.eye(2 * count + 1), sections)
    # Each signal is a row of weights, on the states and then on the input.
    signal, rows = units[-1], []
    for i in range(count):
        m, d, b1, b2, c1, c2, gain = (sections[i, k] for k in range(7))
        s1, s2 = units[2 * i], units[2 * i + 1]
        rows += [m * s1 + s2 + b1 * signal, d * s1 + m * s2 + b2 * signal]
        signal = c1 * s1 + c2 * s2 + gain * signal
    update = xp.stack(rows)
    return System(update[:, :-1], update[:, -1], signal[:-1], signal[-1])


def dense_form(factors: Values) -> tuple[System, Basis]:
    """One monic transfer function `[1, 2, taps]`, or biquads `[count, 2, 3]`, as a single system."""
    if factors.shape[2] != 3:
        # Even in float64, the direct form's high powers are lost to rounding until a first pass tames it.
        return orthonormalised(*orthonormalised(*_direct_form(factors[0, 0], factors[0, 1]), strides=()))
    sections = coupled_sections(factors)
    form = in_series(sections), coupled_basis(sections)
    return form if len(factors) == 1 else orthonormalised(*form)


def _direct_form(b: Values, a: Values) -> tuple[System, Basis]:
    order = a.shape[0] - 1
    identity = constant(np.eye(order), a)
    companion = constant(np.eye(order, k=1), a) - a[1:, None] * identity[0]
    return System(companion, b[1:] - a[1:] * b[0], identity[0], b[0]), Basis(identity, identity)


def orthonormalised(
    system: System, basis: Basis, strides: tuple[int, ...] = (32, 1024)
) -> tuple[System, Basis]:
    """The same filter in states whose responses are about orthonormal, so that no two of them cancel."""
    a, b, c, d = system
    # Any basis gives the same filter, so this one needs no gradient.
    settled = mx.stop_gradient if library(a) is mx else np.asarray
    forward, inverse = _triangular_factor(_responses(settled(a), settled(c), strides))
    changed = System(forward @ a @ inverse, forward @ b, c @ inverse, d)
    return changed, Basis(basis.enter @ forward.T, inverse.T @ basis.leave)


def _responses(a: Values, c: Values, strides: tuple[int, ...]) -> Values:
    """Each state's response as a column, sampled ever more thinly and weighted to make up for it."""
    # An unstable mode would swamp the others.
    xp, powers, count = library(a), Powers(a / _growth(a)), max(64, 2 * len(c))
    later = [Powers(powers[stride]).orbit(c, count)[2:] * stride**0.5 for stride in strides]
    rows = xp.concatenate([powers.orbit(c, count), *later])
    # A state that a zero hides has no response of its own.
    return xp.concatenate([rows, constant(np.eye(len(c)), a) * (1e-9 * abs(rows).max(axis=0) + 1e-18)])


def _growth(matrix: Values) -> Values:
    """The spectral radius, or one if that is more, from the size of a high power."""
    xp, logarithm = library(matrix), 0
    for k in range(21):
        size = abs(matrix).max() + 1e-30
        matrix, logarithm = (matrix / size) @ (matrix / size), logarithm + xp.log(size) / 2**k
    return xp.exp(xp.maximum(logarithm, 0))


def _triangular_factor(columns: Values) -> tuple[Values, Values]:
    """R of a QR factorisation, and its inverse. MLX's own can be neither mapped nor converted."""
    xp, (height, width) = library(columns), columns.shape
    work = xp.concatenate([columns, constant(np.eye(width), columns)])
    upper, rows, inverse = constant(np.triu(np.ones((width, width))), columns), [], []
    for k in range(width):
        unit = work[:, k] / xp.sqrt((abs(work[:height, k]) ** 2).sum())
        rows.append(upper[k] * (unit[:height].conj() @ work[:height]))
        inverse.append(unit[height:])
        work = work - unit[:, None] * rows[-1]
    return xp.stack(rows), xp.stack(inverse, axis=1)
