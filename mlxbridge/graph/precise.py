"""Runs nodes with float32 in place of half precision: what a graph computes, less MLX's own rounding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES, evaluate
from mlxbridge.graph.interpreter import run_checked
from mlxbridge.graph.ir import Node, Value

_READS_BITS = frozenset({"CustomKernel", "Host", "Quantize", "View"})
# The most elements in the patches of a convolution that is run as a matrix product.
_PATCH_LIMIT = 1 << 26
_WIDENED_AT_ONCE = 1 << 21


def run_precisely(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    """A `run` for `interpret` and `steps`. It evaluates, so that one widened weight exists at a time."""
    if node.op in _READS_BITS:
        return run_checked(
            node, [x.astype(value.dtype) for x, value in zip(operands, node.inputs, strict=True)]
        )
    outputs = tuple(Value(y.shape, _wide_dtype(y.dtype)) for y in node.outputs)
    # A GPU may round the operands of a float32 matrix product.
    with mx.stream(mx.cpu), np.errstate(all="ignore"):
        # A lookup widens the rows that it finds, and not its table.
        wide = [x if node.op == "Gather" else x.astype(_wide_dtype(x.dtype)) for x in operands]
        if outputs[0].dtype == mx.float32 and (result := _in_numpy(node, wide)) is not None:
            return [mx.array(np.ascontiguousarray(result).reshape(node.output.shape))]
        results = run_checked(replace(node, outputs=outputs), wide)
    evaluate(results)
    return results


def _wide_dtype(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float32 if dtype in HALVES else dtype


def _in_numpy(node: Node, operands: Sequence[mx.array]) -> np.ndarray | None:
    """The common products and softmax, at which NumPy on Linux is many times faster than MLX."""
    if node.op == "Softmax":
        scores = np.asarray(operands[0])
        weights = scores - scores.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        return np.divide(weights, weights.sum(-1, keepdims=True), out=weights)
    if node.op == "Linear":
        stored = node.inputs[1].data
        y = times_weight(operands[0], [operands[1] if stored is None else stored])
        return sum(map(np.asarray, operands[2:]), y)
    if node.op == "Matmul":
        return np.matmul(*map(np.ascontiguousarray, operands))
    if node.op == "QuantizedMatmul" and node.attrs["transpose"] and operands[1].ndim == 2:
        layout = {name: node.attrs[name] for name in ("group_size", "bits", "mode")}
        return times_weight(operands[0], operands[1:], **layout)
    if node.op == "QuantizedMatmul" and node.attrs["mode"] == "affine":
        rows, words, scales, biases = operands
        weight = np.asarray(
            mx.dequantize(words, scales, biases, node.attrs["group_size"], node.attrs["bits"])
        )
        return np.asarray(rows) @ (weight.mT if node.attrs["transpose"] else weight)
    return _convolution(node, *map(np.asarray, operands)) if node.op == "Convolution" else None


def times_weight(x: mx.array, tables: Sequence[mx.array], **layout: Any) -> np.ndarray:
    """The rows of `x` times a weight [N, K], which is widened a block at a time.

    `tables` has the weight alone or, with a `layout`, what `mx.dequantize` makes it from.
    """
    rows = np.asarray(x).reshape(-1, x.shape[-1])
    y = np.empty((len(rows), len(tables[0])), np.float32)
    step = max(1, _WIDENED_AT_ONCE // max(1, x.shape[-1]))
    for block in (slice(start, start + step) for start in range(0, y.shape[1], step)):
        parts: list[Any] = [table[block].astype(_wide_dtype(table.dtype)) for table in tables]
        weight = partial(mx.dequantize, dtype=mx.float32)(*parts, **layout) if layout else parts[0]
        np.matmul(rows, np.asarray(weight).T, out=y[:, block])
    return y


def _convolution(node: Node, x: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    attrs = node.attrs
    widths = list(zip(attrs["padding_lo"], attrs["padding_hi"], strict=True))
    is_plain = attrs["groups"] == 1 == max(attrs["input_dilation"] + attrs["kernel_dilation"])
    patch_size = node.output.size // len(weight) * weight[0].size
    if not is_plain or attrs["flip"] or np.min(widths) < 0 or patch_size > _PATCH_LIMIT:
        return None
    places = tuple(range(1, x.ndim - 1))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), *widths, (0, 0)]),
        weight.shape[1:-1],
        places,
    )
    windows = windows[:, *(slice(None, None, stride) for stride in attrs["strides"])]
    patches = np.moveaxis(windows, x.ndim - 1, -1).reshape(-1, weight[0].size)
    return patches @ weight.reshape(len(weight), -1).T
