"""The FIR filter under resampling and direct convolution: y[o] = Σ taps[o·down + offset − i·up] x[i]."""

from functools import partial, reduce
from math import gcd
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.common.gather import take
from mlxbridge.common.matmul import exact_matmul
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import CannotLaunch, Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.coefficients import Frozen, Values, holds_complex
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.fir.sliding import MOST_TAPS, slide
from mlxbridge.signal.rows import by_parts
from mlxbridge.signal.spectral.frames import frame

_KERNEL = Kernel("signal/fir/polyphase", inputs=("x", "bank", "firsts", "plan"), outputs=("y",))

_STRIP = 16
# Lines for each lane, and samples of each that are staged at once. An Apple core has too little threadgroup
# memory to be kept busy by groups that take what CUDA's do.
_GEOMETRY = {"cpu": (4, 32), "cuda": (2, 32), "metal": (1, 16), "emulator": (1, 16)}
_PORTABLE_STRIP = 32
_PORTABLE_WIDTH = 512  # the portable form copies each window, so it takes a wide one in pieces


class Rate(NamedTuple):
    """The terms of the sum, and how many outputs to give. Samples outside the row are zero."""

    up: int
    down: int
    offset: int
    size: int


class _Band(NamedTuple):
    """Where the taps go in the matrix that takes one block's samples to its outputs, a strip at a time."""

    taps: mx.array  # [strips, width, strip] indices into the taps, or one past them for zero
    firsts: mx.array  # [strips, strip] the first sample that each output of block 0 reads
    starts: np.ndarray  # [strips] the same for each strip's window


