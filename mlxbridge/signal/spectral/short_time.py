"""The short-time Fourier transform, its inverse and the spectrogram."""

from __future__ import annotations

from collections.abc import Callable
from math import pi, prod
from typing import Literal, get_args

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import check_length, check_values
from mlxbridge.common.magnitude import magnitude
from mlxbridge.common.warn import warn
from mlxbridge.internals.tracers import has_values
from mlxbridge.signal.extension import PADTYPES, PadType, extend
from mlxbridge.signal.rows import by_parts, check_axis, is_complex, to_rows, widened
from mlxbridge.signal.spectral import fft
from mlxbridge.signal.spectral.frames import LEAST_ENERGY, unwindow
from mlxbridge.signal.spectral.segments import (
    Detrend,
    Scaling,
    checked_hop,
    checked_length,
    checked_rate,
    checked_scaling,
    checked_size,
    evenly_spaced,
    frame_trend,
    frequencies,
    segment_window,
)
from mlxbridge.signal.spectral.spectra import Output, Transform
from mlxbridge.signal.spectral.synthesis import synthesise
from mlxbridge.signal.windows import Window, WindowLike

Spectrogram = tuple[mx.array, mx.array, mx.array]
Boundary = Literal["zeros", PadType]
StftScaling = Literal["spectrum", "psd"]
Quantity = Literal["psd", "complex", "magnitude", "angle", "phase"]

_MODES = get_args(Quantity)


