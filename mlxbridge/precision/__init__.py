"""Decides which nodes run in float16, and rewrites a graph so that their values fit.

Float16 has a place only where it pays: in the trunk of products with learnt weights (`trunk`). There, masks
become finite (`masks`), and values are scaled by powers of two (`scaling`) as their ranges need (`ranges`).
The passes take graphs from `graph.patterns.with_layers`, change nothing, and know a node by its first result.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxbridge.graph import Graph, Value
from mlxbridge.precision.gelu import with_gelus
from mlxbridge.precision.masks import scores, with_finite_masks
from mlxbridge.precision.ranges import Range
from mlxbridge.precision.scaling import scaled

__all__ = ["Precisions", "prepared"]


@dataclass(frozen=True)
class Precisions:
    """The nodes that run in float16, and how large their values get. By default all is float32."""

    float16: Set[Value] = frozenset()
    ranges: Mapping[Value, Range] = field(default_factory=dict)


def prepared(graph: Graph, precisions: Precisions) -> tuple[Graph, dict[Value, int]]:
    """The graph to lower, with `float32` set on every node that is not float16.

    Also the exponent of each value that it holds divided by a power of two.
    """
    nodes = [replace(node, float32=node.output not in precisions.float16) for node in graph.nodes]
    graph = replace(graph, nodes=nodes)
    if not precisions.float16:
        return graph, {}
    # A softmax takes its scores at their true size, and their masks are sized for that.
    unscaled = [*scores(graph), *_joined_with_inputs(graph)]
    return scaled(with_gelus(with_finite_masks(graph), precisions.ranges), precisions.ranges, unscaled)


def _joined_with_inputs(graph: Graph) -> list[Value]:
    """A float16 cache with its new entries. It fits as it is, and scaling would take a pass over it all."""
    halves = {x for x in graph.inputs if x.dtype == mx.float16}
    joined = []
    for node in graph.nodes:
        if not halves.isdisjoint(node.inputs):
            halves.update(node.outputs if node.op in ("AsType", "Slice") else ())
            joined += [node.output] if node.op == "Concatenate" else []
    return joined
