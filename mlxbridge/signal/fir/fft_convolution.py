"""Full convolution through MLX's FFT, whole or by overlap-add."""

import math
from functools import lru_cache

import mlx.core as mx

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.common.tables import cached
from mlxbridge.msl import Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.coefficients import Frozen, Values, holds_complex, library
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.rows import by_parts, to_rows
from mlxbridge.signal.spectral import fft
from mlxbridge.signal.spectral.frames import launch_overlap_add
from mlxbridge.signal.spectral.half_spectrum import aligned
from mlxbridge.signal.spectral.reweigh import reweigh

Axes = tuple[int, ...]

_MAX_CACHED_TAPS = 1 << 16  # anything longer is more likely a second signal than a filter


def by_fft(x: mx.array, taps: Values, axes: Axes, in_blocks: bool) -> mx.array:
    """Convolve along `axes`, where the result may run on past its end, and broadcast along the others."""
    taps = _as_mlx(taps) if taps.size > _MAX_CACHED_TAPS else taps
    return _in_blocks(x, taps, axes, axes if in_blocks else ())


def _as_mlx(x: Values) -> mx.array:
    return as_float(x, "in2", allow_complex=True)


def _in_blocks(a: Values, b: Values, axes: Axes, split: Axes) -> mx.array:
    if not split:
        return _whole(a, b, axes)
    axis, rest = split[-1], split[:-1]
    long, short = (a, b) if a.shape[axis] >= b.shape[axis] else (b, a)
    length, overlap = long.shape[axis], short.shape[axis] - 1
    step = _step(length, overlap)
    if step is None:
        return _in_blocks(a, b, axes, rest)
    # The blocks become a batch axis just before `axis`.
    count = ceil_div(length, step)
    whole_steps = excerpt(_as_mlx(long).swapaxes(axis, -1), 0, count * step).swapaxes(axis, -1)
    blocks = mx.unflatten(whole_steps, axis, (count, step))
    short = library(short).expand_dims(short, axis)
    pieces = _in_blocks(blocks, short, tuple(i + (i >= axis) for i in axes), rest)
    pieces = mx.moveaxis(mx.moveaxis(pieces, axis, -1), axis, -1)
    frames = pieces.reshape(-1, *pieces.shape[-2:])
    joined = by_parts(lambda part: _JOIN(part, step=step, length=step + overlap)[0], frames)
    return mx.moveaxis(joined.reshape(*pieces.shape[:-2], -1), -1, axis)


def _join_portable(frames: mx.array, *, step: int, length: int) -> Arrays:
    """Add up the first `length` samples of each of `frames` [rows, count, width], laid `step` apart."""
    heads, tails = frames[..., :step], frames[..., step:length]
    joined = heads.at[:, 1:, : length - step].add(tails[:, :-1]).flatten(1)
    return (mx.concatenate([joined, tails[:, -1]], axis=1),)


def _join_launch(target: Target, frames: mx.array, *, step: int, length: int) -> Arrays:
    return (launch_overlap_add(target, frames, length, step, (frames.shape[1] - 1) * step + length),)


_JOIN = Op("join_blocks", _join_portable, _join_launch, batched=(0,), replay=True)


@lru_cache(maxsize=1024)
def _step(length: int, overlap: int) -> int | None:
    """Samples in a block, or None if one block is best. They are SciPy's, so a NaN spoils the same ones."""
    from scipy.fft import next_fast_len
    from scipy.special import lambertw

    # This size minimises the transforms' work per sample.
    size = next_fast_len(math.ceil(-overlap * lambertw(-1 / (2 * math.e * overlap), k=-1).real))
    return size - overlap if size < length and 2 * (overlap + 1) < length else None


def _whole(a: Values, b: Values, axes: Axes) -> mx.array:
    sizes = tuple(fft.fast_size(a.shape[axis] + b.shape[axis] - 1) for axis in axes)
    real = not (holds_complex(a) or holds_complex(b))

    def spectrum(x: Values) -> mx.array:
        if isinstance(x, mx.array):
            return _spectrum(x, sizes, axes, real)
        return _fixed(Frozen.of(x), sizes, axes, real)

    if real and len(axes) == 1 and b.size == b.shape[axes[0]]:
        rows, restore = to_rows(_as_mlx(a), axes[0])
        fixed = not isinstance(b, mx.array)
        return restore(reweigh(rows, spectrum(b).flatten(), sizes[0], sizes[0], fixed))
    return (fft.irfft if real else fft.ifft)(spectrum(a) * spectrum(b), *sizes, axes=axes)


def _spectrum(x: mx.array, sizes: Axes, axes: Axes, real: bool) -> mx.array:
    if not real:
        return fft.fft(x, *sizes, axes=axes)
    padded = any(size > x.shape[axis] for size, axis in zip(sizes, axes, strict=True))
    return fft.rfft(x if padded else aligned(x), *sizes, axes=axes)


@cached
def _fixed(taps: Frozen, sizes: Axes, axes: Axes, real: bool) -> mx.array:
    # Until it is evaluated, an array belongs to this thread's stream.
    mx.eval(spectrum := _spectrum(_as_mlx(taps.thaw()), sizes, axes, real))
    return spectrum
