"""The workloads of `mlxbridge.signal` and `mlxbridge.features`, on rows of float32 noise."""

from functools import cache, partial
from typing import Any

import numpy as np
import scipy.signal
from harness import ON_GPU
from workload import Form, Workload, noise

from mlxbridge.features.mel import mel_filters

SHAPES = {
    "small": (8, 4000),
    "large": (64, 1 << 20) if ON_GPU else (16, 1 << 17),
    "clips": (1000 if ON_GPU else 40, 44100),
}

SOS = scipy.signal.butter(8, 0.2, output="sos")
B, A = scipy.signal.butter(4, 0.2)
B2, A2 = scipy.signal.butter(2, 0.2)
SHORT, LONG = scipy.signal.firwin(101, 0.2), scipy.signal.firwin(4097, 0.2)[None]
SHORT_ROW = SHORT[None]
DECIMATION = scipy.signal.cheby1(8, 0.05, 0.08, output="sos")
HANN, HANN_400 = (scipy.signal.get_window("hann", length) for length in (512, 400))
HANN_SPECTRUM, HANN_DENSITY = HANN / HANN.sum(), HANN / np.linalg.norm(HANN)
FOLD = np.r_[1, [2] * 255, 1.0][:, None]
MELS = mel_filters(16000, 400, 80, 0, 8000, False, True).toarray().T
BANDS = [(1, 4), (4, 8), (8, 13), (13, 30), (30, 100)]
SEGMENTS = {"window": "hann", "nperseg": 512, "noverlap": 384}


def rows(size: str) -> list[np.ndarray]:
    return [noise(SHAPES[size])]


def two_rows(size: str) -> list[np.ndarray]:
    return [noise(SHAPES[size]), noise(SHAPES[size], 1)]


def one_row(size: str) -> list[np.ndarray]:
    return [noise(SHAPES[size]).reshape(1, -1)[:, : 1 << 24]]


