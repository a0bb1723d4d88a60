"""Finds the nodes that a package's values stand for, in a graph that may be of another size."""

from collections import defaultdict
from collections.abc import Iterable

from mlxbridge.graph import Graph
from mlxbridge.runtime.function import Function


def numbers_in(graph: Graph, function: Function) -> dict[int, int]:
    """For the number by which `function`'s packages know a node, its number in `graph`.

    A package whose sizes vary was written from one size's graph. There ops of a kind are paired in turn,
    if both graphs have as many.
    """
    if not any(spec.extents for spec in function.inputs):
        return {number: number for number in range(len(graph.nodes))}
    written, own = _by_label(function.plan.segments[0].ops), _by_label(node.label for node in graph.nodes)
    alike = (label for label in written if len(written[label]) == len(own[label]))
    return {a: b for label in alike for a, b in zip(written[label], own[label], strict=True)}


def _by_label(labels: Iterable[str]) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number, label in enumerate(labels):
        numbers[label].append(number)
    return numbers
