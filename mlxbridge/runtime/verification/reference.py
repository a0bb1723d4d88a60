"""What a function should give: MLX's own results or, where that is shown to be the same, its graph's."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import NUDGES, RESOLUTION, error_of, nudged, on_host, scales_of
from mlxbridge.arrays import HALVES
from mlxbridge.graph import Graph, Node, Value, interpret
from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.precise import run_precisely
from mlxbridge.graph.primitives import RANKINGS
from mlxbridge.precision.flow import multiplications
from mlxbridge.precision.ranges import Range, measured
from mlxbridge.precision.steepness import operand_size, steep_nodes
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.report import ROUGHLY, ReferenceName
from mlxbridge.runtime.verification.trials import Inputs, Trial

Results = list[np.ndarray]
Run = Callable[[Inputs], Sequence[mx.array]]

# Past this many multiplications, a function gets fewer probes, and on a CPU its graph stands in for it.
_COSTLY = 200_000_000
# Two ways of computing one function in float32 differ by less.
_SAME = 1e-4
# Scores this close, as a share of their size, are a tie to float16: a trunk rounds many times.
_TIE = 2.0**-7
_NUDGE = 2.0**-21


class Reference:
    """The function of one draft, and what its graph shows about MLX's own rounding.

    `like` is that of the same function at another size, whose first example serves this one too.
    """

    def __init__(self, draft: Draft, like: "Reference | None" = None) -> None:
        self.draft, self._like = draft, like
        graph = draft.graph
        self.is_costly = sum(map(multiplications, graph.nodes)) > _COSTLY or _weights(graph) > _COSTLY / 20
        # A GPU may round the operands of a float32 matrix product to half precision.
        self.is_rough = mx.default_device() != mx.cpu or any(
            y.dtype in HALVES for node in graph.nodes for y in node.outputs
        )
        # MLX leaves the order within a partition open.
        self.is_unordered = any(node.op.endswith("Partition") for node in graph.nodes)
        halves = [node for node in draft.flow.graph.nodes if node.output in draft.float16]
        self.measured = {x for node in halves for x in (*node.inputs, *node.outputs) if x.is_float}
        rounded = draft.flow.after(draft.float16)
        self.steep = {node.inputs[0]: node for node in steep_nodes(draft.flow) if node.inputs[0] in rounded}
        self._expectations: dict[Trial, Expectation] = {}

    def __getitem__(self, trial: Trial) -> "Expectation":
        if trial not in self._expectations:
            self._expectations[trial] = Expectation(self, trial)
        return self._expectations[trial]

    @property
    def first(self) -> "Expectation":
        """That of the first example."""
        return self._like.first if self._like else next(iter(self._expectations.values()))

    def in_mlx(self, inputs: Inputs) -> list[mx.array]:
        try:
            return self.draft.call.run(inputs)
        except RuntimeError:
            # Without Metal, a kernel that mx.fast.metal_kernel made can be traced but not called.
            if not any(node.op == "CustomKernel" for node in self.draft.graph.nodes):
                raise
            return interpret(self.draft.graph, inputs)


class Expectation:
    """The results for one trial, each computed when it is first needed."""

    def __init__(self, reference: Reference, trial: Trial) -> None:
        self._reference, self._trial = reference, trial
        self._graph = reference.draft.graph
        self._ranges: dict[Value, Range] = {}
        self._steep_sizes: dict[Node, float] = {}

    @cached_property
    def why_skipped(self) -> str | None:
        if self._trial.is_probe:
            try:
                self.precise  # noqa: B018  (first, since MLX would crash on an index that this refuses)
            except IndexError:
                return "it is not a valid input"
            usual = 0 if self._trial.later else _non_finite(self._reference.first.values)
            if _non_finite(self.values) > 1.01 * usual:
                return "MLX's own result is not finite"
        elif self.values and all(y.dtype.kind in "fc" and np.isnan(y).all() for y in self.values):
            return "all of MLX's results are NaN"
        return None

    @cached_property
    def source(self) -> ReferenceName:
        """MLX's products on a Linux CPU are a hundred times slower than the graph's."""
        is_slow = self._trial.is_probe and self._reference.is_costly and mx.default_device() == mx.cpu
        return "its graph in float32" if is_slow and self._reference.first.is_faithful else "MLX"

    @cached_property
    def values(self) -> Results:
        return self._trial.results(self._reference.in_mlx) if self.source == "MLX" else self.precise

    @cached_property
    def precise(self) -> Results:
        def run(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
            results = run_precisely(node, operands)
            self._measure(node.outputs, results)
            return results

        self._measure(self._graph.inputs, self._trial.inputs)
        return self._trial.results(lambda inputs: interpret(self._graph, inputs, run))

    def _measure(self, values: Sequence[Value], arrays: Sequence[mx.array]) -> None:
        for value, x in zip(values, arrays, strict=True):
            if value in self._reference.measured:
                found = measured(x)
                self._ranges[value] = self._ranges.get(value, found) | found
            if node := self._reference.steep.get(value):
                self._steep_sizes[node] = max(operand_size(x), self._steep_sizes.get(node, 0))

    @property
    def ranges(self) -> Mapping[Value, Range]:
        """Of the values that float16 nodes read and make."""
        if self.why_skipped:
            return {}
        self.precise  # noqa: B018  (that run measures them)
        return self._ranges

    @property
    def steep_sizes(self) -> Mapping[Node, float]:
        """Of the operands of the steep functions that follow float16."""
        return self._steep_sizes if self.ranges else {}

    @cached_property
    def is_faithful(self) -> bool:
        """Whether the graph is the function that MLX ran, which may have taken another branch."""
        if self.source != "MLX":
            return True
        sides = zip(self.precise, self.values, self._graph.outputs, strict=True)
        if all(error_of(y, wanted) <= max(_SAME, RESOLUTION.get(own.dtype, 0)) for y, wanted, own in sides):
            return True
        gap = _gap(
            self._trial.results(lambda inputs: interpret(self._graph, inputs, _run_as_mlx)), self.values
        )
        if gap <= _SAME / 10 or not self._reference.is_rough:
            return gap <= _SAME / 10
        # MLX may fuse what the graph does step by step, and so round otherwise, but not by much more.
        rounding = _gap(self._trial.results(lambda inputs: interpret(self._graph, inputs)), self.precise)
        return gap <= 3 * rounding <= ROUGHLY

    @cached_property
    def rounding(self) -> float:
        """How far MLX's own results are from the graph's in float32, if the function is in float16."""
        is_half = any(node.output.dtype == mx.float16 for node in self._graph.nodes if multiplications(node))
        if not is_half or self.why_skipped or not self.is_faithful:
            return 0.0
        pairs = zip(self.values, self.precise, strict=True)
        return max((error_of(y, z, scales_of(z)) for y, z in pairs if z.dtype.kind in "fc"), default=0.0)

    @cached_property
    def noise(self) -> Results:
        """How far each element moves when the inputs round differently."""
        is_own = self.source == "MLX" and not self._reference.is_rough
        run = (
            self._reference.in_mlx if is_own else lambda inputs: interpret(self._graph, inputs, run_precisely)
        )
        base = self.values if is_own else self.precise
        noise = [np.zeros(y.shape, np.float32) for y in base]
        for count in NUDGES:
            try:
                others = self._trial.results(_nudging(self._guarded(run), count * _NUDGE))
            except IndexError:  # a float was an index
                continue
            with np.errstate(all="ignore"):
                noise = [
                    np.fmax(n, np.abs(y * 1.0 - other))
                    for n, y, other in zip(noise, base, others, strict=True)
                ]
        return noise

    def _guarded(self, run: Run) -> Run:
        if not any(node.op.startswith(("Dynamic", "Gather", "Scatter")) for node in self._graph.nodes):
            return run

        def guarded(inputs: Inputs) -> Sequence[mx.array]:
            interpret(self._graph, inputs, run_precisely)
            return run(inputs)

        return guarded

    def following(self, picks: Mapping[Value, np.ndarray]) -> tuple[Results, int]:
        """The graph's results with the program's choices in place of its own, where those are near ties.

        Also how many such choices there were.
        """
        flips = 0

        def run(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
            nonlocal flips
            results = run_precisely(node, operands)
            pick = picks.get(node.output)
            if pick is None or pick.size != node.output.size:
                return results
            own = np.asarray(results[0])
            pick = pick.reshape(own.shape).astype(own.dtype)
            if (pick == own).all() or not _is_tie(node, list(map(on_host, operands)), own, pick):
                return results
            is_order = node.op in ("ArgPartition", "ArgSort")
            flips += int(((pick != own).any(node.attrs["axis"]) if is_order else pick != own).sum())
            return [mx.array(pick)]

        return self._trial.results(lambda inputs: interpret(self._graph, inputs, run)), flips


def _is_tie(node: Node, operands: Results, own: np.ndarray, pick: np.ndarray) -> bool:
    if node.op in RANKINGS:
        scores, axis = operands[0], node.attrs["axis"]
        shape = [-1 if i == axis % scores.ndim else size for i, size in enumerate(scores.shape)]
        if pick.max() >= scores.shape[axis]:
            return False
        a, b = (np.take_along_axis(scores, places.reshape(shape).astype(int), axis) for places in (own, pick))
        sizes = scales_of(scores).max(axis, keepdims=True, where=scores > -1e8, initial=0)
    else:
        a, b = (np.where(pick != own, x, 0) for x in operands)
        sizes = np.maximum(*map(scales_of, operands))
    with np.errstate(invalid="ignore"):
        return bool(((a == b) | (np.abs(a - b) <= _TIE * sizes)).all())


def _run_as_mlx(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    """With MLX's own order within a partition, where a program sorts."""
    if not node.op.endswith("Partition"):
        return run_node(node, operands)
    partition = mx.partition if node.op == "Partition" else mx.argpartition
    return [partition(operands[0], node.attrs["kth"], node.attrs["axis"])]


def _gap(results: Results, expected: Results) -> float:
    return max((error_of(y, wanted) for y, wanted in zip(results, expected, strict=True)), default=0.0)


def _non_finite(results: Results) -> float:
    return sum(float((~np.isfinite(y)).mean()) for y in results if y.dtype.kind in "fc" and y.size)


def _weights(graph: Graph) -> int:
    return sum(x.size for x in graph.statics())


def _nudging(run: Run, step: float) -> Run:
    """A state that is fed back is nudged at every call: down and up in turn, so that it does not drift."""
    steps = itertools.cycle((step, -step))
    return lambda inputs: run(nudged(inputs, next(steps)))
