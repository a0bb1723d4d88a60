"""Removing a constant or a straight line."""

from itertools import pairwise

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.precision import in_float32
from mlxbridge.signal.rows import to_rows
from mlxbridge.signal.spectral.taper import remove_trend

_TERMS = {"constant": 1, "c": 1, "linear": 2, "l": 2}


def detrend(
    data: ArrayLike, axis: int = -1, type: str = "linear", bp: ArrayLike = 0, overwrite_data: bool = False
) -> mx.array:
    """Remove the mean, or a least-squares line between each pair of breakpoints.

    See `scipy.signal.detrend`. `overwrite_data` is a permission that is never used.
    """
    terms = trend_terms(type)
    rows, restore = to_rows(as_float(data, "data", allow_complex=True), axis)
    whole = terms == 1 or (isinstance(bp, int) and bp == 0)
    edges = [0, rows.shape[1]] if whole else _edges(bp, rows.shape[1])

    def piecewise(x: mx.array) -> mx.array:
        pieces = [remove_trend(x[:, start:end], terms) for start, end in pairwise(edges)]
        return (mx.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]).astype(x.dtype)

    return restore(in_float32("detrend", piecewise, rows) if rows.size else rows)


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
