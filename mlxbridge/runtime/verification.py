"""Compares a program's results with MLX's, and finds the first op at which they part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import RESOLUTION, error_of, on_host
from mlxbridge.arrays import HALVES
from mlxbridge.coreml.compiled import size_of
from mlxbridge.coreml.neural_engine import overflow
from mlxbridge.coreml.reader import Op
from mlxbridge.coreml.runner import why_absent
from mlxbridge.coreml.stored import PackageError
from mlxbridge.graph import Graph, Value, interpret
from mlxbridge.graph.float16 import peak
from mlxbridge.graph.precise import run_precisely
from mlxbridge.runtime import trees
from mlxbridge.runtime.build import Draft
from mlxbridge.runtime.divergence import first_divergence
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.report import Report
from mlxbridge.runtime.signature import Call, Example
from mlxbridge.runtime.trees import Spec

# Past this, a function and its graph in float32 differ by more than rounding.
_WORST_ROUNDING = 0.25
# Float32 rounding leaves less than this share of what cancelled.
_NOISE = 1e-5


def verify(program: Program | Function, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `program` and `fn` on the same arguments. The report is true if their results agree."""
    if not isinstance(program, Program | Function):
        raise TypeError(f"verify takes a program and then its function, not a {type(program).__name__} first")
    program = program if isinstance(program, Program) else Program({"main": program})
    function, inputs = program.select(args, kwargs)
    function.check_bounds(inputs)
    checker = Checker(Draft(Call(Example(fn, args, kwargs))))
    return checker.explained(function, checker.check(function, inputs))


def _places(specs: Sequence[Spec], layout: Any) -> list[int]:
    """Where each of `specs` is in `layout`. A dict's keys may be in another order there."""
    places = {spec.name: i for i, spec in enumerate(trees.specs(layout))}
    names = [spec.name for spec in specs]
    return [places[name] for name in names] if places.keys() == set(names) else list(range(len(names)))


def _results_in_mlx(draft: Draft) -> list[mx.array]:
    try:
        return draft.call.run()
    except RuntimeError:
        # Without Metal, a kernel that mx.fast.metal_kernel made can be traced but not called.
        if not any(node.op == "CustomKernel" for node in draft.graph.nodes):
            raise
        return interpret(draft.graph, draft.call.inputs)


def _unordered(graph: Graph) -> set[Value]:
    """The values that depend on the order within a partition, which MLX leaves open."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op.endswith("Partition") or (node.op != "Reduce" and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


class Checker:
    """Holds MLX's results for one call, to check any number of programs against."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._expected = list(map(on_host, _results_in_mlx(draft)))
        # A GPU may round the operands of a float32 matrix product to half precision.
        self._is_rough = mx.default_device() != mx.cpu or any(
            y.dtype in HALVES for node in draft.graph.nodes for y in node.outputs
        )
        self._unordered = _unordered(draft.graph)

    @cached_property
    def _replayed(self) -> list[np.ndarray]:
        return list(map(on_host, interpret(self.draft.graph, self.draft.call.inputs, run_precisely)))

    def _error(self, result: np.ndarray, i: int, tolerance: float) -> float:
        """The error of output `i`, against MLX's result or else against one that is as right."""
        found = error_of(result, self._expected[i])
        is_unordered = self.draft.graph.outputs[i] in self._unordered
        if found > tolerance and (self._is_rough or is_unordered):
            # In half precision MLX may be further from the truth than the program is.
            other = self._replayed[i]
            if is_unordered or error_of(other, self._expected[i]) <= _WORST_ROUNDING:
                found = min(found, error_of(result, other))
        return found if found <= tolerance else min(found, self._error_of_noise(result, i))

    @cached_property
    def _nudged(self) -> list[list[np.ndarray]]:
        """The graph's results for a few inputs that are close to the example, but round differently."""

        def results(step: int) -> list[np.ndarray]:
            inputs = [x * (1 + step * 1e-4) if x.dtype == mx.float32 else x for x in self.draft.call.inputs]
            return list(map(on_host, interpret(self.draft.graph, inputs, run_precisely)))

        return list(map(results, range(1, 5)))

    def _error_of_noise(self, result: np.ndarray, i: int) -> float:
        """An output that cancels to rounding noise has no peak of its own, so the inputs' is used."""
        expected = self._expected[i]
        scale = max((peak(x) for x in self.draft.call.inputs if x.dtype == mx.float32), default=0.0)
        is_small = expected.dtype.kind == "f" and np.abs([result, expected]).max() < _NOISE * scale
        if is_small and any(error_of(other[i], expected) > _WORST_ROUNDING for other in self._nudged):
            return float(np.abs(result - expected).max()) / scale
        return float("inf")

    def check(self, function: Function, inputs: Sequence[mx.array] | None = None) -> Report:
        """`inputs` are the call's arrays as `function` takes them, if not as the draft does."""
        outputs = self.draft.graph.outputs
        tolerance = max([function.tolerance, *(RESOLUTION.get(y.dtype, 0.0) for y in outputs)])
        size = sum(map(size_of, {segment.package for segment in function.native_segments}))
        overflows: list[str] = []

        def observe(op: Op, _: str, result: np.ndarray) -> None:
            overflows.extend(filter(None, [overflow(op, result)]))

        try:
            results = function.plan.run(self.draft.call.inputs if inputs is None else inputs, observe)
        except PackageError as error:
            runner = "simulator" if why_absent() else "coreml"
            return Report(
                {}, tolerance, runner, size, function.kept_float32, None, f"it does not run ({error})"
            )
        report = Report({}, tolerance, function.runner, size, function.kept_float32)
        places = _places(function.outputs, self.draft.call.signature.result)
        if len(results) != len(outputs) or [y.shape for y in results] != [outputs[i].shape for i in places]:
            return replace(report, problem=f"its results have shapes {[y.shape for y in results]}")
        for i, spec, result in zip(places, function.outputs, map(on_host, results), strict=True):
            report.errors[spec.name] = self._error(result, i, tolerance)
        return replace(report, problem=overflows[0]) if overflows and report.ok else report

    def explained(self, function: Function, report: Report) -> Report:
        """`report`, with the first op that diverges if the results differ and the two graphs line up."""
        signature = self.draft.call.signature
        orders = _places(function.inputs, signature.parameters), _places(function.outputs, signature.result)
        if report.ok or report.problem or any(order != sorted(order) for order in orders):
            return report
        return replace(report, first_divergence=first_divergence(self.draft, function, report.tolerance))
