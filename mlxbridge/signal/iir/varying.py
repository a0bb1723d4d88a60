"""Cascades of sections that differ by row and by frame, or whose coefficients are being learnt."""

from __future__ import annotations

from math import prod
from typing import overload

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.op import Arrays
from mlxbridge.signal.coefficients import holds_complex, unrounded
from mlxbridge.signal.iir.section import MOST_SECTIONS, run_cascade
from mlxbridge.signal.rows import is_complex, signal_rows


@overload
def sosfilt_varying(sos: ArrayLike, x: ArrayLike, *, zi: None = None) -> mx.array: ...
@overload
def sosfilt_varying(sos: ArrayLike, x: ArrayLike, *, zi: ArrayLike) -> tuple[mx.array, mx.array]: ...
@entry_point("sos", "x", "zi")
def sosfilt_varying(
    sos: ArrayLike, x: ArrayLike, *, zi: ArrayLike | None = None
) -> mx.array | tuple[mx.array, mx.array]:
    """Filter the last axis by second-order sections that change from row to row and from frame to frame.

    It equals `scipy.signal.sosfilt` called on each frame in turn, with the state passed on.

    Args:
        sos: Real, `[..., frames, sections, 6]`, broadcast against x's batch axes. Each frame holds for
            `samples / frames` samples, so one frame is a fixed filter for each row. Each section is divided
            by its a0. An MLX array gets gradients.
        x: `[..., samples]`.
        zi: SciPy's state to start from, `[sections, ..., 2]`.

    Returns:
        `y` in the dtype of `x`, or with `zi` the pair `(y, zf)`.

    >>> halving, doubling = [[1, 0, 0, 1, -0.5, 0]], [[1, 0, 0, 1, -2, 0]]
    >>> signal.sosfilt_varying([halving, doubling], [8, 0, 0, 0, 0, 0]).tolist()
    [8.0, 4.0, 2.0, 1.0, 2.0, 4.0]
    """
    given = unrounded(sos, "sos")
    x = as_float(x, "x", allow_complex=True)
    if holds_complex(given):
        raise TypeError("sos must be real, not complex")
    if given.ndim < 3 or given.shape[-1] != 6 or 0 in given.shape[-3:]:
        raise ValueError(f"sos must have shape [..., frames, sections, 6], got {given.shape}")
    frames, count, _ = given.shape[-3:]
    if x.ndim == 0 or x.shape[-1] == 0 or x.shape[-1] % frames:
        raise ValueError(f"the {frames} frames of sos must divide the samples of x, whose shape is {x.shape}")
    try:
        batch = np.broadcast_shapes(given.shape[:-3], x.shape[:-1])
    except ValueError:
        raise ValueError(f"the batch axes of sos {given.shape} and x {x.shape} do not broadcast") from None

    def by_row(values: ArrayLike) -> mx.array:
        whole = mx.broadcast_to(as_float(values, "sos"), (*batch, frames, count, 6))
        return whole.reshape(prod(batch), frames, count, 6)

    residue = None
    if isinstance(given, np.ndarray):
        if not given[..., 3].all():
            raise ValueError("sos[..., 3] must not be zero")
        residue = by_row(given - given.astype(np.float32))
    rows, restore = signal_rows(mx.broadcast_to(x, (*batch, x.shape[-1])), -1)
    if zi is None:
        return restore(run_sections(by_row(given), residue, rows, None)[0])
    state = as_float(zi, "zi", allow_complex=is_complex(x))
    if state.shape != (count, *batch, 2):
        raise ValueError(f"zi must have shape {(count, *batch, 2)}, got {state.shape}")
    y, zf = run_sections(by_row(given), residue, rows, state.reshape(count, len(rows), 2).swapaxes(0, 1))
    return restore(y), zf.swapaxes(0, 1).reshape(state.shape)


def run_sections(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, reverse: bool = False
) -> Arrays:
    """`run_cascade` for any number of sections, and for complex rows too."""
    if is_complex(x):
        states = (None, None) if zi is None else (zi.real, zi.astype(mx.complex64).imag)
        real = run_sections(sos, residue, x.real, states[0], reverse)
        imaginary = run_sections(sos, residue, x.imag, states[1], reverse)
        return tuple(re + 1j * im for re, im in zip(real, imaginary, strict=True))
    finals = []
    for first in range(0, sos.shape[2], MOST_SECTIONS):
        some = slice(first, first + MOST_SECTIONS)
        state = None if zi is None else zi[:, some].astype(mx.float32)
        its_residue = None if residue is None else residue[:, :, some]
        x, final = run_cascade(sos[:, :, some], its_residue, x, state, reverse)
        finals.append(final)
    return x, mx.concatenate(finals, axis=1)
