"""The mel scale, and banks of triangular filters spaced evenly on it."""

from __future__ import annotations

from math import inf
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most, checked_points, positive
from mlxbridge.common.sparse import SparseMatrix
from mlxbridge.common.warn import warn
from mlxbridge.signal.spectral.segments import checked_rate

MelNorm = Literal["slaney"] | None

MAX_BANDS = 1 << 14
_MAX_DENSE = 1 << 28

# Slaney's scale is linear up to a knee at 1 kHz, and above it gains 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0
_LOG_STEP = np.log(6.4) / 27


@entry_point()
def mel_filters(
    sample_rate: float,
    n_fft: int,
    n_mels: int = 128,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: MelNorm = "slaney",
) -> mx.array:
    """The triangular filters that `mel_spectrogram` applies. It warns of any that holds no bin.

    Unlike `librosa.filters.mel`, it takes no number for `norm`.

    Args:
        sample_rate: In Hz.
        n_fft: The size of the transform.
        n_mels: How many filters, at most 2^14.
        fmin, fmax: The outer edges of the filters in Hz; by default zero and half the sample rate.
        htk: Use HTK's mel scale, not Slaney's.
        norm: "slaney" gives each filter unit area, and None a peak of one.

    Returns:
        Float32 `[n_mels, n_fft // 2 + 1]`, of at most 2^28 values.

    >>> features.mel_filters(16000, 400, 80).shape
    (80, 201)
    """
    at_most(n_mels * (n_fft // 2 + 1), "n_mels × the bins of n_fft", _MAX_DENSE)
    bank = mel_bank(sample_rate, checked_points(n_fft, "n_fft"), n_mels, fmin, fmax, htk, norm)
    return mx.array(bank.compressed_rows().toarray())


def mel_bank(
    sample_rate: float, n_fft: int, n_mels: int, fmin: float, fmax: float | None, htk: bool, norm: MelNorm
) -> SparseMatrix:
    """`mel_filters` as a sparse matrix."""
    sample_rate = checked_rate(sample_rate)
    n_mels = at_most(positive(n_mels, "n_mels"), "n_mels", MAX_BANDS)
    fmax = sample_rate / 2 if fmax is None else fmax
    if not 0 <= fmin < fmax < inf:
        raise ValueError(f"the filters need 0 <= fmin < fmax, got {fmin} and {fmax}")
    if norm not in ("slaney", None):
        raise ValueError(f"norm must be 'slaney' or None, got {norm!r}")
    design = sample_rate, n_fft, n_mels, float(fmin), float(fmax), bool(htk), bool(norm)
    return warned_if_empty(SparseMatrix(_triangles_in_hz, design))


def warned_if_empty(bank: SparseMatrix) -> SparseMatrix:
    if count := bank.empty_rows():
        warn(
            f"{count} of the mel bands are empty, since no bin lies in them: use fewer, or a larger transform"
        )
    return bank


def to_mels(hz: np.ndarray, htk: bool) -> np.ndarray:
    if htk:
        return 2595 * np.log10(1 + hz / 700)
    ratio = hz / _KNEE_HZ
    return _KNEE_MELS * np.minimum(ratio, 1) + np.log(np.maximum(ratio, 1)) / _LOG_STEP


def corners_in_hz(count: int, fmin: float, fmax: float, htk: bool) -> np.ndarray:
    """The peaks of `count` filters, between the outer edges."""
    lowest, highest = to_mels(np.array([fmin, fmax]), htk)
    mels = np.linspace(lowest, highest, count + 2)
    if htk:
        return 700 * (10 ** (mels / 2595) - 1)
    return _KNEE_HZ * np.minimum(mels / _KNEE_MELS, 1) * np.exp(_LOG_STEP * np.maximum(mels - _KNEE_MELS, 0))


def triangles(corners: np.ndarray, bins: np.ndarray) -> Any:
    """A sparse [filters, bins] array. Each filter rises from a corner to the next, and falls again."""
    from scipy.sparse import csr_array

    columns = np.flatnonzero((bins > corners[0]) & (bins < corners[-1]))
    below = np.searchsorted(corners, bins[columns], side="right") - 1
    rising = (bins[columns] - corners[below]) / np.diff(corners)[below]
    places = np.concatenate([below + 1, below]), np.tile(columns, 2)
    # A row for each corner, of which the outer two are no filter's peak.
    return csr_array((np.concatenate([rising, 1 - rising]), places), shape=(corners.size, bins.size))[1:-1]


def _triangles_in_hz(
    sample_rate: float, n_fft: int, n_mels: int, fmin: float, fmax: float, htk: bool, unit_area: bool
) -> Any:
    corners = corners_in_hz(n_mels, fmin, fmax, htk)
    filters = triangles(corners, np.fft.rfftfreq(n_fft, 1 / sample_rate))
    return filters * (2 / (corners[2:] - corners[:-2]))[:, None] if unit_area else filters
