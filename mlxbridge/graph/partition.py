"""Splits a graph into the parts that a back end runs and the parts that stay in MLX."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.ir import Graph, Node, Value, subgraph
from mlxbridge.graph.primitives import MOVEMENT, PRODUCTS, RECURRENT

# Handing tensors to another runtime and back costs about as much as this many elementwise results.
_CROSSING_COST = 1 << 16
_TOO_SMALL = "too little work to repay leaving MLX"


@dataclass(frozen=True)
class Piece:
    """`why` holds the reasons that the part stays in MLX, and is empty if it does not."""

    graph: Graph
    why: tuple[str, ...] = ()


def partition(graph: Graph, refusals: Mapping[Node, str]) -> list[Piece]:
    """As few parts as the flow of data allows, in running order.

    `refusals` gives the nodes that the back end cannot run, and why. If there are none, the one part is
    `graph` itself.
    """
    refused = {node: f"{node.label}: {reason}" for node, reason in refusals.items()}
    if not graph.inputs or not graph.outputs:
        return [Piece(graph, ("the function has no inputs or no outputs that hold data",))]
    if not refused:
        return [Piece(graph)]
    kept = _without_constants(graph)
    nodes = list(kept.values())
    refused = {kept[node]: reason for node, reason in refused.items() if node in kept}
    while True:
        stages = min((_stages(nodes, refused, first) for first in (True, False)), key=len)
        islands = [stage for stage in stages if stage[0] not in refused and not _repays_crossing(stage)]
        if not islands:
            return _parts(graph, stages, refused)
        refused.update((node, _TOO_SMALL) for island in islands for node in island)


def _without_constants(graph: Graph) -> dict[Node, Node]:
    """Fold what simplifying left to a back end, so that no constant has to cross between parts."""
    folded: dict[Value, Value] = {}
    kept = {}
    for node in graph.nodes:
        inputs = tuple(folded.get(x, x) for x in node.inputs)
        if all(x.is_constant for x in inputs) and not set(node.outputs) & set(graph.outputs):
            results = run_node(node, [x.array() for x in inputs])
            folded.update(zip(node.outputs, map(Value.constant, results), strict=True))
        else:
            kept[node] = replace(node, inputs=inputs)
    return kept


def _stages(nodes: list[Node], refused: dict[Node, str], mlx_first: bool) -> list[list[Node]]:
    """Stages that alternate between the two sides, with each node in the earliest that can hold it."""
    ready: dict[Value, int] = {}
    stages: dict[int, list[Node]] = {}
    for node in nodes:
        stage = max((ready.get(value, 0) for value in node.inputs), default=0)
        is_mlx_stage = (stage % 2 == 0) == mlx_first
        if is_mlx_stage != (node in refused):
            stage += 1
        stages.setdefault(stage, []).append(node)
        ready.update(dict.fromkeys(node.outputs, stage))
    return [stages[stage] for stage in sorted(stages)]


def _repays_crossing(nodes: list[Node]) -> bool:
    if not subgraph(nodes, []).inputs:
        return False
    work = sum(max(v.size for v in node.inputs + node.outputs) for node in nodes if node.op not in MOVEMENT)
    return work >= _CROSSING_COST or any(node.op in PRODUCTS | RECURRENT for node in nodes)


def _parts(graph: Graph, stages: list[list[Node]], refused: dict[Node, str]) -> list[Piece]:
    parts, needed = [], set(graph.outputs)
    for nodes in reversed(stages):
        part = subgraph(nodes, (value for node in nodes for value in node.outputs if value in needed))
        needed.update(part.inputs)
        reasons = dict.fromkeys(refused[node] for node in nodes if node in refused)
        parts.append(Piece(part, tuple(sorted(reasons, key=lambda reason: reason == _TOO_SMALL))))
    if not any(part.why for part in parts):
        parts.append(Piece(Graph([], [], []), ("it holds constants that only MLX can compute",)))
    holder = next(part for part in parts if part.why)
    holder.graph.outputs.extend(dict.fromkeys(value for value in graph.outputs if value.is_constant))
    return parts[::-1]
