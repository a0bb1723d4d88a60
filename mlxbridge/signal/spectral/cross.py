"""The products of two short-time spectra, summed over time."""

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.magnitude import squared_magnitude
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op

_KERNEL = Kernel("signal/spectral/cross_sums", inputs=("x", "y"), outputs=("out",))
_GRAD = Kernel("signal/spectral/cross_sums_grad", inputs=("x", "y", "cotangent"), outputs=("dx", "dy"))
_THREADS = 64
_HELD = 1024  # bins that the CPU takes in each frame before it goes on to the next
_FRAMES_PER_GROUP = 64


def cross_sums(x: mx.array, y: mx.array) -> list[mx.array]:
    """Σ|x|², Σ|y|² and both parts of Σ conj(x)·y, from [..., frames, bins] to [..., bins]."""
    x, y = mx.broadcast_arrays(x, y)
    *batch, count, bins = x.shape
    (sums,) = _OP(x.reshape(-1, count, bins), y.reshape(-1, count, bins))
    return [part.reshape(*batch, bins) for part in mx.split(sums, 4, axis=1)]


def _portable(x: mx.array, y: mx.array) -> Arrays:
    products = mx.conj(x) * y
    parts = squared_magnitude(x), squared_magnitude(y), products.real, products.imag
    return (mx.stack([long_sum(part, axis=1) for part in parts], axis=1),)


def _run(
    kernel: Kernel, target: Target, x: mx.array, y: mx.array, *more: mx.array, shapes: list[tuple[int, ...]]
) -> list[mx.array]:
    rows, count, bins = x.shape
    held, threads = (_HELD, 1) if target == "cpu" else (1, _THREADS)
    return kernel(
        target,
        [mx.view(x, mx.float32), mx.view(y, mx.float32), *more],
        [(shape, mx.float32) for shape in shapes],
        groups=(ceil_div(bins, held * threads), ceil_div(count, _FRAMES_PER_GROUP), rows),
        threads=threads,
        template={"HELD": held, "SHARE": _FRAMES_PER_GROUP},
    )


def _launch(target: Target, x: mx.array, y: mx.array) -> Arrays:
    rows, count, bins = x.shape
    (shares,) = _run(_KERNEL, target, x, y, shapes=[(rows, ceil_div(count, _FRAMES_PER_GROUP), 4, bins)])
    return (long_sum(shares, axis=1),)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    rows, count, bins = operands[0].shape
    gradients = _run(_GRAD, target, *operands, *cotangents, shapes=[(rows, count, 2 * bins)] * 2)
    return tuple(pairs.view(mx.complex64) for pairs in gradients)


_OP = Op("cross_sums", _portable, _launch, _backward, batched=(0, 1), replay=True)
