"""Splits a graph whose weights are too large for one package into parts that run one after another."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.ir import subgraph
from mlxbridge.weights.layers import Layer, layers_of

# The bytes that a layer's weight takes in a package, by a key that equal weights share.
Sizes = Callable[[Layer], dict[bytes, int]]

# The rest is for the program itself, small weights, and those that stay in float32.
_FILL = 0.97


def cuts_for(graph: Graph, limit: int, sizes_of: Sizes) -> list[str]:
    """The paths of the modules at which new parts begin, so that each holds at most `limit` bytes.

    A part ends where least has to cross, such as between the blocks of a transformer. One that cannot end
    in time is as small as it can be.
    """
    layers = layers_of(graph)
    nodes = _after_layers(graph)
    sizes = [sizes_of(layers[node]) if node in layers else {} for node in nodes]
    crossing = _crossing(nodes, replace(graph, outputs=[node.output for node in layers]).pruned().nodes)
    firsts = {node.path: i for i, node in reversed(list(enumerate(nodes))) if node.path}
    cuts: list[str] = []
    start = 0
    while True:
        totals = _running_totals(sizes[start:])
        places = [i for i in firsts.values() if i > start and 0 < totals[i - start - 1] < totals[-1]]
        if not places or totals[-1] <= _FILL * limit:
            return cuts
        least = min(crossing[i] for i in places)
        narrow = [i for i in places if crossing[i] <= least]
        fitting = [i for i in places if totals[i - start - 1] <= _FILL * limit]
        full = [i for i in fitting if i in narrow or 2 * totals[i - start - 1] >= limit] or fitting
        start = min(full, key=lambda i: (crossing[i], -i)) if full else min(narrow)
        cuts.append(nodes[start].path)


def _running_totals(sizes: Sequence[dict[bytes, int]]) -> list[int]:
    seen: set[bytes] = set()
    added = []
    for weights in sizes:
        added.append(sum(size for key, size in weights.items() if key not in seen))
        seen.update(weights)
    return list(itertools.accumulate(added))


def _after_layers(graph: Graph) -> list[Node]:
    """The layers and what depends on them. The rest, such as masks, each part computes for itself."""
    layers = layers_of(graph)
    reached: set[Value] = set()
    nodes = []
    for node in graph.nodes:
        if node in layers or not reached.isdisjoint(node.inputs):
            nodes.append(node)
            reached.update(node.outputs)
    return nodes


def _crossing(nodes: Sequence[Node], readers: Sequence[Node]) -> list[int]:
    """For each node, the elements that earlier ones make and that it or later `readers` read.

    A node that leads to no layer is no such reader, since it goes in the part that makes its operands.
    """
    counted = set(readers)
    last_reader = {x: i for i, node in enumerate(nodes) if node in counted for x in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        for y in (y for y in node.outputs if y in last_reader):
            changes[i + 1] += y.size
            changes[last_reader[y] + 1] -= y.size
    return list(itertools.accumulate(changes))


def parts_of(graph: Graph, cuts: Sequence[str]) -> list[Graph]:
    """Part k + 1 begins with the module `cuts[k]`. Without any such module, the one part is `graph`."""
    starts = {path: k + 1 for k, path in enumerate(cuts)}
    stages: dict[Value, int] = {}
    for node in _after_layers(graph):
        stage = max(starts.get(node.path, 0), *(stages.get(x, 0) for x in node.inputs))
        stages.update(dict.fromkeys(node.outputs, stage))
    numbers = sorted(set(stages.values()))
    if len(numbers) < 2:
        return [graph]
    unplaced = [y for y in graph.outputs if y not in stages and y not in graph.inputs]
    needed = dict.fromkeys(graph.outputs)
    parts = []
    for number in reversed(numbers):
        nodes = [node for node in graph.nodes if stages.get(node.output, number) == number]
        outputs = [y for y in needed if stages.get(y) == number]
        outputs += dict.fromkeys(unplaced) if number == numbers[-1] else ()
        parts.append(subgraph(Graph([], nodes, outputs).pruned().nodes, outputs))
        needed.update(dict.fromkeys(parts[-1].inputs))
    return parts[::-1]
