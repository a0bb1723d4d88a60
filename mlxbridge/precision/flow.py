"""Walks along a graph's floating-point values."""

import math
from collections.abc import Callable, Iterable

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.primitives import PRODUCTS, RECURRENT
from mlxbridge.graph.recurrent import weights_of

# With fewer rows or columns, a weight is a fixed filter or a change of colours, and not worth float16.
_NARROWEST_LAYER = 4


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers()
        self.consumers = graph.consumers()
        self.statics = graph.statics()

    def variables(self, node: Node) -> list[Value]:
        """The node's real or complex operands that depend on the graph's inputs."""
        return [x for x in node.inputs if x.is_inexact and x not in self.statics]

    def makers(self, node: Node) -> list[Node]:
        return [self.producers[x] for x in self.variables(node) if x in self.producers]

    def readers(self, node: Node) -> list[Node]:
        return [reader for y in node.outputs for reader in self.consumers.get(y, ())]

    def is_layer(self, node: Node) -> bool:
        """Whether it is a product with learnt weights."""
        if node.op not in PRODUCTS or not node.output.is_float or not self.variables(node):
            return False
        weight = next((x for x in node.inputs[:2] if x in self.statics), None)
        if weight is None:
            return False
        rows = weight.shape[0 if node.op == "Convolution" else -2]
        columns = weight.size // rows if node.op == "Convolution" else weight.shape[-1]
        return min(rows, columns) >= _NARROWEST_LAYER

    def is_embedding(self, node: Node) -> bool:
        table = node.inputs[0] if node.op == "Gather" else None
        if table is None or table not in self.statics or not table.is_float or node.output in self.statics:
            return False
        return table.ndim > 1 and table.shape[-1] >= _NARROWEST_LAYER

    def before(self, starts: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
        """The nodes that lead to `starts` by paths on which every node passes `through`."""
        found: set[Node] = set()
        pending = list(starts)
        while pending:
            earlier = {maker for maker in self.makers(pending.pop()) if maker not in found and through(maker)}
            found |= earlier
            pending += earlier
        return found

    def after(self, starts: Iterable[Value]) -> set[Value]:
        """The values that depend on `starts`, and those themselves."""
        found = set(starts)
        for node in self.graph.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found


def multiplications(node: Node) -> int:
    """Those in a matrix product or a convolution, or in those of a recurrent layer."""
    if node.op in RECURRENT:
        return math.prod(node.output.shape[:2]) * sum(x.size for x in weights_of(node) if x.ndim == 2)
    if node.op == "Convolution":
        return node.output.size * math.prod(node.inputs[1].shape[1:])
    return node.output.size * node.inputs[0].shape[-1] if node.op in PRODUCTS else 0
