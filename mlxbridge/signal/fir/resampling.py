"""Changing the sample rate through a filter."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from math import gcd
from typing import TYPE_CHECKING, Any, Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most, check_length
from mlxbridge.common.peak import peak
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.signal.coefficients import Frozen, Values, padded, unrounded, vector
from mlxbridge.signal.extension import MODES, Mode, extend
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.iir.causal import lfilter, sosfilt
from mlxbridge.signal.iir.offset import following_fixed
from mlxbridge.signal.iir.zero_phase import filtfilt, sosfiltfilt
from mlxbridge.signal.rows import signal_rows
from mlxbridge.signal.windows import WindowLike, hashable, is_named

if TYPE_CHECKING:
    from scipy.signal import dlti

Background = Literal["maximum", "mean", "median", "minimum"]

# A designed filter has 20 taps for each unit of the larger factor.
_MAX_FACTOR = 1 << 20
_MAX_ORDERS = {"fir": 20 * _MAX_FACTOR, "iir": 128}

_BACKGROUNDS: dict[str, Callable[[mx.array], mx.array]] = {
    "maximum": peak,
    "mean": lambda x: long_sum(x) / x.shape[1],
    "median": lambda x: mx.sort(x)[:, (x.shape[1] - 1) // 2 : x.shape[1] // 2 + 1].mean(axis=1),
    "minimum": lambda x: -peak(-x),
}


@entry_point("h", "x", "cval")
def upfirdn(
    h: ArrayLike,
    x: ArrayLike,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: Mode = "constant",
    cval: float | mx.array = 0,
) -> mx.array:
    """Insert zeros between the samples, apply an FIR filter, and keep every so many results.

    Unlike `scipy.signal.upfirdn`, it computes in float32.

    Args:
        h: The taps. An MLX array gets gradients.
        x: The signal, real or complex.
        up: The factor that the rate is raised by, at most 2^20.
        down: The factor that it is then lowered by.
        axis: The axis of time.
        mode: How the signal is continued past its ends.
        cval: The value there, in mode "constant".

    Returns:
        The whole convolution, `((samples − 1)·up + len(h) − 1) // down + 1` long, in x's dtype.

    >>> signal.upfirdn([1, 1], [1, 2, 3], up=2).tolist()
    [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]
    """
    taps = unrounded(h, "h")
    up, down = _factors(up, down)
    at_most(up, "up", _MAX_FACTOR)
    if taps.ndim != 1 or taps.size == 0:
        raise ValueError("h must be 1-D with non-zero length")
    rows, restore = signal_rows(x, axis)
    size = max(((rows.shape[1] - 1) * up + taps.size - 1) // down + 1, 0)
    check_length("up", size, rows.shape)
    return restore(_filter_extended(rows, taps, Rate(up, down, 0, size), mode.lower(), cval))


@entry_point("x", "window", "cval")
def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: WindowLike = ("kaiser", 5.0),
    padtype: Mode | Background = "constant",
    cval: float | mx.array | None = None,
) -> mx.array:
    """Change the sample rate by `up / down`, through a low-pass filter of zero phase.

    Unlike `scipy.signal.resample_poly`, it computes in float32.

    Args:
        x: The signal, real or complex.
        up, down: In lowest terms, each is at most 2^20.
        axis: The axis of time. As in SciPy, it is the first by default.
        window: The window that the filter is designed with, or the taps. An MLX array gets gradients.
        padtype: How the signal is continued past its ends, or the statistic of it that lies there.
        cval: The value there, for "constant". By default zero.

    Returns:
        `ceil(samples · up / down)` samples, in x's dtype.

    >>> signal.resample_poly(mx.ones((2, 441)), 160, 441, axis=-1).shape
    (2, 160)
    """
    up, down = lowest_terms(up, down)
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}")
    if padtype not in (*_BACKGROUNDS, *MODES):
        raise ValueError(f"padtype must be one of: {', '.join((*_BACKGROUNDS, *MODES))}")
    rows, restore = signal_rows(x, axis)
    if up == down:
        return restore(rows)
    size = ceil_div(rows.shape[1] * up, down)
    check_length("up", size, rows.shape)
    taps, delay = resampling_filter(up, down, window)
    rate = Rate(up, down, delay, size)
    if padtype not in _BACKGROUNDS:
        return restore(_filter_extended(rows, taps, rate, padtype, 0 if cval is None else cval))
    if not rows.size:
        return restore(polyphase(rows, taps, rate))
    background = _BACKGROUNDS[padtype](rows)[:, None]
    if isinstance(taps, mx.array):
        return restore(polyphase(rows - background, taps, rate) + background)
    held = mx.stop_gradient(background)
    fixed = taps if isinstance(taps, Frozen) else Frozen.of(taps)
    y = polyphase(rows - held, taps, rate) + held
    return restore(following_fixed(y, background, _shortfall, fixed, rate, rows.shape[1]))


def lowest_terms(up: int, down: int) -> tuple[int, int]:
    up, down = _factors(up, down)
    common = gcd(up, down)
    if max(up, down) // common > _MAX_FACTOR:
        raise ValueError(
            f"{up}/{down} is past the limit of {_MAX_FACTOR} for each factor: use a nearby fraction"
        )
    return up // common, down // common


def resampling_filter(up: int, down: int, window: WindowLike) -> tuple[Values | Frozen, int]:
    """The taps that `resample_poly` applies, and their delay at the raised rate."""
    if is_named(window) or isinstance(window, int | float):
        delay = 10 * max(up, down)
        (taps,) = _low_pass(up, down, hashable(window))
    else:
        given = vector(window, "window")
        delay = (given.size - 1) // 2
        taps = padded(given * up, _lead(delay, down), 0)
    return taps, delay + _lead(delay, down)


@cached
def _shortfall(taps: Frozen, rate: Rate, length: int) -> mx.array:
    """By how much the filter misses one, for a row of ones. The offset is a whole number of outputs."""
    from scipy.signal import upfirdn

    y = upfirdn(taps.thaw(), np.ones(length), rate.up, rate.down)[rate.offset // rate.down :][: rate.size]
    return as_float(1 - padded(y, 0, rate.size - y.size), "window", allow_complex=True)


@entry_point("x")
def decimate(
    x: ArrayLike,
    q: int,
    n: int | None = None,
    ftype: Literal["iir", "fir"] | dlti = "iir",
    axis: int = -1,
    zero_phase: bool = True,
) -> mx.array:
    """Keep every `q`-th sample, after a filter against aliasing.

    Unlike `scipy.signal.decimate`, it computes in float32.

    Args:
        x: The signal, real or complex.
        q: At most 2^20.
        n: The filter's order: by default 8 for "iir" and 20·q for "fir", and at most 128 and 20·2^20.
        ftype: A Chebyshev filter, a Hamming-windowed one, or a system of your own.
        axis: The axis of time.
        zero_phase: Run a recursive filter both ways, or take out an FIR filter's delay.

    Returns:
        `ceil(samples / q)` samples, in x's dtype.

    >>> signal.decimate(mx.ones(100), 4).shape
    (25,)
    """
    q = operator.index(q)
    n = None if n is None else operator.index(n)
    if q < 1:
        raise ValueError(f"q must be >= 1, got {q}")
    at_most(q, "q", _MAX_FACTOR)
    rows, restore = signal_rows(x, axis)
    coefficients = _anti_alias(q, n, ftype) if isinstance(ftype, str) else _coefficients_of(ftype)
    if len(coefficients) == 2:
        return restore((filtfilt if zero_phase else lfilter)(*coefficients, rows)[:, ::q])
    if coefficients[0].ndim == 2:
        return restore((sosfiltfilt if zero_phase else sosfilt)(coefficients[0], rows)[:, ::q])
    if zero_phase:
        return restore(resample_poly(rows, 1, q, axis=1, window=coefficients[0]))
    return restore(polyphase(rows, coefficients[0], Rate(1, q, 0, ceil_div(rows.shape[1], q))))


def _factors(up: int, down: int) -> tuple[int, int]:
    for name, factor in (("up", up), ("down", down)):
        if factor != int(factor):
            raise ValueError(f"{name} must be an integer")
    if up < 1 or down < 1:
        raise ValueError("up and down must be >= 1")
    return int(up), int(down)


def _filter_extended(
    x: mx.array, taps: Values | Frozen, rate: Rate, mode: str, cval: float | mx.array
) -> mx.array:
    if mode == "constant" and not isinstance(cval, mx.array) and cval == 0:
        return polyphase(x, taps, rate)
    last = ((rate.size - 1) * rate.down + rate.offset) // rate.up
    before = (taps.shape[0] - 1) // rate.up
    after = max(last + 1 - x.shape[1], 0)
    shifted = rate._replace(offset=rate.offset + before * rate.up)
    return polyphase(extend(x, before, after, mode, cval) if x.size else x, taps, shifted)


def _lead(delay: int, down: int) -> int:
    """SciPy delays the filter to a whole number of outputs, and a NaN reaches as far as those zeros do."""
    return down - delay % down


@cached
def _low_pass(up: int, down: int, window: Hashable) -> tuple[Frozen]:
    from scipy.signal import firwin

    delay = 10 * max(up, down)
    taps = up * firwin(2 * delay + 1, 1 / max(up, down), window=window)
    return (Frozen.of(padded(taps, _lead(delay, down), 0)),)


@cached
def _anti_alias(q: int, order: int | None, kind: str) -> tuple[np.ndarray, ...]:
    """Taps or second-order sections."""
    from scipy.signal import cheby1, firwin

    if order is not None and kind in _MAX_ORDERS:
        at_most(order, "n", _MAX_ORDERS[kind])
    if kind == "fir":
        return (firwin((20 * q if order is None else order) + 1, 1 / q, window="hamming"),)
    if kind == "iir":
        return (cheby1(8 if order is None else order, 0.05, 0.8 / q, output="sos"),)
    raise ValueError(f"invalid ftype {kind!r}: it must be 'iir', 'fir' or a dlti system")


def _coefficients_of(system: Any) -> tuple[np.ndarray, ...]:
    """Taps, second-order sections or (b, a), as SciPy chooses: the default padding depends on it."""
    from scipy.signal import dlti, zpk2sos

    if not isinstance(system, dlti):
        raise ValueError(f"invalid ftype {system!r}: it must be 'iir', 'fir' or a dlti system")
    roots = system.to_zpk()
    ratio = system.to_tf()
    if len(roots.poles) == 0:
        return (ratio.num / ratio.den,)
    if np.iscomplex(roots.poles).any() or np.iscomplex(roots.gain):
        return ratio.num, ratio.den
    return (zpk2sos(roots.zeros, roots.poles, roots.gain),)
