"""The peers of `mlxbridge.signal`."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.signal
from workload import ARRAY_LIBRARIES, Peers

from mlxbridge.selftest.rows.row import Form, Row
from mlxbridge.selftest.rows.signal import A2, B2, LONG, ROWS, SHORT, SOS, A, B

DECIMATION = scipy.signal.cheby1(8, 0.05, 0.08, output="sos")
HANN = scipy.signal.get_window("hann", 512)
HANN_SPECTRUM = HANN / HANN.sum()
HANN_DENSITY = HANN / np.linalg.norm(HANN)
SAVGOL = scipy.signal.savgol_coeffs(31, 3)
FOLD = np.r_[1, [2] * 255, 1.0][:, None]


def by_fft(form: Form) -> dict[str, Form]:
    return dict.fromkeys(("SciPy, by FFT", "CuPy, by FFT", "PyTorch", "MLX"), form)


def audio_sosfilt(m: Any, x: Any, sos: Any) -> Any:
    for section in sos:
        x = m.audio.lfilter(x, section[3:], section[:3], clamp=False)
    return x


def audio_sosfiltfilt(m: Any, x: Any, sos: np.ndarray) -> Any:
    return audio_sosfilt(m, audio_sosfilt(m, x, m.fixed(sos)).flip(-1), m.fixed(sos)).flip(-1)


def audio_lfilter(b: np.ndarray, a: np.ndarray) -> dict[str, Form]:
    return {"torchaudio": lambda m, x: m.audio.lfilter(x, m.fixed(a), m.fixed(b), clamp=False)}


@cache
def audio_resampler(m: Any) -> Any:
    """The transform keeps its filter between calls."""
    return m.transforms.Resample(441, 160).to(m.device)


def torch_fir(m: Any, x: Any, padding: int) -> Any:
    """The taps are symmetric, so it does not matter that this correlates."""
    return m.nn.conv1d(x[:, None], m.fixed(SHORT)[None, None], padding=padding)[:, 0]


def fft_convolve(m: Any, x: Any, taps: np.ndarray = LONG) -> Any:
    length = x.shape[1] + taps.size - 1
    size = scipy.fft.next_fast_len(length, real=True)
    return m.fft.irfft(m.fft.rfft(x, size) * m.fft.rfft(m.fixed(taps), size), size)[:, :length]


@cache
def one_sided(length: int) -> np.ndarray:
    return np.r_[1, [2.0] * (length // 2 - 1), 1]


def fft_hilbert(m: Any, x: Any) -> Any:
    return m.fft.ifft(m.fft.rfft(x) * m.fixed(one_sided(x.shape[1])), x.shape[1])


@cache
def resampling_gains(size: int) -> np.ndarray:
    return 0.75 * np.r_[[1.0] * (size // 2), 2 - size % 2]


def fft_resample(m: Any, x: Any) -> Any:
    size = x.shape[1] * 3 // 4
    return m.fft.irfft(m.fft.rfft(x)[:, : size // 2 + 1] * m.fixed(resampling_gains(size)), size)


def squared(z: Any) -> Any:
    return z.real * z.real + z.imag * z.imag


def fft_periodogram(m: Any, x: Any) -> Any:
    return squared(m.fft.rfft(x - x.mean(1)[:, None])) * (m.fixed(one_sided(x.shape[1])) / x.shape[1])


@cache
def unit_ramp(length: int) -> np.ndarray:
    ramp = np.arange(length) - (length - 1) / 2
    return ramp / np.linalg.norm(ramp)


def plain_detrend(m: Any, x: Any) -> Any:
    ramp = m.fixed(unit_ramp(x.shape[1]))
    return x - x.mean(1)[:, None] - (x * ramp).sum(1)[:, None] * ramp


def torch_stft(m: Any, x: Any, window: np.ndarray, hop: int = 128, center: bool = False) -> Any:
    options = {"center": center, "pad_mode": "constant", "return_complex": True}
    return m.xp.stft(x, window.size, hop, window=m.fixed(window), **options)


def torch_segments(m: Any, x: Any) -> Any:
    """Welch's detrended segments, as [rows, bins, frames]."""
    frames = x.unfold(1, 512, 256)
    return m.fft.rfft((frames - frames.mean(2, keepdim=True)) * m.fixed(HANN_DENSITY)).mT


def torch_csd(m: Any, x: Any, y: Any) -> Any:
    return (torch_segments(m, x).conj() * torch_segments(m, y)).mean(2) * m.fixed(FOLD)[:, 0]


def torch_coherence(m: Any, x: Any, y: Any) -> Any:
    x, y = torch_segments(m, x), torch_segments(m, y)
    return squared((x.conj() * y).sum(2)) / (squared(x).sum(2) * squared(y).sum(2))


