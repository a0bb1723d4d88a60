"""Full convolution through MLX's FFT, whole or by overlap-add."""

import math
from functools import lru_cache, partial

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float
from mlxbridge.ops.precision import in_float32
from mlxbridge.ops.tables import cached
from mlxbridge.signal.coefficients import Frozen, Values, holds_complex, library
from mlxbridge.signal.extension import excerpt

Axes = tuple[int, ...]

_MAX_CACHED_TAPS = 1 << 16  # anything longer is more likely a second signal than a filter


def by_fft(x: mx.array, taps: Values, axes: Axes, in_blocks: bool) -> mx.array:
    """Convolve along `axes` and broadcast along the others. NumPy taps have their spectrum cached."""
    form = partial(_in_blocks, axes=axes, split=axes if in_blocks else ())
    if isinstance(taps, np.ndarray) and taps.size <= _MAX_CACHED_TAPS:
        return in_float32("fft_convolve", partial(form, b=taps), x)
    return in_float32("fft_convolve", form, x, _as_mlx(taps))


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
    count = -(-length // step)
    whole_steps = excerpt(_as_mlx(long).swapaxes(axis, -1), 0, count * step).swapaxes(axis, -1)
    blocks, short = mx.unflatten(whole_steps, axis, (count, step)), library(short).expand_dims(short, axis)
    pieces = _in_blocks(blocks, short, tuple(i + (i >= axis) for i in axes), rest)
    pieces = mx.moveaxis(mx.moveaxis(pieces, axis, -1), axis, -1)
    return mx.moveaxis(_overlap_add(pieces, step)[..., : length + overlap], -1, axis)


def _overlap_add(pieces: mx.array, step: int) -> mx.array:
    """`[..., count, step + overlap]` as one signal. The overlap is no longer than the step."""
    overlap = pieces.shape[-1] - step
    heads, tails = pieces[..., :step], pieces[..., step:]
    joined = heads.at[..., 1:, :overlap].add(tails[..., :-1, :]).flatten(-2)
    return mx.concatenate([joined, tails[..., -1, :]], axis=-1)


@lru_cache(maxsize=1024)
def _step(length: int, overlap: int) -> int | None:
    """Samples in a block, or None if one block is best. They are SciPy's, so a NaN spoils the same ones."""
    from scipy.fft import next_fast_len
    from scipy.special import lambertw

    # This size minimises the transforms' work per sample.
    size = next_fast_len(math.ceil(-overlap * lambertw(-1 / (2 * math.e * overlap), k=-1).real))
    return size - overlap if size < length and 2 * (overlap + 1) < length else None


def _whole(a: Values, b: Values, axes: Axes) -> mx.array:
    from scipy.fft import next_fast_len

    full = {axis: a.shape[axis] + b.shape[axis] - 1 for axis in axes}
    # MLX's derivatives of an inverse real transform are wrong for odd sizes.
    sizes = tuple(2 * next_fast_len(-(-size // 2), real=True) for size in full.values())
    real = not (holds_complex(a) or holds_complex(b))
    first, second = (
        _spectrum(x, sizes, axes, real)
        if isinstance(x, mx.array)
        else _fixed(Frozen.of(x), sizes, axes, real)
        for x in (a, b)
    )
    y = (mx.fft.irfftn if real else mx.fft.ifftn)(first * second, sizes, axes)
    return y[tuple(slice(full.get(axis)) for axis in range(y.ndim))]


def _spectrum(x: mx.array, sizes: Axes, axes: Axes, real: bool) -> mx.array:
    return (mx.fft.rfftn if real else mx.fft.fftn)(x, sizes, axes)


@cached
def _fixed(taps: Frozen, sizes: Axes, axes: Axes, real: bool) -> mx.array:
    # Until it is evaluated, an array belongs to this thread's stream.
    mx.eval(spectrum := _spectrum(_as_mlx(taps.thaw()), sizes, axes, real))
    return spectrum
