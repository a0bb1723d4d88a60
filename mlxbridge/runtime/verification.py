"""Compares a program's results with MLX's, and finds the first op at which they part."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.coreml.simulator import Simulator
from mlxbridge.coreml.stored import PackageError
from mlxbridge.graph import Graph, Node, Value, replay
from mlxbridge.graph.float16 import MASKED, peak
from mlxbridge.graph.precise import run_precisely
from mlxbridge.graph.replay import steps
from mlxbridge.runtime.build import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import CoreMLSegment, to_features
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.report import Divergence, Report
from mlxbridge.runtime.signature import Call, Example

# The error that MLX's own arithmetic in these dtypes may have, however exact the program is.
_ROUNDING = {mx.float16: 4e-3, mx.bfloat16: 3e-2}
# Past this, a function and its graph in float32 differ by more than rounding.
_WORST_ROUNDING = 0.25
# Float32 rounding leaves less than this share of what cancelled.
_NOISE = 1e-5
_NODE_NAME = re.compile(r"n(\d+)(?:_|$)")
# A package computes some values a little later than the graph does.
_LOOK_BACK = 64


def verify(program: Program | Function, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `program` and `fn` on the same arguments. The report is true if their results agree."""
    function = program.select(args, kwargs)[0] if isinstance(program, Program) else program
    checker = Checker(Draft(Call(Example(fn, args, kwargs))))
    return checker.explained(function, checker.check(function))


def error_of(result: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the expected peak. Integers, NaN and infinity must be the same."""
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(result, expected) else float("inf")
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return float("inf")
        result, expected = result[finite], expected[finite]
    with np.errstate(all="ignore"):
        difference, top = np.abs(result - expected).max(initial=0), np.abs(expected).max(initial=0)
    return float(difference) / (float(top) or 1.0) if np.isfinite(difference) else float("inf")


def _host(x: mx.array) -> np.ndarray:
    return np.asarray(x.astype(mx.float32) if x.dtype in _ROUNDING else x)


def _results_in_mlx(draft: Draft) -> list[mx.array]:
    try:
        return draft.call.run()
    except RuntimeError:
        # Without Metal, a kernel that mx.fast.metal_kernel made can be traced but not called.
        if not any(node.op == "CustomKernel" for node in draft.graph.nodes):
            raise
        return replay(draft.graph, draft.call.inputs)


class Checker:
    """Holds MLX's results for one call, to check any number of programs against."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._expected = list(map(_host, _results_in_mlx(draft)))
        dtypes = {value.dtype for node in draft.graph.nodes for value in node.outputs}
        self._partitions = any(node.op.endswith("Partition") for node in draft.graph.nodes)
        self._rounding = max(_ROUNDING.get(dtype, 0.0) for dtype in dtypes | {mx.float32})

    @cached_property
    def _replayed(self) -> list[np.ndarray]:
        """The graph's results in float32, where they are as right as MLX's own.

        In half precision MLX may be further from the truth than the program, and a partition's order is open.
        """
        wide = map(_host, replay(self.draft.graph, self.draft.call.inputs, run_precisely))
        return [
            y if self._partitions or error_of(y, e) <= _WORST_ROUNDING else e
            for y, e in zip(wide, self._expected, strict=True)
        ]

    @cached_property
    def _nudged(self) -> list[list[np.ndarray]]:
        """The graph's results for a few inputs that are close to the example, but round differently."""

        def results(step: int) -> list[np.ndarray]:
            inputs = [x * (1 + step * 1e-4) if x.dtype == mx.float32 else x for x in self.draft.call.inputs]
            return list(map(_host, replay(self.draft.graph, inputs, run_precisely)))

        return list(map(results, range(1, 5)))

    def _error_of_noise(self, result: np.ndarray, i: int) -> float:
        """An output that cancels to rounding noise has no peak of its own, so the inputs' is used."""
        expected = self._expected[i]
        scale = max((peak(x) for x in self.draft.call.inputs if x.dtype == mx.float32), default=0.0)
        is_small = expected.dtype.kind == "f" and np.abs([result, expected]).max() < _NOISE * scale
        if is_small and any(error_of(other[i], expected) > _WORST_ROUNDING for other in self._nudged):
            return float(np.abs(result - expected).max()) / scale
        return float("inf")

    def check(self, function: Function) -> Report:
        segments, tolerance = function.native_segments, max(function.tolerance, self._rounding)
        size = sum(
            f.stat().st_size for p in {s.package for s in segments} for f in p.rglob("*") if f.is_file()
        )
        report = Report({}, tolerance, function.runner, size, function.kept_float32)
        try:
            results = function.plan.run(self.draft.call.inputs)
        except PackageError as error:
            return replace(report, problem=f"it does not run ({error})")
        outputs = self.draft.graph.outputs
        if [y.shape for y in results] != [y.shape for y in outputs]:
            return replace(report, problem=f"its results have shapes {[y.shape for y in results]}")
        for i, (spec, result) in enumerate(zip(function.outputs, map(_host, results), strict=True)):
            found = error_of(result, self._expected[i])
            if found > tolerance and (self._rounding or self._partitions):
                found = min(found, error_of(result, self._replayed[i]))
            if found > tolerance:
                found = min(found, self._error_of_noise(result, i))
            report.errors[spec.name] = found
        return report

    def explained(self, function: Function, report: Report) -> Report:
        """`report`, with the first op that diverges if it is not ok."""
        if report.ok or len(function.plan.segments) != len(self.draft.parts):
            return report
        tensors: dict[Value, mx.array] = dict(
            zip(self.draft.graph.inputs, self.draft.call.inputs, strict=True)
        )
        found: list[Divergence] = []
        for part, segment in zip(self.draft.parts, function.plan.segments, strict=True):
            inputs = [tensors[value] for value in part.graph.inputs]
            if isinstance(segment, CoreMLSegment) and len(segment.reads) == len(inputs):
                found += _divergences(part.graph, segment, inputs, report.tolerance)
            tensors.update(zip(part.graph.outputs, replay(part.graph, inputs), strict=True))
        # An MLX segment can magnify an error that was within the tolerance.
        first = next(
            (d for d in found if d.error > report.tolerance), max(found, key=lambda d: d.error, default=None)
        )
        return replace(report, first_divergence=first if first and first.error else None)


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
            found.append(Divergence(node.label, node.path, _inner_error(result, _host(value))))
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
