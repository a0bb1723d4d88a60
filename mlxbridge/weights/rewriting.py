"""Replaces layers by several steps that give the same result."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.ir import Shape
from mlxbridge.weights.layers import Layer, layers_of


class Steps:
    """The nodes that take one layer's place. They have its path and its precision."""

    def __init__(self, layer: Layer) -> None:
        self.nodes: list[Node] = []
        self._origin = layer.node

    def add(
        self, op: str, inputs: list[Value], shape: Shape, dtype: mx.Dtype | None = None, **attrs: Any
    ) -> Value:
        """The result has the layer's dtype by default."""
        result = Value(tuple(shape), dtype or self._origin.output.dtype)
        self.nodes.append(replace(self._origin, op=op, inputs=tuple(inputs), outputs=(result,), attrs=attrs))
        return result

    def constant(self, data: mx.array) -> Value:
        """In the layer's dtype, which `data` takes on only when it is written."""
        return Value(tuple(data.shape), self._origin.output.dtype, data)

    def rows(self, table: Value, ids: Value, **attrs: Any) -> Value:
        window = (1, *table.shape[1:])
        return self.add("Gather", [table, ids], (*ids.shape, *window), axes=(0,), slice_sizes=window, **attrs)


def rewritten(graph: Graph, rewrite: Callable[[Layer, Steps], None], skipped: Container[Value]) -> Graph:
    """A layer stays as it is if `rewrite` adds no step, or if its result is `skipped`."""
    layers = layers_of(graph)
    nodes = []
    for node in graph.nodes:
        if node not in layers or node.output in skipped:
            nodes.append(node)
            continue
        steps = Steps(layers[node])
        rewrite(layers[node], steps)
        *first, last = steps.nodes or [node]
        nodes += [*first, replace(last, outputs=node.outputs)]
    return replace(graph, nodes=nodes).pruned()
