"""Smoothing and differentiating by local polynomials."""

from __future__ import annotations

from math import isfinite
from operator import index
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.coefficients import Frozen
from mlxbridge.signal.extension import extend
from mlxbridge.signal.fir.convolution import oaconvolve
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.rows import is_complex, signal_rows

_MODES = {"mirror": "reflect", "constant": "constant", "nearest": "edge", "wrap": "wrap"}
_MAX_WINDOW, _MAX_ORDER = 1 << 18, 32

_KERNEL = Kernel("signal/fir/between_edges", inputs=("x", "taps", "lead", "first", "last"), outputs=("y",))
_MOST_TAPS = 160  # more are quicker by FFT
_THREADS, _TILE = 128, 1152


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
    taps, fit, first_values, last_values = _tables(length, polyorder, min(deriv, polyorder + 1), float(delta))
    half = length // 2
    if mode != "interp":
        extended = extend(rows, length - 1 - half, half, _MODES[mode], cval)
        return restore(oaconvolve(extended, taps, "valid", axes=1))
    ends = mx.stack([rows[:, :length], rows[:, -length:]], axis=1)
    # Sums of products, since a GPU's matrix units would round an offset that has to cancel.
    polynomials = long_sum(ends[:, :, None] * fit)[..., None]
    first = (polynomials[:, 0] * first_values).sum(axis=1)
    last = (polynomials[:, 1] * last_values).sum(axis=1)
    if is_complex(rows) or not 1 < length <= _MOST_TAPS:
        return restore(_between_edges(rows, first, last, taps=Frozen.of(taps))[0])
    return restore(_OP(rows, first, last, taps=Frozen.of(taps))[0])


@cached
def _tables(
    length: int, order: int, deriv: int, delta: float
) -> tuple[np.ndarray, mx.array, mx.array, mx.array]:
    """The taps; the orthonormal polynomials on a window; and their derivatives on its two halves."""
    from numpy.polynomial import legendre

    scale = max(length - 1, 1) / 2
    places = np.arange(length) / scale - 1
    basis, triangle = np.linalg.qr(legendre.legvander(places, order))
    derivatives = legendre.legder(np.linalg.inv(triangle), deriv, scl=1 / (scale * delta) if deriv else 1)
    taps = (basis @ legendre.legval(0, derivatives))[None, ::-1]
    values = legendre.legval(places, derivatives)
    half = length // 2
    halves = values[:, :half], values[:, length - half :]
    first, last = (as_float(part, "delta") for part in halves)
    return taps, as_float(basis.T, "window_length"), first, last


def _between_edges(x: mx.array, first: mx.array, last: mx.array, *, taps: Frozen) -> Arrays:
    """The filtered rows, with `first` and `last` in place of the outputs near their ends."""
    middle = oaconvolve(x, taps.thaw(), "valid", axes=1)[:, 1 - taps.shape[1] % 2 :]
    return (mx.concatenate([first, middle, last], axis=1),)


@cached
def _reversed(taps: Frozen) -> mx.array:
    return as_float(taps.thaw()[0, ::-1], "taps")


def _launch(target: Target, x: mx.array, first: mx.array, last: mx.array, *, taps: Frozen) -> Arrays:
    # A GPU's threads take an odd number of outputs each, so that they read from different banks.
    template = {"TILE": _TILE, "MOST_TAPS": _MOST_TAPS, "EACH": 32 if target == "cpu" else _TILE // _THREADS}
    (y,) = _KERNEL(
        target,
        [x, _reversed(taps), integers((taps.shape[1] - 1) // 2), first, last],
        [(x.shape, mx.float32)],
        groups=(len(x) * ceil_div(x.shape[1], _TILE), 1, 1),
        threads=_THREADS,
        template=template,
    )
    return (y,)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, taps: Frozen
) -> Arrays:
    (dy,), count = cotangents, taps.shape[1]
    half = count // 2
    rate = Rate(1, 1, count % 2 - 1, dy.shape[1])
    return polyphase(dy[:, half:-half], taps.thaw()[0, ::-1], rate), dy[:, :half], dy[:, -half:]


_OP = Op("between_edges", _between_edges, _launch, _backward, batched=(0, 1, 2), replay=True)
