"""Finds the first op at which a saved package and MLX part."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of, on_host
from mlxbridge.errors import PackageError
from mlxbridge.graph import Node
from mlxbridge.graph.interpreter import steps
from mlxbridge.graph.precise import run_precisely
from mlxbridge.lowering import Origin
from mlxbridge.precision.masks import scores
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import PackageSegment
from mlxbridge.runtime.report import Divergence
from mlxbridge.runtime.verification.origins import numbers_in

# A package computes some values a little later than the graph does.
_LOOK_BACK = 64


class _Diverged(Exception):
    pass


def first_divergence(
    draft: Draft, function: Function, inputs: list[mx.array], limit: float
) -> Divergence | None:
    """The first op whose error is past `limit`, or else the worst: an MLX segment can magnify a small one."""
    found: list[Divergence] = []
    # In a package, masks are finite, and the rows of scores may be shifted.
    unlike = scores(draft.graph)
    numbers = numbers_in(draft.graph, function)

    def compare(expected: _Recent, origin: Origin, result: np.ndarray) -> None:
        step = expected.take(origin.node)
        if step is None or step[0].output in unlike:
            return
        node, value = step
        result = result * 2.0**origin.exponent if origin.exponent else result
        found.append(Divergence(node.label, node.path, _inner_error(result, on_host(value))))
        if found[-1].error > limit:
            raise _Diverged

    def run_package(segment: PackageSegment, operands: Sequence[mx.array]) -> list[mx.array]:
        expected = _Recent(steps(draft.graph, inputs, run_precisely))

        def watch(origin: Origin, result: np.ndarray) -> None:
            if origin.node in numbers:
                compare(expected, origin._replace(node=numbers[origin.node]), result)

        return segment.examine(operands, watch)[0]

    with suppress(_Diverged, PackageError, IndexError):
        expected = _Recent(steps(draft.graph, inputs, run_precisely))
        for value, y in zip(draft.graph.outputs, function.plan.run(inputs, run_package), strict=True):
            if value in draft.numbers:
                compare(expected, Origin(draft.numbers[value]), on_host(y))
    return max((op for op in found if op.error), key=lambda op: op.error, default=None)


class _Recent:
    """MLX's value for each node, computed as it is asked for and not kept for long."""

    def __init__(self, results: Iterator[tuple[Node, list[mx.array]]]) -> None:
        self._results, self._next = results, 0
        self._recent: dict[int, tuple[Node, mx.array]] = {}

    def take(self, number: int) -> tuple[Node, mx.array] | None:
        while self._next <= number and (step := next(self._results, None)):
            self._recent[self._next] = step[0], step[1][0]
            self._recent.pop(self._next - _LOOK_BACK, None)
            self._next += 1
        return self._recent.pop(number, None)


def _inner_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Inside a package a tensor's axes may be in another order."""
    if result.size != expected.size or expected.dtype.kind == "c":
        return 0.0
    if expected.dtype.kind != "f":
        result = result.astype(expected.dtype)
    in_order = error_of(result.reshape(-1), expected.reshape(-1))
    return (
        in_order
        if in_order < 1e-3
        else min(in_order, error_of(np.sort(result, None), np.sort(expected, None)))
    )
