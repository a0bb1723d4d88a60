"""Readying rows for an FFT in one pass: removing their trend, windowing them and padding them."""

from math import prod

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.rows import by_parts, widened

_SUMS = Kernel("signal/spectral/trend_sums", inputs=("x",), outputs=("sums",))
_TAPER = Kernel("signal/spectral/taper", inputs=("x", "window", "sums", "size"), outputs=("out",))

_TILE = 1024
# Up to this length, reading a row again in each of its tiles is quicker than two more launches.
_SHORT_ROW = 4 * _TILE


def remove_trend(x: mx.array, terms: int) -> mx.array:
    """x, at least float32, less its least-squares polynomial of up to two terms along the last axis."""
    return by_parts(lambda part: _OP(part, terms=terms)[0], x) if terms else widened(x)


def launch_taper(
    target: Target, x: mx.array, size: int, window: mx.array | None = None, terms: int = 0
) -> mx.array:
    """Real `x` less its trend, times the window, and padded to `size`: always a new float32 array."""
    *batch, length = x.shape
    rows = x.reshape(prod(batch), length)
    sums = plan = integers(size)
    if summed := terms > 0 and length > _SHORT_ROW:
        tiles = ceil_div(length, _TILE)
        (parts,) = _SUMS(
            target,
            [rows],
            [((len(rows), tiles, 2), mx.float32)],
            groups=(len(rows) * tiles, 1, 1),
            threads=32,
            template={"TILE": _TILE},
        )
        sums = long_sum(parts, axis=1)
    return _TAPER(
        target,
        [rows, plan if window is None else window, sums, plan],
        [((*batch, size), mx.float32)],
        groups=(len(rows) * ceil_div(size, _TILE), 1, 1),
        threads=32,
        template={"TILE": _TILE, "TERMS": terms, "WINDOWED": window is not None, "SUMMED": summed},
    )[0]


def _portable(x: mx.array, *, terms: int) -> Arrays:
    x, length = widened(x), x.shape[-1]
    # A float32 mean is too coarse to cancel a large offset; a sample cancels it exactly.
    x = x - mx.stop_gradient(x[..., :1])
    x = x - long_sum(x)[..., None] / length
    if terms > 1 and length > 1:
        ramp = _unit_ramp(length)
        x = x - long_sum(x * ramp)[..., None] * ramp
    return (x,)


@cached
def _unit_ramp(length: int) -> mx.array:
    ramp = np.arange(length) - (length - 1) / 2
    return mx.array(ramp / np.linalg.norm(ramp), mx.float32)


def _launch(target: Target, x: mx.array, *, terms: int) -> Arrays:
    return (launch_taper(target, x, x.shape[-1], terms=terms),)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, terms: int) -> Arrays:
    """A projection is its own transpose."""
    return _launch(target, cotangents[0], terms=terms)


_OP = Op("remove_trend", _portable, _launch, _backward, batched=(0,), replay=True)
