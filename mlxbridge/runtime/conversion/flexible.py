"""Runs a function whose sizes vary at sizes other than the one that it was tuned at."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import mlx.core as mx

from mlxbridge.precision import Precisions
from mlxbridge.precision.flow import multiplications
from mlxbridge.precision.ranges import merged
from mlxbridge.runtime.conversion.build import Settings, build
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.formats import DEFAULT
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.options import TOLERANCES, Progress
from mlxbridge.runtime.report import Report, SizesTried
from mlxbridge.runtime.signature import Call
from mlxbridge.runtime.sizes.span import Point
from mlxbridge.runtime.sizes.survey import SizeDependent, Survey, carried, counterparts
from mlxbridge.runtime.verification.checker import Checker, Outcome
from mlxbridge.runtime.verification.trials import Probes, Trial, examples

# Beside the ends of the range, sizes are run from the smallest up. They may cost as many multiplications as
# the largest does, or this many.
_BUDGET = 20_000_000_000
# After this many sizes have needed precisions of their own, the next puts everything in float32.
_REPAIRS = 3
_GAINS = (1e-4, 30, 1e4)


def surveyed(
    call: Call, make_draft: Callable[[Call], Draft], settings: Settings, progress: Progress
) -> Survey:
    """Raises unless one form of the graph gives MLX's results, in float32, wherever MLX's own has another."""
    if settings.part_size is not None:
        raise ValueError("a function whose sizes vary is one package, so it takes no part_size")
    progress("Tracing other sizes")
    survey, refusals = Survey(call, make_draft), []
    extents, notes = survey.span.extents, survey.span.notes
    for form in survey.forms():
        survey.span.extents, survey.span.notes = list(extents), list(notes)
        try:
            survey.choose(form)
            _check_other_forms(survey, settings)
            for note in survey.span.notes:
                warnings.warn(note, stacklevel=4)
            return survey
        except SizeDependent as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _check_other_forms(survey: Survey, settings: Settings) -> None:
    if not survey.others:
        return
    tolerance = TOLERANCES["float32"]
    opening = replace(settings.opening, is_trial=True)
    # The graph may be invalid at these sizes. Core ML then raises, where Core AI ends the process.
    exact = Settings(DEFAULT, "float32", tolerance, opening=opening, surveys={"main": survey})
    function = build({"main": survey.draft}, {"main": Precisions()}, exact)["main"]
    base, seen = Checker(survey.draft), set()
    for point in reversed(survey.others):
        if point not in survey.span:
            continue
        checker = Checker(survey.drafts[point], like=base)
        ops = tuple(node.label for node in checker.draft.graph.nodes)
        # A branch may show only on some inputs, so each new one gets the probes.
        is_new = ops not in seen and _cost(checker.draft) < _BUDGET / 10
        seen.add(ops)
        for trial in _trials(checker, survey, point, is_thorough=is_new):
            outcome = checker.judge(function, replace(trial, is_strict=True), tolerance)
            problem = outcome.comparison.problem
            if outcome.strain > 1 and (problem or not checker.is_chaotic(trial, outcome)):
                if problem and survey.start_above(point):
                    break
                raise SizeDependent(f"{survey.difference(point)}, and {problem or 'the results differ'}")


def _cost(draft: Draft) -> int:
    return sum(map(multiplications, draft.graph.nodes))


def _trials(checker: Checker, survey: Survey, point: Point, is_thorough: bool = False) -> list[Trial]:
    """An index in the example may be past the end of a shorter array, but zero is not."""
    probes = Probes(checker.draft, is_costly=True, like=survey.draft)
    name = survey.span.name(point)
    fresh = probes.fresh(name)
    zeroed = [x if mx.issubdtype(x.dtype, mx.inexact) else mx.zeros_like(x) for x in fresh.inputs]
    more = [*probes.ordinary(), *(probes.fresh(name, gain) for gain in _GAINS)] if is_thorough else []
    return checker.valid([fresh, *more]) or checker.valid([Trial(name, zeroed)])


class OtherSizes:
    """The user's examples of other sizes, and a probe at each notable size that can be afforded."""

    def __init__(self, survey: Survey, base: Checker) -> None:
        self._survey, self._base = survey, base
        self._repairs = _REPAIRS
        call = survey.span.call
        self.examples = [
            trial for trial in examples(call) if survey.span.point_of(trial.inputs) != survey.base
        ]
        self._run: set[Point] = set()

    def _points(self) -> Iterator[Point]:
        survey = self._survey
        corners = survey.span.corners
        costs = {p: _cost(survey.at(p)) for p in {*survey.notable, *corners} if p in survey.span}
        budget = max(_BUDGET, costs[corners[-1]])
        for point in sorted(costs, key=lambda point: (costs[point], point)):
            budget -= 0 if point in corners else costs[point]
            if point in corners or (budget >= 0 and point != survey.base):
                yield point

    def _checks(self, are_probed: bool) -> Iterator[tuple[Checker, Trial]]:
        span = self._survey.span
        for trial in self.examples:
            checker = self._checker(span.point_of(trial.inputs))
            yield from ((checker, trial) for trial in checker.valid([trial]))
        for point in self._points() if are_probed else ():
            checker = self._checker(point)
            yield from ((checker, trial) for trial in _trials(checker, self._survey, point))

    def _checker(self, point: Point) -> Checker:
        return Checker(self._survey.at(point), self._base.metric, like=self._base)

    def judge(self, function: Function, tolerance: float) -> tuple[list[Outcome], Checker | None]:
        """The outcomes up to the first failure, and the checker of the size at which that was."""
        outcomes, self._run = [], {self._survey.base}
        for checker, trial in self._checks(are_probed=not function.is_lossy):
            outcome = checker.judge(function, trial, tolerance)
            is_excusable = outcome.strain > 1 and trial.is_probe and not outcome.comparison.problem
            if is_excusable and checker.is_chaotic(trial, outcome):
                self._base.skipped[trial.name] = "float32 rounding alone changes its result"
                continue
            outcomes.append(outcome)
            self._run.add(self._survey.span.point_of(trial.inputs))
            if outcome.strain > 1:
                return outcomes, checker
        return outcomes, None

    def repaired(
        self, precisions: Precisions, failed: Checker, tuned: Callable[[Checker], Precisions]
    ) -> Precisions:
        """The base's precisions, made safe for a size at which they failed."""
        draft = self._survey.draft
        self._repairs -= 1
        if self._repairs < 0 or not (pairs := counterparts(failed.draft, draft)):
            return Precisions()
        own = carried(tuned(Checker(failed.draft, failed.metric)), pairs)
        spoilt = draft.float16 - own.float16
        float16 = draft.without({node for node in draft.flow.graph.nodes if node.output in spoilt})
        return Precisions(float16 & precisions.float16, merged([precisions.ranges, own.ranges]))

    def noted_in(self, report: Report) -> Report:
        survey = self._survey

        def listed(points: Sequence[Point] | set[Point]) -> list[Point]:
            return sorted(point for point in points if point in survey.span)

        names = [extent.name for extent in survey.span.extents]
        tried = SizesTried(names, listed(survey.members), listed(self._run), listed(survey.others))
        return replace(report, sizes=[tried], notes=[*report.notes, *survey.span.notes])
