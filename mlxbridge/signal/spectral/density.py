"""Power and cross spectra, averaged over segments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.signal.extension import extend
from mlxbridge.signal.rows import by_parts, check_axis, is_complex
from mlxbridge.signal.spectral.cross import cross_sums
from mlxbridge.signal.spectral.frames import frame_count
from mlxbridge.signal.spectral.segments import (
    Detrend,
    Scaling,
    checked_hop,
    checked_rate,
    checked_scaling,
    checked_size,
    frame_trend,
    frequencies,
    segment_window,
)
from mlxbridge.signal.spectral.spectra import Output, Transform
from mlxbridge.signal.windows import WindowLike, is_named

Spectrum = tuple[mx.array, mx.array]


@entry_point("x", "window")
def periodogram(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike | None = "boxcar",
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: Scaling = "density",
    axis: int = -1,
) -> Spectrum:
    """The power spectrum of a whole signal.

    Unlike `scipy.signal.periodogram`, it computes in float32, and takes no complex window.

    Args:
        x: The signal, real or complex.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nfft: The size of the transform. The signal is cut or padded to it.
        detrend: What the signal loses first. A function is given an MLX array.
        return_onesided: Keep only the non-negative frequencies of a real signal.
        scaling: "density" gives V²/Hz, and "spectrum" V².
        axis: The axis of time.

    Returns:
        The frequencies, and the float32 power with frequency in place of time.

    >>> f, power = signal.periodogram(mx.sin(mx.arange(64) * mx.pi / 4), fs=80)
    >>> f[power.argmax()].item()
    10.0
    """
    x = as_float(x, "x", allow_complex=True)
    if x.size == 0:
        return mx.zeros(x.shape), mx.zeros(x.shape)
    axis = check_axis(int(axis), x.ndim)
    window = "boxcar" if window is None else window
    length = x.shape[axis] if nfft is None else min(int(nfft), x.shape[axis])
    if not is_named(window) and prod(np.shape(window)) != length:
        raise ValueError("the size of the window must be the same size of the input on the specified axis")
    x = x[(slice(None),) * axis + (slice(length),)]
    return welch(x, fs, window, length, 0, nfft, detrend, return_onesided, scaling, axis)


@entry_point("x", "window")
def welch(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: Scaling = "density",
    axis: int = -1,
    average: Literal["mean", "median"] = "mean",
) -> Spectrum:
    """The power spectrum, averaged over overlapping segments by Welch's method.

    Unlike `scipy.signal.welch`, it computes in float32, and takes no complex window.

    Args:
        x: The signal, real or complex.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment: by default 256, or as many as the window has.
        noverlap: Samples that neighbouring segments share, by default half.
        nfft: The size of the transform, if segments are to be padded with zeros.
        detrend: What each segment loses first. A function is given MLX arrays.
        return_onesided: Keep only the non-negative frequencies of a real signal.
        scaling: "density" gives V²/Hz, and "spectrum" V².
        axis: The axis of time.
        average: Over the segments. The median is corrected for its bias.

    Returns:
        The frequencies, and the float32 power with frequency in place of time.

    >>> f, power = signal.welch(mx.sin(mx.arange(1000) * mx.pi / 4), fs=80)
    >>> f[power.argmax()].item()
    10.0
    """
    return csd(x, x, fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average)


@entry_point("x", "y", "window")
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
    scaling: Scaling = "density",
    axis: int = -1,
    average: Literal["mean", "median"] = "mean",
) -> Spectrum:
    """The cross spectrum of two signals: conj(X)·Y, averaged over segments.

    Unlike `scipy.signal.csd`, it computes in float32, and takes no complex window.

    Args:
        x, y: The signals, whose other axes broadcast. The shorter is padded with zeros.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment: by default 256, or as many as the window has.
        noverlap: Samples that neighbouring segments share, by default half.
        nfft: The size of the transform, if segments are to be padded with zeros.
        detrend: What each segment loses first. A function is given MLX arrays.
        return_onesided: Keep only the non-negative frequencies, if both signals are real.
        scaling: "density" gives V²/Hz, and "spectrum" V².
        axis: The axis of time.
        average: Over the segments. The median is corrected for its bias.

    Returns:
        The frequencies, and the spectrum with frequency in place of time: complex64, or float32 if `y is x`.

    >>> f, cross = signal.csd(mx.ones((3, 1000)), mx.ones(1000), nperseg=64)
    >>> cross.shape
    (3, 33)
    """
    if average not in ("mean", "median"):
        raise ValueError(f"Parameter {average=} must be 'median' or 'mean'!")
    segmentation = _Segmentation(fs, window, nperseg, noverlap, nfft, detrend, return_onesided, int(axis))
    signals = [as_float(x, "x", allow_complex=True)]
    if y is not x:
        signals.append(as_float(y, "y", allow_complex=True))
    return segmentation.estimate(signals, checked_scaling(scaling), average)


@entry_point("x", "y", "window")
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
    """The magnitude-squared coherence of two signals, |Pxy|² / (Pxx·Pyy).

    Unlike `scipy.signal.coherence`, it computes in float32, and takes no complex window.

    Args:
        x, y: The signals, whose other axes broadcast. The shorter is padded with zeros.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment: by default 256, or as many as the window has.
        noverlap: Samples that neighbouring segments share, by default half.
        nfft: The size of the transform, if segments are to be padded with zeros.
        detrend: What each segment loses first. A function is given MLX arrays.
        axis: The axis of time.

    Returns:
        The frequencies, and float32 values from 0 to 1 with frequency in place of time. They are two-sided
        if either signal is complex.

    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> round(signal.coherence(x, 3 * x)[1].min().item(), 3)
    1.0
    """
    x, y = as_float(x, "x", allow_complex=True), as_float(y, "y", allow_complex=True)
    one_sided = not (is_complex(x) or is_complex(y))
    axis = int(axis)
    estimate = _Segmentation(fs, window, nperseg, noverlap, nfft, detrend, one_sided, axis).estimate
    if x.shape[check_axis(axis, x.ndim)] == y.shape[check_axis(axis, y.ndim)]:
        return estimate([x, y], "density", "coherence")
    # SciPy pads the shorter signal for the cross spectrum, but not for its own.
    (f, xx), (_, yy), (_, xy) = (estimate(signals, "density", "mean") for signals in ([x], [y], [x, y]))
    return f, _coherence(xx, yy, xy.real, xy.imag)


class _Segmentation(NamedTuple):
    """SciPy's arguments, as given."""

    fs: float
    window: WindowLike
    nperseg: int | None
    noverlap: int | None
    nfft: int | None
    detrend: Detrend
    one_sided: bool
    axis: int

    def estimate(self, signals: list[mx.array], scaling: str, statistic: str) -> Spectrum:
        """The "mean" or "median" spectrum of one signal or across two, or their "coherence"."""
        if len(signals) == 1 and signals[0].size == 0:
            return mx.zeros(signals[0].shape), mx.zeros(signals[0].shape)
        signals = [mx.moveaxis(x, check_axis(self.axis, x.ndim), -1) for x in signals]
        batch = _common_batch(signals)
        lengths = [x.shape[-1] for x in signals]
        if any(x.size == 0 for x in signals):
            shape = mx.moveaxis(mx.zeros((*batch, min(lengths))), -1, self.axis).shape
            return mx.zeros(shape), mx.zeros(shape)

        samples = max(lengths)
        taper = segment_window(self.window, self.nperseg, samples)
        fs = checked_rate(self.fs)
        hop = checked_hop(self.noverlap, taper.length, taper.length // 2, samples)
        nfft = checked_size(self.nfft, taper.length, samples)
        count = frame_count(samples, taper.length, hop)
        one_sided = bool(self.one_sided) and not any(map(is_complex, signals))
        transform = Transform(hop, nfft, 0, one_sided, folded=one_sided, fixed_window=taper.is_fixed)
        gain = (_median_bias(count) if statistic == "median" else count) ** -0.5

        def spectra(x: mx.array, output: Output) -> mx.array:
            trend = frame_trend(self.detrend, partial(_one_by_one, batch=x.shape[:-1]))
            rows = extend(x, 0, samples - x.shape[-1], "constant").reshape(-1, samples)
            values = transform._replace(trend=trend)(rows, taper.scaled(scaling, fs, gain), output)
            return values.reshape(*x.shape[:-1], *values.shape[1:])

        def of_one(x: mx.array) -> mx.array:
            return spectra(x, "summed power") if statistic == "mean" else _median(spectra(x, "power"))

        def of_two(x: mx.array, y: mx.array) -> mx.array:
            x, y = spectra(x, "complex"), spectra(y, "complex")
            if statistic == "median":
                return transform.fold(by_parts(_median, mx.conj(x) * y))
            xx, yy, re, im = cross_sums(x, y)
            return _coherence(xx, yy, re, im) if statistic == "coherence" else transform.fold(re + 1j * im)

        result = of_one(*signals) if len(signals) == 1 else of_two(*signals)
        return frequencies(nfft, fs, one_sided), mx.moveaxis(result, -1, self.axis)


def _coherence(xx: mx.array, yy: mx.array, re: mx.array, im: mx.array) -> mx.array:
    # Dividing first keeps faint signals, such as magnetic fields in tesla, within float32's range.
    return (re / xx) * (re / yy) + (im / xx) * (im / yy)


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
