"""Makes a float16 function agree with MLX by running as few of its ops as it can in float32."""

from collections import deque
from collections.abc import Callable, Collection

import mlx.core as mx

from mlxbridge.coreml.neural_engine import LARGEST_PRODUCT, LARGEST_SLICED
from mlxbridge.graph import Node
from mlxbridge.graph.float16 import SMALLEST_NORMAL, masked_values, peak
from mlxbridge.graph.precise import run_precisely
from mlxbridge.graph.primitives import MOVEMENT
from mlxbridge.graph.replay import steps
from mlxbridge.runtime.build import Draft
from mlxbridge.runtime.report import Report

# Each trial writes and runs a package, so large functions get fewer: at most this many nodes,
# constants' elements and computed elements in all.
_TRIALS = range(8, 97)
_NODE_BUDGET = 20_000
_WEIGHT_BUDGET = 1_000_000_000
_RESULT_BUDGET = 8_000_000_000
# A repair must leave room for inputs other than the example.
_MARGIN = 0.5


def repair(draft: Draft, trial: Callable[[], Report]) -> None:
    """Set the `float32` flags of the draft's nodes. If no choice is right, all are left set.

    `trial` writes the draft as it stands and checks it.
    """
    free = [
        n for n in draft.native_nodes if not n.float32 and any(x.is_inexact for x in n.inputs + n.outputs)
    ]

    def tried(chosen: Collection[Node]) -> Report:
        _choose(free, set(chosen))
        return trial()

    out_of_range = _out_of_range(draft)
    chosen = [node for node in free if node in out_of_range]
    report = tried(chosen) if 0 < len(chosen) < len(free) else None
    if report is None or report.error > _MARGIN * report.tolerance:
        chosen, report = free, tried(free)
        if not report.ok:
            return
    limit = max(_MARGIN * report.tolerance, report.error)
    # Values out of range by a little are right on the example only by luck, and stay.
    fixed = [node for node in chosen if node in out_of_range]
    kept = _fewest(
        [n for n in chosen if n not in out_of_range],
        lambda nodes: tried(fixed + nodes).error <= limit,
        _trials(draft),
    )
    _choose(free, {*fixed, *kept})


def _choose(nodes: list[Node], float32: set[Node]) -> None:
    for node in nodes:
        node.float32 = node in float32


def _out_of_range(draft: Draft) -> set[Node]:
    """The nodes that read or make a value which float16 cannot hold, on the example inputs."""
    graph, inputs = draft.graph, draft.call.inputs
    unfit = {value for value, x in zip(graph.inputs, inputs, strict=True) if _is_unfit(x)}
    masked, nodes = masked_values(graph), set()
    for node, results in steps(graph, inputs, run_precisely):
        unfit.update(
            v for v, y in zip(node.outputs, results, strict=True) if v not in masked and _is_unfit(y)
        )
        is_cut = node.op in ("Slice", "Split") and max(map(_peak, results)) > LARGEST_SLICED
        if is_cut or not unfit.isdisjoint(node.inputs + node.outputs):
            nodes.add(node)
    return nodes


def _peak(x: mx.array) -> float:
    return peak(x) if mx.issubdtype(x.dtype, mx.inexact) else 0


def _is_unfit(x: mx.array) -> bool:
    largest = _peak(x)
    return largest > LARGEST_PRODUCT or 0 < largest < SMALLEST_NORMAL


def _fewest(nodes: list[Node], suffices: Callable[[list[Node]], bool], trials: int) -> list[Node]:
    """Drop ever smaller runs of `nodes`, which are known to suffice, while what is left still does."""
    kept, runs = nodes, deque([nodes] if nodes else [])
    while runs and trials:
        run, trials = runs.popleft(), trials - 1
        dropped = set(run)
        rest = [node for node in kept if node not in dropped]
        if suffices(rest):
            kept = rest
        elif len(run) > 1:
            runs += run[: len(run) // 2], run[len(run) // 2 :]
    return kept


def _trials(draft: Draft) -> int:
    nodes = draft.native_nodes
    weights = sum(x.size for x in {x for node in nodes for x in node.inputs if x.is_constant})
    results = sum(y.size for node in nodes if node.op not in MOVEMENT for y in node.outputs)
    affordable = min(
        _NODE_BUDGET // len(nodes), _WEIGHT_BUDGET // (weights + 1), _RESULT_BUDGET // (results + 1)
    )
    return min(max(affordable, _TRIALS[0]), _TRIALS[-1])
