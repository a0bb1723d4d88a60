"""Smoothing and differentiating by local polynomials."""

from __future__ import annotations

from math import isfinite
from operator import index
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.msl import Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import extend
from mlxbridge.signal.fir.convolution import oaconvolve
from mlxbridge.signal.fir.sliding import MOST_TAPS, slide
from mlxbridge.signal.rows import is_complex, signal_rows

_MODES = {"mirror": "reflect", "constant": "constant", "nearest": "edge", "wrap": "wrap"}
_MAX_WINDOW, _MAX_ORDER = 1 << 18, 32


class _Fit(NamedTuple):
    length: int
    order: int
    deriv: int
    delta: float


@entry_point("x", "cval")
def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: Literal["interp", "mirror", "constant", "nearest", "wrap"] = "interp",
    cval: float | mx.array = 0.0,
) -> mx.array:
    """The Savitzky-Golay filter: at each sample, the polynomial that best fits the window around it.

    Unlike `scipy.signal.savgol_filter`, it computes in float32 and takes complex signals too.

    Args:
        x: The signal.
        window_length: Samples in a window, at most 2^18.
        polyorder: The polynomial's degree, less than `window_length` and at most 32.
        deriv: Which derivative of it to give.
        delta: The spacing of the samples, for a derivative.
        axis: The axis of time.
        mode: How the signal is continued past its ends. With "interp" it is not: the polynomials of the
            first and the last window give the samples there.
        cval: The value past the ends, in mode "constant".

    Returns:
        An array in the shape and dtype of `x`.

    >>> signal.savgol_filter([0, 1, 4, 9, 16], 3, 2, deriv=1).round().abs().tolist()
    [0.0, 2.0, 4.0, 6.0, 8.0]
    """
    if mode not in ("interp", *_MODES):
        raise ValueError("mode must be 'mirror', 'constant', 'nearest' 'wrap' or 'interp'.")
    length = at_most(index(window_length), "window_length", _MAX_WINDOW)
    if not 0 <= at_most(index(polyorder), "polyorder", _MAX_ORDER) < length:
        raise ValueError("polyorder must be less than window_length, and not negative.")
    if index(deriv) < 0 or (deriv and not (delta and isfinite(delta))):
        raise ValueError(f"deriv must not be negative, nor delta zero; got {deriv} and {delta}")
    rows, restore = signal_rows(x, axis)
    if mode == "interp" and length > rows.shape[1]:
        raise ValueError("If mode is 'interp', window_length must be less than or equal to the size of x.")
    if rows.size == 0:
        return restore(rows)
    fit = _Fit(length, polyorder, min(deriv, polyorder + 1), float(delta))
    if mode != "interp":
        extended = extend(rows, (length - 1) // 2, length // 2, _MODES[mode], cval)
        return restore(oaconvolve(extended, _tables(fit)[0], "valid", axes=1))
    has_kernel = not is_complex(rows) and 1 < length <= MOST_TAPS
    return restore((_OP if has_kernel else _portable)(rows, fit=fit)[0])


@cached
def _tables(fit: _Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The taps; the orthonormal polynomials on a window; and their derivatives there."""
    from numpy.polynomial import legendre

    length, order, deriv, delta = fit
    scale = max(length - 1, 1) / 2
    places = np.arange(length) / scale - 1
    basis, triangle = np.linalg.qr(legendre.legvander(places, order))
    derivatives = legendre.legder(np.linalg.inv(triangle), deriv, scl=1 / (scale * delta) if deriv else 1)
    taps = (basis @ legendre.legval(0, derivatives))[None, ::-1]
    return taps, basis.T, legendre.legval(places, derivatives)


@cached
def _polynomials(fit: _Fit) -> Arrays:
    """The polynomials, and their derivatives on a window's two halves."""
    (_, basis, values), half = _tables(fit), fit.length // 2
    return tuple(
        as_float(table, "delta") for table in (basis, values[:, :half], values[:, fit.length - half :])
    )


def _portable(x: mx.array, *, fit: _Fit) -> Arrays:
    basis, first_values, last_values = _polynomials(fit)
    ends = mx.stack([x[:, : fit.length], x[:, -fit.length :]], axis=1)
    # Sums of products, since a GPU's matrix units would round an offset that has to cancel.
    polynomials = long_sum(ends[:, :, None] * basis)[..., None]
    first = (polynomials[:, 0] * first_values).sum(axis=1)
    last = (polynomials[:, 1] * last_values).sum(axis=1)
    middle = oaconvolve(x, _tables(fit)[0], "valid", axes=1)[:, 1 - fit.length % 2 :]
    return (mx.concatenate([first, middle, last], axis=1),)


@cached
def _taps_and_edges(fit: _Fit, samples: int, transposed: bool) -> Arrays:
    """As `slide` takes them. The edges are corners of the matrix that a row of `samples` is multiplied by."""
    (taps,), basis, values = _tables(fit)
    length, half = fit.length, fit.length // 2
    matrix, near_end = np.zeros((samples, samples)), basis.T @ values
    for i in range(half, samples - half):
        matrix[i + half + 1 - length : i + half + 1, i] = taps[::-1]
    matrix[:length, :half], matrix[-length:, -half:] = near_end[:, :half], near_end[:, -half:]
    reach, edge = (2 * length, length) if transposed else (length, half)
    matrix, taps = (matrix.T, taps) if transposed else (matrix, taps[::-1])
    edges = np.stack([matrix[:reach, :edge], matrix[-reach:, -edge:]])
    return as_float(taps, "delta"), as_float(edges, "delta")


def _launch(target: Target, x: mx.array, *, fit: _Fit, transposed: bool = False) -> Arrays:
    taps, edges = _taps_and_edges(fit, min(x.shape[1], 3 * fit.length), transposed)
    lead = fit.length // 2 if transposed else (fit.length - 1) // 2
    return (slide(target, x, taps, lead, x.shape[1], edges),)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, fit: _Fit) -> Arrays:
    return _launch(target, *cotangents, fit=fit, transposed=True)


_OP = Op("savgol_filter", _portable, _launch, _backward, batched=(0,), replay=True)
