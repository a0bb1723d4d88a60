"""Spectrograms as models take them: unscaled, with frames before bins."""

from __future__ import annotations

import mlx.core as mx

from mlxbridge.arrays import ArrayLike
from mlxbridge.common.entry import entry_point
from mlxbridge.features.analysis import Analysis, Log, PadMode, signal_and_length
from mlxbridge.features.mel import MelNorm, mel_bank
from mlxbridge.signal.windows import WindowLike


@entry_point("x", "window")
def spectrogram(
    x: ArrayLike,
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
) -> mx.array:
    """A power of the magnitude of the short-time Fourier transform.

    Unlike `signal.spectrogram`, it neither scales nor detrends, and puts frames before bins.

    Args:
        x: `[..., samples]`.
        n_fft: Samples in a frame.
        hop_length: Samples from one frame to the next.
        window: A SciPy name (the periodic form) or an array. One shorter than `n_fft` is centred, and an
            MLX array gets gradients.
        power: Any positive exponent, or None for the complex spectrum.
        log: True gives ln(· + floor), and "db" gives 10·log10(max(·, floor)).
        center: Pad n_fft // 2 samples at each end, so that frame i is centred on sample i·hop_length.
        win_length: The length of a named window; `n_fft` by default.
        pad_mode: As in `numpy.pad`; "constant" is zeros.
        floor: By default 1e-8, or 1e-10 for "db", which suit audio within ±1. Lower it for a faint signal.

    Returns:
        Float32 or complex64 `[..., frames, n_fft // 2 + 1]`.

    >>> features.spectrogram(mx.ones(6), n_fft=4, hop_length=2).round().tolist()
    [[4.0, 1.0, 0.0], [4.0, 1.0, 0.0]]
    """
    x, samples = signal_and_length(x)
    return Analysis.of(n_fft, hop_length, window, win_length, center, pad_mode, power, log, floor, samples)(x)


@entry_point("x", "window")
def mel_spectrogram(
    x: ArrayLike,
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
) -> mx.array:
    """A spectrogram summed into bands on the mel scale. It warns of any band that holds no bin.

    Unlike `librosa.feature.melspectrogram`, it puts frames before bands, and can take the logarithm.

    Args:
        x: `[..., samples]`.
        sample_rate: In Hz.
        n_fft, hop_length: Samples in a frame, and from one frame to the next.
        n_mels: How many bands, at most 2^14.
        fmin, fmax: The outer edges of the filters in Hz; by default zero and half the sample rate.
        htk: Use HTK's mel scale, not Slaney's.
        norm: "slaney" gives each filter unit area, and None a peak of one.
        window, win_length, power, center, pad_mode: As in `spectrogram`.
        log, floor: As in `spectrogram`. The logarithm comes after the filters.

    Returns:
        Float32 `[..., frames, n_mels]`.

    >>> features.mel_spectrogram(mx.zeros((2, 16000)), 16000, 400, 160, 80, log="db").shape
    (2, 101, 80)
    """
    x, samples = signal_and_length(x)
    analysis = Analysis.of(
        n_fft, hop_length, window, win_length, center, pad_mode, power, log, floor, samples
    )
    return analysis.with_bank(mel_bank(sample_rate, n_fft, n_mels, fmin, fmax, htk, norm))(x)
