"""The squared magnitude of complex numbers."""

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.elementwise import THREADS, TILE, groups_for

_KERNEL = Kernel("complex_norm_sq", inputs=("z",), outputs=("out",))


def complex_norm_sq(z: ArrayLike) -> mx.array:
    """re² + im² of each element. Its gradient follows MLX's convention, 2·g·z."""
    z = as_float(z, "z", allow_complex=True)
    return _OP(z)[0] if z.dtype == mx.complex64 else mx.square(z)


def _portable(z: mx.array) -> Arrays:
    return (mx.square(z.real) + mx.square(z.imag),)


def _launch(target: Target, z: mx.array) -> Arrays:
    pairs = mx.view(z.reshape(-1, z.shape[-1] if z.ndim else 1), mx.float32)
    (out,) = _KERNEL(
        target,
        [pairs],
        [(z.shape, mx.float32)],
        groups=groups_for(z.size),
        threads=THREADS,
        template={"TILE": TILE},
    )
    return (out,)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    return (2 * cotangents[0] * operands[0],)


_OP = Op("complex_norm_sq", _portable, _launch, _backward)
