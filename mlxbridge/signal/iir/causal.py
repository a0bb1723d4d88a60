"""Causal filters, with SciPy's arguments and state."""

from math import prod
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.signal.coefficients import Values, float64_stream, library, padded, unrounded, vector
from mlxbridge.signal.iir.recursion import recur, recur_from
from mlxbridge.signal.iir.transfer import Transfer, biquads
from mlxbridge.signal.rows import check_axis, kept_in_float32, signal_rows


@kept_in_float32
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Any:
    """Filter along `axis` by second-order sections, as `scipy.signal.sosfilt` does.

    Returns `y`, or `(y, zf)` if `zi` is given. `zf` is float32, except for a filter so narrow that
    rounding SciPy's state would show in the next chunk: then it is float64, which lives on the CPU.
    """
    factors, x = biquads(sos), as_float(x, "x", allow_complex=True)
    rows, restore = signal_rows(x, axis)
    if rows.shape[1] == 0:
        raise ValueError("x must not be empty along the axis that is filtered")
    if zi is None:
        return restore(recur(factors, rows))
    axis, count, state = check_axis(axis, x.ndim), len(factors), unrounded(zi, "zi")
    expected = (count, *x.shape[:axis], 2, *x.shape[axis + 1 :])
    if state.shape != expected:
        raise ValueError(
            f"Invalid zi shape. With axis={axis}, an input with shape {x.shape}, and an sos array with "
            f"{count} sections, zi must have shape {expected}, got {state.shape}."
        )
    y, zf = _run_with_state(factors, rows, state, (0, axis + 1))
    return restore(y), zf


@kept_in_float32
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Any:
    """Filter along `axis` by the transfer function b/a, as `scipy.signal.lfilter` does.

    Returns `y`, or `(y, zf)` if `zi` is given; `sosfilt` describes the precision of `zf`.
    """
    transfer, x = Transfer(b, a), as_float(x, "x", allow_complex=True)
    rows, restore = signal_rows(x, axis)
    if transfer.is_fir and x.size == 0:
        raise ValueError("x must not be empty when a has one coefficient")
    if zi is None:
        return restore(transfer(rows))
    axis, state = check_axis(axis, x.ndim), unrounded(zi, "zi")
    expected = (*x.shape[:axis], transfer.order, *x.shape[axis + 1 :])
    fits = state.ndim == x.ndim and all(
        size in (1, full) for size, full in zip(state.shape, expected, strict=True)
    )
    if not fits or state.shape[axis] != transfer.order:
        raise ValueError(f"Unexpected shape for zi: expected {expected}, found {state.shape}.")
    with float64_stream(state):
        state = library(state).broadcast_to(state, expected)
    factors = transfer.factors
    y, zf = _run_with_state(transfer if factors is None else factors, rows, state, (axis,))
    return restore(y), zf


def biquad(x: ArrayLike, b: ArrayLike, a: ArrayLike) -> mx.array:
    """Filter the last axis from rest by one second-order section, normalised by `a[0]`."""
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
    with float64_stream(zi):
        zi = zi.transpose(order)
        flat = zi.reshape(rows.shape[0], size)
    if isinstance(system, Transfer):
        y, zf = system.in_two_steps(rows, as_float(flat, "zi", allow_complex=True))
    else:
        # A first-order filter runs as a biquad.
        with float64_stream(flat):
            flat = padded(flat, 0, max(2 - size, 0))
        y, zf = recur_from(system, rows, flat)
    with float64_stream(zf):
        return y, zf[:, :size].reshape(zi.shape).transpose([order.index(i) for i in range(zi.ndim)])
