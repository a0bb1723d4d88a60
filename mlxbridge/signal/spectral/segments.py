"""The arguments that SciPy's short-time functions share, checked once."""

from collections.abc import Callable
from math import inf, isfinite
from typing import Any, Literal, TypeAlias

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float
from mlxbridge.common.limits import checked_points
from mlxbridge.common.tables import cached
from mlxbridge.common.warn import warn
from mlxbridge.signal.spectral.trend import Trend, trend_terms
from mlxbridge.signal.windows import Window, WindowLike, is_named

Detrend: TypeAlias = Trend | Callable[[mx.array], Any] | Literal[False] | None
Scaling: TypeAlias = Literal["density", "spectrum"]

_DEFAULT_LENGTH = 256


def checked_rate(fs: float) -> float:
    if not (isfinite(fs) and fs > 0):
        raise ValueError(f"The sampling frequency must be positive, got {fs}.")
    return float(fs)


def checked_scaling(scaling: str) -> str:
    if scaling not in ("density", "spectrum"):
        raise ValueError(f"Unknown scaling: {scaling!r} is neither 'density' nor 'spectrum'.")
    return scaling


def checked_length(nperseg: int) -> int:
    if int(nperseg) < 1:
        raise ValueError(f"Parameter {nperseg=}: nperseg must be a positive integer.")
    return int(nperseg)


def checked_size(nfft: int | None, nperseg: int, samples: int = 0) -> int:
    size = nperseg if nfft is None else int(nfft)
    if size < nperseg:
        raise ValueError(f"nfft must be greater than or equal to nperseg. Got {nfft} and {nperseg}.")
    return checked_points(size, "nperseg" if nfft is None else "nfft", samples)


def checked_hop(noverlap: int | None, nperseg: int, default_overlap: int, samples: int = 0) -> int:
    hop = nperseg - (default_overlap if noverlap is None else int(noverlap))
    if hop < 1:
        raise ValueError(f"noverlap must be less than nperseg. Got {noverlap} and {nperseg}.")
    return checked_points(hop, "nperseg − noverlap", samples)


def segment_window(window: WindowLike, nperseg: int | None, samples: float = inf) -> Window:
    """The window for one segment. A named one is shortened to fit the signal, with a warning."""
    length = _DEFAULT_LENGTH if nperseg is None else checked_length(nperseg)
    if is_named(window) and length > samples:
        warn(f"nperseg = {length} is greater than input length  = {samples}, using nperseg = {samples}")
        length = int(samples)
    taper = Window.of(window, length)
    if taper.length > samples:
        raise ValueError(f"window is longer than input signal: {taper.length} and {samples} samples.")
    if nperseg is not None and taper.length != length:
        raise ValueError(f"value specified for nperseg is different from length of window, {taper.length}.")
    return taper


def frame_trend(
    detrend: Detrend, apply: Callable[[Callable[[mx.array], mx.array], mx.array], mx.array]
) -> int | Callable[[mx.array], mx.array]:
    """A `detrend` argument as a Transform takes it. `apply(function, frames)` calls a user's function."""
    if not callable(detrend):
        return trend_terms(detrend) if detrend else 0

    def checked(segments: mx.array) -> mx.array:
        result = as_float(detrend(segments), "detrend's result", allow_complex=segments.dtype == mx.complex64)
        if result.shape != segments.shape:
            raise ValueError(f"detrend turned shape {segments.shape} into {result.shape}.")
        return result

    return lambda frames: apply(checked, frames)


def frequencies(nfft: int, fs: float, one_sided: bool) -> mx.array:
    return mx.array(_frequencies(nfft, fs, one_sided))


@cached
def _frequencies(nfft: int, fs: float, one_sided: bool) -> mx.array:
    return mx.array((np.fft.rfftfreq if one_sided else np.fft.fftfreq)(nfft, 1 / fs), mx.float32)


def evenly_spaced(count: int, first: float, step: float) -> mx.array:
    """Times, each rounded once from float64."""
    return mx.array(_evenly_spaced(count, first, step))


@cached
def _evenly_spaced(count: int, first: float, step: float) -> mx.array:
    return mx.array(first + step * np.arange(count), mx.float32)
