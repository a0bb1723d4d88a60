"""The rows of `mlxbridge.signal`."""

from typing import Any

import numpy as np
import scipy.signal

from mlxbridge.selftest.rows.row import Row, Size, noise, noises, signals, signals_shape

SOS = scipy.signal.butter(8, 0.2, output="sos")
# The same with a gain of one in each section, so that its coefficients are of one size.
BALANCED = np.hstack([SOS[:, :3] * (SOS[:, 3:].sum(1) / SOS[:, :3].sum(1))[:, None], SOS[:, 3:]])
B, A = scipy.signal.butter(4, 0.2)
B2, A2 = scipy.signal.butter(2, 0.2)
SHORT = scipy.signal.firwin(101, 0.2)
SHORT_ROW = SHORT[None]
LONG = scipy.signal.firwin(4097, 0.2)[None]
_SEGMENTS = {"window": "hann", "nperseg": 512, "noverlap": 384}


def long_signals(size: Size) -> list[np.ndarray]:
    """The check is long enough to be cut into spans."""
    return [noise((1, 40_000))] if size == "check" else signals(size)


def two_signals(size: Size) -> list[np.ndarray]:
    return noises(signals_shape(size), signals_shape(size))


def one_signal(size: Size) -> list[np.ndarray]:
    return [noise(signals_shape(size)).reshape(1, -1)[:, : 1 << 24]]


def spectra(size: Size) -> list[np.ndarray]:
    """Laid out as `stft` leaves them, with each frame's bins together."""
    count, length = signals_shape(size)
    frames = noise((1, length // 128 + 1, 2 * 257)).view(np.complex64).copy()
    frames[..., ::256] = frames[..., ::256].real
    return [np.tile(frames, (count, 1, 1))]


def sweeps(size: Size) -> list[np.ndarray]:
    """Signals, and for each four sections whose cutoff moves every 256 samples or so."""
    count, length = signals_shape(size)
    hold = next(hold for hold in range(256, length) if length % hold == 0)
    designs = np.array([scipy.signal.butter(8, cutoff, output="sos") for cutoff in np.linspace(0.2, 0.3, 32)])
    turns = np.arange(count)[:, None] + np.arange(length // hold)
    return [*signals(size), designs.astype(np.float32)[np.abs(turns % 62 - 31)]]


def _convolved_twice(m: Any, x: Any) -> Any:
    once = m.signal.oaconvolve(x, m.fixed(SHORT_ROW), "same", 1)
    return m.signal.oaconvolve(once, m.fixed(SHORT_ROW), "same", 1)


_FILTERS = [
    Row("signal.sosfilt, 4 sections", long_signals, lambda m, x: m.signal.sosfilt(m.fixed(SOS), x)),
    Row(
        "signal.sosfilt, 4 learnt sections",
        lambda size: [*signals(size), BALANCED.astype(np.float32)],
        lambda m, x, sos: m.signal.sosfilt(sos, x),
        oracle=lambda m, x, sos: m.signal.sosfilt(sos / sos[:, 3:4], x),
    ),
    Row("signal.sosfiltfilt", signals, lambda m, x: m.signal.sosfiltfilt(m.fixed(SOS), x)),
    Row("signal.lfilter, order 4", signals, lambda m, x: m.signal.lfilter(m.fixed(B), m.fixed(A), x)),
    Row(
        "signal.lfilter, with a state",
        lambda size: noises(signals_shape(size), (signals_shape(size)[0], 4)),
        lambda m, x, zi: m.signal.lfilter(m.fixed(B), m.fixed(A), x, zi=zi),
        batched=(0, 1),
    ),
    Row(
        "signal.sosfilt_varying, 4 sections",
        sweeps,
        lambda m, x, sos: m.signal.sosfilt_varying(sos, x),
        batched=(0, 1),
    ),
    Row("signal.filtfilt, order 4", signals, lambda m, x: m.signal.filtfilt(m.fixed(B), m.fixed(A), x)),
    Row(
        "signal.biquad",
        signals,
        lambda m, x: m.signal.biquad(x, B2, A2),
        oracle=lambda m, x: m.signal.lfilter(m.fixed(B2), m.fixed(A2), x),
    ),
    Row(
        "signal.biquad, learnt coefficients",
        lambda size: [*signals(size), B2.astype(np.float32), A2.astype(np.float32)],
        lambda m, x, b, a: m.signal.biquad(x, b, a),
        oracle=lambda m, x, b, a: m.signal.lfilter(b, a, x),
    ),
    Row(
        "signal.fir_filtfilt, 101 taps",
        signals,
        lambda m, x: m.signal.fir_filtfilt(x, SHORT),
        oracle=_convolved_twice,
    ),
    Row("signal.upfirdn, 3/2, 101 taps", signals, lambda m, x: m.signal.upfirdn(m.fixed(SHORT), x, 3, 2)),
    Row("signal.resample_poly, 160/441", signals, lambda m, x: m.signal.resample_poly(x, 160, 441, axis=1)),
    Row("signal.decimate, by 10", signals, lambda m, x: m.signal.decimate(x, 10)),
    Row("signal.resample, to 3/4", signals, lambda m, x: m.signal.resample(x, x.shape[1] * 3 // 4, axis=1)),
    Row(
        "signal.convolve, one row, 101 taps",
        one_signal,
        lambda m, x: m.signal.convolve(x.reshape(-1), m.fixed(SHORT))[None],
    ),
    Row(
        "signal.correlate, one row, 101 taps",
        one_signal,
        lambda m, x: m.signal.correlate(x.reshape(-1), m.fixed(SHORT))[None],
    ),
    Row(
        "signal.fftconvolve, 4097 taps", signals, lambda m, x: m.signal.fftconvolve(x, m.fixed(LONG), axes=1)
    ),
    Row("signal.oaconvolve, 4097 taps", signals, lambda m, x: m.signal.oaconvolve(x, m.fixed(LONG), axes=1)),
    Row("signal.savgol_filter, 31, cubic", signals, lambda m, x: m.signal.savgol_filter(x, 31, 3)),
]

_SPECTRA = [
    Row("signal.stft, 512, hop 128", signals, lambda m, x: m.signal.stft(x, padded=False, **_SEGMENTS)[2]),
    Row(
        "signal.istft, 512, hop 128",
        spectra,
        lambda m, z: m.signal.istft(z, time_axis=1, freq_axis=2, **_SEGMENTS)[1],
    ),
    Row(
        "signal.spectrogram, 512, hop 128",
        signals,
        lambda m, x: m.signal.spectrogram(x, detrend=False, **_SEGMENTS)[2],
    ),
    Row("signal.periodogram", signals, lambda m, x: m.signal.periodogram(x)[1]),
    Row("signal.welch, 512", signals, lambda m, x: m.signal.welch(x, nperseg=512)[1]),
    Row("signal.csd, 512", two_signals, lambda m, x, y: m.signal.csd(x, y, nperseg=512)[1], batched=(0, 1)),
    Row(
        "signal.coherence, 512",
        two_signals,
        lambda m, x, y: m.signal.coherence(x, y, nperseg=512)[1],
        batched=(0, 1),
    ),
    Row("signal.hilbert", signals, lambda m, x: m.signal.hilbert(x)),
    Row("signal.detrend", signals, lambda m, x: m.signal.detrend(x)),
]

ROWS = _FILTERS + _SPECTRA
