"""Turns an MLX function into a graph, the same on every machine."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxbridge.capture.assumptions import check_attributes, check_kernel_calls
from mlxbridge.capture.tracing import FlatFunction, capture, capture_repeatable
from mlxbridge.graph.fuse import fuse
from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.ir import Graph, Node
from mlxbridge.graph.primitives import RECURRENT
from mlxbridge.graph.recurrent import weights_of
from mlxbridge.graph.simplify import simplify

__all__ = ["trace", "unrolled"]

# A GPU's fused ops, which reach us in imported functions. Captured again, they come out as on the CPU.
_FUSED = frozenset({"RoPE", "ScaledDotProductAttention"})
# Not to be folded, so that quantised weights can be stored as they are.
_PACKED = frozenset({"Dequantize"})


def trace(fn: FlatFunction, *inputs: mx.array) -> Graph:
    """The canonical graph of `fn`, which takes arrays shaped as `inputs` and returns one or a list."""
    check_attributes()
    graph = capture_repeatable(fn, inputs)
    if any(node.op == "CustomKernel" for node in graph.nodes):
        check_kernel_calls()
    graph = simplify(_expanded(graph, lambda node: node.op in _FUSED))
    return unrolled(simplify(fuse(graph), _PACKED), _has_variable_weights)


def unrolled(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    """A canonical graph with the chosen recurrent layers written out step by step."""
    chosen = {node for node in graph.nodes if node.op in RECURRENT and is_chosen(node)}
    if not chosen:
        return graph
    return simplify(fuse(simplify(_expanded(graph, chosen.__contains__), _PACKED)), _PACKED)


def _has_variable_weights(node: Node) -> bool:
    return not all(x.is_constant for x in weights_of(node))


def _expanded(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    nodes = [step for node in graph.nodes for step in (_decomposed(node) if is_chosen(node) else [node])]
    return replace(graph, nodes=nodes)


def _decomposed(node: Node) -> list[Node]:
    like = [mx.zeros(value.shape, value.dtype) for value in node.inputs]
    inner = capture(lambda *arrays: run_node(node, arrays), like)
    before = [Node("Copy", (x,), (y,)) for x, y in zip(node.inputs, inner.inputs, strict=True)]
    after = [Node("Copy", (x,), (y,)) for x, y in zip(inner.outputs, node.outputs, strict=True)]
    return [replace(step, path=node.path, float32=node.float32) for step in before + inner.nodes + after]
