"""Runs a graph in MLX: for folding constants, for MLX segments, and as the reference for each op."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import as_list
from mlxbridge.errors import ConversionError
from mlxbridge.graph import indexing, recurrent
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.graph.kernels import run_kernel
from mlxbridge.graph.primitives import HOST_FUNCTIONS

Rule = Callable[..., Any]

# Primitives whose Python function has the same name in lower case.
_SAME_NAME = """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh Ceil Conjugate Cos Cosh DivMod
    Divide Erf ErfInv Exp Expm1 Floor Greater Imag Less Log1p LogAddExp Matmul Maximum Minimum Multiply
    Negative Power Real Remainder Round Sigmoid Sign Sin Sinh Square Subtract Tan Tanh ArgSort Sort
    Transpose"""
_REDUCE = {"and": mx.all, "or": mx.any, "sum": mx.sum, "prod": mx.prod, "min": mx.min, "max": mx.max}
_SCAN = {
    "max": mx.cummax,
    "min": mx.cummin,
    "sum": mx.cumsum,
    "prod": mx.cumprod,
    "logaddexp": mx.logcumsumexp,
}
_BITWISE = {
    "and": mx.bitwise_and,
    "or": mx.bitwise_or,
    "xor": mx.bitwise_xor,
    "left_shift": mx.left_shift,
    "right_shift": mx.right_shift,
}


def _equal(a: mx.array, b: mx.array, equal_nan: bool) -> mx.array:
    return mx.equal(a, b) | (mx.isnan(a) & mx.isnan(b)) if equal_nan else mx.equal(a, b)


def _pad(x: mx.array, fill: mx.array, axes: Sequence[int], low: Sequence[int], high: Sequence[int]) -> Any:
    widths = {axis % x.ndim: width for axis, width in zip(axes, zip(low, high, strict=True), strict=True)}
    return mx.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], constant_values=fill)


def _convolution(
    x: mx.array, w: mx.array, strides: Any, padding_lo: Any, padding_hi: Any, **rest: Any
) -> Any:
    return mx.conv_general(x, w, stride=strides, padding=(list(padding_lo), list(padding_hi)), **rest)


def _block_masked_mm(a: mx.array, b: mx.array, *masks: mx.array, block_size: int) -> mx.array:
    names = ("mask_lhs", "mask_rhs") if len(masks) == 2 else ("mask_out", "mask_lhs", "mask_rhs")
    return mx.block_masked_mm(a, b, block_size, **dict(zip(names, masks, strict=False)))  # type: ignore[arg-type]


def _gather_qmm(x: mx.array, w: mx.array, *rest: Any, **layout: Any) -> mx.array:
    *tables, left, right = rest
    return mx.gather_qmm(x, w, *tables, lhs_indices=left, rhs_indices=right, **layout)  # type: ignore[misc]


def _attention(*arrays: mx.array, scale: float, causal: bool, has_sinks: bool, window_size: int) -> mx.array:
    q, k, v, *rest = arrays
    sinks = rest.pop() if has_sinks else None
    mask: Any = "causal" if causal else next(iter(rest), None)
    return mx.fast.scaled_dot_product_attention(
        q, k, v, scale=scale, mask=mask, sinks=sinks, window_size=window_size
    )


def _rope(
    x: mx.array, offset: mx.array, freqs: Any = None, *, base: float, forward: bool, **rest: Any
) -> Any:
    # The backward rotation is the forward one with every angle negated.
    rest["scale"] *= 1 if forward else -1
    return mx.fast.rope(x, offset=offset, freqs=freqs, base=base if freqs is None else None, **rest)


def _host(*arrays: mx.array, name: str, operands: Any, settings: Any) -> Any:
    given = {**dict(settings), **dict(zip(operands, arrays, strict=True))}
    args = [given.pop(i) for i in range(len(given)) if i in given]
    owner = HOST_FUNCTIONS[name]
    return getattr(owner, name)(*args, **given, stream=mx.cpu if owner is mx.linalg else None)


def _on_cpu(vectors_and_values: Rule, values: Rule) -> Rule:
    return lambda x, vectors, uplo=None: (vectors_and_values if vectors else values)(
        x, *filter(None, [uplo]), stream=mx.cpu
    )


# Called with a node's operands and attributes. Functions that capture stands in for are looked up late.
_RULES: dict[str, Rule] = {
    **{name: getattr(mx, name.lower()) for name in _SAME_NAME.split()},
    "AddMM": lambda a, b, c, alpha, beta: mx.addmm(c, a, b, alpha, beta),
    # A partition's order is open. A GPU sorts, and so does a converted program.
    "ArgPartition": lambda x, kth, axis: mx.argsort(x, axis),
    "Partition": lambda x, kth, axis: mx.sort(x, axis),
    "ArgReduce": lambda x, kind, axis: (mx.argmax if kind == "max" else mx.argmin)(x, axis),
    "AsType": lambda x: x,
    "BitwiseBinary": lambda a, b, kind: _BITWISE[kind](a, b),
    "BlockMaskedMM": _block_masked_mm,
    "Cholesky": partial(mx.linalg.cholesky, stream=mx.cpu),
    "Concatenate": lambda *parts, axis: mx.concatenate(list(parts), axis),
    "Convolution": _convolution,
    "Dequantize": lambda *arrays, **layout: mx.dequantize(*arrays, **layout),
    "DynamicSliceUpdate": mx.slice_update,
    "Eig": _on_cpu(mx.linalg.eig, mx.linalg.eigvals),
    "Eigh": _on_cpu(mx.linalg.eigh, mx.linalg.eigvalsh),
    "Equal": _equal,
    "FloorDivide": mx.floor_divide,
    "GRU": recurrent.gru,
    "Gather": indexing.gather,
    "GatherAxis": mx.take_along_axis,
    "GatherMM": mx.gather_mm,
    "GatherQMM": _gather_qmm,
    "GreaterEqual": mx.greater_equal,
    "Hadamard": mx.hadamard_transform,
    "Host": _host,
    "Inverse": lambda x, triangular, upper: (
        mx.linalg.tri_inv(x, upper, stream=mx.cpu) if triangular else mx.linalg.inv(x, stream=mx.cpu)
    ),
    "LSTM": recurrent.lstm,
    "LayerNorm": lambda x, weight, bias, eps: mx.fast.layer_norm(x, weight, bias, eps),
    "LessEqual": mx.less_equal,
    "Linear": lambda x, weight, bias=None: x @ weight.T if bias is None else mx.addmm(bias, x, weight.T),
    "Log": lambda x, base: {"2": mx.log2, "10": mx.log10, "e": mx.log}[base](x),
    "LogSumExp": partial(mx.logsumexp, axis=-1),
    "LogicalAnd": mx.logical_and,
    "LogicalNot": mx.logical_not,
    "LogicalOr": mx.logical_or,
    "MaskedScatter": indexing.masked_scatter,
    "NotEqual": mx.not_equal,
    "Pad": _pad,
    "QRF": partial(mx.linalg.qr, stream=mx.cpu),
    "Quantize": mx.quantize,
    "QuantizedMatmul": mx.quantized_matmul,
    "RMSNorm": lambda x, weight=None, *, eps: mx.fast.rms_norm(x, weight, eps),
    "RNN": recurrent.rnn,
    "Reduce": lambda x, kind, axes: _REDUCE[kind](x, axes),
    "Reshape": lambda x: x,
    "RoPE": _rope,
    "SVD": lambda x, vectors: mx.linalg.svd(x, vectors, stream=mx.cpu),
    "ScaledDotProductAttention": _attention,
    "Scan": lambda x, kind, **options: _SCAN[kind](x, **options),
    "Scatter": indexing.scatter,
    "ScatterAxis": indexing.scatter_axis,
    "SearchSorted": lambda table, x, right: mx.searchsorted(table, x, "right" if right else "left"),
    "Select": mx.where,
    "SliceUpdate": lambda x, update, kind, start, stop, strides: indexing.updated(
        x, indexing.slices(start, strides, update.shape), update, kind
    ),
    "Softmax": partial(mx.softmax, axis=-1),
    "Split": lambda x, indices, axis: mx.split(x, indices, axis),
    "Sqrt": lambda x, reciprocal: mx.rsqrt(x) if reciprocal else mx.sqrt(x),
}


def _fft(node: Node, x: mx.array, axes: Sequence[int], inverse: bool, real: bool) -> mx.array:
    transform = getattr(mx.fft, f"{'i' if inverse else ''}{'r' if real else ''}fftn")
    return transform(x, [(node.output if inverse else x).shape[axis] for axis in axes], axes)


def _random_bits(node: Node, keys: mx.array) -> mx.array:
    """Threefry-2x32 over a counter, as in MLX, whose Python API only offers distributions built on it."""
    keys = keys.reshape(-1, 2, 1)
    count = node.output.size // len(keys)
    words = math.ceil(count * node.output.dtype.size / 4)
    half = (words + 1) // 2
    schedule = [keys[:, 0], keys[:, 1], keys[:, 0] ^ keys[:, 1] ^ 0x1BD11BDA]
    counter = mx.pad(mx.arange(words, dtype=mx.uint32), (0, words % 2))
    a, b = counter[:half] + schedule[0], counter[half:] + schedule[1]
    for step in range(1, 6):
        for bits in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + schedule[step % 3], b + schedule[(step + 1) % 3] + step
    return mx.concatenate([a, b], axis=1).view(node.output.dtype)[:, :count]


# These also take the node, for the shape or dtype of its result.
_SHAPED_RULES: dict[str, Rule] = {
    "Arange": lambda node, start, stop, step: mx.arange(start, stop, step, node.output.dtype),
    "AsStrided": lambda node, x, strides, offset: mx.as_strided(x, node.output.shape, strides, offset),
    "Broadcast": lambda node, x: mx.broadcast_to(x, node.output.shape),
    "CustomKernel": run_kernel,
    "DynamicSlice": lambda node, x, start, axes: mx.slice(x, start, axes, node.output.shape),
    "FFT": _fft,
    "RandomBits": _random_bits,
    "Slice": lambda node, x, start, stop, strides: x[indexing.slices(start, strides, node.output.shape)],
    "View": lambda node, x: x.view(node.output.dtype),
}

KNOWN_OPS = frozenset(_RULES) | frozenset(_SHAPED_RULES)


def run_node(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    """The node's results, lazily."""
    if node.op not in KNOWN_OPS:
        raise ConversionError(f"{node} is a primitive that mlxbridge cannot run")
    rule = _RULES.get(node.op) or partial(_SHAPED_RULES[node.op], node)
    cpu_only = any(value.dtype == mx.float64 for value in node.inputs + node.outputs)
    with mx.stream(mx.cpu) if cpu_only and mx.default_device() != mx.cpu else nullcontext():
        results = as_list(rule(*operands, **node.attrs))
        return [y.astype(v.dtype).reshape(v.shape) for y, v in zip(results, node.outputs, strict=True)]


def run_checked(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    """`run_node`, with an IndexError in place of MLX's crash."""
    indexing.check_indices(node, operands)
    return run_node(node, operands)


def steps(
    graph: Graph, inputs: Sequence[mx.array], run: Rule = run_node
) -> Iterator[tuple[Node, list[mx.array]]]:
    """Each node with its results. A value is let go after its last use."""
    known: dict[Value, mx.array] = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {value: node for node in graph.nodes for value in node.inputs}
    for node in graph.nodes:
        results = run(node, [value.array() if value.is_constant else known[value] for value in node.inputs])
        known.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_reader[value] is node:
                known.pop(value, None)
        yield node, results


def interpret(graph: Graph, inputs: Sequence[mx.array], run: Rule = run_node) -> list[mx.array]:
    """The graph's outputs, lazily."""
    known, wanted = dict(zip(graph.inputs, inputs, strict=True)), set(graph.outputs)
    for node, results in steps(graph, inputs, run):
        known.update((value, y) for value, y in zip(node.outputs, results, strict=True) if value in wanted)
    return [value.array() if value.is_constant else known[value] for value in graph.outputs]
