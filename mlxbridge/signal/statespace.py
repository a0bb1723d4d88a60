"""Recursive filters in state-space forms that float32 can run.

SciPy's direct form loses a digit for every digit that two poles share. The functions here change its
basis, on NumPy arrays for a fixed filter and on MLX arrays for one that is being differentiated.
"""

from functools import reduce
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.signal.coefficients import Values, holds_complex, library

LARGEST = float(np.finfo(np.float32).max)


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
        return _orthogonal_form(factors[0, 0], factors[0, 1])
    sections = coupled_sections(factors)
    return in_series(sections), coupled_basis(sections)


def _orthogonal_form(b: Values, a: Values) -> tuple[System, Basis]:
    """A monic filter of any order, without its roots, in states whose first responses are orthonormal."""
    order = a.shape[0] - 1
    identity = constant(np.eye(order), a)
    companion = constant(np.eye(order, k=1), a) - a[1:, None] * identity[0]
    responses = Powers(companion).orbit(identity[0], max(64, 2 * order))
    # Any basis gives the same filter, so this one needs no gradient.
    forward, inverse = _triangular_factor(mx.stop_gradient(responses) if library(a) is mx else responses)
    system = System(forward @ companion @ inverse, forward @ (b[1:] - a[1:] * b[0]), inverse[0], b[0])
    return system, Basis(forward.T, inverse.T)


def _triangular_factor(columns: Values) -> tuple[Values, Values]:
    """R of a QR factorisation, and its inverse. MLX's own can be neither mapped nor converted."""
    xp, (height, width) = library(columns), columns.shape
    # An unstable mode would swamp the others.
    columns = columns / xp.maximum(abs(columns).max(axis=1, keepdims=True) * 1e-6, 1)
    work = xp.concatenate([columns, constant(np.eye(width), columns)])
    upper, rows, inverse = constant(np.triu(np.ones((width, width))), columns), [], []
    for k in range(width):
        unit = work[:, k] / xp.sqrt((abs(work[:height, k]) ** 2).sum())
        rows.append(upper[k] * (unit[:height].conj() @ work[:height]))
        inverse.append(unit[height:])
        work = work - unit[:, None] * rows[-1]
    return xp.stack(rows), xp.stack(inverse, axis=1)