def torch_upfirdn(m: Any, x: Any) -> Any:
    return m.nn.conv_transpose1d(x[:, None], m.fixed(SHORT)[None, None], stride=3)[:, 0, ::2]


def torch_savgol(m: Any, x: Any) -> Any:
    return m.nn.conv1d(x[:, None], m.fixed(SAVGOL)[None, None], padding=15)[:, 0]


_SHORT_CONVOLUTION = Peers(
    by_fft(partial(fft_convolve, taps=SHORT)) | {"PyTorch, direct": partial(torch_fir, padding=100)}
)
_OWN_FORMS = {
    "signal.sosfilt, 4 sections": Peers(
        {"torchaudio": lambda m, x: audio_sosfilt(m, x, m.fixed(SOS))}, targets={"CuPy": 10}
    ),
    "signal.sosfiltfilt": Peers(
        {"torchaudio": partial(audio_sosfiltfilt, sos=SOS)}, inexact=["torchaudio"], targets={"CuPy": 10}
    ),
    "signal.lfilter, order 4": Peers(audio_lfilter(B, A)),
    "signal.filtfilt, order 4": Peers(
        {"torchaudio": lambda m, x: m.audio.filtfilt(x, m.fixed(A), m.fixed(B), clamp=False)},
        inexact=["torchaudio"],
    ),
    "signal.biquad": Peers(audio_lfilter(B2, A2)),
    "signal.biquad, learnt coefficients": Peers(
        {"torchaudio": lambda m, x, b, a: m.audio.lfilter(x, a, b, clamp=False)}
    ),
    "signal.fir_filtfilt, 101 taps": Peers({"PyTorch": lambda m, x: torch_fir(m, torch_fir(m, x, 50), 50)}),
    "signal.upfirdn, 3/2, 101 taps": Peers({"PyTorch": torch_upfirdn}),
    "signal.resample_poly, 160/441": Peers(
        {"torchaudio": lambda m, x: audio_resampler(m)(x)},
        inexact=["torchaudio"],
        targets={"torchaudio": 4, "CuPy": 4},
    ),
    "signal.decimate, by 10": Peers(
        {"torchaudio": lambda m, x: audio_sosfiltfilt(m, x, DECIMATION)[:, ::10]}, inexact=["torchaudio"]
    ),
    "signal.resample, to 3/4": Peers(by_fft(fft_resample)),
    "signal.convolve, one row, 101 taps": _SHORT_CONVOLUTION,
    "signal.correlate, one row, 101 taps": _SHORT_CONVOLUTION,
    "signal.fftconvolve, 4097 taps": Peers(by_fft(fft_convolve)),
    "signal.oaconvolve, 4097 taps": Peers(by_fft(fft_convolve)),
    "signal.savgol_filter, 31, cubic": Peers(
        {"PyTorch": torch_savgol}, inexact=["PyTorch"], targets={"PyTorch": 2}
    ),
    "signal.stft, 512, hop 128": Peers({"PyTorch": partial(torch_stft, window=HANN_SPECTRUM, center=True)}),
    "signal.istft, 512, hop 128": Peers(
        {"PyTorch": lambda m, z: m.xp.istft(z.mT, 512, 128, window=m.fixed(HANN_SPECTRUM))}
    ),
    "signal.spectrogram, 512, hop 128": Peers(
        {"PyTorch": lambda m, x: torch_stft(m, x, HANN_DENSITY).abs().square() * m.fixed(FOLD)},
        targets={"CuPy": 3, "PyTorch": 3},
    ),
    "signal.periodogram": Peers(by_fft(fft_periodogram)),
    "signal.welch, 512": Peers(
        {"PyTorch": lambda m, x: squared(torch_segments(m, x)).mean(2) * m.fixed(FOLD)[:, 0]},
        targets={"CuPy": 5},
    ),
    "signal.csd, 512": Peers({"PyTorch": torch_csd}),
    "signal.coherence, 512": Peers({"PyTorch": torch_coherence}),
    "signal.hilbert": Peers(by_fft(fft_hilbert)),
    "signal.detrend": Peers(dict.fromkeys(ARRAY_LIBRARIES, plain_detrend)),
}


def _with_namesakes(row: Row) -> Peers:
    """SciPy, CuPy and mlx-signal-processing take the oracle's form, unless they have a quicker one."""
    peers = _OWN_FORMS.get(row.name, Peers())
    if row.oracle is None and not hasattr(scipy.signal, row.function.removeprefix("signal.")):
        return peers
    namesakes = dict.fromkeys(("SciPy", "CuPy", "mlx-signal-processing"), row.oracle or row.call)
    return replace(peers, forms=namesakes | dict(peers.forms))


PEERS = {row.name: _with_namesakes(row) for row in ROWS}
