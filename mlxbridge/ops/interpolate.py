"""Resizing the last axis by linear or nearest-neighbour interpolation."""

from __future__ import annotations

from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import check_length, positive
from mlxbridge.common.sparse import SparseMatrix


@entry_point("x", float32=False)
def interpolate1d(
    x: ArrayLike, size: int, mode: Literal["linear", "nearest"] = "linear", align_corners: bool = True
) -> mx.array:
    """Resize the last axis by interpolation.

    Args:
        x: `[..., L]`.
        size: The new length.
        mode: "linear" blends the two neighbours. "nearest" takes the closer one, and the later on a tie.
        align_corners: Output j reads position j(L−1)/(size−1), or without this (j + ½)L/size − ½.

    Returns:
        `[..., size]`, in x's dtype.

    >>> ops.interpolate1d([0, 2, 6], 5).tolist()
    [0.0, 1.0, 2.0, 4.0, 6.0]
    """
    x = as_float(x, "x")
    size = positive(size, "size")
    if mode not in ("linear", "nearest"):
        raise ValueError(f"mode must be 'linear' or 'nearest', got {mode!r}")
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs at least one value on its last axis, got shape {x.shape}")
    check_length("size", size, x.shape)
    return SparseMatrix(_weights, (x.shape[-1], size, mode, bool(align_corners))).apply(x)


def _weights(length: int, size: int, mode: str, align_corners: bool) -> Any:
    from scipy.sparse import csr_array

    # Positions are exact fractions: float32 cannot place a sample within a long signal.
    outputs = np.arange(size, dtype=np.int64)
    if align_corners:
        numerators = outputs * (length - 1)
        denominator = max(size - 1, 1)
    else:
        numerators, denominator = (2 * outputs + 1) * length - size, 2 * size
    left, remainder = np.divmod(np.clip(numerators, 0, (length - 1) * denominator), denominator)
    share = remainder / denominator if mode == "linear" else (2 * remainder >= denominator).astype(float)
    columns = np.stack([left, np.minimum(left + 1, length - 1)], axis=1).ravel()
    weights = np.stack([1 - share, share], axis=1).ravel()
    return csr_array((weights, columns, 2 * np.arange(size + 1)), shape=(size, length))
