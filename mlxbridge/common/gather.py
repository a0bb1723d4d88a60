"""Indexing under every pair of transforms."""

import mlx.core as mx

from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, tracer

_KERNEL = Kernel("common/take_rows", inputs=("values", "indices"), outputs=("out",))


def take(values: mx.array, indices: mx.array, axis: int = 0) -> mx.array:
    """As `mx.take`, through whose gradient MLX cannot push a tangent."""
    indices = mx.stop_gradient(indices)
    if tracer.get() is not None:  # a converted graph would hold an index for every element
        return mx.take(values, indices, axis)
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    along = indices.reshape(*[1] * len(before), indices.size, *[1] * len(after))
    return mx.take_along_axis(values, along, axis).reshape(*before, *indices.shape, *after)


def take_rows(values: mx.array, indices: mx.array) -> mx.array:
    """`take` of real rows, on a kernel. On CUDA, MLX takes seconds to build a gather of its own."""
    return _OP(values, indices)[0]


def _launch(target: Target, values: mx.array, indices: mx.array) -> Arrays:
    rows = values.reshape(len(values), -1)
    (out,) = _KERNEL(
        target,
        [rows, indices.reshape(-1)],
        [((*indices.shape, *values.shape[1:]), values.dtype)],
        groups=groups_for(indices.size * rows.shape[1]),
        threads=THREADS,
        template={"TILE": TILE},
    )
    return (out,)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> tuple[mx.array, None]:
    values, indices = operands
    return mx.zeros_like(values).at[indices].add(cotangents[0]), None


_OP = Op("take_rows", lambda values, indices: (take(values, indices),), _launch, _backward, replay=True)
