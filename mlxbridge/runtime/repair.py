"""Makes a float16 function agree with MLX by running as few of its ops as it can in float32."""

from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress

import mlx.core as mx

from mlxbridge.accuracy import RESOLUTION, error_of, on_host
from mlxbridge.coreml.neural_engine import LARGEST_PRODUCT, LARGEST_SLICED
from mlxbridge.coreml.stored import PackageError
from mlxbridge.graph import Node
from mlxbridge.graph.float16 import SMALLEST_NORMAL, masked_values, peak
from mlxbridge.graph.interpreter import steps
from mlxbridge.graph.precise import run_precisely
from mlxbridge.graph.primitives import MOVEMENT
from mlxbridge.runtime.build import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.report import Report
from mlxbridge.runtime.verification import Checker

# Each trial writes and runs a package, so large functions get fewer: at most this many nodes,
# constants' elements and computed elements in all.
_TRIALS = range(8, 97)
_NODE_BUDGET = 20_000
_WEIGHT_BUDGET = 1_000_000_000
_RESULT_BUDGET = 4_000_000_000
# A repair must leave room for inputs other than the example. A search uses up all that it is given.
_MARGIN = 0.5
_SEARCH_MARGIN = 0.25
# Among many trials, some suit the example by luck. So one that does is also run on the example times these.
_SCALES = (0.99, 0.97, 0.9)


def repair(checker: Checker, write: Callable[[], Function]) -> None:
    """Set the `float32` flags of the checker's draft. If no choice is right, all are left set.

    `write` builds the draft as it stands.
    """
    draft = checker.draft
    free = [
        n for n in draft.native_nodes if not n.float32 and any(x.is_inexact for x in n.inputs + n.outputs)
    ]

    def tried(chosen: Collection[Node]) -> tuple[Function, Report]:
        _choose(free, set(chosen))
        function = write()
        return function, checker.check(function)

    out_of_range = _out_of_range(draft)
    chosen = [node for node in free if node in out_of_range]
    if 0 < len(chosen) < len(free):
        report = tried(chosen)[1]
        if report.error <= _MARGIN * report.tolerance:
            return
    exact, report = tried(free)
    if not report.ok:
        return
    limit, nearby = max(_SEARCH_MARGIN * report.tolerance, report.error), _nearby(exact, draft.call.inputs)

    def suffices(nodes: list[Node]) -> bool:
        function, report = tried(chosen + nodes)
        return report.error <= limit and all(_repeats(function, *call, limit) for call in nearby)

    # Values out of range by a little are right on the example only by luck, and stay.
    kept = _fewest([node for node in free if node not in out_of_range], suffices, _trials(draft))
    _choose(free, {*chosen, *kept})


def _nearby(exact: Function, example: list[mx.array]) -> list[tuple[list[mx.array], list[mx.array]]]:
    """Inputs like the example that round differently, each with its results in float32."""
    calls = []
    for scale in _SCALES if any(mx.issubdtype(x.dtype, mx.inexact) for x in example) else ():
        inputs = [x * scale if mx.issubdtype(x.dtype, mx.inexact) else x for x in example]
        with suppress(PackageError):  # a float may have been an index
            calls.append((inputs, exact.plan.run(inputs)))
    return calls


def _repeats(function: Function, inputs: list[mx.array], expected: list[mx.array], limit: float) -> bool:
    try:
        results = function.plan.run(inputs)
    except PackageError:
        return False
    return all(
        error_of(on_host(y), on_host(wanted)) <= max(limit, RESOLUTION.get(y.dtype, 0.0))
        for y, wanted in zip(results, expected, strict=True)
    )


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
