"""Stages that take a stream to its short-time spectra, and back."""

from __future__ import annotations

from mlxbridge.common.entry import entry_point
from mlxbridge.features.analysis import Analysis, Log, PadMode
from mlxbridge.features.mel import MelNorm, mel_bank
from mlxbridge.signal.extension import PADTYPES
from mlxbridge.signal.spectral.segments import (
    Detrend,
    checked_hop,
    checked_rate,
    checked_size,
    frame_trend,
    segment_window,
)
from mlxbridge.signal.spectral.short_time import (
    Boundary,
    StftScaling,
    check_boundary,
    check_invertible,
    stft_scaling,
)
from mlxbridge.signal.spectral.spectra import Transform
from mlxbridge.signal.windows import WindowLike
from mlxbridge.streaming.framing import Framing, Synthesis
from mlxbridge.streaming.stage import Stage


@entry_point("window", float32=False)
def stft(
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Detrend = False,
    return_onesided: bool = True,
    boundary: Boundary | None = "zeros",
    padded: bool = True,
    *,
    scaling: StftScaling = "spectrum",
) -> Stage:
    """A stage that gives the short-time Fourier transform.

    Unlike `signal.stft`, it gives the spectra without their frequencies and times.

    Args:
        fs, window, nperseg, noverlap, nfft, return_onesided, padded, scaling: As in `signal.stft`.
        detrend: What each segment loses first. A function is given `[rows, segments, nperseg]`.
        boundary: As in `signal.stft`.

    Returns:
        A stage from samples to complex64 `[..., bins, frames]`. Its `block` is `nperseg − noverlap`.

    >>> stage = streaming.stft(nperseg=64)
    >>> stage(mx.ones(96), stage.init())[0].shape
    (33, 3)
    """
    check_boundary(boundary)
    taper = segment_window(window, nperseg)
    hop = checked_hop(noverlap, taper.length, taper.length // 2)
    trend = frame_trend(detrend, lambda function, frames: function(frames))
    size = checked_size(nfft, taper.length)
    transform = Transform(hop, size, trend, bool(return_onesided), fixed_window=taper.is_fixed)
    weights = taper.scaled(stft_scaling(scaling), checked_rate(fs))
    framing = Framing(
        analyse=lambda rows: transform(rows, weights, "complex"),
        length=taper.length,
        hop=hop,
        margin=0 if boundary is None else taper.length // 2,
        mode=PADTYPES.get(str(boundary), "constant"),
        padded=bool(padded),
        gives="spectra",
    )
    return Stage([framing])


@entry_point("window", float32=False)
def istft(
    fs: float = 1.0,
    window: WindowLike = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    *,
    boundary: bool = True,
    scaling: StftScaling = "spectrum",
) -> Stage:
    """A stage that inverts the short-time Fourier transform of a real signal.

    Unlike `signal.istft`, it must be told the sizes, and gives the samples without their times.

    Args:
        fs, window, nperseg, noverlap, nfft, scaling: Those that `stft` was given.
        boundary: `stft` continued the signal at its ends, so half a segment is dropped at each.

    Returns:
        A stage from `[..., bins, frames]`, any number of frames at a time, to samples.

    >>> stage = streaming.chain(streaming.stft(nperseg=4), lambda z: z / 2, streaming.istft(nperseg=4))
    >>> y, state = stage([2, 4, 6, 8], stage.init())
    >>> mx.concatenate([y, stage.flush(state)])[stage.delay :].round().tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    taper = segment_window(window, nperseg)
    hop = checked_hop(noverlap, taper.length, taper.length // 2)
    size = checked_size(nfft, taper.length)
    check_invertible(taper, hop, 2 * taper.length, bool(boundary))
    synthesis = Synthesis(
        window=taper.scaled(),
        gain=taper.norm(stft_scaling(scaling), checked_rate(fs)),
        size=size,
        hop=hop,
        trim=taper.length // 2 if boundary else 0,
        takes="spectra",
    )
    return Stage([synthesis])


@entry_point("window", float32=False)
def spectrogram(
    n_fft: int,
    hop_length: int,
    window: WindowLike = "hann",
    power: float | None = 2.0,
    log: Log = False,
    center: bool = False,
    *,
    win_length: int | None = None,
    pad_mode: PadMode = "constant",
    floor: float | None = None,
) -> Stage:
    """A stage that gives `features.spectrogram`.

    Args:
        n_fft, hop_length, window, power, log, center, win_length, pad_mode, floor: As there.

    Returns:
        A stage from samples to `[..., frames, n_fft // 2 + 1]`. Its `block` is `hop_length`.

    >>> stage = streaming.spectrogram(400, 160)
    >>> stage(mx.ones(480), stage.init())[0].shape, stage.delay
    ((3, 201), 2)
    """
    return _framed(Analysis.of(n_fft, hop_length, window, win_length, center, pad_mode, power, log, floor))


@entry_point("window", float32=False)
def mel_spectrogram(
    sample_rate: float,
    n_fft: int,
    hop_length: int,
    n_mels: int,
    *,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: MelNorm = "slaney",
    window: WindowLike = "hann",
    win_length: int | None = None,
    power: float = 2.0,
    log: Log = False,
    center: bool = True,
    pad_mode: PadMode = "constant",
    floor: float | None = None,
) -> Stage:
    """A stage that gives `features.mel_spectrogram`.

    Args:
        sample_rate, n_fft, hop_length, n_mels, fmin, fmax, htk, norm: As there.
        window, win_length, power, log, center, pad_mode, floor: As there too.

    Returns:
        A stage from samples to `[..., frames, n_mels]`. Its `block` is `hop_length`.

    >>> stage = streaming.mel_spectrogram(16000, 400, 160, 80, log="db")
    >>> stage(mx.ones(160), stage.init())[0].shape, stage.delay
    ((1, 80), 1)
    """
    analysis = Analysis.of(n_fft, hop_length, window, win_length, center, pad_mode, power, log, floor)
    return _framed(analysis.with_bank(mel_bank(sample_rate, n_fft, n_mels, fmin, fmax, htk, norm)))


def _framed(analysis: Analysis) -> Stage:
    framing = Framing(
        analyse=analysis.of_frames,
        length=analysis.window.size,
        hop=analysis.transform.hop,
        margin=analysis.margin,
        mode=analysis.pad_mode,
        gives="frames",
    )
    return Stage([framing])
