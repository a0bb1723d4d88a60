"""Convolving real rows with one long filter, in blocks whose FFTs fit in threadgroup memory."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.coefficients import Frozen, Values, library, padded
from mlxbridge.signal.spectral import fft, tile_fft
from mlxbridge.signal.spectral.spectra import Transform

_KERNEL = Kernel(
    "signal/fir/convolve_blocks", inputs=("spectra", "parts", "table", "plan", "x", "taps"), outputs=("y",)
)

_BLOCK = 2048


# plain(x, taps, start, size) is the same function by another method.
Plain = Callable[[mx.array, Values, int, int], mx.array]


def suits(length: int, taps: int) -> bool:
    """Fewer taps are quicker by a direct sum; more taps, or less than a block, by one FFT of the row."""
    return 160 <= taps <= 8 * _BLOCK + 1 and length + taps > _BLOCK


def convolve(x: mx.array, taps: Values, start: int, size: int, plain: Plain) -> mx.array:
    """`size` samples of the full convolution from `start` on. Taps in an MLX array get a gradient."""
    if isinstance(taps, mx.array):
        return _OP.with_portable_gradient(x, taps, fixed=None, start=start, size=size, plain=plain)[0]
    return _OP(x, None, fixed=Frozen.of(taps), start=start, size=size, plain=plain)[0]


def _portable(
    x: mx.array, taps: mx.array | None, *, fixed: Frozen | None, start: int, size: int, plain: Plain
) -> Arrays:
    return (plain(x, fixed.thaw() if fixed else taps, start, size),)


def _parts(taps: Values) -> Values:
    """The spectrum of each block of taps. The last block has room for one more."""
    xp = library(taps)
    count = ceil_div(taps.size - 1, _BLOCK)
    whole = padded(taps, 0, count * _BLOCK + 1 - taps.size)
    extra = padded(whole[-1:], count - 1, 0)[:, None]
    blocks = xp.concatenate([whole[:-1].reshape(count, _BLOCK), extra], axis=1)
    return (np.fft if xp is np else fft).rfft(blocks, 2 * _BLOCK)


@cached
def _fixed_tables(taps: Frozen) -> tuple[mx.array, mx.array]:
    return mx.array(_parts(taps.thaw()).astype(np.complex64).view(np.float32)), as_float(taps.thaw(), "in2")


@cached
def _no_window() -> mx.array:
    return mx.array(np.ones(2 * _BLOCK, np.float32))


def _launch(
    target: Target,
    x: mx.array,
    taps: mx.array | None,
    *,
    fixed: Frozen | None,
    start: int,
    size: int,
    plain: Plain,
) -> Arrays:
    parts, taps = _fixed_tables(fixed) if fixed else (_parts(taps).view(mx.float32), taps)
    assert taps is not None
    transform = Transform(_BLOCK, 2 * _BLOCK, fixed_window=True, centred=True, fill=-x.shape[1] % _BLOCK)
    spectra = transform(x, _no_window(), "complex")
    frames, threads, template, table = tile_fft.tiling(2 * _BLOCK, target)
    blocks = ceil_div(start + size, _BLOCK) - start // _BLOCK
    (y,) = _KERNEL(
        target,
        [spectra.view(mx.float32), parts, table, integers(start, size), x, taps],
        [((len(x), size), mx.float32)],
        groups=(ceil_div(len(x) * blocks, frames), 1, 1),
        threads=threads,
        template=template,
    )
    return (y,)


def _backward(
    target: Target,
    operands: Arrays,
    cotangents: Arrays,
    _: Arrays,
    *,
    fixed: Frozen,
    start: int,
    size: int,
    plain: Plain,
) -> Operands:
    taps = fixed.thaw()
    return convolve(cotangents[0], taps[::-1], taps.size - 1 - start, operands[0].shape[1], plain), None


_OP = Op("convolve_blocks", _portable, _launch, _backward, batched=(0,), float32=True, replay=True)
