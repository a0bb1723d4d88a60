"""Finds the nodes at which rounding in float16 can change which of several things is chosen."""

from collections.abc import Set

from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import COMPARISONS, RANKINGS
from mlxbridge.precision.flow import Flow


def choices(flow: Flow, float16: Set[Value]) -> list[Node]:
    """The argmaxes, top-ks and thresholds whose scores depend on a float16 node."""
    rounded = flow.after(float16)
    return [
        node
        for node in flow.graph.nodes
        if node.op in RANKINGS | COMPARISONS
        and not rounded.isdisjoint(flow.variables(node))
        and not _is_activation(flow, node)
    ]


def _is_activation(flow: Flow, node: Node) -> bool:
    """`where(x > 0, x, ...)`, whose two sides meet."""
    if node.op not in COMPARISONS or node.output in flow.graph.outputs:
        return False
    x, threshold = node.inputs
    if threshold.data is None or threshold.data.any():
        return False
    return all(reader.op == "Select" and x in reader.inputs[1:] for reader in flow.readers(node))
