"""What the signal functions share in taking arrays of any rank and dtype to rows of float32, and back."""

from collections.abc import Callable
from math import prod

import mlx.core as mx
from numpy.lib.array_utils import normalize_axis_index

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.matmul import exact_matmul

Transform = Callable[[mx.array], mx.array]


def check_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if ndim == 0:
        raise ValueError("x must be at least 1-D")
    return normalize_axis_index(axis, ndim)


def to_rows(x: mx.array, axis: int) -> tuple[mx.array, Transform]:
    """`x` as `[rows, samples]`, and the function that gives `[rows, any length]` x's layout again."""
    axis = check_axis(axis, x.ndim)
    *batch, length = (x := mx.moveaxis(x, axis, -1)).shape

    def restore(rows: mx.array) -> mx.array:
        return mx.moveaxis(rows.reshape(*batch, rows.shape[-1]), -1, axis)

    return x.reshape(prod(batch), length), restore


def signal_rows(x: ArrayLike, axis: int) -> tuple[mx.array, Transform]:
    """As `to_rows` for a caller's signal. The rows are float32 or complex, and results get x's precision."""
    signal = as_float(x, "x", allow_complex=True)
    rows, restore = to_rows(widened(signal), axis)
    return rows, lambda y: restore(narrowed(y, signal.dtype))


def is_complex(x: mx.array) -> bool:
    return x.dtype == mx.complex64


def by_parts(transform: Transform, x: mx.array) -> mx.array:
    """Apply a linear function of real arrays to `x`, which may be complex."""
    return transform(x.real) + 1j * transform(x.imag) if is_complex(x) else transform(x)


def matmul(a: mx.array, b: mx.array) -> mx.array:
    """`exact_matmul` of real or complex matrices."""
    return by_parts(lambda right: by_parts(lambda left: exact_matmul(left, right), a), b)


def without_faults(x: mx.array) -> tuple[mx.array, mx.array]:
    """`x` with zeros for NaN and infinity, and a term that spoils the last axis from each of those on.

    In a matrix product or an FFT they would spoil the samples before them too.
    """
    finite = mx.isfinite(x)
    return mx.where(finite, x, 0), mx.cumsum(mx.stop_gradient(mx.where(finite, 0, x)), axis=-1)


def widened(x: mx.array) -> mx.array:
    """`x` in the precision that sums need."""
    return x if is_complex(x) else x.astype(mx.float32)


def narrowed(y: mx.array, dtype: mx.Dtype) -> mx.array:
    """A result in the precision of the input that it came from."""
    return y if is_complex(y) else y.astype(dtype)
