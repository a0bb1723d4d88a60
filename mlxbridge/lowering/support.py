"""Which nodes Core ML can run. The answer comes from lowering them, so it cannot differ from the rules."""

import mlx.core as mx

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.lowering import integers
from mlxbridge.lowering.expr import INT32, Bounds, Var
from mlxbridge.lowering.nodes import Tensor, lower_node, lowered_dtype
from mlxbridge.lowering.pairs import Complex
from mlxbridge.lowering.table import Unsupported


def refusals(graph: Graph) -> dict[Node, str]:
    """The nodes that Core ML cannot run, each with the reason.

    This also sets the `bounds` of the graph's integers. Those of an input that is wider than int32 are
    an assumption, which the caller must check; bounds that an input already has are kept.
    """
    for value in _expert_numbers(graph):
        value.bounds = integers.carried(value.dtype)
    refused, known = _trial(graph, INT32)
    if any(x.dtype in integers.WIDE for x in graph.inputs) and refused:
        refused, known = min(
            (refused, known), _trial(graph, integers.WITH_HEADROOM), key=lambda found: len(found[0])
        )
    for value, x in known.items():
        if isinstance(x, Var) and x.dtype == "int32":
            value.bounds = x.bounds
    return refused


def _trial(graph: Graph, assumed: Bounds) -> tuple[dict[Node, str], dict[Value, Tensor]]:
    known = {x: _unknown(x, assumed if x.dtype in integers.WIDE else None) for x in graph.inputs}
    refused = {}
    for node in graph.nodes:
        try:
            results = lower_node(node, known, "fp32")
        except Unsupported as reason:
            refused[node], results = str(reason), [_unknown(value, None) for value in node.outputs]
        known.update(zip(node.outputs, results, strict=True))
    return refused, known


def _unknown(value: Value, assumed: Bounds | None) -> Tensor:
    x = Var("input", value.shape, lowered_dtype(value.dtype, "fp32"))
    if x.dtype == "int32":
        limits = integers.limits(value.dtype)
        x.bounds = value.bounds or integers.overlap(limits, assumed or limits)
    return Complex(x, x) if value.dtype == mx.complex64 else x


def _expert_numbers(graph: Graph) -> set[Value]:
    """The uint32 casts that MLX makes of the indices of a gathered product. In range, they fit int32."""
    only_index: dict[Value, bool] = dict.fromkeys(graph.outputs, False)
    casts = set()
    for node in reversed(graph.nodes):
        feeds_index = only_index.get(node.output, False)
        if feeds_index and node.op == "AsType" and node.inputs[0].dtype.size <= 4:
            casts.add(node.output)
        passes = node.op in ("GatherMM", "GatherQMM") or (feeds_index and node.op in ("Broadcast", "Reshape"))
        for x in node.inputs:
            only_index[x] = only_index.get(x, True) and passes and x.dtype == mx.uint32
    return casts
