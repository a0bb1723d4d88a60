"""The products of two short-time spectra, summed over time."""

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.norm import complex_norm_sq
from mlxbridge.ops.sums import long_sum

_KERNEL = Kernel("cross_sums", inputs=("x", "y"), outputs=("out",))
_BINS_PER_GROUP = 64
_FRAMES_PER_GROUP = 64


def cross_sums(x: mx.array, y: mx.array) -> list[mx.array]:
    """Σ|x|², Σ|y|² and both parts of Σ conj(x)·y, from [..., frames, bins] to [..., bins]."""
    x, y = mx.broadcast_arrays(x, y)
    *batch, count, bins = x.shape
    (sums,) = _OP(x.reshape(-1, count, bins), y.reshape(-1, count, bins))
    return [part.reshape(*batch, bins) for part in mx.split(sums, 4, axis=1)]


def _portable(x: mx.array, y: mx.array) -> Arrays:
    products = mx.conj(x) * y
    parts = complex_norm_sq(x), complex_norm_sq(y), products.real, products.imag
    return (mx.stack([long_sum(part, axis=1) for part in parts], axis=1),)


def _launch(target: Target, x: mx.array, y: mx.array) -> Arrays:
    rows, count, bins = x.shape
    shares = ceil_div(count, _FRAMES_PER_GROUP)
    (out,) = _KERNEL(
        target,
        [mx.view(x, mx.float32), mx.view(y, mx.float32)],
        [((rows, shares, 4, bins), mx.float32)],
        groups=(ceil_div(bins, _BINS_PER_GROUP), shares, rows),
        threads=_BINS_PER_GROUP,
        template={"TILE": _BINS_PER_GROUP, "SHARE": _FRAMES_PER_GROUP},
    )
    return (long_sum(out, axis=1),)


_OP = Op("cross_sums", _portable, _launch, batched=(0, 1), replay=True)
