"""Matrix products: plain, gathered, masked and quantised."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.convolution import pointwise_convolution
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.packed import Grouped
from mlxbridge.lowering.table import Unsupported, lowers

# The largest Hadamard matrix that is written out, and the factor by which a larger one is split.
_HADAMARD_LIMIT = 256
_HADAMARD_FACTOR = 16


@lowers("Linear")
def linear(node: Node, x: Var, weight: Var, bias: Var | None = None) -> Var:
    return pointwise_convolution(x, weight, bias) or expr.linear(x, weight, bias)


@lowers("Matmul")
def matmul(node: Node, a: Var, b: Var) -> Var:
    return expr.matmul(a, b)


@lowers("GatherMM")
def gather_mm(node: Node, a: Var, b: Var, left: Var, right: Var) -> Var:
    return _gathered(node, a, expr.move_axis(b, -1, -2), left, right)


def _gathered(node: Node, x: Var, weights: Var, left: Var, right: Var) -> Var:
    """Each x[left] times weights[right], which are [..., N, K]."""
    x, weights = (expr.reshape(y, (-1, *y.shape[-2:])) for y in (x, weights))
    left, right = (expr.reshape(expr.broadcast(i, node.output.shape[:-2]), (-1,)) for i in (left, right))
    experts, width, depth = weights.shape
    if right.size <= experts or not weights.is_constant:
        y = expr.matmul(expr.gather(x, left, 0), expr.move_axis(expr.gather(weights, right, 0), -1, -2))
    else:
        # A copy of an expert for every token would dwarf the model, so all run and the results are picked.
        y = expr.reshape(expr.linear(x, expr.reshape(weights, (-1, depth))), (*x.shape[:2], experts, width))
        y = expr.reshape(expr.move_axis(y, 2, 1), (-1, x.shape[1], width))
        y = expr.gather(y, left * experts + right, 0)
    return expr.reshape(y, node.output.shape)


@lowers("BlockMaskedMM")
def block_masked_mm(node: Node, a: Var, b: Var, *masks: Var, block_size: int) -> Var:
    def masked(x: Var, mask: Var) -> Var:
        for axis in (mask.rank - 2, mask.rank - 1):
            blocks = np.arange(x.shape[axis - mask.rank]) // block_size
            mask = expr.gather(mask, expr.constant(blocks, "int32"), axis)
        return expr.select(mask, x, 0) if mask.dtype == "bool" else x * mask

    y = expr.matmul(masked(a, masks[-2]), masked(b, masks[-1])) if len(masks) > 1 else expr.matmul(a, b)
    return masked(y, masks[0]) if len(masks) % 2 else y


@lowers("Hadamard")
def hadamard(node: Node, x: Var, scale: float) -> Var:
    """A Kronecker product of small transforms. Each takes its share of the scale, to stay in range."""
    factors = [x.shape[-1]]
    while factors[0] > _HADAMARD_LIMIT:
        factors[:1] = factors[0] // _HADAMARD_FACTOR, _HADAMARD_FACTOR
    y = x
    for size in reversed(factors):
        matrix = mx.hadamard_transform(mx.eye(size), scale=size**-0.5).T
        y = expr.linear(expr.reshape(y, (-1, x.shape[-1] // size, size)), expr.constant(matrix, x.dtype))
        y = expr.move_axis(y, 2, 1)
    return expr.reshape(y, x.shape) * (scale * x.shape[-1] ** 0.5)


def _weight(dtype: str, *tables: Var, mode: str, **layout: int) -> Var:
    """From packed words, scales and, if the mode is affine, biases."""
    arrays: list[Any] = [x.unrepeated.data for x in tables]
    if any(array is None for array in arrays):
        raise Unsupported("FORMAT's quantised weights must be constants")
    if mode != "affine" and len(arrays) > 2:
        raise Unsupported("FORMAT has no quantised format with a scale for the whole tensor as well")
    rows = mx.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    arrays = [mx.broadcast_to(array, (*rows, array.shape[-1])) for array in arrays]
    packed = Grouped(arrays[0], arrays[1], arrays[2] if mode == "affine" else None, mode=mode, **layout)
    weight = Var("const", packed.shape, dtype, data=packed, is_weight=True)
    return expr.broadcast(weight, (*tables[0].shape[:-1], packed.shape[-1]))


def _matrices(dtype: str, tables: Any, transpose: bool, **layout: Any) -> Var:
    """Quantised weights as [..., N, K]."""
    weights = _weight(dtype, *tables, **layout)
    return weights if transpose else expr.move_axis(weights, -1, -2)


@lowers("Dequantize")
def dequantize(node: Node, *tables: Var, **layout: Any) -> Var:
    """A constant takes its dtype from its reader."""
    return _weight("fp32", *tables, **layout)


@lowers("QuantizedMatmul")
def quantized_matmul(node: Node, x: Var, *tables: Var, **layout: Any) -> Var:
    weights = _matrices(x.dtype, tables, **layout)
    return expr.linear(x, weights) if weights.rank == 2 else expr.matmul(x, expr.move_axis(weights, -1, -2))


@lowers("GatherQMM")
def gather_qmm(node: Node, x: Var, *rest: Var, **layout: Any) -> Var:
    *tables, left, right = rest
    return _gathered(node, x, _matrices(x.dtype, tables, **layout), left, right)
