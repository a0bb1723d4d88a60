"""The mel scale, and banks of triangular filters spaced evenly on it."""

from typing import Any

import numpy as np

# Slaney's scale is linear up to a knee at 1 kHz, and above it gains 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0
_LOG_STEP = np.log(6.4) / 27


def _to_mels(hz: np.ndarray, htk: bool) -> np.ndarray:
    if htk:
        return 2595 * np.log10(1 + hz / 700)
    ratio = hz / _KNEE_HZ
    return _KNEE_MELS * np.minimum(ratio, 1) + np.log(np.maximum(ratio, 1)) / _LOG_STEP


def _to_hz(mels: np.ndarray, htk: bool) -> np.ndarray:
    if htk:
        return 700 * (10 ** (mels / 2595) - 1)
    return _KNEE_HZ * np.minimum(mels / _KNEE_MELS, 1) * np.exp(_LOG_STEP * np.maximum(mels - _KNEE_MELS, 0))


def mel_filters(
    sample_rate: float, n_fft: int, n_mels: int, fmin: float, fmax: float, htk: bool, unit_area: bool
) -> Any:
    """A sparse [n_mels, bins] array of triangles, each reaching from one neighbour's peak to the other's."""
    from scipy.sparse import csr_array

    lowest, highest = _to_mels(np.array([fmin, fmax]), htk)
    corners = _to_hz(np.linspace(lowest, highest, n_mels + 2), htk)
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    heights = 2 / (corners[2:] - corners[:-2]) if unit_area else np.ones(n_mels)
    return csr_array(
        np.stack([np.interp(bins, corners[i : i + 3], [0, h, 0]) for i, h in enumerate(heights)])
    )
