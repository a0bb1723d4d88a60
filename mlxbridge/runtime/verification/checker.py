"""Compares a function's results with the reference's, one trial at a time, and writes the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import RESOLUTION, error_of, scales_of
from mlxbridge.errors import PackageError
from mlxbridge.files import size_of
from mlxbridge.formats import Workload
from mlxbridge.graph import Value
from mlxbridge.lowering import Origin
from mlxbridge.precision.ranges import SMALLEST_NORMAL, peak
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.options import Metric
from mlxbridge.runtime.plan import PackageSegment
from mlxbridge.runtime.report import ROUGHLY, Comparison, Loss, ReferenceName, Report
from mlxbridge.runtime.verification.origins import numbers_in
from mlxbridge.runtime.verification.reference import Reference, Results
from mlxbridge.runtime.verification.trials import Trial, examples

# Float32 rounding leaves less than this share of what cancelled.
_CANCELLED = 1e-5
# A program may be this many times further from the reference than the reference is from itself.
_NOISE_MARGIN = 8


@dataclass
class _Run:
    """A function's results for one trial, and what was seen inside its packages."""

    results: Results = field(default_factory=list)
    picks: dict[Value, np.ndarray] = field(default_factory=dict)
    overflow: str | None = None


@dataclass(frozen=True)
class Outcome:
    """`strain` is the error as a share of what the trial is allowed, and `distance` ignores any metric."""

    comparison: Comparison
    strain: float
    distance: float
    changed: int = 0
    rows: int = 0