@entry_point("x", "window")
def stft(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = False,
    return_onesided: bool = True,
    boundary: Boundary | None = "zeros",
    padded: bool = True,
    axis: int = -1,
    scaling: StftScaling = "spectrum",
) -> Spectrogram:
    """The short-time Fourier transform.

    Unlike `scipy.signal.stft`, it computes in float32, and takes no complex window.

    Args:
        x: The signal, real or complex.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment: by default 256, or as many as the window has.
        noverlap: Samples that neighbouring segments share, by default half.
        nfft: The size of the transform, if segments are to be padded with zeros.
        detrend: What each segment loses first. A function is given MLX arrays.
        return_onesided: Keep only the non-negative frequencies of a real signal.
        boundary: How the signal is continued by half a segment at each end, or None for not at all.
        padded: Add zeros, so that the signal ends with a whole segment.
        axis: The axis of time.
        scaling: "spectrum" makes each bin an amplitude, and "psd" the root of a density.

    Returns:
        The frequencies, the segments' times, and complex64 spectra with frequency in place of time and the
        segments last.

    >>> f, t, spectra = signal.stft(mx.ones((3, 1024)), nperseg=256)
    >>> spectra.shape
    (3, 129, 9)
    """
    x = as_float(x, "x", allow_complex=True)
    fs = checked_rate(fs)
    norm = stft_scaling(scaling)
    check_boundary(boundary)
    if x.size == 0:
        return _nothing(x)
    axis = check_axis(int(axis), x.ndim)
    taper = segment_window(window, nperseg, x.shape[axis])
    hop = checked_hop(noverlap, taper.length, taper.length // 2, x.shape[axis])
    transform = _transform(x, axis, taper, hop, nfft, detrend, return_onesided)
    margin = 0 if boundary is None else taper.length // 2
    fill = filling(x.shape[axis] + 2 * margin, taper.length, hop) if padded else 0
    transform = transform._replace(centred=boundary == "zeros", fill=fill)
    rows, _ = to_rows(x, axis)
    if boundary in PADTYPES:
        rows = extend(widened(rows), margin, margin, PADTYPES[boundary])
    spectra = transform(rows, taper.scaled(norm, fs), "complex")
    return _over_time(spectra, x, axis, transform, fs, taper.length / 2 if boundary is None else 0)


@entry_point("x", "window")
def spectrogram(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = ("tukey", 0.25),
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: Scaling = "density",
    axis: int = -1,
    mode: Quantity = "psd",
) -> Spectrogram:
    """The spectrum of each segment of a signal, in physical units. For a model, see `features.spectrogram`.

    Unlike `scipy.signal.spectrogram`, it computes in float32, and takes no complex window.

    Args:
        x: The signal, real or complex.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment: by default 256, or as many as the window has.
        noverlap: Samples that neighbouring segments share, by default an eighth.
        nfft: The size of the transform, if segments are to be padded with zeros.
        detrend: What each segment loses first. A function is given MLX arrays.
        return_onesided: Keep only the non-negative frequencies of a real signal.
        scaling: "density" gives V²/Hz, and "spectrum" V².
        axis: The axis of time.
        mode: What to give of each bin. "phase" is the angle, unwrapped along frequency.

    Returns:
        The frequencies, the segments' times, and float32 or complex64 values with frequency in place of time
        and the segments last.

    >>> f, t, power = signal.spectrogram(mx.sin(mx.arange(1000) * mx.pi / 4), fs=80)
    >>> f[power.argmax(axis=0)].tolist()
    [10.0, 10.0, 10.0, 10.0]
    """
    x = as_float(x, "x", allow_complex=True)
    fs = checked_rate(fs)
    norm = checked_scaling(scaling)
    if mode not in _MODES:
        raise ValueError(f"unknown value for mode {mode}, must be one of {list(_MODES)}")
    axis = check_axis(int(axis), x.ndim)
    if x.size == 0:
        return _nothing(x)
    taper = segment_window(window, nperseg, x.shape[axis])
    hop = checked_hop(noverlap, taper.length, taper.length // 8, x.shape[axis])
    transform = _transform(x, axis, taper, hop, nfft, detrend, return_onesided)
    output: Output = "power" if mode == "psd" else "complex"
    spectra = transform(to_rows(x, axis)[0], taper.scaled(norm, fs), output)
    if mode == "magnitude":
        spectra = magnitude(spectra)
    if mode in ("angle", "phase"):
        spectra = _angles(spectra, transform.nfft, of_real=not is_complex(x))
    if mode == "phase":
        spectra = _unwrapped(spectra)
    return _over_time(spectra, x, axis, transform, fs, taper.length / 2)


@entry_point("Zxx", "window")
def istft(
    Zxx: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
    scaling: StftScaling = "spectrum",
) -> tuple[mx.array, mx.array]:
    """The signal whose short-time Fourier transform is closest to the one given.

    Unlike `scipy.signal.istft`, it computes in float32, and takes no complex window.

    Args:
        Zxx: The spectra, as `stft` gives them.
        fs: The sample rate.
        window: A SciPy name or tuple, for the periodic form, or the values. An MLX array gets gradients.
        nperseg: Samples in a segment. By default it follows from the number of bins.
        noverlap: Samples that neighbouring segments share, by default half.
        nfft: The size of the transform. By default it follows from the number of bins.
        input_onesided: The spectra hold only non-negative frequencies, and the signal is real.
        boundary: `stft` continued the signal at its ends, so half a segment is dropped at each.
        time_axis, freq_axis: The axes of the segments and of the bins.
        scaling: "spectrum" makes each bin an amplitude, and "psd" the root of a density.

    Returns:
        The samples' times, and the float32 or complex64 signal.

    >>> x = mx.sin(mx.arange(1024) / 9)
    >>> t, y = signal.istft(signal.stft(x)[2])
    >>> mx.allclose(y, x, atol=1e-5).item()
    True
    """
    z = as_float(Zxx, "Zxx", allow_complex=True)
    fs = checked_rate(fs)
    norm = stft_scaling(scaling)
    if z.ndim < 2:
        raise ValueError("Input stft must be at least 2d!")
    time_axis, freq_axis = check_axis(int(time_axis), z.ndim), check_axis(int(freq_axis), z.ndim)
    if time_axis == freq_axis:
        raise ValueError("Must specify differing time and frequency axes!")
    batch_axes = [axis for axis in range(z.ndim) if axis not in (time_axis, freq_axis)]
    z = z.transpose(*batch_axes, time_axis, freq_axis)
    *batch, count, bins = z.shape
    length, size = _inverse_sizes(bins, nperseg, nfft, input_onesided)
    hop = checked_hop(noverlap, length, length // 2, bins)
    check_length("noverlap", (count - 1) * hop + length, (*batch, count * bins))
    check_values("nfft", prod(batch) * count * size, z.size)
    taper = Window.of(window, length)
    if taper.length != length:
        raise ValueError(f"window must have length of {length}, got {taper.length}")
    if count == 0:
        raise ValueError("Input stft must have at least one segment.")
    check_invertible(taper, hop, count, bool(boundary))
    gain = taper.norm(norm, fs)
    spectra = z.reshape(prod(batch), count, bins).astype(mx.complex64)
    if input_onesided:
        rows = synthesise(spectra, taper.scaled(), gain, size, hop, bool(boundary), taper.is_fixed)
    else:
        frames = fft.ifft(spectra, size)
        rows = by_parts(lambda part: unwindow(part, taper.scaled(), gain, hop, bool(boundary)), frames)
    x = mx.moveaxis(rows.reshape(*batch, rows.shape[1]), -1, time_axis - (freq_axis < time_axis))
    # SciPy counts the times along the first axis, whichever holds the samples.
    return evenly_spaced(x.shape[0], 0.0, 1 / fs), x


def stft_scaling(scaling: str) -> str:
    if scaling not in ("spectrum", "psd"):
        raise ValueError(f"Parameter {scaling=} not in ['spectrum', 'psd']!")
    return "density" if scaling == "psd" else scaling


def check_boundary(boundary: str | None) -> None:
    options = [*PADTYPES, "zeros", None]
    if boundary not in options:
        raise ValueError(f"Unknown boundary option {boundary!r}, must be one of: {options}")


def filling(samples: int, length: int, hop: int) -> int:
    """How many zeros SciPy adds, for the samples to end with a whole segment."""
    return -(samples - length) % hop % length


def _nothing(x: mx.array) -> Spectrogram:
    return mx.zeros(x.shape), mx.zeros(x.shape), mx.zeros(x.shape)


def _transform(
    x: mx.array, axis: int, taper: Window, hop: int, nfft: int | None, detrend: Detrend, one_sided: bool
) -> Transform:
    if one_sided and is_complex(x):
        warn("Input data is complex, switching to return_onesided=False")
        one_sided = False
    batch = x.shape[:axis] + x.shape[axis + 1 :]
    # SciPy hands a detrending function every segment at once, with the samples on the caller's axis.
    samples_axis = -1 if axis == x.ndim - 1 else axis

    def all_at_once(function: Callable[[mx.array], mx.array], frames: mx.array) -> mx.array:
        segments = mx.moveaxis(frames.reshape(*batch, *frames.shape[1:]), -1, samples_axis)
        return mx.moveaxis(function(segments), samples_axis, -1).reshape(frames.shape)

    size = checked_size(nfft, taper.length, x.shape[axis])
    trend = frame_trend(detrend, all_at_once)
    return Transform(hop, size, trend, bool(one_sided), folded=bool(one_sided), fixed_window=taper.is_fixed)


def _over_time(
    spectra: mx.array,
    x: mx.array,
    axis: int,
    transform: Transform,
    fs: float,
    first_centre: float,
) -> Spectrogram:
    """The spectra [rows, frames, bins] of x, laid out as SciPy does."""
    values = spectra.reshape(*x.shape[:axis], *x.shape[axis + 1 :], *spectra.shape[1:])
    times = evenly_spaced(values.shape[-2], first_centre / fs, transform.hop / fs)
    return frequencies(transform.nfft, fs, transform.one_sided), times, mx.moveaxis(values, -1, axis)


def _angles(z: mx.array, nfft: int, of_real: bool) -> mx.array:
    # Where a real signal's bins are real, an FFT leaves noise of either sign, or −0, in place of the +0 that
    # gives a negative number the angle +π.
    is_real = (2 * np.arange(z.shape[-1]) % nfft == 0) & of_real
    return mx.arctan2(mx.where(mx.array(is_real), 0.0, z.imag + 0.0), z.real)


def _unwrapped(angles: mx.array) -> mx.array:
    steps = angles[..., 1:] - angles[..., :-1]
    turns = mx.cumsum((steps < -pi).astype(mx.float32) - (steps > pi), axis=-1)
    return mx.concatenate([angles[..., :1], angles[..., 1:] + 2 * pi * turns], axis=-1)


def _inverse_sizes(bins: int, nperseg: int | None, nfft: int | None, one_sided: bool) -> tuple[int, int]:
    """The lengths of a segment and of its FFT, inferred from the number of bins where not given."""
    natural = 2 * (bins - 1) if one_sided else bins
    length = checked_length(natural if nperseg is None else nperseg)
    if nfft is None:
        nfft = length if one_sided and length == natural + 1 else natural
    return length, checked_size(nfft, length, bins)


def check_invertible(taper: Window, hop: int, count: int, trimmed: bool) -> None:
    readable = taper.is_fixed or has_values(taper.values())
    if readable and taper.least_energy(hop, count, trimmed) <= LEAST_ENERGY:
        hint = "" if trimmed else " Possibly due to missing boundary"
        warn(f"NOLA condition failed, STFT may not be invertible.{hint}")
