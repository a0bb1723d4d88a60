"""The peers of `mlxbridge.features`."""

from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
from signal_workloads import HANN, by_fft, fft_hilbert, squared, torch_stft
from workload import Peers

from mlxbridge.features import mel_filters
from mlxbridge.features.mel import corners_in_hz, to_mels, triangles
from mlxbridge.selftest.rows.features import BANDS

HANN_400 = scipy.signal.get_window("hann", 400)
MELS, FEWER_MELS = (np.array(mel_filters(16000, 400, count)).T for count in (80, 40))
COSINES = scipy.fft.dct(np.eye(40), norm="ortho")[:, :13]
POVEY = np.hanning(400) ** 0.85
KALDI_MELS = triangles(
    to_mels(corners_in_hz(80, 20, 8000, True), True), to_mels(np.fft.rfftfreq(512, 1 / 16000), True)
).T.toarray()


def mlx_frames(m: Any, x: Any, window: np.ndarray, hop: int) -> Any:
    """The spectra as [rows, frames, bins]."""
    shape = (len(x), (x.shape[1] - window.size) // hop + 1, window.size)
    return m.fft.rfft(m.xp.as_strided(x, shape, (x.shape[1], hop, 1)) * m.fixed(window))


def fft_band_power(m: Any, x: Any) -> Any:
    power, per_hz = squared(m.fft.rfft(x)), x.shape[1] / 250
    edges = [(int(np.ceil(low * per_hz)), int(high * per_hz) + 1) for low, high in BANDS]
    return m.xp.stack([power[:, first:end].sum(1) for first, end in edges], 1)


def torch_mel(m: Any, x: Any, filters: np.ndarray = MELS) -> Any:
    return torch_stft(m, x, HANN_400, 160, True).abs().square().mT @ m.fixed(filters)


def mlx_mel(m: Any, x: Any) -> Any:
    return squared(mlx_frames(m, m.xp.pad(x, [(0, 0), (200, 200)]), HANN_400, 160)) @ m.fixed(MELS)


def torch_mfcc(m: Any, x: Any) -> Any:
    decibels = 10 * torch_mel(m, x, FEWER_MELS).clamp(min=1e-10).log10()
    return decibels.maximum(decibels.amax((1, 2), keepdim=True) - 80) @ m.fixed(COSINES)


def torch_fbank(m: Any, x: Any) -> Any:
    """torchaudio's own takes one signal at a time."""
    frames = x.unfold(1, 400, 160)
    frames = frames - frames.mean(2, keepdim=True)
    frames = frames - 0.97 * m.xp.cat([frames[..., :1], frames[..., :-1]], 2)
    power = m.fft.rfft(frames * m.fixed(POVEY), 512).abs().square()
    return (power @ m.fixed(KALDI_MELS)).clamp(min=2**-23).log()


def audio_fbank(m: Any, x: Any) -> Any:
    return m.xp.stack([m.kaldi.fbank(row[None], num_mel_bins=80) for row in x])


PEERS = {
    "features.spectrogram, 512, hop 128": Peers(
        {
            "PyTorch": lambda m, x: torch_stft(m, x, HANN).abs().square().mT,
            "MLX": lambda m, x: squared(mlx_frames(m, x, HANN, 128)),
        }
    ),
    "features.mel_spectrogram, 400, hop 160, 80 mels": Peers({"PyTorch": torch_mel, "MLX": mlx_mel}),
    "features.mfcc, 400, hop 160, 13 of 40": Peers({"PyTorch": torch_mfcc}, targets={"PyTorch": 2}),
    "features.fbank, 80 mels": Peers(
        {"PyTorch": torch_fbank, "torchaudio": audio_fbank}, targets={"PyTorch": 2, "torchaudio": 2}
    ),
    "features.band_power, 5 bands": Peers(by_fft(fft_band_power)),
    "features.envelope": Peers(by_fft(lambda m, x: abs(fft_hilbert(m, x)))),
}
