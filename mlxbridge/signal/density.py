"""Power and cross spectra, averaged over segments."""

from collections.abc import Callable
from math import prod

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.ops.precision import in_float32
from mlxbridge.ops.sums import long_sum
from mlxbridge.signal.extension import extend
from mlxbridge.signal.frames import frame_count
from mlxbridge.signal.rows import by_parts, check_axis
from mlxbridge.signal.segments import (
    Detrend,
    checked_hop,
    checked_rate,
    checked_scaling,
    checked_size,
    frame_trend,
    frequencies,
    segment_window,
)
from mlxbridge.signal.spectra import Output, Transform
from mlxbridge.signal.windows import WindowLike, is_named

Spectrum = tuple[mx.array, mx.array]


def periodogram(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike | None = "boxcar",
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
) -> Spectrum:
    """Frequencies and the power spectrum of the whole signal. See `scipy.signal.periodogram`."""
    x = as_float(x, "x", allow_complex=True)
    if x.size == 0:
        return mx.zeros(x.shape), mx.zeros(x.shape)
    axis, window = check_axis(int(axis), x.ndim), "boxcar" if window is None else window
    length = x.shape[axis] if nfft is None else min(int(nfft), x.shape[axis])
    if not is_named(window) and prod(np.shape(window)) != length:
        raise ValueError("the size of the window must be the same size of the input on the specified axis")
    x = x[(slice(None),) * axis + (slice(length),)]
    return welch(x, fs, window, length, 0, nfft, detrend, return_onesided, scaling, axis)


def welch(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> Spectrum:
    """Frequencies and the power spectrum by Welch's method. See `scipy.signal.welch`."""
    return csd(x, x, fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average)


def csd(
    x: ArrayLike,
    y: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> Spectrum:
    """Frequencies and the cross spectrum, the average of conj(X)·Y. See `scipy.signal.csd`."""
    scaling, axis = checked_scaling(scaling), int(axis)
    if average not in ("mean", "median"):
        raise ValueError(f"Parameter {average=} must be 'median' or 'mean'!")
    signals = [as_float(x, "x", allow_complex=True)]
    if y is not x:
        signals.append(as_float(y, "y", allow_complex=True))
    elif signals[0].size == 0:
        return mx.zeros(signals[0].shape), mx.zeros(signals[0].shape)
    signals = [mx.moveaxis(signal, check_axis(axis, signal.ndim), -1) for signal in signals]
    batch, lengths = _common_batch(signals), [signal.shape[-1] for signal in signals]
    if any(signal.size == 0 for signal in signals):
        empty = mx.moveaxis(mx.zeros((*batch, min(lengths))), -1, axis)
        return empty, empty

    samples = max(lengths)
    taper, fs = segment_window(window, nperseg, samples), checked_rate(fs)
    hop = checked_hop(noverlap, taper.length, taper.length // 2)
    one_sided = bool(return_onesided) and all(signal.dtype != mx.complex64 for signal in signals)
    transform = Transform(hop, checked_size(nfft, taper.length), 0, one_sided, one_sided, taper.is_fixed)
    count = frame_count(samples, taper.length, hop)
    divisor = count if average == "mean" else _median_bias(count)

    def spectra(signal: mx.array, output: Output) -> mx.array:
        rows = extend(signal, 0, samples - signal.shape[-1], "constant").reshape(-1, samples)
        trend = frame_trend(
            detrend, lambda function, frames: _one_by_one(function, frames, signal.shape[:-1])
        )
        values = transform._replace(trend=trend)(rows, taper.scaled(scaling, fs, divisor**-0.5), output)
        return values.reshape(*signal.shape[:-1], *values.shape[1:])

    def power(x: mx.array) -> mx.array:
        return spectra(x, "summed power") if average == "mean" else _median(spectra(x, "power"))

    def cross(x: mx.array, y: mx.array) -> mx.array:
        products = mx.conj(spectra(x, "complex")) * spectra(y, "complex")
        return transform.fold(long_sum(products, -2) if average == "mean" else by_parts(_median, products))

    result = in_float32("csd", power if y is x else cross, *signals)
    return frequencies(transform.nfft, fs, one_sided), mx.moveaxis(result, -1, axis)


def coherence(
    x: ArrayLike,
    y: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    axis: int = -1,
) -> Spectrum:
    """Frequencies and the magnitude-squared coherence. See `scipy.signal.coherence`."""
    x, y = as_float(x, "x", allow_complex=True), as_float(y, "y", allow_complex=True)
    one_sided = mx.complex64 not in (x.dtype, y.dtype)
    (f, xx), (_, yy), (_, xy) = (
        csd(a, b, fs, window, nperseg, noverlap, nfft, detrend, one_sided, axis=axis)
        for a, b in ((x, x), (y, y), (x, y))
    )
    return f, in_float32("coherence", _squared_correlation, xy, xx, yy)


def _squared_correlation(xy: mx.array, xx: mx.array, yy: mx.array) -> mx.array:
    # Dividing first keeps faint signals, such as magnetic fields in tesla, within float32's range.
    return mx.square(mx.abs(xy) / mx.sqrt(xx) / mx.sqrt(yy))


def _common_batch(signals: list[mx.array]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(signal.shape[:-1] for signal in signals))
    except ValueError:
        raise ValueError("x and y cannot be broadcast together.") from None


def _one_by_one(
    function: Callable[[mx.array], mx.array], frames: mx.array, batch: tuple[int, ...]
) -> mx.array:
    """SciPy hands a detrending function one segment at a time, with the samples last."""
    segments = [function(frames[:, i].reshape(*batch, -1)) for i in range(frames.shape[1])]
    return mx.stack(segments, axis=-2).reshape(frames.shape)


def _median(values: mx.array) -> mx.array:
    return mx.median(values, axis=-2)


def _median_bias(count: int) -> float:
    """The median of `count` exponential variables over their mean, for the nearest odd count below."""
    terms = np.arange(1, count + count % 2)
    return float(np.sum((-1.0) ** (terms + 1) / terms))
