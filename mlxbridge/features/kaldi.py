"""Kaldi's log-mel filter bank features."""

from __future__ import annotations

from math import inf, prod
from typing import Any, Literal, NamedTuple, get_args

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import at_most, checked_points
from mlxbridge.common.sparse import SparseMatrix
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.features.analysis import raised_spectra, signal_and_length
from mlxbridge.features.mel import MAX_BANDS, corners_in_hz, to_mels, triangles, warned_if_empty
from mlxbridge.signal.extension import extend
from mlxbridge.signal.spectral.fft import mirror_counts
from mlxbridge.signal.spectral.frames import frame
from mlxbridge.signal.spectral.segments import checked_rate
from mlxbridge.signal.spectral.spectra import Transform
from mlxbridge.signal.spectral.taper import remove_trend

WindowType = Literal["povey", "hamming", "hanning", "rectangular", "blackman"]

_FLOOR = 2.0**-23  # Kaldi takes float32's epsilon


@entry_point("waveform")
def fbank(
    waveform: ArrayLike,
    *,
    sample_frequency: float = 16000.0,
    num_mel_bins: int = 23,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    snip_edges: bool = True,
    remove_dc_offset: bool = True,
    preemphasis_coefficient: float = 0.97,
    window_type: WindowType = "povey",
    blackman_coeff: float = 0.42,
    round_to_power_of_two: bool = True,
    use_power: bool = True,
    low_freq: float = 20.0,
    high_freq: float = 0.0,
    vtln_warp: float = 1.0,
    vtln_low: float = 100.0,
    vtln_high: float = -500.0,
    use_log_fbank: bool = True,
    use_energy: bool = False,
    raw_energy: bool = True,
    energy_floor: float = 1.0,
    htk_compat: bool = False,
    subtract_mean: bool = False,
    dither: float = 0.0,
) -> mx.array:
    """Kaldi's filter bank features. Most models expect them of samples in the range of 16-bit integers.

    Unlike `torchaudio.compliance.kaldi.fbank`, it takes every row as a signal, so there is no `channel`
    or `min_duration`, and it does not dither.

    Args:
        waveform: `[..., samples]`.
        sample_frequency: In Hz.
        num_mel_bins: How many bands, from 4 to 2^14.
        frame_length, frame_shift: Milliseconds in a frame, and from one frame to the next.
        snip_edges: Give only the frames that fit. Otherwise the signal is mirrored, and has a frame for
            each shift.
        remove_dc_offset: Subtract each frame's mean.
        preemphasis_coefficient: Then each sample loses this much of the one before it.
        window_type, blackman_coeff: The window, and the constant term of a "blackman" one.
        round_to_power_of_two: Pad each frame with zeros to such a size.
        use_power: Sum the squares of the magnitudes, and not the magnitudes.
        low_freq, high_freq: The outer edges of the filters. An upper one of zero or less is taken from
            half the sample rate.
        vtln_warp, vtln_low, vtln_high: Frequencies between the last two are divided by the first. A
            negative upper one is taken from half the sample rate.
        use_log_fbank: Give natural logarithms.
        use_energy, raw_energy, energy_floor: Add a column with the logarithm of each frame's energy,
            measured before pre-emphasis and the window or after them, and no less than a floor.
        htk_compat: Put that column last, and not first.
        subtract_mean: Subtract each column's mean over the frames.
        dither: Must be zero. To dither, add noise to the waveform.

    Returns:
        Float32 `[..., frames, num_mel_bins + use_energy]`.

    >>> features.fbank(mx.zeros((2, 16000)), num_mel_bins=80).shape
    (2, 98, 80)
    """
    x, samples = signal_and_length(waveform, "waveform")
    rate = checked_rate(sample_frequency)
    length = checked_points(int(rate * frame_length * 0.001), "frame_length in samples", samples)
    hop = checked_points(int(rate * frame_shift * 0.001), "frame_shift in samples", samples)
    if not 2 <= length <= samples:
        raise ValueError(f"a frame needs from 2 samples to the waveform's {samples}, but has {length}")
    if not 0 <= preemphasis_coefficient <= 1:
        raise ValueError(f"preemphasis_coefficient must be from 0 to 1, got {preemphasis_coefficient}")
    if dither:
        raise ValueError("dither must be zero: add noise to the waveform instead")
    size = 1 << (length - 1).bit_length() if round_to_power_of_two else length
    bank = _bank(rate, size, num_mel_bins, low_freq, high_freq, _Warp(vtln_warp, vtln_low, vtln_high))
    window = _window(window_type, length, float(blackman_coeff))

    rows = x.reshape(prod(x.shape[:-1]), samples)
    if not snip_edges:
        rows = _mirrored(rows, length, hop)
    trend = int(bool(remove_dc_offset))
    transform = Transform(hop, size, trend, fixed_window=True, emphasis=float(preemphasis_coefficient))
    spectra = raised_spectra(transform, rows, window, 2 if use_power else 1)
    y = bank.apply(spectra)
    if use_log_fbank:
        y = mx.log(mx.maximum(y, _FLOOR))
    if use_energy:
        if raw_energy:
            squares = mx.square(remove_trend(frame(rows, length, hop), trend))
        else:
            # Parseval's theorem.
            squares = (spectra if use_power else mx.square(spectra)) * mirror_counts(size, 1 / size)
        energy = mx.log(mx.maximum(long_sum(squares), max(energy_floor, _FLOOR)))[..., None]
        y = mx.concatenate([y, energy] if htk_compat else [energy, y], axis=-1)
    if subtract_mean:
        y = y - long_sum(y, axis=1)[:, None] / y.shape[1]
    return y.reshape(*x.shape[:-1], *y.shape[1:])


