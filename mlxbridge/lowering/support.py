"""Which nodes a format can run. The answer comes from lowering them, so it cannot differ from the rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.lowering import integers
from mlxbridge.lowering.expr import Bounds, Var
from mlxbridge.lowering.nodes import IntegerBounds, Tensor, lower_node, lowered_dtype
from mlxbridge.lowering.pairs import Complex
from mlxbridge.lowering.table import Unsupported, Vocabulary


class Refusals(NamedTuple):
    """The nodes that cannot run, each with the reason, if integers keep to `bounds`."""

    reasons: dict[Node, str]
    bounds: dict[Value, Bounds]


def assumed_bounds(graph: Graph, examples: Sequence[Sequence[mx.array]]) -> dict[Value, Bounds]:
    """A package's integers have 32 bits, so wider inputs are assumed to fit unless an example is large.

    Whoever calls the program must check the inputs against these.
    """
    bounds = {value: integers.carried(value.dtype) for value in _expert_numbers(graph)}
    draws = any(node.op == "RandomBits" for node in graph.nodes)
    for value, *arrays in zip(graph.inputs, *examples, strict=True):
        if value.dtype in integers.WIDE:
            seen = int(np.min(arrays)), int(np.max(arrays))
            is_key = draws and value.dtype == mx.uint32
            is_large = is_key or not integers.within(seen, integers.WITH_HEADROOM)
            bounds[value] = integers.limits(value.dtype) if is_large else integers.carried(value.dtype)
    return bounds


def refusals(graph: Graph, vocabulary: Vocabulary, assumed: IntegerBounds) -> Refusals:
    """Where it lets more nodes run, wide inputs are assumed smaller still, to leave room for arithmetic."""
    found = _trial(graph, vocabulary, assumed)
    fitting = [x for x in graph.inputs if x in assumed and assumed[x] == integers.carried(x.dtype)]
    if not found.reasons or not fitting:
        return found
    roomy = {**assumed, **{x: integers.overlap(assumed[x], integers.WITH_HEADROOM) for x in fitting}}
    return min(found, _trial(graph, vocabulary, roomy), key=lambda trial: len(trial.reasons))


def _trial(graph: Graph, vocabulary: Vocabulary, assumed: IntegerBounds) -> Refusals:
    known = {x: _unknown(x, assumed) for x in graph.inputs}
    reasons = {}
    for node in graph.nodes:
        try:
            results = lower_node(replace(node, float32=True), known, assumed, vocabulary, is_layer=False)
        except Unsupported as refusal:
            reasons[node] = vocabulary.explain(refusal)
            results = [_unknown(value, assumed) for value in node.outputs]
        known.update(zip(node.outputs, results, strict=True))
    bounds = {value: x.bounds for value, x in known.items() if isinstance(x, Var) and x.dtype == "int32"}
    return Refusals(reasons, bounds)


def _unknown(value: Value, assumed: IntegerBounds) -> Tensor:
    x = Var("input", value.shape, lowered_dtype(value.dtype, "fp32"))
    if x.dtype == "int32":
        x.bounds = assumed.get(value) or integers.limits(value.dtype)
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
