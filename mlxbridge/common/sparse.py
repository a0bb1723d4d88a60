"""A fixed sparse matrix applied to the last axis, such as a mel filter bank or an interpolation."""

from collections.abc import Callable, Hashable
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.common.gather import take
from mlxbridge.common.limits import check_values
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op

_KERNEL = Kernel("common/sparse_map", inputs=("x", "starts", "columns", "weights"), outputs=("out",))
_THREADS = 128
_MOST_ROWS = 8
_TERMS_PER_SUM = 64


class SparseMatrix(NamedTuple):
    """Names the SciPy sparse array [outputs, inputs] that `build(*arguments)` returns."""

    build: Callable[..., Any]
    arguments: tuple[Hashable, ...]
    transposed: bool = False

    def apply(self, x: mx.array) -> mx.array:
        """x [..., inputs] to [..., outputs], summed in float32. A NaN reaches only outputs that read it."""
        rows = x.reshape(-1, x.shape[-1])
        check_values("the number of outputs", len(rows) * _row_lengths(self).size, x.size)
        (y,) = _OP(rows, matrix=self)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def empty_rows(self) -> int:
        return int(np.count_nonzero(_row_lengths(self) == 0))

    def compressed_rows(self) -> Any:
        matrix = self.build(*self.arguments)
        matrix = (matrix.T if self.transposed else matrix).tocsr().astype(np.float32)
        matrix.eliminate_zeros()
        return matrix


def range_sums(x: mx.array, ranges: tuple[range, ...]) -> mx.array:
    """The sum over each range of the last axis, as a tree of short sums."""
    while True:
        x = SparseMatrix(_partial_sums, (x.shape[-1], ranges)).apply(x)
        if x.shape[-1] == len(ranges):
            return x
        ends = accumulate((ceil_div(len(terms), _TERMS_PER_SUM) for terms in ranges), initial=0)
        ranges = tuple(starmap(range, pairwise(ends)))


def _partial_sums(length: int, ranges: tuple[range, ...]) -> Any:
    """The sums for a range take its terms in turn, so that neighbouring threads read neighbouring terms."""
    from scipy.sparse import csr_array

    rows, first = [], 0
    for terms in ranges:
        count = ceil_div(len(terms), _TERMS_PER_SUM)
        rows.append(first + np.arange(len(terms)) % count)
        first += count
    columns = np.concatenate([np.arange(terms.start, terms.stop) for terms in ranges])
    return csr_array((np.ones(columns.size), (np.concatenate(rows), columns)), shape=(first, length))


@cached
def _compressed(matrix: SparseMatrix) -> tuple[mx.array, mx.array, mx.array]:
    """Where each row starts, then each entry's column and weight. A spare entry keeps them non-empty."""
    rows = matrix.compressed_rows()
    columns, weights = np.pad(rows.indices, (0, 1)), np.pad(rows.data, (0, 1))
    return mx.array(rows.indptr, mx.int32), mx.array(columns, mx.int32), mx.array(weights, mx.float32)


@cached
def _row_lengths(matrix: SparseMatrix) -> np.ndarray:
    return np.diff(np.asarray(_compressed(matrix)[0]))


@cached
def _rectangular(matrix: SparseMatrix) -> tuple[mx.array, mx.array]:
    """Columns and weights [width, outputs]. Short rows are filled with the column past the last."""
    rows = matrix.compressed_rows()
    lengths = np.diff(rows.indptr)
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    columns = np.full(filled.shape, rows.shape[1], np.int32)
    weights = np.zeros(filled.shape, np.float32)
    columns[filled], weights[filled] = rows.indices, rows.data
    return mx.array(columns.T), mx.array(weights.T)


def _portable(x: mx.array, *, matrix: SparseMatrix) -> Arrays:
    # Not a matrix product, which spreads NaN and which a GPU may run at reduced precision.
    columns, weights = _rectangular(matrix)
    padded = mx.pad(x.astype(mx.float32), [(0, 0), (0, 1)])
    return ((take(padded, columns, axis=1) * weights).sum(1).astype(x.dtype),)


def _launch(target: Target, x: mx.array, *, matrix: SparseMatrix) -> Arrays:
    tables = _compressed(matrix)
    rows, outputs = x.shape[0], tables[0].size - 1
    rows_at_once = _MOST_ROWS if rows >= _MOST_ROWS else 1
    threads = min(ceil_div(outputs, 32) * 32, _THREADS)
    tiles, blocks = ceil_div(outputs, _THREADS), ceil_div(rows, rows_at_once)
    # A GPU runs neighbouring groups together, and they then share the matrix in its cache.
    rows_first = target != "cpu"
    (out,) = _KERNEL(
        target,
        [x, *tables],
        [((rows, outputs), x.dtype)],
        groups=(blocks, tiles, 1) if rows_first else (tiles, blocks, 1),
        threads=threads,
        template={"T": x.dtype, "ROWS": rows_at_once, "TILE": _THREADS, "ROWS_FIRST": rows_first},
    )
    return (out,)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, matrix: SparseMatrix
) -> Arrays:
    return _launch(target, cotangents[0], matrix=matrix._replace(transposed=not matrix.transposed))


_OP = Op("sparse_map", _portable, _launch, _backward, batched=(0,), replay=True)
