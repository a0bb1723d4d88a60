"""Replay with float32 in place of float16 and bfloat16: what a graph computes, less MLX's own rounding."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES, evaluate
from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.ir import Node, Value

_READS_BITS = frozenset({"CustomKernel", "Host", "Quantize", "View"})


def run_precisely(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    """A `run` for `interpret` and `steps`. It evaluates, so that one widened weight exists at a time."""
    if node.op in _READS_BITS:
        return run_node(node, [x.astype(value.dtype) for x, value in zip(operands, node.inputs, strict=True)])
    if node.op == "Linear":
        # On Linux, NumPy's matrix product is many times faster than MLX's.
        x, weight, *bias = (np.asarray(_wide(x)) for x in operands)
        with np.errstate(all="ignore"):
            return [mx.array(sum(bias, x @ weight.T), _wide_dtype(node.output.dtype))]
    outputs = tuple(Value(y.shape, _wide_dtype(y.dtype)) for y in node.outputs)
    # A GPU may round the operands of a float32 matrix product.
    with mx.stream(mx.cpu):
        results = run_node(replace(node, outputs=outputs), list(map(_wide, operands)))
    evaluate(results)
    return results


def _wide_dtype(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float32 if dtype in HALVES else dtype


def _wide(x: mx.array) -> mx.array:
    return x.astype(_wide_dtype(x.dtype))
