"""Graphs of MLX functions: capture, passes, replay and planning. Nothing here knows of Core ML."""

from dataclasses import replace

import mlx.core as mx

from mlxbridge.graph.capture import FlatFunction, capture, capture_repeatable
from mlxbridge.graph.fuse import fuse
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.graph.replay import replay
from mlxbridge.graph.simplify import simplify

__all__ = ["Graph", "Node", "Value", "expand", "replay", "trace"]


def trace(fn: FlatFunction, *inputs: mx.array) -> Graph:
    """The canonical graph of `fn`, which takes arrays shaped as `inputs` and returns one or a list."""
    return _canonical(capture_repeatable(fn, inputs))


def expand(node: Node, fn: FlatFunction) -> list[Node]:
    """Canonical nodes that compute `node`'s outputs as `fn` of its inputs."""
    graph = capture(fn, [mx.zeros(value.shape, value.dtype) for value in node.inputs])
    binding = [_copy(node, given, inner) for given, inner in zip(node.inputs, graph.inputs, strict=True)]
    graph = _canonical(Graph([], binding + graph.nodes, graph.outputs))
    results = [_copy(node, inner, wanted) for inner, wanted in zip(graph.outputs, node.outputs, strict=True)]
    return [
        replace(step, path=node.path, float32=node.float32 or step.float32) for step in graph.nodes + results
    ]


def _copy(origin: Node, source: Value, target: Value) -> Node:
    return Node("Reshape", (source,), (target,), path=origin.path)


def _canonical(graph: Graph) -> Graph:
    return simplify(fuse(simplify(graph)), keep={"Dequantize"})
