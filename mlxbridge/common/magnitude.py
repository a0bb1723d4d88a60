"""The magnitude of complex numbers, and its square."""

import mlx.core as mx

from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op

_KERNEL = Kernel("common/complex_norm_sq", inputs=("z",), outputs=("out",))
_GRAD = Kernel("common/complex_norm_grad", inputs=("z", "sizes", "cotangent"), outputs=("dz",))


def squared_magnitude(z: mx.array) -> mx.array:
    """re² + im² of a complex array."""
    return _OP(z, root=False)[0]


def magnitude(z: mx.array) -> mx.array:
    """`mx.abs` of a complex array, which `mx.compile` cannot build for CUDA."""
    return _OP(z, root=True)[0]


def _portable(z: mx.array, *, root: bool) -> Arrays:
    re, im = z.real, z.imag
    if not root:
        return (mx.square(re) + mx.square(im),)
    # Dividing by the larger part keeps the squares in range.
    larger = mx.stop_gradient(mx.maximum(mx.abs(re), mx.abs(im)))
    re, im = (mx.where(larger == 0, 1, part) / mx.where(larger == 0, 1, larger) for part in (re, im))
    return (larger * mx.sqrt(mx.square(re) + mx.square(im)),)


def _run(kernel: Kernel, target: Target, z: mx.array, *more: mx.array, width: int, root: bool) -> mx.array:
    """The kernel's `width` floats for each element."""
    pairs = mx.view(z.reshape(-1, z.shape[-1] if z.ndim else 1), mx.float32)
    return kernel(
        target,
        [pairs, *(x.reshape(-1) for x in more)],
        [(z.shape if width == 1 else pairs.shape, mx.float32)],
        groups=groups_for(z.size),
        threads=THREADS,
        template={"TILE": TILE, "ROOT": root},
    )[0]


def _launch(target: Target, z: mx.array, *, root: bool) -> Arrays:
    return (_run(_KERNEL, target, z, width=1, root=root),)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, root: bool) -> Arrays:
    dz = _run(_GRAD, target, *operands, *outputs, *cotangents, width=2, root=root)
    return (dz.view(mx.complex64).reshape(operands[0].shape),)


_OP = Op("complex_norm_sq", _portable, _launch, _backward, replay=True)
