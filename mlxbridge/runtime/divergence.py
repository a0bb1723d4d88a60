"""Finds the first op at which a saved package and MLX part."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of, on_host
from mlxbridge.coreml.simulator import Simulator
from mlxbridge.coreml.stored import PackageError
from mlxbridge.graph import Graph, Node, interpret
from mlxbridge.graph.float16 import MASKED
from mlxbridge.graph.interpreter import steps
from mlxbridge.graph.precise import run_precisely
from mlxbridge.runtime.build import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import CoreMLSegment, to_features
from mlxbridge.runtime.report import Divergence

_NODE_NAME = re.compile(r"n(\d+)(?:_|$)")
# A package computes some values a little later than the graph does.
_LOOK_BACK = 64


def first_divergence(draft: Draft, function: Function, limit: float) -> Divergence | None:
    """The first op whose error is past `limit`, or else the worst: an MLX segment can magnify a small one."""
    if len(function.plan.segments) != len(draft.parts):
        return None
    tensors = dict(zip(draft.graph.inputs, draft.call.inputs, strict=True))
    found: list[Divergence] = []
    for part, segment in zip(draft.parts, function.plan.segments, strict=True):
        inputs = [tensors[value] for value in part.graph.inputs]
        if isinstance(segment, CoreMLSegment) and len(segment.reads) == len(inputs):
            found += _divergences(part.graph, segment, inputs, limit)
            if found and found[-1].error > limit:
                return found[-1]
        tensors.update(zip(part.graph.outputs, interpret(part.graph, inputs), strict=True))
    return max((op for op in found if op.error), key=lambda op: op.error, default=None)


class _Diverged(Exception):
    pass


def _divergences(
    graph: Graph, segment: CoreMLSegment, inputs: Sequence[mx.array], limit: float
) -> list[Divergence]:
    """The error of each op, up to the first past `limit`. Only the simulator shows inner values."""
    model, found = Simulator(segment.package, segment.function), []
    expected = _Reference(steps(graph, inputs, run_precisely))
    positions = {node.output: i for i, node in enumerate(graph.nodes)}
    outputs = {f.name: positions.get(y) for f, y in zip(model.outputs, graph.outputs, strict=False)}

    def observe(_: Any, name: str, result: np.ndarray) -> None:
        numbered = _NODE_NAME.match(name)
        position = outputs.get(name, int(numbered[1]) if numbered else None)
        if position is not None and (step := expected.take(position)):
            node, value = step
            found.append(Divergence(node.label, node.path, _inner_error(result, on_host(value))))
            if found[-1].error > limit:
                raise _Diverged

    with suppress(_Diverged, PackageError):
        model.predict(to_features(inputs, model.inputs), observe=observe)
    return found


class _Reference:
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
    """Inside a package a tensor's axes may be in another order, and its masked entries are finite."""
    if result.size != expected.size or expected.dtype.kind == "c":
        return 0.0
    if expected.dtype.kind != "f":
        result = result.astype(expected.dtype)
    elif (masked := (expected.reshape(-1) < 3 * MASKED).sum()) and masked == (result < MASKED / 2).sum():
        result, expected = np.maximum(result, MASKED / 2), np.maximum(expected, MASKED / 2)
    in_order = error_of(result.reshape(-1), expected.reshape(-1))
    return (
        in_order
        if in_order < 1e-3
        else min(in_order, error_of(np.sort(result, None), np.sort(expected, None)))
    )
