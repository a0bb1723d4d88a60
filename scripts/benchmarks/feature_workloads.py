"""The peers of `mlxbridge.features`."""

from typing import Any

import numpy as np
import scipy.signal
from signal_workloads import HANN, by_fft, fft_hilbert, squared, torch_stft
from workload import Peers

from mlxbridge.features.mel import mel_filters
from mlxbridge.selftest.rows.features import BANDS

HANN_400 = scipy.signal.get_window("hann", 400)
MELS = mel_filters(16000, 400, 80, 0, 8000, False, True).toarray().T


def mlx_frames(m: Any, x: Any, window: np.ndarray, hop: int) -> Any:
    """The spectra as [rows, frames, bins]."""
    shape = (len(x), (x.shape[1] - window.size) // hop + 1, window.size)
    return m.fft.rfft(m.xp.as_strided(x, shape, (x.shape[1], hop, 1)) * m.fixed(window))


def fft_band_power(m: Any, x: Any) -> Any:
    power, per_hz = squared(m.fft.rfft(x)), x.shape[1] / 250
    edges = [(int(np.ceil(low * per_hz)), int(high * per_hz) + 1) for low, high in BANDS]
    return m.xp.stack([power[:, first:end].sum(1) for first, end in edges], 1)


def torch_mel(m: Any, x: Any) -> Any:
    return torch_stft(m, x, HANN_400, 160, True).abs().square().mT @ m.fixed(MELS)


def mlx_mel(m: Any, x: Any) -> Any:
    return squared(mlx_frames(m, m.xp.pad(x, [(0, 0), (200, 200)]), HANN_400, 160)) @ m.fixed(MELS)


PEERS = {
    "features.spectrogram, 512, hop 128": Peers(
        {
            "PyTorch": lambda m, x: torch_stft(m, x, HANN).abs().square().mT,
            "MLX": lambda m, x: squared(mlx_frames(m, x, HANN, 128)),
        }
    ),
    "features.mel_spectrogram, 400, hop 160, 80 mels": Peers({"PyTorch": torch_mel, "MLX": mlx_mel}),
    "features.band_power, 5 bands": Peers(by_fft(fft_band_power)),
    "features.envelope": Peers(by_fft(lambda m, x: abs(fft_hilbert(m, x)))),
}
