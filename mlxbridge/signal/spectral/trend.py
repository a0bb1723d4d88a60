"""Removing a constant or a straight line."""

from __future__ import annotations

from itertools import pairwise
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.signal.rows import to_rows
from mlxbridge.signal.spectral.taper import remove_trend

Trend = Literal["constant", "c", "linear", "l"]

_TERMS = {"constant": 1, "c": 1, "linear": 2, "l": 2}


@entry_point("data")
def detrend(
    data: ArrayLike, axis: int = -1, type: Trend = "linear", bp: ArrayLike = 0, overwrite_data: bool = False
) -> mx.array:
    """Remove the mean, or a least-squares line.

    Unlike `scipy.signal.detrend`, it computes in float32, and a NaN spoils its own piece and raises nothing.

    Args:
        data: The signal, real or complex.
        axis: The axis of time.
        type: What to remove.
        bp: Indices at which one line ends and the next begins.
        overwrite_data: A permission that is never used.

    Returns:
        An array in the shape and dtype of `data`.

    >>> signal.detrend([1, 2, 6], type="constant").tolist()
    [-2.0, -1.0, 3.0]
    """
    terms = trend_terms(type)
    rows, restore = to_rows(as_float(data, "data", allow_complex=True), axis)
    whole = terms == 1 or (isinstance(bp, int) and bp == 0)
    edges = [0, rows.shape[1]] if whole else _edges(bp, rows.shape[1])
    if not rows.size:
        return restore(rows)
    pieces = [remove_trend(rows[:, start:end], terms) for start, end in pairwise(edges)]
    joined = mx.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]
    return restore(joined.astype(rows.dtype))


def trend_terms(kind: object) -> int:
    """How many coefficients the trend has that SciPy calls `kind`."""
    if not isinstance(kind, str) or kind not in _TERMS:
        raise ValueError(f"Trend type must be 'linear' or 'constant', got {kind!r}.")
    return _TERMS[kind]


def _edges(breakpoints: ArrayLike, length: int) -> list[int]:
    points = np.asarray(breakpoints).ravel()
    if points.size and points.dtype.kind not in "iu":
        raise TypeError(f"Breakpoints must be integers, not {points.dtype}.")
    if np.any(points > length) or np.any(points < 0):
        raise ValueError("Breakpoints must be less than length of data along given axis, and not negative.")
    return sorted({0, length, *points.tolist()})