def _mirrored(rows: mx.array, length: int, hop: int) -> mx.array:
    """The samples of frames that are centred on the middle of each shift."""
    count = (rows.shape[1] + hop // 2) // hop
    if count == 0:
        raise ValueError(f"the waveform's {rows.shape[1]} samples are less than half of frame_shift")
    first = hop // 2 - length // 2
    needed = (count - 1) * hop + length
    extended = extend(rows, max(-first, 0), max(first + needed - rows.shape[1], 0), "symmetric")
    return extended[:, max(first, 0) : max(first, 0) + needed]


@cached
def _window(kind: WindowType, length: int, blackman_coeff: float) -> mx.array:
    from scipy.signal.windows import general_cosine

    if kind not in get_args(WindowType):
        raise ValueError(f"window_type must be one of {', '.join(get_args(WindowType))}; got {kind!r}")
    terms = {
        "povey": [0.5, 0.5],
        "hanning": [0.5, 0.5],
        "hamming": [0.54, 0.46],
        "rectangular": [1],
        "blackman": [blackman_coeff, 0.5, 0.5 - blackman_coeff],
    }[kind]
    values = general_cosine(length, terms)
    return mx.array(values**0.85 if kind == "povey" else values, mx.float32)


class _Warp(NamedTuple):
    """Vocal tract length normalisation: a scaling between two knees. The outer edges stay in place."""

    factor: float
    low: float
    high: float

    def knees(self) -> np.ndarray:
        return np.array([self.low * max(self.factor, 1), self.high * min(self.factor, 1)])


def _bank(rate: float, size: int, count: int, low: float, high: float, warp: _Warp) -> SparseMatrix:
    nyquist = rate / 2
    high = high if high > 0 else high + nyquist
    warp = warp if warp.high >= 0 else warp._replace(high=warp.high + nyquist)
    if at_most(count, "num_mel_bins", MAX_BANDS) < 4:
        raise ValueError(f"num_mel_bins must be at least 4, got {count}")
    if not 0 <= low < high <= nyquist:
        raise ValueError(f"the filters need 0 <= low_freq < high_freq <= {nyquist}, got {low} and {high}")
    if warp.factor != 1:
        first, last = warp.knees()
        if not (0 < warp.factor < inf and low < warp.low and first < last and warp.high < high):
            raise ValueError(
                "warping needs a positive vtln_warp, and low_freq < vtln_low < vtln_high < high_freq"
            )
    return warned_if_empty(SparseMatrix(_triangles_in_mels, (rate, size, count, low, high, warp)))


def _triangles_in_mels(rate: float, size: int, count: int, low: float, high: float, warp: _Warp) -> Any:
    corners = corners_in_hz(count, low, high, htk=True)
    if warp.factor != 1:
        corners = np.interp(corners, [low, *warp.knees(), high], [low, *warp.knees() / warp.factor, high])
    return triangles(to_mels(corners, htk=True), to_mels(np.fft.rfftfreq(size, 1 / rate), htk=True))