def polyphase(x: mx.array, taps: Values | Frozen, rate: Rate) -> mx.array:
    """Filter float32 or complex64 rows. Taps get a gradient if they are an MLX array."""
    if not isinstance(taps, Frozen) and holds_complex(taps):
        return polyphase(x, taps.real, rate) + 1j * polyphase(x, taps.imag, rate)
    if max(rate.size, rate.down * _PORTABLE_STRIP + abs(rate.offset) // rate.up + taps.shape[0]) >= 1 << 31:
        raise ValueError(f"resampling by {rate.up}/{rate.down} needs an axis longer than MLX's limit of 2^31")
    if x.size == 0 or rate.size == 0:
        return mx.zeros((x.shape[0], rate.size), x.dtype)
    taps = Frozen.of(taps) if isinstance(taps, np.ndarray) else taps
    operand, fixed = (None, taps) if isinstance(taps, Frozen) else (as_float(taps, "h"), None)
    return by_parts(lambda part: _POLYPHASE(part, operand, fixed=fixed, rate=rate)[0], x)


def _block(rate: Rate, least: int) -> tuple[int, int]:
    """Outputs and samples in a block, after which the pattern of taps repeats. `least` is a power of two."""
    common = gcd(rate.up, rate.down)
    period = rate.up // common
    periods = least // gcd(period, least) if period < 8 * least else 1
    return min(periods * period, rate.size), periods * rate.down // common


@cached
def _band(count: int, up: int, down: int, offset: int, block: int, strip: int) -> _Band:
    outputs = np.minimum(np.arange(ceil_div(block, strip) * strip), block - 1).reshape(-1, 1, strip)
    times = outputs * down + offset
    reach = ceil_div(count, up)
    firsts = times // up - (reach - 1)
    width = ceil_div((firsts[..., -1] - firsts[..., 0]).max() + reach, 4) * 4
    taps = times - (firsts[..., :1] + np.arange(width)[:, None]) * up
    taps = np.where((taps >= 0) & (taps < count), taps, count)
    return _Band(mx.array(taps.astype(np.int32)), mx.array(firsts[:, 0].astype(np.int32)), firsts[:, 0, 0])


def _bank(taps: mx.array | None, fixed: Frozen | None, rate: Rate, *shape: int) -> tuple[mx.array, _Band]:
    """The strips' matrices, for a `shape` of outputs in a block and in a strip."""
    if taps is None:
        assert fixed is not None
        layout = (fixed.shape[0], *rate[:3], *shape)
        return _fixed_bank(fixed, *layout), _band(*layout)
    band = _band(taps.size, *rate[:3], *shape)
    return take(excerpt(taps, 0, taps.size + 1), band.taps), band


@cached
def _fixed_bank(fixed: Frozen, *layout: int) -> mx.array:
    return mx.array(np.pad(fixed.thaw(), (0, 1))[np.asarray(_band(*layout).taps)])


def _reach(taps: mx.array | None, fixed: Frozen | None, rate: Rate) -> int:
    """How many samples each output reads."""
    described = fixed or taps
    assert described is not None
    return ceil_div(described.shape[0], rate.up)


def _portable(
    x: mx.array, taps: mx.array | None, *, fixed: Frozen | None, rate: Rate, contain_nan: bool = True
) -> Arrays:
    rows = x.shape[0]
    reach = _reach(taps, fixed, rate)
    block, hop = _block(rate, _PORTABLE_STRIP)
    bank, band = _bank(taps, fixed, rate, block, _PORTABLE_STRIP)
    blocks = ceil_div(rate.size, block)
    strips, width, strip = bank.shape
    leads = band.firsts - band.firsts[:, :1]

    def piece(base: int) -> mx.array:
        weights = bank[:, base : base + _PORTABLE_WIDTH]
        windows = _windows(x, band.starts + base, weights.shape[1], hop, blocks)
        if contain_nan:
            return _contained(windows, weights, leads - base, reach)
        return exact_matmul(windows, weights)

    total = reduce(mx.add, map(piece, range(0, width, _PORTABLE_WIDTH)))
    y = total.swapaxes(0, 1).reshape(rows, blocks, strips * strip)[:, :, :block]
    return (y.reshape(rows, blocks * block)[:, : rate.size],)


def _contained(windows: mx.array, weights: mx.array, leads: mx.array, reach: int) -> mx.array:
    """`windows @ weights`, in which an output sees a NaN only in the `reach` samples from its lead."""
    finite = mx.isfinite(windows)
    width = windows.shape[2]
    faults = excerpt(mx.cumsum((~finite).astype(mx.float32), axis=2), -1, width)
    before, through = (
        mx.take_along_axis(faults, mx.clip(leads + shift, 0, width)[:, None], axis=2) for shift in (0, reach)
    )
    return mx.where(through > before, mx.nan, exact_matmul(mx.where(finite, windows, 0), weights))


def _windows(x: mx.array, starts: np.ndarray, width: int, hop: int, blocks: int) -> mx.array:
    """`[strips, rows * blocks, width]`: the samples from each start on, in every block."""
    first = int(starts[0])
    length = int(starts[-1] - starts[0]) + width
    lines = frame(excerpt(x, first, first + (blocks - 1) * hop + length), length, hop).flatten(0, 1)
    if len(starts) == 1:
        return lines[None]
    columns = (starts[:, None] - first + np.arange(width)).astype(np.int32)
    return take(lines, mx.array(columns), axis=1).swapaxes(0, 1)


@cached
def _flipped(fixed: Frozen | None) -> mx.array:
    assert fixed is not None
    return as_float(fixed.thaw()[::-1], "h")


def _launch(
    target: Target, x: mx.array, taps: mx.array | None, *, fixed: Frozen | None, rate: Rate
) -> Arrays:
    reach = _reach(taps, fixed, rate)
    if rate.up == rate.down == 1 and reach <= MOST_TAPS:
        flipped = _flipped(fixed) if taps is None else taps[::-1]
        return (slide(target, x, flipped, reach - 1 - rate.offset, rate.size),)
    block, hop = _block(rate, _STRIP)
    bank, band = _bank(taps, fixed, rate, block, _STRIP)
    held, columns = _GEOMETRY[target]
    lanes = 1 if target == "cpu" else 32
    lines = x.shape[0] * ceil_div(rate.size, block)
    if lines >= 1 << 31:
        raise CannotLaunch("the kernel counts blocks in 32 bits")
    outputs = _KERNEL(
        target,
        [x, bank, band.firsts, integers(rate.size, block, hop, reach)],
        [((x.shape[0], rate.size), mx.float32)],
        groups=(ceil_div(lines, held * lanes) * bank.shape[0], 1, 1),
        threads=32,
        template={"STRIP": _STRIP, "HELD": held, "COLUMNS": columns},
    )
    return tuple(outputs)


def _backward(
    target: Target,
    operands: Operands,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    fixed: Frozen | None,
    rate: Rate,
) -> Operands:
    (x, taps), (dy,) = operands, cotangents
    assert x is not None
    values = taps if fixed is None else fixed.thaw()
    assert values is not None
    dx = polyphase(dy, values[::-1], Rate(rate.down, rate.up, values.size - 1 - rate.offset, x.shape[1]))
    if taps is None:
        return dx, None
    # Each tap's gradient sums over the whole signal, so there is no containing a NaN.
    return dx, mx.vjp(partial(_portable, x, fixed=None, rate=rate, contain_nan=False), [taps], [dy])[1][0]


_POLYPHASE = Op("polyphase", _portable, _launch, _backward, batched=(0,), float32=True, replay=True)
