"""Finds the few nodes of a trunk whose rounding spoils a function's results.

Rounding errors are independent, so their squares add up. The search measures runs of nodes, each alone in
float16, and keeps halving the runs that cannot stay.
"""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from mlxbridge.graph import Node, Value
from mlxbridge.precision.flow import multiplications
from mlxbridge.runtime.draft import Draft

# Each measurement writes and runs a package, so large functions get fewer: at most this many nodes,
# constants' elements and multiplications in all.
_MEASUREMENTS = range(24, 97)
_NODE_BUDGET = 40_000
_WEIGHT_BUDGET = 3_000_000_000
_WORK_BUDGET = 600_000_000_000


class Measurement(NamedTuple):
    """How far the results are off, and whether that is acceptable."""

    distance: float
    passes: bool


@dataclass(frozen=True, eq=False)
class _Stretch:
    nodes: Sequence[Node]
    distance: float

    @property
    def cost(self) -> float:
        """Of moving it to float32. A node without multiplications counts as a few."""
        return sum(multiplications(node) + node.output.size for node in self.nodes)

    @property
    def harm(self) -> float:
        return self.distance**2 / self.cost


def culprits(
    draft: Draft, float16: Set[Value], measure: Callable[[Set[Value]], Measurement], goal: float
) -> set[Node]:
    """Nodes to keep in float32, so that the rest passes at a distance of about `goal`. At worst, all."""
    nodes = [n for n in draft.flow.graph.nodes if n.output in float16 and n.output not in draft.flow.statics]
    runs = [_Stretch(nodes, math.inf)]
    for _ in range(_affordable(draft) // 2):
        divisible = [run for run in _to_exclude(runs, goal) if len(run.nodes) > 1]
        if not divisible:
            break
        run = max(divisible, key=lambda run: run.cost)
        runs.remove(run)
        for half in (run.nodes[: len(run.nodes) // 2], run.nodes[len(run.nodes) // 2 :]):
            runs.append(_Stretch(half, measure({node.output for node in half}).distance))
    # The sum of squares is only an estimate, so more runs go until the result is seen to pass.
    ranked = sorted(runs, key=lambda run: -run.harm)
    count = least = max(len(_to_exclude(runs, goal)), 1)
    while count < len(ranked):
        excluded = {node for run in ranked[:count] for node in run.nodes}
        if measure(draft.without(excluded) & float16).passes:
            return excluded
        count += 1 + (count - least) // 3
    return set(nodes)


def _to_exclude(runs: Sequence[_Stretch], goal: float) -> list[_Stretch]:
    """The most harmful for their cost, until the others together are within `goal`."""
    ranked = sorted(runs, key=lambda run: run.harm)
    total = 0.0
    for count, run in enumerate(ranked):
        total += run.distance**2
        if total > goal**2:
            return ranked[count:]
    return []


def _affordable(draft: Draft) -> int:
    nodes = draft.flow.graph.nodes
    weights = sum(x.size for x in draft.flow.statics)
    work = sum(map(multiplications, nodes))
    count = min(_NODE_BUDGET // len(nodes), _WEIGHT_BUDGET // (weights + 1), _WORK_BUDGET // (work + 1))
    return min(max(count, _MEASUREMENTS[0]), _MEASUREMENTS[-1])
