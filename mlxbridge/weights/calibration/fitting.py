"""Fits one table, a scale for each row, and a code for each element to a matrix.

What is minimised is the error of the layer's results, (W - Q) H (W - Q)^T, for the second moments H of its
inputs. Columns are rounded in turn, and each one's error is made up for in those still to come, as in GPTQ
(Frantar et al., 2022).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.lowering.packed import Palettized
from mlxbridge.weights.palettes import Palette

# The elements that are worked on at once: to stay in the cache, and to bound memory while rounding in turn.
_CACHED, _ROUNDED = 1 << 17, 1 << 23
_COLUMNS_AT_ONCE = 32
# Values are told apart to this share of a table's range.
_BINS = 1 << 16
_LLOYD_STEPS = 30
# In the choice of a table, every row has this share of an average one's say.
_LEAST_WEIGHT = 0.1
# The factors on each row's scale that are tried, in two rounds with a new table for each.
_FACTORS = ((0.7, 0.85, 1, 1.2, 1.45, 1.8), (0.92, 1, 1.09))
# Scales are about one, and at most this, so that float16 holds both them and a layer's unscaled results.
_LARGEST_SCALE = 1024


@dataclass(frozen=True)
class Feedback:
    """H = U diag(energies) U^T with its columns in `order`, and `carries` = U^T has a diagonal of ones."""

    order: np.ndarray
    carries: np.ndarray
    energies: np.ndarray

    @classmethod
    def of(cls, moments: np.ndarray) -> "Feedback":
        """For a positive definite H. The columns with most energy go first, while many others can help."""
        from scipy.linalg import cholesky

        order = np.argsort(-np.diag(moments), kind="stable")
        backwards = order[::-1]
        lower = cholesky(moments[np.ix_(backwards, backwards)].T, lower=True, overwrite_a=True)
        roots = np.diag(lower).copy()
        lower /= roots
        return cls(order, np.ascontiguousarray(lower[::-1, ::-1].T), np.square(roots[::-1]))


class _Table:
    """Finds the nearest of its sorted `values` by one lookup."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.float32)
        step = float(values[-1] - values[0]) / (_BINS - 1) or 1.0
        grid = values[0] + step * np.arange(_BINS)
        self._codes = np.searchsorted((values[1:] + values[:-1]) / 2, grid).astype(np.uint8)
        self._nearest = self.values[self._codes]
        self._gain = np.float32(1 / step)
        self._shift = np.float32(0.5 - values[0] / step)

    def _bins(self, x: np.ndarray) -> np.ndarray:
        return (x * self._gain + self._shift).astype(np.intp)

    def codes(self, x: np.ndarray) -> np.ndarray:
        return self._codes.take(self._bins(x), mode="clip")

    def nearest(self, x: np.ndarray) -> np.ndarray:
        return self._nearest.take(self._bins(x), mode="clip")


def exact(matrix: np.ndarray, bits: int) -> Palette | None:
    """For a matrix with few enough values, as after training for a palette."""
    if np.unique(matrix.flat[: 1 << 12]).size > 1 << bits or (values := np.unique(matrix)).size > 1 << bits:
        return None
    codes = np.searchsorted(values, matrix).astype(np.uint8)
    table = np.pad(values, (0, (1 << bits) - values.size))
    return Palette(Palettized(mx.array(codes), mx.array(table), 0.0), None)


