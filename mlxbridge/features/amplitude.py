"""How strong a signal is, by frequency band and over time."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, floor

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.magnitude import magnitude
from mlxbridge.common.sparse import range_sums
from mlxbridge.signal.spectral.fourier import hilbert
from mlxbridge.signal.spectral.half_spectrum import rfft
from mlxbridge.signal.spectral.segments import checked_rate

# An edge that falls on a bin includes it, though its frequency was rounded on the way here.
_EDGE_SLACK = 1e-14


@entry_point("x")
def band_power(x: ArrayLike, fs: float, bands: Sequence[tuple[float, float]] | np.ndarray) -> mx.array:
    """The power of a whole signal in each band of frequencies: Σ |rfft x|² over the band's bins.

    Args:
        x: `[..., samples]`.
        fs: The sample rate.
        bands: (low, high) pairs in Hz, both ends included. A band that holds no bin takes the nearest one.

    Returns:
        Float32 `[..., bands]`.

    >>> tone = mx.sin(mx.arange(64) * mx.pi / 4)
    >>> features.band_power(tone, 80, [(4, 8), (8, 13)]).round().tolist()
    [0.0, 1024.0]
    """
    x = as_float(x, "x")
    fs = checked_rate(fs)
    edges = np.asarray(bands, np.float64)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs at least one sample on its last axis, got shape {x.shape}")
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.size == 0 or not np.all(edges[:, 0] <= edges[:, 1]):
        raise ValueError(f"bands must be one or more (low, high) pairs with low <= high, got {bands}")
    length = x.shape[-1]
    ranges = tuple(_bins(low, high) for low, high in np.clip(edges * length / fs, 0, length // 2).tolist())
    power = rfft(x.reshape(-1, length), form="power")
    return range_sums(power, ranges).reshape(*x.shape[:-1], len(ranges))


@entry_point("x")
def envelope(x: ArrayLike, axis: int = -1) -> mx.array:
    """The magnitude of the analytic signal, `abs(signal.hilbert(x))`.

    Args:
        x: A real signal.
        axis: The axis of time.

    Returns:
        An array in the shape and dtype of `x`.

    >>> features.envelope([3, 0, -3, 0]).round().tolist()
    [3.0, 3.0, 3.0, 3.0]
    """
    x = as_float(x, "x")
    return magnitude(hilbert(x, axis=axis)).astype(x.dtype)


def _bins(low: float, high: float) -> range:
    """The bins between two positions on the spectrum, or the one nearest to them."""
    first = ceil(low * (1 - _EDGE_SLACK))
    last = floor(high * (1 + _EDGE_SLACK))
    if first > last:
        first = last = last if low - last <= first - high else first
    return range(first, last + 1)
