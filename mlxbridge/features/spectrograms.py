"""Spectrograms as models take them: unscaled, with frames before bins."""

from collections.abc import Callable
from math import inf, prod
from operator import index
from typing import Literal

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.precision import in_float32
from mlxbridge.common.sparse import SparseMatrix
from mlxbridge.features.mel import mel_filters
from mlxbridge.ops.norm import magnitude
from mlxbridge.signal.extension import extend
from mlxbridge.signal.spectral.segments import checked_rate
from mlxbridge.signal.spectral.spectra import Transform
from mlxbridge.signal.windows import Window, WindowLike

Log = bool | Literal["db"]

_PAD_MODES = ("constant", "reflect", "edge", "symmetric")


def spectrogram(
    x: ArrayLike,
    n_fft: int,
    hop_length: int,
    window: WindowLike = "hann",
    power: float = 2.0,
    log: Log = False,
    center: bool = False,
    *,
    win_length: int | None = None,
    pad_mode: str = "constant",
) -> mx.array:
    """Unscaled |STFT|^power of x [..., samples], as float32 [..., frames, n_fft // 2 + 1].

    Args:
        window: A SciPy name (the periodic form) or an array. One shorter than `n_fft` is centred.
        log: True gives ln(· + 1e-8), and "db" gives 10·log10(max(·, 1e-10)).
        center: Pad n_fft // 2 samples at each end, so that frame i is centred on sample i·hop_length.
        win_length: The length of a named window; `n_fft` by default.
        pad_mode: "constant" (zeros), "reflect", "edge" or "symmetric", as in `numpy.pad`.
    """
    return _features(x, n_fft, hop_length, window, win_length, power, center, pad_mode, _compression(log))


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
    norm: Literal["slaney"] | None = "slaney",
    window: WindowLike = "hann",
    win_length: int | None = None,
    power: float = 2.0,
    log: Log = False,
    center: bool = True,
    pad_mode: str = "constant",
) -> mx.array:
    """`librosa.feature.melspectrogram` of x [..., samples], transposed: float32 [..., frames, n_mels].

    Args:
        fmin, fmax: The outer edges of the filters in Hz; by default zero and half the sample rate.
        htk: Use HTK's mel scale, not Slaney's.
        norm: "slaney" gives each filter unit area, and None a peak of one.

    The other arguments are those of `spectrogram`; the logarithm comes after the filters.
    """
    sample_rate, compress = checked_rate(sample_rate), _compression(log)
    fmax = sample_rate / 2 if fmax is None else fmax
    if not 0 <= fmin < fmax < inf:
        raise ValueError(f"the filters need 0 <= fmin < fmax, got {fmin} and {fmax}")
    if norm not in ("slaney", None):
        raise ValueError(f"norm must be 'slaney' or None, got {norm!r}")
    design = (
        sample_rate,
        n_fft,
        _positive(n_mels, "n_mels"),
        float(fmin),
        float(fmax),
        bool(htk),
        bool(norm),
    )
    bank = SparseMatrix(mel_filters, design)
    return _features(
        x, n_fft, hop_length, window, win_length, power, center, pad_mode, lambda s: compress(bank.apply(s))
    )


def _features(
    x: ArrayLike,
    n_fft: int,
    hop_length: int,
    window: WindowLike,
    win_length: int | None,
    power: float,
    center: bool,
    pad_mode: str,
    finish: Callable[[mx.array], mx.array],
) -> mx.array:
    x, n_fft = as_float(x, "x"), _positive(n_fft, "n_fft")
    transform = Transform(
        _positive(hop_length, "hop_length"),
        n_fft,
        fixed_window=not isinstance(window, mx.array),
        centred=bool(center) and pad_mode == "constant",
    )
    if not 0 < power < inf:
        raise ValueError(f"power must be positive, got {power}")
    if pad_mode not in _PAD_MODES:
        raise ValueError(f"pad_mode must be one of {', '.join(_PAD_MODES)}; got {pad_mode!r}")
    margin = n_fft // 2 if center else 0
    needed = max(n_fft - 2 * margin, 1)
    if x.ndim == 0 or x.shape[-1] < needed:
        raise ValueError(f"x of shape {x.shape} is too short: one frame needs {needed} samples")
    taper = _centred_window(window, win_length, n_fft)

    def features(rows: mx.array) -> mx.array:
        if not transform.centred:
            rows = extend(rows, margin, margin, pad_mode)
        if power == 2:
            return finish(transform(rows, taper, "power"))
        return finish(_raised(magnitude(transform(rows, taper, "complex")), power))

    y = in_float32("spectrogram", features, x.reshape(prod(x.shape[:-1]), x.shape[-1]))
    return y.reshape(*x.shape[:-1], *y.shape[1:])


def _positive(value: int, name: str) -> int:
    if index(value) < 1:
        raise ValueError(f"{name} must be positive, got {value}")
    return index(value)


def _centred_window(window: WindowLike, win_length: int | None, n_fft: int) -> mx.array:
    taper = Window.of(window, n_fft if win_length is None else _positive(win_length, "win_length"))
    if win_length not in (None, taper.length):
        raise ValueError(f"the window has {taper.length} values, but win_length is {win_length}")
    spare = n_fft - taper.length
    if spare < 0:
        raise ValueError(f"the window has {taper.length} values, more than n_fft = {n_fft}")
    return extend(taper.scaled(), spare // 2, spare - spare // 2, "constant")


def _raised(sizes: mx.array, power: float) -> mx.array:
    if power == 1:
        return sizes
    # Silence would have an infinite gradient under a power below one.
    silent = sizes == 0
    return mx.where(silent, 0, mx.where(silent, 1, sizes) ** power)


def _compression(log: Log) -> Callable[[mx.array], mx.array]:
    if log == "db":
        return lambda s: 10 * mx.log10(mx.maximum(s, 1e-10))
    if log not in (True, False):
        raise ValueError(f"log must be True, False or 'db', got {log!r}")
    return (lambda s: mx.log(s + 1e-8)) if log else lambda s: s
