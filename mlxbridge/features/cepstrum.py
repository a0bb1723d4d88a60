"""Mel-frequency cepstral coefficients."""

from __future__ import annotations

from math import inf, log
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most, positive
from mlxbridge.common.peak import peak
from mlxbridge.common.sparse import SparseMatrix
from mlxbridge.features.analysis import DB_FLOOR, PadMode, checked_floor
from mlxbridge.features.mel import MelNorm
from mlxbridge.features.spectrograms import mel_spectrogram
from mlxbridge.signal.windows import WindowLike

_MAX_BANDS = 1 << 12  # the cosine transform is a dense matrix


@entry_point("x", "window")
def mfcc(
    x: ArrayLike,
    sample_rate: float = 22050,
    n_mfcc: int = 20,
    *,
    n_fft: int = 2048,
    hop_length: int = 512,
    n_mels: int = 128,
    dct_type: Literal[1, 2, 3] = 2,
    norm: Literal["ortho"] | None = "ortho",
    lifter: float = 0,
    floor: float = DB_FLOOR,
    top_db: float | None = 80.0,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    mel_norm: MelNorm = "slaney",
    window: WindowLike = "hann",
    win_length: int | None = None,
    power: float = 2.0,
    center: bool = True,
    pad_mode: PadMode = "constant",
) -> mx.array:
    """The cosine transform of a mel spectrogram in decibels.

    Unlike `librosa.feature.mfcc`, it puts frames before coefficients, and measures `top_db` from each
    signal's own peak, so that no signal in a batch affects another.

    Args:
        x: `[..., samples]`.
        sample_rate: In Hz.
        n_mfcc: How many coefficients to keep, of as many as there are bands.
        n_fft, hop_length: Samples in a frame, and from one frame to the next.
        n_mels: How many bands, at most 2^12.
        dct_type, norm: As in `scipy.fft.dct`.
        lifter: If positive, coefficient k is multiplied by 1 + (lifter / 2)·sin(π(k + 1) / lifter).
        floor: The least power that a band is taken to have.
        top_db: Nor is a band taken to lie further than this below the peak. None sets no such bound.
        fmin, fmax, htk, mel_norm: As in `mel_spectrogram`, which calls the last `norm`.
        window, win_length, power, center, pad_mode: As in `spectrogram`.

    Returns:
        Float32 `[..., frames, n_mfcc]`.

    >>> features.mfcc(mx.ones(16000), 16000, 13, n_fft=400, hop_length=160, n_mels=40).shape
    (101, 13)
    """
    count = min(positive(n_mfcc, "n_mfcc"), at_most(n_mels, "n_mels", _MAX_BANDS))
    if dct_type not in (1, 2, 3) or norm not in ("ortho", None):
        raise ValueError(f"dct_type must be 1, 2 or 3, and norm 'ortho' or None; got {dct_type} and {norm!r}")
    if not 0 <= lifter < inf:
        raise ValueError(f"lifter must not be negative, got {lifter}")
    if top_db is not None and not top_db >= 0:
        raise ValueError(f"top_db must not be negative, got {top_db}")
    bands = mel_spectrogram(
        x,
        sample_rate,
        n_fft,
        hop_length,
        n_mels,
        fmin=fmin,
        fmax=fmax,
        htk=htk,
        norm=mel_norm,
        window=window,
        win_length=win_length,
        power=power,
        center=center,
        pad_mode=pad_mode,
    )
    least: float | mx.array = checked_floor(floor)
    if top_db is not None and bands.size:
        peaks = peak(bands.reshape(-1, bands.shape[-2] * n_mels)).reshape(*bands.shape[:-2], 1, 1)
        least = mx.maximum(peaks * 10 ** (-top_db / 10), least)
    cosines = SparseMatrix(_cosines, (n_mels, count, dct_type, norm, float(lifter)))
    return cosines.apply(mx.log(mx.maximum(bands, least)))


def _cosines(bands: int, count: int, kind: int, norm: str | None, lifter: float) -> Any:
    """From the natural logarithms of the bands to the coefficients."""
    from scipy.fft import dct
    from scipy.sparse import csr_array

    matrix = 10 / log(10) * dct(np.eye(bands), kind, axis=0, norm=norm)[:count]
    if lifter:
        matrix *= 1 + lifter / 2 * np.sin(np.pi * np.arange(1, count + 1) / lifter)[:, None]
    return csr_array(matrix)
