"""The short-time Fourier transform, its inverse and the spectrogram."""

from collections.abc import Callable
from math import pi, prod

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.precision import in_float32
from mlxbridge.internals.tracers import has_values
from mlxbridge.ops.norm import magnitude
from mlxbridge.signal.extension import PADTYPES, extend
from mlxbridge.signal.rows import by_parts, check_axis, is_complex, to_rows, widened
from mlxbridge.signal.spectral.frames import LEAST_ENERGY, unwindow
from mlxbridge.signal.spectral.segments import (
    Detrend,
    checked_hop,
    checked_length,
    checked_rate,
    checked_scaling,
    checked_size,
    evenly_spaced,
    frame_trend,
    frequencies,
    segment_window,
    warn,
)
from mlxbridge.signal.spectral.spectra import Output, Transform
from mlxbridge.signal.spectral.synthesis import synthesise
from mlxbridge.signal.windows import Window, WindowLike

Spectrogram = tuple[mx.array, mx.array, mx.array]

_MODES = ("psd", "complex", "magnitude", "angle", "phase")


def stft(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
    scaling: str = "spectrum",
) -> Spectrogram:
    """Frequencies, segment times and the short-time Fourier transform. See `scipy.signal.stft`."""
    x, fs, scaling = as_float(x, "x", allow_complex=True), checked_rate(fs), _stft_scaling(scaling)
    if boundary not in (*PADTYPES, "zeros", None):
        raise ValueError(
            f"Unknown boundary option {boundary!r}, must be one of: {[*PADTYPES, 'zeros', None]}"
        )
    if x.size == 0:
        return _nothing(x)
    axis = check_axis(int(axis), x.ndim)
    taper = segment_window(window, nperseg, x.shape[axis])
    hop = checked_hop(noverlap, taper.length, taper.length // 2)
    transform = _transform(x, axis, taper, hop, nfft, detrend, return_onesided)
    margin = 0 if boundary is None else taper.length // 2
    fill = -(x.shape[axis] + 2 * margin - taper.length) % hop % taper.length if padded else 0
    transform = transform._replace(centred=boundary == "zeros", fill=fill)

    def spectra(rows: mx.array) -> mx.array:
        if boundary in PADTYPES:
            rows = extend(widened(rows), margin, margin, PADTYPES[boundary])
        return transform(rows, taper.scaled(scaling, fs), "complex")

    return _over_time(spectra, x, axis, transform, fs, taper.length / 2 if boundary is None else 0)


def spectrogram(
    x: ArrayLike,
    fs: float = 1.0,
    window: WindowLike = ("tukey", 0.25),
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    mode: str = "psd",
) -> Spectrogram:
    """Frequencies, segment times and each segment's spectrum. See `scipy.signal.spectrogram`."""
    x, fs, scaling = as_float(x, "x", allow_complex=True), checked_rate(fs), checked_scaling(scaling)
    if mode not in _MODES:
        raise ValueError(f"unknown value for mode {mode}, must be one of {list(_MODES)}")
    axis = check_axis(int(axis), x.ndim)
    if x.size == 0:
        return _nothing(x)
    taper = segment_window(window, nperseg, x.shape[axis])
    hop = checked_hop(noverlap, taper.length, taper.length // 8)
    transform = _transform(x, axis, taper, hop, nfft, detrend, return_onesided)
    output: Output = "power" if mode == "psd" else "complex"

    def spectra(rows: mx.array) -> mx.array:
        z = transform(rows, taper.scaled(scaling, fs), output)
        if mode in ("angle", "phase"):
            # Where a real signal's bins are real, an FFT leaves noise of either sign, or −0, in place of the
            # +0 that gives a negative number the angle +π.
            is_real = (2 * np.arange(z.shape[-1]) % transform.nfft == 0) & (rows.dtype != mx.complex64)
            angles = mx.arctan2(mx.where(mx.array(is_real), 0.0, z.imag + 0.0), z.real)
            return _unwrapped(angles) if mode == "phase" else angles
        return magnitude(z) if mode == "magnitude" else z

    return _over_time(spectra, x, axis, transform, fs, taper.length / 2)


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
    scaling: str = "spectrum",
) -> tuple[mx.array, mx.array]:
    """Sample times and the signal whose short-time transform is closest. See `scipy.signal.istft`."""
    z, fs, scaling = as_float(Zxx, "Zxx", allow_complex=True), checked_rate(fs), _stft_scaling(scaling)
    if z.ndim < 2:
        raise ValueError("Input stft must be at least 2d!")
    time_axis, freq_axis = check_axis(int(time_axis), z.ndim), check_axis(int(freq_axis), z.ndim)
    if time_axis == freq_axis:
        raise ValueError("Must specify differing time and frequency axes!")
    batch_axes = [axis for axis in range(z.ndim) if axis not in (time_axis, freq_axis)]
    z = z.transpose(*batch_axes, time_axis, freq_axis)
    *batch, count, bins = z.shape
    length, size = _inverse_sizes(bins, nperseg, nfft, input_onesided)
    hop = checked_hop(noverlap, length, length // 2)
    taper = Window.of(window, length)
    if taper.length != length:
        raise ValueError(f"window must have length of {length}, got {taper.length}")
    if count == 0:
        raise ValueError("Input stft must have at least one segment.")
    _check_invertible(taper, hop, count, bool(boundary))
    gain = taper.norm(scaling, fs)

    def signal(spectra: mx.array) -> mx.array:
        if input_onesided:
            return synthesise(spectra, taper.scaled(), gain, size, hop, bool(boundary), taper.is_fixed)
        frames = mx.fft.ifft(spectra, n=size)
        return by_parts(lambda part: unwindow(part, taper.scaled(), gain, hop, bool(boundary)), frames)

    rows = in_float32("istft", signal, z.reshape(prod(batch), count, bins).astype(mx.complex64))
    x = mx.moveaxis(rows.reshape(*batch, rows.shape[1]), -1, time_axis - (freq_axis < time_axis))
    # SciPy counts the times along the first axis, whichever holds the samples.
    return evenly_spaced(x.shape[0], 0.0, 1 / fs), x


def _stft_scaling(scaling: str) -> str:
    if scaling not in ("spectrum", "psd"):
        raise ValueError(f"Parameter {scaling=} not in ['spectrum', 'psd']!")
    return "density" if scaling == "psd" else scaling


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

    size, trend = checked_size(nfft, taper.length), frame_trend(detrend, all_at_once)
    return Transform(hop, size, trend, bool(one_sided), folded=bool(one_sided), fixed_window=taper.is_fixed)


def _over_time(
    spectra: Callable[[mx.array], mx.array],
    x: mx.array,
    axis: int,
    transform: Transform,
    fs: float,
    first_centre: float,
) -> Spectrogram:
    """Run `spectra` on the rows of x, and lay its [rows, frames, bins] out as SciPy does."""
    values = in_float32("short_time", spectra, to_rows(x, axis)[0])
    values = values.reshape(*x.shape[:axis], *x.shape[axis + 1 :], *values.shape[1:])
    times = evenly_spaced(values.shape[-2], first_centre / fs, transform.hop / fs)
    return frequencies(transform.nfft, fs, transform.one_sided), times, mx.moveaxis(values, -1, axis)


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
    return length, checked_size(nfft, length)


def _check_invertible(taper: Window, hop: int, count: int, trimmed: bool) -> None:
    if (taper.is_fixed or has_values(taper.values())) and taper.least_energy(
        hop, count, trimmed
    ) <= LEAST_ENERGY:
        hint = "" if trimmed else " Possibly due to missing boundary"
        warn(f"NOLA condition failed, STFT may not be invertible.{hint}")