def spectra(size: str) -> list[np.ndarray]:
    """Laid out as `stft` leaves them, with each frame's bins together."""
    count, length = SHAPES[size]
    frames = noise((1, length // 128 + 1, 2 * 257)).view(np.complex64).copy()
    frames[..., ::256] = frames[..., ::256].real
    return [np.tile(frames, (count, 1, 1))]


def like_scipy(name: str, call: Form, inputs: Any = rows, **more: Any) -> Workload:
    """A function that SciPy, CuPy and mlx-signal-processing have under the same name."""
    peers = dict.fromkeys(("SciPy", "CuPy", "mlx-signal-processing"), call) | more.pop("peers", {})
    return Workload(f"signal.{name}", inputs, more.pop("ours", call), peers, oracle=call, **more)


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


def fft_band_power(m: Any, x: Any) -> Any:
    power, per_hz = squared(m.fft.rfft(x)), x.shape[1] / 250
    edges = [(int(np.ceil(low * per_hz)), int(high * per_hz) + 1) for low, high in BANDS]
    return m.xp.stack([power[:, first:end].sum(1) for first, end in edges], 1)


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


def mlx_frames(m: Any, x: Any, window: np.ndarray, hop: int) -> Any:
    """The spectra as [rows, frames, bins]."""
    shape = (len(x), (x.shape[1] - window.size) // hop + 1, window.size)
    return m.fft.rfft(m.xp.as_strided(x, shape, (x.shape[1], hop, 1)) * m.fixed(window))


def torch_segments(m: Any, x: Any) -> Any:
    """Welch's detrended segments, as [rows, bins, frames]."""
    frames = x.unfold(1, 512, 256)
    return m.fft.rfft((frames - frames.mean(2, keepdim=True)) * m.fixed(HANN_DENSITY)).mT


def torch_csd(m: Any, x: Any, y: Any) -> Any:
    return (torch_segments(m, x).conj() * torch_segments(m, y)).mean(2) * m.fixed(FOLD)[:, 0]


def torch_coherence(m: Any, x: Any, y: Any) -> Any:
    x, y = torch_segments(m, x), torch_segments(m, y)
    return squared((x.conj() * y).sum(2)) / (squared(x).sum(2) * squared(y).sum(2))


def twice(form: Form) -> Form:
    return lambda m, x: form(m, form(m, x))


FILTERS = [
    like_scipy(
        "sosfilt, 4 sections",
        lambda m, x: m.signal.sosfilt(m.fixed(SOS), x),
        peers={"torchaudio": lambda m, x: audio_sosfilt(m, x, m.fixed(SOS))},
        targets={"CuPy": 10},
    ),
    like_scipy(
        "sosfiltfilt",
        lambda m, x: m.signal.sosfiltfilt(m.fixed(SOS), x),
        peers={"torchaudio": partial(audio_sosfiltfilt, sos=SOS)},
        inexact=["torchaudio"],
        targets={"CuPy": 10},
    ),
    like_scipy(
        "lfilter, order 4",
        lambda m, x: m.signal.lfilter(m.fixed(B), m.fixed(A), x),
        peers=audio_lfilter(B, A),
    ),
    like_scipy(
        "filtfilt, order 4",
        lambda m, x: m.signal.filtfilt(m.fixed(B), m.fixed(A), x),
        peers={"torchaudio": lambda m, x: m.audio.filtfilt(x, m.fixed(A), m.fixed(B), clamp=False)},
        inexact=["torchaudio"],
    ),
    like_scipy(
        "biquad",
        lambda m, x: m.signal.lfilter(m.fixed(B2), m.fixed(A2), x),
        ours=lambda m, x: m.signal.biquad(x, B2, A2),
        peers=audio_lfilter(B2, A2),
    ),
    like_scipy(
        "biquad, learnt coefficients",
        lambda m, x, b, a: m.signal.lfilter(b, a, x),
        lambda size: [*rows(size), np.float32(B2), np.float32(A2)],
        ours=lambda m, x, b, a: m.signal.biquad(x, b, a),
        peers={"torchaudio": lambda m, x, b, a: m.audio.lfilter(x, a, b, clamp=False)},
    ),
    like_scipy(
        "fir_filtfilt, 101 taps",
        twice(lambda m, x: m.signal.oaconvolve(x, m.fixed(SHORT_ROW), "same", 1)),
        ours=lambda m, x: m.signal.fir_filtfilt(x, SHORT),
        peers={"PyTorch": twice(partial(torch_fir, padding=50))},
    ),
    like_scipy(
        "upfirdn, 3/2, 101 taps",
        lambda m, x: m.signal.upfirdn(m.fixed(SHORT), x, 3, 2),
        peers={
            "PyTorch": lambda m, x: m.nn.conv_transpose1d(x[:, None], m.fixed(SHORT)[None, None], stride=3)[
                :, 0, ::2
            ]
        },
    ),
    like_scipy(
        "resample_poly, 160/441",
        lambda m, x: m.signal.resample_poly(x, 160, 441, axis=1),
        peers={"torchaudio": lambda m, x: audio_resampler(m)(x)},
        inexact=["torchaudio"],
        targets={"torchaudio": 4, "CuPy": 4},
    ),
    like_scipy(
        "decimate, by 10",
        lambda m, x: m.signal.decimate(x, 10),
        peers={"torchaudio": lambda m, x: audio_sosfiltfilt(m, x, DECIMATION)[:, ::10]},
        inexact=["torchaudio"],
    ),
    like_scipy(
        "resample, to 3/4",
        lambda m, x: m.signal.resample(x, x.shape[1] * 3 // 4, axis=1),
        peers=by_fft(fft_resample),
    ),
    *(
        like_scipy(
            f"{name}, one row, 101 taps",
            lambda m, x, name=name: getattr(m.signal, name)(x.reshape(-1), m.fixed(SHORT))[None],
            one_row,
            peers=by_fft(partial(fft_convolve, taps=SHORT))
            | {"PyTorch, direct": partial(torch_fir, padding=100)},
        )
        for name in ("convolve", "correlate")
    ),
    *(
        like_scipy(
            f"{name}, 4097 taps",
            lambda m, x, name=name: getattr(m.signal, name)(x, m.fixed(LONG), axes=1),
            peers=by_fft(fft_convolve),
        )
        for name in ("fftconvolve", "oaconvolve")
    ),
]

SPECTRA = [
    like_scipy(
        "stft, 512, hop 128",
        lambda m, x: m.signal.stft(x, padded=False, **SEGMENTS)[2],
        peers={"PyTorch": partial(torch_stft, window=HANN_SPECTRUM, center=True)},
    ),
    like_scipy(
        "istft, 512, hop 128",
        lambda m, z: m.signal.istft(z, time_axis=1, freq_axis=2, **SEGMENTS)[1],
        spectra,
        peers={"PyTorch": lambda m, z: m.xp.istft(z.mT, 512, 128, window=m.fixed(HANN_SPECTRUM))},
    ),
    like_scipy(
        "spectrogram, 512, hop 128",
        lambda m, x: m.signal.spectrogram(x, detrend=False, **SEGMENTS)[2],
        peers={"PyTorch": lambda m, x: torch_stft(m, x, HANN_DENSITY).abs().square() * m.fixed(FOLD)},
        targets={"CuPy": 3, "PyTorch": 3},
    ),
    like_scipy(
        "periodogram",
        lambda m, x: m.signal.periodogram(x)[1],
        peers=by_fft(fft_periodogram),
    ),
    like_scipy(
        "welch, 512",
        lambda m, x: m.signal.welch(x, nperseg=512)[1],
        peers={"PyTorch": lambda m, x: squared(torch_segments(m, x)).mean(2) * m.fixed(FOLD)[:, 0]},
        targets={"CuPy": 5},
    ),
    like_scipy(
        "csd, 512",
        lambda m, x, y: m.signal.csd(x, y, nperseg=512)[1],
        two_rows,
        peers={"PyTorch": torch_csd},
        batched=(0, 1),
    ),
    like_scipy(
        "coherence, 512",
        lambda m, x, y: m.signal.coherence(x, y, nperseg=512)[1],
        two_rows,
        peers={"PyTorch": torch_coherence},
        batched=(0, 1),
    ),
    like_scipy("hilbert", lambda m, x: m.signal.hilbert(x), peers=by_fft(fft_hilbert)),
    Workload(
        "signal.detrend",
        rows,
        lambda m, x: m.signal.detrend(x),
        dict.fromkeys(("SciPy", "CuPy", "PyTorch", "MLX"), plain_detrend),
    ),
]

FEATURES = [
    Workload(
        "features.spectrogram, 512, hop 128",
        rows,
        lambda m, x: m.features.spectrogram(x, 512, 128),
        {
            "PyTorch": lambda m, x: torch_stft(m, x, HANN).abs().square().mT,
            "MLX": lambda m, x: squared(mlx_frames(m, x, HANN, 128)),
        },
    ),
    Workload(
        "features.mel_spectrogram, 400, hop 160, 80 mels",
        rows,
        lambda m, x: m.features.mel_spectrogram(x, 16000, 400, 160, 80),
        {
            "PyTorch": lambda m, x: torch_stft(m, x, HANN_400, 160, True).abs().square().mT @ m.fixed(MELS),
            "MLX": lambda m, x: (
                squared(mlx_frames(m, m.xp.pad(x, [(0, 0), (200, 200)]), HANN_400, 160)) @ m.fixed(MELS)
            ),
        },
    ),
    Workload(
        "features.band_power, 5 bands",
        rows,
        lambda m, x: m.features.band_power(x, 250, BANDS),
        by_fft(fft_band_power),
    ),
    Workload(
        "features.envelope",
        rows,
        lambda m, x: m.features.envelope(x),
        by_fft(lambda m, x: abs(fft_hilbert(m, x))),
    ),
]

WORKLOADS = FILTERS + SPECTRA + FEATURES