def fitted(matrix: np.ndarray, bits: int, importance: np.ndarray, feedback: Feedback | None) -> Palette:
    """`importance` weighs the rows. Without `feedback`, the inputs are taken to be white noise."""
    shares = np.ones(matrix.shape[1], np.float32)
    if feedback:
        shares[feedback.order] = feedback.energies
    shares /= shares.sum()
    peaks = np.maximum(matrix.max(1), -matrix.min(1))
    scales = np.where(peaks > 0, peaks, 1)
    for rows in _runs(matrix, _CACHED):
        spread = np.square(matrix[rows] / scales[rows, None]) @ (shares + 1 / len(shares))
        scales[rows] *= np.sqrt(np.where(spread > 0, spread, 1))
    for factors in _FACTORS:
        table = _table_for(matrix, scales, importance * np.square(scales, dtype=np.float64), shares, bits)
        for rows in _runs(matrix, _CACHED):
            scales[rows] = _best_scales(matrix[rows], scales[rows], peaks[rows], table, factors, shares)
    codes, squares = np.empty(matrix.shape, np.uint8), np.zeros(2)
    for rows in _runs(matrix, _ROUNDED if feedback else _CACHED):
        block = matrix[rows] / scales[rows, None]
        codes[rows] = _rounded_in_turn(block, table, feedback) if feedback else table.codes(block)
        scales[rows] *= peaks[rows] > 0
        restored = table.values[codes[rows]] * scales[rows, None]
        squares += np.square([np.linalg.norm(restored - matrix[rows]), np.linalg.norm(matrix[rows])])
    unit = max(np.median(scales), scales.max() / _LARGEST_SCALE)
    error = math.sqrt(squares[0] / (squares[1] or 1))
    return Palette(Palettized(mx.array(codes), mx.array(table.values * unit), error), mx.array(scales / unit))


def _runs(matrix: np.ndarray, elements: int) -> Iterator[slice]:
    step = max(1, elements // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _table_for(
    matrix: np.ndarray, scales: np.ndarray, row_weights: np.ndarray, shares: np.ndarray, bits: int
) -> _Table:
    """Lloyd's algorithm on a histogram, from the spacing that is best for many levels: density^(1/3)."""
    low = float((matrix.min(1) / scales).min(initial=0))
    high = float((matrix.max(1) / scales).max(initial=0))
    step = (high - low) / (_BINS - 1) or 1.0
    row_weights = row_weights + _LEAST_WEIGHT * row_weights.mean()
    mass = np.zeros(_BINS)
    for rows in _runs(matrix, 8 * _CACHED):
        bins = ((matrix[rows] / scales[rows, None] - low) / step).astype(np.intp).clip(0, _BINS - 1)
        mass += np.bincount(bins.reshape(-1), np.outer(row_weights[rows], shares).reshape(-1), _BINS)
    places = low + step * (np.arange(_BINS) + 0.5)
    room = np.cumsum(np.cbrt(mass.reshape(256, -1).sum(1)).repeat(_BINS // 256))
    values = np.interp((np.arange(1 << bits) + 0.5) / (1 << bits) * room[-1], room, places)
    masses, moments = (np.concatenate([[0], np.cumsum(x)]) for x in (mass, mass * places))
    for _ in range(_LLOYD_STEPS):
        edges = np.concatenate([[0], np.searchsorted(places, (values[1:] + values[:-1]) / 2), [_BINS]])
        held = np.diff(masses[edges])
        np.divide(np.diff(moments[edges]), held, out=values, where=held > 1e-12 * masses[-1])
    return _Table(np.sort(values))


def _best_scales(
    block: np.ndarray,
    scales: np.ndarray,
    peaks: np.ndarray,
    table: _Table,
    factors: tuple[float, ...],
    shares: np.ndarray,
) -> np.ndarray:
    """Among those near `scales`, and the one under which the row's peak just fits."""
    fitting = np.where(peaks > 0, peaks / np.abs(table.values).max(), scales)
    candidates = np.stack([*(scales * factor for factor in factors), fitting])
    errors = []
    for ratios in candidates / scales:
        scaled = block / (scales * ratios)[:, None]
        errors.append(np.square(table.nearest(scaled) - scaled) @ shares * np.square(ratios))
    return candidates[np.argmin(errors, 0), np.arange(len(block))]


def _rounded_in_turn(block: np.ndarray, table: _Table, feedback: Feedback) -> np.ndarray:
    """The codes. `errors` begins as the columns themselves, and each loses its rounded value in turn."""
    errors, carries = np.ascontiguousarray(block.T[feedback.order]), feedback.carries
    codes = np.empty(errors.shape, np.uint8)
    for start in range(0, len(errors), _COLUMNS_AT_ONCE):
        stop = start + _COLUMNS_AT_ONCE
        targets = errors[start:stop] + carries[start:stop, :start] @ errors[:start]
        for j, target in enumerate(targets, start):
            chosen = table.codes(target + carries[j, start:j] @ errors[start:j])
            codes[feedback.order[j]] = chosen
            errors[j] -= table.values[chosen]
    return codes.T
