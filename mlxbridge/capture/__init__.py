"""Turns an MLX function into a graph, the same on every machine."""

from dataclasses import replace

import mlx.core as mx

from mlxbridge.capture.assumptions import check_attributes, check_kernel_calls
from mlxbridge.capture.tracing import FlatFunction, capture, capture_repeatable
from mlxbridge.graph.fuse import fuse
from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.ir import Graph, Node
from mlxbridge.graph.simplify import simplify

__all__ = ["trace"]

# A GPU's fused ops, which reach us in imported functions. Captured again, they come out as on the CPU.
_FUSED = frozenset({"RoPE", "ScaledDotProductAttention"})


def trace(fn: FlatFunction, *inputs: mx.array) -> Graph:
    """The canonical graph of `fn`, which takes arrays shaped as `inputs` and returns one or a list."""
    check_attributes()
    graph = capture_repeatable(fn, inputs)
    if any(node.op == "CustomKernel" for node in graph.nodes):
        check_kernel_calls()
    nodes = [step for node in graph.nodes for step in (_decomposed(node) if node.op in _FUSED else [node])]
    return simplify(fuse(simplify(replace(graph, nodes=nodes))), keep={"Dequantize"})


def _decomposed(node: Node) -> list[Node]:
    like = [mx.zeros(value.shape, value.dtype) for value in node.inputs]
    inner = capture(lambda *arrays: run_node(node, arrays), like)
    before = [Node("Copy", (x,), (y,)) for x, y in zip(node.inputs, inner.inputs, strict=True)]
    after = [Node("Copy", (x,), (y,)) for x, y in zip(inner.outputs, node.outputs, strict=True)]
    return [replace(step, path=node.path, float32=node.float32) for step in before + inner.nodes + after]
