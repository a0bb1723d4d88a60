"""Convolution and correlation of arrays of any rank: SciPy's arguments, and the choice of method."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from itertools import product
from math import prod
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.signal.coefficients import Values, holds_complex, unrounded
from mlxbridge.signal.fir import partitioned
from mlxbridge.signal.fir.fft_convolution import by_fft
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.rows import by_parts, narrowed, to_rows, widened

Shape = tuple[int, ...]
Extent = Literal["full", "same", "valid"]
Method = Literal["auto", "direct", "fft"]

# A direct sum beats MLX's FFT up to about this many taps, counting each pass over the signal as some more.
_DIRECT_TAPS, _TAPS_PER_PASS = 768, 64


@entry_point("in1", "in2")
def convolve(in1: ArrayLike, in2: ArrayLike, mode: Extent = "full", method: Method = "auto") -> mx.array:
    """Convolve two arrays.

    Unlike `scipy.signal.convolve`, it gives float32 for integers, and does not warn of a NaN.

    Args:
        in1, in2: Real or complex, of the same rank. MLX arrays get gradients.
        mode: "same" keeps in1's shape, and "valid" only the outputs that read no padding.
        method: "direct" forces a direct sum, in which a NaN spoils only the outputs that read it. Otherwise
            the fastest method is taken.

    Returns:
        Float32 or complex64, or the dtype of a float16 or bfloat16 signal.

    >>> signal.convolve([1, 2, 3], [1, -1]).tolist()
    [1.0, 1.0, 1.0, -3.0]
    """
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    first, second = _operands(in1, in2, mode)
    if first.size == 0 or second.size == 0:
        raise ValueError("in1 and in2 must not be empty")
    if method == "auto" and _scipy_sums_directly(first.shape, second.shape, mode):
        method = "direct"
    return _convolve(first, second, mode, tuple(range(first.ndim)), direct=method == "direct")


@entry_point("in1", "in2")
def correlate(in1: ArrayLike, in2: ArrayLike, mode: Extent = "full", method: Method = "auto") -> mx.array:
    """Cross-correlate two arrays.

    Unlike `scipy.signal.correlate`, it gives float32 for integers, and does not warn of a NaN.

    Args:
        in1, in2: Real or complex, of the same rank. MLX arrays get gradients.
        mode: "same" keeps in1's shape, and "valid" only the outputs that read no padding.
        method: "direct" forces a direct sum, in which a NaN spoils only the outputs that read it. Otherwise
            the fastest method is taken.

    Returns:
        Float32 or complex64, or the dtype of a float16 or bfloat16 signal.

    >>> signal.correlate([1, 2, 3], [1, -1], "valid").tolist()
    [-1.0, -1.0]
    """
    first, second = _operands(in1, in2, mode)
    return convolve(first, second[(slice(None, None, -1),) * second.ndim].conj(), mode, method)


@entry_point("in1", "in2")
def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: Extent = "full", axes: int | Sequence[int] | None = None
) -> mx.array:
    """Convolve two arrays along some of their axes.

    Unlike `scipy.signal.fftconvolve`, it sums a short filter directly and takes a longer one in blocks.

    Args:
        in1, in2: Real or complex, of the same rank. MLX arrays get gradients.
        mode: "same" keeps in1's shape, and "valid" only the outputs that read no padding.
        axes: Those to convolve along, by default all. The others broadcast.

    Returns:
        Float32 or complex64, or the dtype of a float16 or bfloat16 signal.

    >>> signal.fftconvolve([[1, 2], [3, 4]], [[1, 1]], axes=1).tolist()
    [[1.0, 3.0, 2.0], [3.0, 7.0, 4.0]]
    """
    return _along_axes(in1, in2, mode, axes, in_blocks=False)


@entry_point("in1", "in2")
def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: Extent = "full", axes: int | Sequence[int] | None = None
) -> mx.array:
    """Convolve a long array with a much shorter one, in blocks.

    Unlike `scipy.signal.oaconvolve`, it sums a short filter directly.

    Args:
        in1, in2: Real or complex, of the same rank. MLX arrays get gradients.
        mode: "same" keeps in1's shape, and "valid" only the outputs that read no padding.
        axes: Those to convolve along, by default all. The others broadcast.

    Returns:
        Float32 or complex64, or the dtype of a float16 or bfloat16 signal.

    >>> signal.oaconvolve([1, 2, 3, 4], [1, 1, 1], "same").tolist()
    [3.0, 6.0, 9.0, 7.0]
    """
    return _along_axes(in1, in2, mode, axes, in_blocks=True)


def _operands(in1: ArrayLike, in2: ArrayLike, mode: str) -> tuple[Values, Values]:
    """Both as arrays. A NumPy one stays so, which marks it as needing no gradient."""
    first, second = (x if isinstance(x, mx.array) else np.asarray(x) for x in (in1, in2))
    if first.ndim != second.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    return first, second


def _along_axes(
    in1: ArrayLike, in2: ArrayLike, mode: str, axes: int | Sequence[int] | None, in_blocks: bool
) -> mx.array:
    first, second = _operands(in1, in2, mode)
    if first.size == 0 or second.size == 0:
        return mx.zeros(0)
    axes = range(first.ndim) if axes is None or first.ndim == 0 else _checked_axes(axes, first.ndim)
    # Along an axis of length one, convolving is broadcasting.
    axes = [axis for axis in axes if first.shape[axis] != 1 and second.shape[axis] != 1]
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    if any(axis not in axes and 1 not in sizes and sizes[0] != sizes[1] for axis, sizes in pairs):
        raise ValueError(f"incompatible shapes for in1 and in2: {first.shape} and {second.shape}")
    return _convolve(first, second, mode, tuple(axes), in_blocks=in_blocks)


def _checked_axes(axes: int | Sequence[int], ndim: int) -> list[int]:
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ValueError("axes must be a scalar or iterable of integers") from None
    if not given:
        raise ValueError("when provided, axes cannot be empty")
    if any(not -ndim <= axis < ndim for axis in given):
        raise ValueError("axes exceeds dimensionality of input")
    if len({axis % ndim for axis in given}) < len(given):
        raise ValueError("all axes must be unique")
    return sorted(axis % ndim for axis in given)


@lru_cache(maxsize=1024)
def _scipy_sums_directly(first: Shape, second: Shape, mode: str) -> bool:
    """Where it does, a NaN must stay as local here."""
    from scipy.signal import choose_conv_method

    shaped = (np.broadcast_to(np.float32(0), shape) for shape in (first, second))
    return not first or choose_conv_method(*shaped, mode) == "direct"


def _convolve(
    first: Values, second: Values, mode: str, axes: Shape, direct: bool = False, in_blocks: bool = False
) -> mx.array:
    kept = _kept(first.shape, second.shape, mode, axes)
    if first.size < second.size:
        first, second = second, first
    signal = as_float(first, "in1", allow_complex=True)
    taps = unrounded(second, "in2")
    # Like a Python number, a NumPy filter leaves the precision to the signal.
    dtype = mx.float32 if isinstance(second, mx.array) and second.dtype != signal.dtype else signal.dtype
    shared = all(axis in axes or size == 1 for axis, size in enumerate(taps.shape))
    longest = max(range(taps.ndim), key=taps.shape.__getitem__, default=0)
    one_filter = longest in axes and taps.size == taps.shape[longest] and not holds_complex(taps)
    if not axes:
        return narrowed((widened(signal) * as_float(taps, "in2", allow_complex=True))[kept], dtype)
    if not direct and one_filter and partitioned.suits(signal.shape[longest], taps.size):
        y = _by_partitions(widened(signal), taps.reshape(-1), longest, kept, in_blocks)
    elif direct or (shared and _is_short(taps)):
        return narrowed(_by_sums(widened(signal), taps, kept), dtype)
    else:
        y = by_fft(widened(signal), taps, axes, in_blocks)[kept]
    return narrowed(y.round() if _holds_integers(first) and _holds_integers(second) else y, dtype)


def _is_short(taps: Values) -> bool:
    return taps.size + _TAPS_PER_PASS * taps.size // max(taps.shape) <= _DIRECT_TAPS


def _by_partitions(
    x: mx.array, taps: Values, axis: int, kept: tuple[slice, ...], in_blocks: bool
) -> mx.array:
    rows, restore = to_rows(x, axis)
    start, size = kept[axis].start, kept[axis].stop - kept[axis].start
    y = by_parts(lambda part: partitioned.convolve(part, taps, start, size, _PLAIN[in_blocks]), rows)
    return _across(restore(y), kept, axis)


def _across(y: mx.array, kept: tuple[slice, ...], axis: int) -> mx.array:
    """What is kept of the other axes. In "same" mode that may be less than broadcasting gave."""
    return y[(*kept[:axis], slice(None), *kept[axis + 1 :])]


def _one_filter(rows: mx.array, taps: Values, start: int, size: int, in_blocks: bool) -> mx.array:
    if _is_short(taps):
        return polyphase(rows, taps, Rate(1, 1, start, size))
    return by_fft(rows, taps[None], (1,), in_blocks)[:, start : start + size]


_PLAIN = {in_blocks: partial(_one_filter, in_blocks=in_blocks) for in_blocks in (False, True)}


def _holds_integers(x: Values) -> bool:
    return not mx.issubdtype(x.dtype, mx.inexact) if isinstance(x, mx.array) else x.dtype.kind in "biu"


@lru_cache(maxsize=1024)
def _kept(first: Shape, second: Shape, mode: str, axes: Shape) -> tuple[slice, ...]:
    """The part of the full convolution that `mode` asks for."""
    margins = [first[axis] - second[axis] for axis in axes]
    if mode == "valid" and min(margins, default=0) < 0 < max(margins):
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
    slices = []
    for axis, (m, n) in enumerate(zip(first, second, strict=True)):
        full, valid = (m + n - 1, abs(m - n) + 1) if axis in axes else (max(m, n), max(m, n))
        size = {"full": full, "same": m, "valid": valid}[mode]
        slices.append(slice((full - size) // 2, (full - size) // 2 + size))
    return tuple(slices)


def _by_sums(x: mx.array, taps: Values, kept: tuple[slice, ...]) -> mx.array:
    """One FIR filter along the taps' longest axis for each of their positions along the other axes."""
    axis = max(range(x.ndim), key=lambda i: (taps.shape[i], i))
    rate = Rate(1, 1, kept[axis].start, kept[axis].stop - kept[axis].start)
    rows, restore = to_rows(x, axis)
    across = [1 if i == axis else size for i, size in enumerate(taps.shape)]

    def filtered(place: Shape) -> mx.array:
        y = restore(polyphase(rows, taps[(*place[:axis], slice(None), *place[axis + 1 :])], rate))
        if prod(across) > 1:
            y = mx.pad(y, [(shift, size - 1 - shift) for shift, size in zip(place, across, strict=True)])
        return _across(y, kept, axis)

    return reduce(mx.add, map(filtered, product(*map(range, across))))
