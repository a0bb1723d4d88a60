"""The definitions of `mlxbridge.features`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view


def spectrogram(
    x: np.ndarray,
    n_fft: int,
    hop_length: int,
    window: Any = "hann",
    power: float | None = 2.0,
    log: bool = False,
    center: bool = False,
    *,
    win_length: int | None = None,
    pad_mode: Any = "constant",
) -> np.ndarray:
    if not isinstance(window, np.ndarray):
        window = scipy.signal.get_window(window, win_length or n_fft)
    spare = n_fft - window.size
    window = np.pad(window, (spare // 2, spare - spare // 2))
    if center:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2, n_fft // 2)], pad_mode)
    frames = sliding_window_view(x, n_fft, axis=-1)[..., ::hop_length, :]
    spectra = np.fft.rfft(frames * window)
    values = spectra if power is None else np.abs(spectra) ** power
    return np.log(values + 1e-8) if log else values


def mel_spectrogram(
    x: np.ndarray, sample_rate: float, n_fft: int, hop_length: int, n_mels: int
) -> np.ndarray:
    """With librosa's defaults: Slaney's scale up to half the sample rate, and filters of unit area."""
    nyquist = sample_rate / 2
    top = 3 * nyquist / 200 if nyquist < 1000 else 15 + 27 * np.log(nyquist / 1000) / np.log(6.4)
    mels = np.linspace(0, top, n_mels + 2)
    corners = np.where(mels < 15, 200 * mels / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hz = np.fft.rfftfreq(n_fft, 1 / sample_rate)[:, None]
    triangles = np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(0)
    return spectrogram(x, n_fft, hop_length, center=True) @ (2 * triangles / (high - low))


def mfcc(
    x: np.ndarray, sample_rate: float, n_mfcc: int, *, n_fft: int, hop_length: int, n_mels: int
) -> np.ndarray:
    decibels = 10 * np.log10(mel_spectrogram(x, sample_rate, n_fft, hop_length, n_mels).clip(1e-10))
    decibels = np.maximum(decibels, decibels.max((-2, -1), keepdims=True) - 80)
    return scipy.fft.dct(decibels, norm="ortho")[..., :n_mfcc]


def fbank(waveform: np.ndarray, *, num_mel_bins: int = 23) -> np.ndarray:
    """With Kaldi's defaults: at 16 kHz, frames of 400 samples that lie 160 apart."""
    frames = sliding_window_view(waveform, 400, axis=-1)[..., ::160, :]
    frames = frames - frames.mean(-1, keepdims=True)
    frames = frames - 0.97 * frames[..., np.arange(-1, 399).clip(0)]
    power = np.abs(np.fft.rfft(frames * np.hanning(400) ** 0.85, 512)) ** 2
    mels = np.log1p(np.fft.rfftfreq(512, 1 / 16000) / 700)
    corners, step = np.linspace(np.log1p(20 / 700), mels[-1], num_mel_bins + 2, retstep=True)
    filters = (1 - np.abs(mels[:, None] - corners[1:-1]) / step).clip(0)
    return np.log((power @ filters).clip(np.finfo(np.float32).eps))


def band_power(x: np.ndarray, fs: float, bands: Sequence[tuple[float, float]]) -> np.ndarray:
    power, hz = np.abs(np.fft.rfft(x)) ** 2, np.arange(x.shape[-1] // 2 + 1) * fs / x.shape[-1]
    sums = []
    for low, high in bands:
        distance = np.abs(hz - hz.clip(low, high))
        sums.append(power[..., distance == 0].sum(-1) if 0 in distance else power[..., distance.argmin()])
    return np.stack(sums, axis=-1)


def envelope(x: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.abs(scipy.signal.hilbert(x, axis=axis))
