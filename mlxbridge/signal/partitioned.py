"""Convolving real rows with one long filter, in blocks whose FFTs fit in threadgroup memory."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.ops.tables import cached, integers
from mlxbridge.signal import tile_fft
from mlxbridge.signal.coefficients import Frozen, Values, library, padded
from mlxbridge.signal.spectra import Transform

_KERNEL = Kernel("convolve_blocks", inputs=("spectra", "parts", "table", "plan", "x", "taps"), outputs=("y",))

_BLOCK = 2048
# Below these a direct sum is quicker, and above them one FFT of the whole row.
TAPS = range(160, 8 * _BLOCK + 2)

# plain(x, taps, start, size) is the same function by another method.
Plain = Callable[[mx.array, Values, int, int], mx.array]


def convolve(x: mx.array, taps: Values, start: int, size: int, plain: Plain) -> mx.array:
    """`size` samples of the full convolution from `start` on. Taps in an MLX array get a gradient."""
    operand, fixed = (as_float(taps, "in2"), None) if isinstance(taps, mx.array) else (None, Frozen.of(taps))
    return _OP(x, operand, fixed=fixed, start=start, size=size, plain=plain)[0]


def _portable(
    x: mx.array, taps: mx.array | None, *, fixed: Frozen | None, start: int, size: int, plain: Plain
) -> Arrays:
    return (plain(x, fixed.thaw() if fixed else taps, start, size),)


def _parts(taps: Values) -> Values:
    """The spectrum of each block of taps. The last block has room for one more."""
    xp, count = library(taps), ceil_div(taps.size - 1, _BLOCK)
    whole = padded(taps, 0, count * _BLOCK + 1 - taps.size)
    extra = padded(whole[-1:], count - 1, 0)[:, None]
    return xp.fft.rfft(xp.concatenate([whole[:-1].reshape(count, _BLOCK), extra], axis=1), 2 * _BLOCK)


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
    operands: Operands,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    fixed: Frozen | None,
    start: int,
    size: int,
    plain: Plain,
) -> Operands:
    (x, taps), (pull,) = operands, cotangents
    values = fixed.thaw() if fixed else taps
    assert x is not None and values is not None
    dx = convolve(pull, values[::-1], values.size - 1 - start, x.shape[1], plain)
    if taps is None:
        return dx, None
    return dx, mx.vjp(lambda taps: plain(x, taps, start, size), [taps], [pull])[1][0]


_OP = Op("convolve_blocks", _portable, _launch, _backward, batched=(0,), float32=True, replay=True)
