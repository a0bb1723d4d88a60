"""Changes a filter's state between SciPy's terms and those that it runs in."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.rows import is_complex

_KERNEL = Kernel("signal/iir/change_basis", inputs=("state", "matrix"), outputs=("out",))
_TILE = 64


def with_residue(matrix: np.ndarray) -> mx.array:
    """`[2, ...]`: the matrix in float32, and what rounding took from it."""
    rounded = matrix.astype(np.complex64 if np.iscomplexobj(matrix) else np.float32)
    return as_float(np.stack([rounded, matrix - rounded]), "filter", allow_complex=True)


def change_basis(state: mx.array, matrix: mx.array) -> mx.array:
    """`state @ matrix`, for a fixed matrix `with_residue`."""
    return product(state, matrix[0]) if is_complex(state) or is_complex(matrix) else _OP(state, matrix)[0]


def product(state: mx.array, matrix: mx.array) -> mx.array:
    """`state @ matrix`. The terms cancel, so they need every bit, which a GPU's matrix units do not give."""
    return (state[:, :, None] * matrix).sum(axis=1)


def _launch(target: Target, state: mx.array, matrix: mx.array) -> Arrays:
    shape = len(state), matrix.shape[2]
    groups = ceil_div(shape[0] * shape[1], _TILE), 1, 1
    (out,) = _KERNEL(
        target, [state, matrix], [(shape, mx.float32)], groups=groups, threads=_TILE, template={"TILE": _TILE}
    )
    return (out,)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Operands:
    return *_launch(target, cotangents[0], operands[1].swapaxes(1, 2)), None


_OP = Op(
    "change_basis",
    lambda state, matrix: (product(state, matrix[0]),),
    _launch,
    _backward,
    batched=(0,),
    replay=True,
)
