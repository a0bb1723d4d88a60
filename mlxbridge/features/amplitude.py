"""How strong a signal is, by frequency band and over time."""

from collections.abc import Sequence
from math import ceil, floor

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.precision import in_float32
from mlxbridge.common.sparse import range_sums
from mlxbridge.ops.norm import complex_norm_sq, magnitude
from mlxbridge.signal.spectral.fourier import hilbert
from mlxbridge.signal.spectral.half_spectrum import rfft
from mlxbridge.signal.spectral.segments import checked_rate

# An edge that falls on a bin includes it, though its frequency was rounded on the way here.
_EDGE_SLACK = 1e-14


def band_power(x: ArrayLike, fs: float, bands: Sequence[tuple[float, float]] | np.ndarray) -> mx.array:
    """Σ |rfft x|² over the bins in each inclusive (low, high) band in Hz, as [..., bands].

    A band that holds no bin takes the nearest one.
    """
    x, fs, edges = as_float(x, "x"), checked_rate(fs), np.asarray(bands, np.float64)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs at least one sample on its last axis, got shape {x.shape}")
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.size == 0 or not np.all(edges[:, 0] <= edges[:, 1]):
        raise ValueError(f"bands must be one or more (low, high) pairs with low <= high, got {bands}")
    length = x.shape[-1]
    ranges = tuple(_bins(low, high) for low, high in np.clip(edges * length / fs, 0, length // 2).tolist())

    def powers(x: mx.array) -> mx.array:
        power = complex_norm_sq(rfft(x.reshape(-1, length)))
        return range_sums(power, ranges).reshape(*x.shape[:-1], len(ranges))

    return in_float32("band_power", powers, x)


def envelope(x: ArrayLike, axis: int = -1) -> mx.array:
    """The magnitude of the analytic signal."""
    return in_float32(
        "envelope", lambda x: magnitude(hilbert(x, axis=axis)).astype(x.dtype), as_float(x, "x")
    )


def _bins(low: float, high: float) -> range:
    """The bins between two positions on the spectrum, or the one nearest to them."""
    first, last = ceil(low * (1 - _EDGE_SLACK)), floor(high * (1 + _EDGE_SLACK))
    if first > last:
        first = last = last if low - last <= first - high else first
    return range(first, last + 1)