class Checker:
    """Holds the reference for one draft, to check any number of programs against.

    With `like`, programs are written from that one's draft, which is the same function at another size.
    """

    def __init__(self, draft: Draft, metric: Metric | None = None, like: "Checker | None" = None) -> None:
        self.draft = draft
        self.metric = metric
        self.reference: Reference = Reference(draft, like.reference if like else None)
        self.examples = examples(draft.call)
        self.skipped: dict[str, str] = like.skipped if like else {}
        first = like.reference.first if like else self.reference[self.examples[0]]
        if draft.call.signature.labels and (first.values[0].min() < 0 or first.values[0].max() > 1 + 1e-2):
            raise ValueError(
                "a classifier's function must give probabilities, from 0 to 1: end it with mx.softmax"
            )

    def valid(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those on which the reference gives something to compare with."""
        reasons = {trial: self.reference[trial].why_skipped for trial in trials}
        self.skipped |= {trial.name: why for trial, why in reasons.items() if why}
        return [trial for trial, why in reasons.items() if not why]

    def allowed(self, tolerance: float) -> float:
        """No finer than the outputs' own dtypes, unless a metric sets the scale."""
        resolutions = [RESOLUTION.get(y.dtype, 0.0) for y in self.draft.graph.outputs]
        return tolerance if self.metric else max([tolerance, *resolutions])

    def is_strict(self, trial: Trial) -> bool:
        if trial.is_strict or not trial.is_probe or (trial.later and not self.metric):
            return True
        return not (self.metric or self.reference.is_costly)

    def limit(self, trial: Trial, tolerance: float) -> float:
        return self.allowed(tolerance) if self.is_strict(trial) else ROUGHLY

    def judge(self, function: Function, trial: Trial, tolerance: float) -> Outcome:
        expectation = self.reference[trial]
        failed = Comparison(trial.name, trial.is_probe, expectation.source, {})
        try:
            run = self._run(function, trial)
        except PackageError as error:
            return Outcome(replace(failed, problem=f"it does not run ({error})"), math.inf, math.inf)
        shapes = [y.shape for y in run.results]
        if shapes != [y.shape for y in expectation.values]:
            return Outcome(replace(failed, problem=f"its results have shapes {shapes}"), math.inf, math.inf)
        uses_metric = self.metric is not None and not trial.is_probe
        limit = self.limit(trial, tolerance)
        errors, source, flips = self._errors(function, trial, run, ROUGHLY if self.metric else limit)
        named = dict(zip((spec.name for spec in function.outputs), errors, strict=True))
        if uses_metric:
            named = {"metric": self._by_metric(run.results, expectation.values)}
            source = "MLX"
        comparison = Comparison(trial.name, trial.is_probe, source, named, self.is_strict(trial), flips)
        if run.overflow and comparison.error <= limit:
            comparison = replace(comparison, problem=run.overflow)
        strain = comparison.error / limit if limit else math.inf if comparison.error else 0.0
        distance = math.inf if comparison.problem else max(errors, default=0.0)
        labels = _changed_labels(run.results, expectation.values) if function.is_lossy else (0, 0)
        return Outcome(comparison, strain, distance, *labels)

    def _run(self, function: Function, trial: Trial) -> _Run:
        run, choices = _Run(), self.draft.choices
        numbers = numbers_in(self.draft.graph, function) if choices else {}

        def watch(origin: Origin, result: np.ndarray) -> None:
            if node := choices.get(numbers.get(origin.node, -1)):
                run.picks[node.output] = result

        def run_package(segment: PackageSegment, inputs: Sequence[mx.array]) -> list[mx.array]:
            outputs, overflow = segment.examine(inputs, watch if choices else None)
            run.overflow = run.overflow or overflow
            return outputs

        run.results = trial.results(lambda inputs: function.plan.run(inputs, run_package))
        # A device's own choices are known only where they are outputs.
        for value, result in zip(self.draft.graph.outputs, run.results, strict=False):
            while (maker := self.draft.flow.producers.get(value)) and maker.op == "Reshape":
                value = maker.inputs[0]
            if self.draft.numbers.get(value) in self.draft.choices:
                run.picks[value] = result
        return run

    def _errors(
        self, function: Function, trial: Trial, run: _Run, limit: float
    ) -> tuple[list[float], ReferenceName, int]:
        """Against MLX's results or, where those are not the only right ones, against others that are."""
        expectation = self.reference[trial]
        wanted, source, flips = expectation.values, expectation.source, 0
        errors = self._measured(function, run.results, wanted)
        has_others = self.reference.is_rough or self.reference.is_unordered or run.picks
        if max(errors, default=0) > limit / 2 and has_others and expectation.is_faithful:
            other, followed = expectation.following(run.picks) if run.picks else (expectation.precise, 0)
            other_errors = self._measured(function, run.results, other)
            if max(other_errors) < max(errors) and (followed or max(errors) > limit):
                wanted, errors, source, flips = other, other_errors, "its graph in float32", followed
        for i, error in enumerate(errors):
            if trial.later and wanted[i].dtype.kind not in "fc":
                # Over many steps a threshold comes upon a near tie, so only the first call's must match.
                errors[i] = error_of(run.results[i][0], wanted[i][0])
            elif limit < error < math.inf and not function.is_lossy:
                errors[i] = min(error, self._beyond_noise(trial, run.results[i], wanted[i], i, limit))
        return errors, source, flips

    def _measured(self, function: Function, results: Results, expected: Results) -> list[float]:
        errors = []
        for y, wanted, value in zip(results, expected, self.draft.graph.outputs, strict=True):
            if wanted.dtype.kind not in "fc":
                errors.append(float(np.mean(y != wanted)) if function.is_lossy else error_of(y, wanted))
            elif function.is_lossy:
                errors.append(error_of(y, wanted))
            else:
                least = SMALLEST_NORMAL if value.dtype == mx.float16 else 0
                errors.append(error_of(y, wanted, np.maximum(scales_of(wanted), least)))
        return errors

    def _beyond_noise(
        self, trial: Trial, result: np.ndarray, wanted: np.ndarray, i: int, limit: float
    ) -> float:
        """The error of output `i`, where part or all of it is the reference's own rounding noise."""
        expectation = self.reference[trial]
        if error_of(result, wanted) <= limit:
            # Only small elements are off, and they may be noise, as in the spectrum of a tone.
            scales = scales_of(wanted)
            noise = expectation.noise[i].max(where=scales < scales.max(), initial=0)
            return error_of(result, wanted, np.clip(_NOISE_MARGIN * noise / limit, scales, scales.max()))
        # An output that cancels to noise has no size of its own, so the inputs' is used.
        scale = max((peak(x) for x in trial.inputs if x.dtype == mx.float32), default=0.0)
        is_small = np.abs([result, wanted]).max() < _CANCELLED * scale
        if is_small and expectation.noise[i].max() > ROUGHLY * np.abs(wanted).max():
            return float(np.abs(result - wanted).max()) / scale
        return math.inf

    def is_chaotic(self, trial: Trial, outcome: Outcome) -> bool:
        """Whether the reference itself moves about as far when its inputs round differently."""
        expectation = self.reference[trial]
        pairs = zip(expectation.values, expectation.noise, strict=True)
        moved = [error_of(y + noise, y, scales_of(y)) for y, noise in pairs if y.dtype.kind in "fc"]
        return min(outcome.distance, 1) <= _NOISE_MARGIN * max(moved, default=0)

    def _by_metric(self, results: Results, expected: Results) -> float:
        assert self.metric is not None
        dtypes = [y.dtype for y in self.draft.graph.outputs]
        got, want = (
            self.draft.call.signature.unflatten(
                [mx.array(y).astype(t) for y, t in zip(side, dtypes, strict=True)]
            )
            for side in (results, expected)
        )
        found = self.metric(got, want)
        try:
            error = float(found)
        except (TypeError, ValueError):
            raise TypeError(f"metric must return one number, not {type(found).__name__}") from None
        return math.inf if math.isnan(error) else abs(error)

    def report(self, function: Function, outcomes: Sequence[Outcome], tolerance: float) -> Report:
        segments = function.package_segments
        format = self.draft.format
        try:
            loads = [segment.model().workload() for segment in segments]
            runner, units = function.runner, function.compute_units
        except PackageError:
            loads, units = [], None
            runner = "simulator" if format.is_readable and not format.is_native() else format.name
        total = Workload(*map(sum, zip(*loads, strict=True)))
        ranges = {extent.name: str(extent) for spec in function.inputs for _, extent in spec.extents}
        share = total.in_float16 / total.multiplications if total.multiplications else None
        if ranges:
            share, total = function.float16_share, total._replace(on_neural_engine=0)
        given = [outcome for outcome in outcomes if not outcome.comparison.is_probe]
        loss = Loss(function.loss, sum(o.changed for o in given), sum(o.rows for o in given))
        return Report(
            [outcome.comparison for outcome in outcomes],
            self.allowed(tolerance),
            runner,
            sum(map(size_of, {segment.package for segment in segments})),
            function.kept_float32,
            skipped=dict(self.skipped),
            has_metric=self.metric is not None,
            precision=function.precision,
            float16_share=share,
            neural_engine_share=total.on_neural_engine / total.multiplications
            if total.multiplications and format.is_readable
            else None,
            crossings=total.crossings,
            choices=[str(node) for node in self.draft.choices.values()] if total.in_float16 else [],
            limits=_named(function),
            loss=loss if function.is_lossy else None,
            compute_units=units,
            ranges=ranges,
        )


def _named(function: Function) -> dict[str, str]:
    return {function.inputs[i].name: str(limits) for i, limits in function.limits.items()}


def _changed_labels(results: Results, expected: Results) -> tuple[int, int]:
    """In the first output that has labels, or rows of scores: how many differ, of how many."""
    for y, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind in "iu":
            return int((y != wanted).sum()), wanted.size
        if wanted.dtype.kind == "f" and wanted.shape[-1:] > (1,):
            return int((y.argmax(-1) != wanted.argmax(-1)).sum()), wanted.size // wanted.shape[-1]
    return 0, 0
