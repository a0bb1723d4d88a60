"""MLX's Fourier transforms, over the last axis unless others are given, as they suit each device.

On Metal, a size above 4,096 that is no power of two takes Bluestein's algorithm, whose tables the CPU builds
anew at each call. No transform, Bluestein's own included, may pass 2^24 points. And up to 4,096 points, a
real transform packs two rows into one, so that a NaN or a loud row's rounding crosses to its neighbour.
"""

import mlx.core as mx
import numpy as np

from mlxbridge.common.device import on_metal
from mlxbridge.common.tables import cached

Axes = tuple[int, ...]

_ONE_PASS, _LARGEST = 1 << 12, 1 << 24


def fast_size(least: int) -> int:
    """A size that is quick to transform. It is even, for a real transform to be half the work."""
    from scipy.fft import next_fast_len

    size = 2 * next_fast_len((least + 1) // 2, real=True)
    if on_metal() and _ONE_PASS < size <= _LARGEST:
        return 1 << (least - 1).bit_length()
    return size


def fft(x: mx.array, *sizes: int, axes: Axes = (-1,)) -> mx.array:
    return mx.fft.fftn(x, sizes, axes, stream=_stream(sizes))


def ifft(x: mx.array, *sizes: int, axes: Axes = (-1,)) -> mx.array:
    return mx.fft.ifftn(x, sizes, axes, stream=_stream(sizes))


def rfft(x: mx.array, *sizes: int, axes: Axes = (-1,)) -> mx.array:
    if not _packs_rows(sizes):
        return mx.fft.rfftn(x, sizes, axes, stream=_stream(sizes))
    leading = (slice(None),) * (axes[-1] % x.ndim)
    return fft(x, *sizes, axes=axes)[(*leading, slice(sizes[-1] // 2 + 1))]


def irfft(x: mx.array, *sizes: int, axes: Axes = (-1,)) -> mx.array:
    """Of at most as many bins as the size has."""
    # MLX's derivatives of its own forget that a size was odd.
    if sizes[-1] % 2 == 0 and not _packs_rows(sizes):
        return mx.fft.irfftn(x, sizes, axes, stream=_stream(sizes))
    axis = axes[-1] % x.ndim
    counts = mirror_counts(sizes[-1])[: x.shape[axis]].reshape(-1, *[1] * (x.ndim - 1 - axis))
    return ifft(x * counts, *sizes, axes=axes).real


@cached
def mirror_counts(size: int, gain: float = 1.0) -> mx.array:
    """`gain` times how many bins of the whole spectrum each bin of a real FFT stands for."""
    counts = np.full(size // 2 + 1, 2 * gain, np.float32)
    counts[[0, -1 if size % 2 == 0 else 0]] = gain
    return mx.array(counts)


def _packs_rows(sizes: tuple[int, ...]) -> bool:
    return sizes[-1] <= _ONE_PASS and on_metal()


def takes_bluestein(size: int) -> bool:
    return size > _ONE_PASS and size.bit_count() > 1 and on_metal()


def too_large(size: int) -> bool:
    return size > (_LARGEST if size.bit_count() == 1 else _LARGEST // 2) and on_metal()


def _stream(sizes: tuple[int, ...]) -> mx.DeviceType | None:
    """The CPU shares Metal's memory, and takes what it cannot."""
    return mx.cpu if any(map(too_large, sizes)) else None
