"""Full convolution through MLX's FFT, whole or by overlap-add."""

import math
from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx

from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.rows import is_complex


def by_fft(a: mx.array, b: mx.array, axes: Sequence[int], in_blocks: bool) -> mx.array:
    """Convolve along `axes` and broadcast along the others."""
    return _FFT_CONVOLVE(a, b, axes=tuple(axes), split=tuple(axes) if in_blocks else ())[0]


def _portable(a: mx.array, b: mx.array, *, axes: tuple[int, ...], split: tuple[int, ...]) -> Arrays:
    if not split:
        return (_whole(a, b, axes),)
    *rest, axis = split
    long, short = (a, b) if a.shape[axis] >= b.shape[axis] else (b, a)
    length, overlap = long.shape[axis], short.shape[axis] - 1
    step = _step(length, overlap)
    if step is None:
        return _portable(a, b, axes=axes, split=tuple(rest))
    # The blocks become a batch axis just before `axis`.
    count = -(-length // step)
    blocks = mx.unflatten(
        excerpt(long.swapaxes(axis, -1), 0, count * step).swapaxes(axis, -1), axis, (count, step)
    )
    shifted = tuple(i + (i >= axis) for i in axes)
    (pieces,) = _portable(blocks, mx.expand_dims(short, axis), axes=shifted, split=tuple(rest))
    pieces = mx.moveaxis(mx.moveaxis(pieces, axis, -1), axis, -1)
    return (mx.moveaxis(_overlap_add(pieces, step)[..., : length + overlap], -1, axis),)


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


def _whole(a: mx.array, b: mx.array, axes: tuple[int, ...]) -> mx.array:
    from scipy.fft import next_fast_len

    full = {axis: a.shape[axis] + b.shape[axis] - 1 for axis in axes}
    sizes = [2 * next_fast_len(-(-size // 2), real=True) for size in full.values()]
    forward, inverse = (
        (mx.fft.fftn, mx.fft.ifftn) if is_complex(a) or is_complex(b) else (mx.fft.rfftn, mx.fft.irfftn)
    )
    y = inverse(forward(a, sizes, axes) * forward(b, sizes, axes), sizes, axes)
    return y[tuple(slice(full.get(axis)) for axis in range(y.ndim))]


_FFT_CONVOLVE = Op("fft_convolve", _portable, float32=True)
