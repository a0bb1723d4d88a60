"""Causal filters, with SciPy's arguments and state."""

from __future__ import annotations

from math import prod
from typing import overload

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.signal.coefficients import Values, known, library, padded, unrounded, vector
from mlxbridge.signal.iir.chunking import check_chunking
from mlxbridge.signal.iir.recursion import recur, recur_from
from mlxbridge.signal.iir.transfer import Transfer, biquads
from mlxbridge.signal.rows import check_axis, signal_rows

Filtered = tuple[mx.array, mx.array]


@overload
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: None = None) -> mx.array: ...
@overload
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int, zi: ArrayLike) -> Filtered: ...
@overload
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, *, zi: ArrayLike) -> Filtered: ...
@entry_point("sos", "x", "zi")
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> mx.array | Filtered:
    """Filter by second-order sections.

    Unlike `scipy.signal.sosfilt`, it computes in float32, and divides each section of an MLX `sos` by its a0,
    so that all six columns can be trained. For a long stream, `streaming.sosfilt` has a more accurate state.

    Args:
        sos: `[sections, 6]`, each row (b0, b1, b2, a0, a1, a2). A NumPy array is never rounded to float32,
            and an MLX array gets gradients.
        x: The signal, real or complex.
        axis: The axis of time.
        zi: The state to start from: `[sections, ...]`, then x's shape with 2 in place of time.

    Returns:
        `y` in the shape and dtype of `x`, or with `zi` the pair `(y, zf)`. `zf` is float32 or complex64.

    >>> signal.sosfilt([[1, 0, 0, 1, -0.5, 0]], [1, 0, 0]).tolist()
    [1.0, 0.5, 0.25]
    """
    factors = biquads(sos)
    x = as_float(x, "x", allow_complex=True)
    rows, restore = signal_rows(x, axis)
    if rows.shape[1] == 0:
        raise ValueError("x must not be empty along the axis that is filtered")
    if zi is None:
        return restore(recur(factors, rows))
    axis = check_axis(axis, x.ndim)
    count = len(factors)
    state = unrounded(zi, "zi")
    expected = (count, *x.shape[:axis], 2, *x.shape[axis + 1 :])
    if state.shape != expected:
        raise ValueError(
            f"Invalid zi shape. With axis={axis}, an input with shape {x.shape}, and an sos array with "
            f"{count} sections, zi must have shape {expected}, got {state.shape}."
        )
    if (values := known(factors)) is not None:
        check_chunking(values, state)
    y, zf = _run_with_state(factors, rows, state, (0, axis + 1))
    return restore(y), zf


@overload
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: None = None) -> mx.array: ...
@overload
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int, zi: ArrayLike) -> Filtered: ...
@overload
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, *, zi: ArrayLike) -> Filtered: ...
@entry_point("b", "a", "x", "zi")
def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> mx.array | Filtered:
    """Filter by the transfer function b/a.

    Unlike `scipy.signal.lfilter`, it computes in float32, takes integers too, and refuses to go on from a
    float32 state that is too coarse for the filter.

    Args:
        b, a: The numerator and the denominator. NumPy arrays are never rounded to float32, and MLX arrays
            get gradients.
        x: The signal, real or complex.
        axis: The axis of time.
        zi: The state to start from: x's shape, with the filter's order in place of time.

    Returns:
        `y` in the shape and dtype of `x`, or with `zi` the pair `(y, zf)`. `zf` is float32 or complex64.

    >>> y, zf = signal.lfilter([1], [1, -0.5], [1, 0, 0], zi=[0])
    >>> y.tolist(), zf.tolist()
    ([1.0, 0.5, 0.25], [0.125])
    """
    transfer = Transfer(b, a)
    x = as_float(x, "x", allow_complex=True)
    rows, restore = signal_rows(x, axis)
    if transfer.is_fir and x.size == 0:
        raise ValueError("x must not be empty when a has one coefficient")
    if zi is None:
        return restore(transfer(rows))
    axis = check_axis(axis, x.ndim)
    state = unrounded(zi, "zi")
    expected = (*x.shape[:axis], transfer.order, *x.shape[axis + 1 :])
    fits = state.ndim == x.ndim and all(
        size in (1, full) for size, full in zip(state.shape, expected, strict=True)
    )
    if not fits or state.shape[axis] != transfer.order:
        raise ValueError(f"Unexpected shape for zi: expected {expected}, found {state.shape}.")
    if not transfer.is_fir and (denominator := known(transfer.a)) is not None:
        # Alone, a filter's numerator has no say in what it makes of its state's rounding.
        check_chunking(np.stack([denominator, denominator])[None], state)
    state = library(state).broadcast_to(state, expected)
    factors = transfer.factors
    y, zf = _run_with_state(transfer if factors is None else factors, rows, state, (axis,))
    return restore(y), zf


@entry_point("x", "b", "a")
def biquad(x: ArrayLike, b: ArrayLike, a: ArrayLike) -> mx.array:
    """Filter the last axis from rest by one second-order section.

    Args:
        x: The signal, real or complex.
        b, a: Three coefficients each, which are divided by `a[0]`. MLX arrays get gradients.

    Returns:
        An array in the shape and dtype of `x`.

    >>> signal.biquad([1, 0, 0], b=[2, 0, 0], a=[2, -1, 0]).tolist()
    [1.0, 0.5, 0.25]
    """
    b, a = vector(b, "b"), vector(a, "a")
    if b.shape != (3,) or a.shape != (3,):
        raise ValueError(f"b and a must hold three coefficients each, got shapes {b.shape} and {a.shape}")
    return lfilter(b, a, x)


def _run_with_state(
    system: Transfer | Values, rows: mx.array, zi: Values, axes: tuple[int, ...]
) -> tuple[mx.array, mx.array]:
    """Filter from a state whose `axes` are the filter's own, and give the final state in the same layout."""
    order = [*(i for i in range(zi.ndim) if i not in axes), *axes]
    size = prod(zi.shape[i] for i in axes)
    zi = zi.transpose(order)
    flat = zi.reshape(rows.shape[0], size)
    if isinstance(system, Transfer):
        y, zf = system.in_two_steps(rows, as_float(flat, "zi", allow_complex=True))
    else:
        # A first-order filter runs as a biquad.
        y, zf = recur_from(system, rows, padded(flat, 0, max(2 - size, 0)))
    return y, zf[:, :size].reshape(zi.shape).transpose([order.index(i) for i in range(zi.ndim)])
