"""Settles the precisions of one function by running it: its scales, its repairs and its limits."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace

from mlxbridge.graph import Node, Value
from mlxbridge.precision import Precisions
from mlxbridge.precision.flow import multiplications
from mlxbridge.precision.ranges import Range, from_weights, merged
from mlxbridge.precision.steepness import STEEP_SIZE
from mlxbridge.runtime.conversion.build import Settings, build
from mlxbridge.runtime.conversion.repair import Measurement, culprits
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.limits import Level, Limits
from mlxbridge.runtime.options import TOLERANCES
from mlxbridge.runtime.verification.checker import Checker, Outcome
from mlxbridge.runtime.verification.trials import Ladder, Probes, Trial

# A repair, or a limit, must leave room for inputs that were not tried.
_MARGIN = 0.5
# A deep model's rounding comes from all its layers, and halving it would take most of them to float32.
_COSTLY_MARGIN = 0.8
# It also magnifies rounding on made-up inputs, so there a few tolerances do not show a limit.
_COSTLY_SLACK = 5
# Float32 may take this share of the multiplications, or this many, when no trial has failed.
_CHEAP_SHARE = 0.04
_CHEAP_COUNT = 10_000_000
# How many of the failing trials steer a search.
_WITNESSES = 2
# How often a function that passes, but without the margin, is repaired.
_MARGIN_REPAIRS = 3


@dataclass
class Findings:
    """How one written function did. `reached` has the highest rung that passed, or -1, for each ladder."""

    outcomes: dict[Trial, Outcome] = field(default_factory=dict)
    reached: dict[Ladder, int] = field(default_factory=dict)

    @property
    def worst_first(self) -> list[Trial]:
        return sorted(self.outcomes, key=lambda trial: -self.outcomes[trial].strain)

    @property
    def failing(self) -> list[Trial]:
        return [trial for trial in self.worst_first if self.outcomes[trial].strain > 1]

    @property
    def shortfall(self) -> int:
        """The rungs that louder or offset inputs did not reach, apart from the far ones."""
        tops = {ladder: len(ladder.rungs) - 1 - (ladder.kind == "louder") for ladder in self.reached}
        return sum(
            max(0, tops[ladder] - rung) for ladder, rung in self.reached.items() if ladder.kind != "quieter"
        )


class Tuner:
    def __init__(self, checker: Checker, settings: Settings) -> None:
        self.checker = checker
        self._draft = checker.draft
        self._settings = replace(settings, opening=replace(settings.opening, is_trial=True), surveys={})
        probes = Probes(self._draft, checker.reference.is_costly)
        has_trunk = bool(self._draft.float16)
        self.trials = checker.valid(checker.examples)
        self._ladders: list[Ladder] = []
        self._margin_repairs = _MARGIN_REPAIRS
        if self.trials:
            self.trials += checker.valid([*(probes.ordinary() if has_trunk else ()), *probes.over_steps()])
            self._ladders = probes.ladders() if has_trunk else []
        self.precisions = Precisions(self._draft.float16, self._ranges() if has_trunk else {})
        self._steep_sizes: dict[Node, float] = {}
        for trial in self.trials if has_trunk else ():
            for node, size in checker.reference[trial].steep_sizes.items():
                self._steep_sizes[node] = max(size, self._steep_sizes.get(node, 0))
        self._steep = [node for node, size in self._steep_sizes.items() if size > STEEP_SIZE]
        if self._steep:
            self.precisions = replace(self.precisions, float16=self._draft.without(self._feeding_steep()))

    def _feeding_steep(self) -> set[Node]:
        """The nodes whose rounding a steep function would magnify.

        A deep model is trained to bear some error in a layer's input, so there it is the last layers alone.
        """
        flow = self._draft.flow
        if self._is_strict:
            return flow.before(self._steep)
        near = flow.before(self._steep, lambda node: not flow.is_layer(node)).union(self._steep)
        near.update([maker for node in near for maker in flow.makers(node)])
        return near if self._is_cheap(near) else set()

    def _is_cheap(self, nodes: Set[Node]) -> bool:
        total = sum(map(multiplications, self._draft.flow.graph.nodes))
        return sum(map(multiplications, nodes)) <= max(_CHEAP_COUNT, _CHEAP_SHARE * total)

    @property
    def sharp_choices(self) -> list[str]:
        """The steep functions that float16 still leads to. Each all but picks one of its operands or ends."""
        rounded = self._draft.flow.after(self.precisions.float16) if self._steep else ()
        return [
            f"{node} on values of about {self._steep_sizes[node]:,.0f}"
            for node in self._steep
            if node.inputs[0] in rounded
        ]

    @property
    def _margin(self) -> float:
        """The share of the tolerance to aim for. Outputs in half precision use some of it by themselves."""
        rounding = self.checker.allowed(0) / (self.checker.allowed(self._settings.tolerance) or 1)
        return min(1, rounding + (_COSTLY_MARGIN if self.checker.reference.is_costly else _MARGIN))

    @property
    def _is_strict(self) -> bool:
        """Whether made-up inputs are held to the tolerance."""
        return not (self.checker.reference.is_costly or self.checker.metric)

    def _ranges(self) -> dict[Value, Range]:
        """What the runs showed, with the reach that the weights allow."""
        reference = self.checker.reference
        rungs = [ladder.rungs[i] for ladder in self._ladders for i in ladder.stops if not ladder.is_far(i)]
        seen = merged(reference[trial].ranges for trial in self.trials)
        extreme = merged(reference[trial].ranges for trial in rungs)
        possible = from_weights(self._draft.flow)
        return merged(
            [
                seen,
                # Where every run gave zeros, the weights say how large ordinary values are.
                {y: found for y, found in possible.items() if seen.get(y, Range()).typical == math.inf},
                {value: found.as_extreme for value, found in extreme.items()},
                {value: Range(reach=found.reach) for value, found in possible.items()},
            ]
        )

    def examine(self, function: Function, float16: Set[Value]) -> Findings:
        """Run every trial and, if they all pass, climb the ladders."""
        findings = Findings({trial: self._judged(function, trial) for trial in self.trials})
        if findings.failing or not float16 or not self._ladders:
            return findings
        # An extreme input passes if it is not much worse than ordinary ones are, or need be.
        ordinary = max(outcome.distance for outcome in findings.outcomes.values())
        tolerance = TOLERANCES["float16"] if self.checker.metric else self._settings.tolerance
        bar = max(
            tolerance * (_COSTLY_SLACK if self.checker.reference.is_costly else self._margin), 1.25 * ordinary
        )
        rounded = self._draft.flow.after(float16)
        for ladder in self._ladders:
            findings.reached[ladder] = self._climb(function, ladder, findings, bar, rounded)
        return findings

    def _judged(self, function: Function, trial: Trial) -> Outcome:
        return self.checker.judge(function, trial, self._settings.tolerance)

    def _climb(
        self, function: Function, ladder: Ladder, findings: Findings, bar: float, rounded: Set[Value]
    ) -> int:
        def passes(rung: int) -> bool:
            trial = ladder.rungs[rung]
            if self.checker.reference[trial].why_skipped:
                return True
            sizes = self.checker.reference[trial].steep_sizes.items()
            grown = (
                node for node, size in sizes if size > max(STEEP_SIZE, 4 * self._steep_sizes.get(node, 0))
            )
            if rung and any(node.inputs[0] in rounded for node in grown):
                return False
            outcome = self._judged(function, trial)
            is_fine = outcome.strain <= 1 and (outcome.distance <= bar or not rung)
            if is_fine or not rung:
                findings.outcomes[trial] = outcome
            return is_fine

        # Together, inputs need go no further than each went alone.
        alone = [rung for other, rung in findings.reached.items() if other.kind == ladder.kind]
        top = min(alone) if len(ladder.places) > 1 and alone else len(ladder.rungs)
        passed, failed = -1, None
        for rung in sorted({min(stop, max(top, 0)) for stop in ladder.stops}):
            if not passes(rung):
                failed = rung
                break
            passed = rung
        if failed is None and passed == top:
            return len(ladder.rungs) - 1
        while failed is not None and failed - passed > 1:
            middle = (passed + failed) // 2
            passed, failed = (middle, failed) if passes(middle) else (passed, middle)
        return passed

    def improve(self, findings: Findings, progress: Callable[[str], object]) -> bool:
        """Whether the findings changed `precisions` or the trials, so that the function must be rewritten."""
        if failing := findings.failing:
            return self._repair(failing, findings, progress)
        narrow = [trial for trial in findings.worst_first if findings.outcomes[trial].strain > self._margin]
        if narrow and self._is_strict and self.precisions.float16 and self._margin_repairs:
            self._margin_repairs -= 1
            return self._repair(narrow, findings, progress)
        return bool(findings.shortfall) and self._widen(findings)

    def _repair(self, failing: list[Trial], findings: Findings, progress: Callable[[str], object]) -> bool:
        float16 = self.precisions.float16
        exact = findings.outcomes
        if float16:
            progress("Finding the ops that need float32")
            function = self._written(frozenset())
            exact = {trial: self._judged(function, trial) for trial in failing}
        hopeless = [trial for trial in failing if exact[trial].strain > 1]
        excused = [trial for trial in hopeless if self._is_excused(trial, exact[trial])]
        for trial in excused:
            self.checker.skipped[trial.name] = "float32 rounding alone changes its result"
            self._ladders = [ladder for ladder in self._ladders if trial not in ladder.rungs]
        self.trials = [trial for trial in self.trials if trial not in excused]
        if len(excused) < len(hopeless):
            self.precisions = Precisions()
            return bool(float16 or excused)
        if witnesses := [trial for trial in failing if trial not in excused][:_WITNESSES]:
            excluded = self._culprits(witnesses, findings, max(exact[trial].strain for trial in witnesses))
            self.precisions = replace(self.precisions, float16=self._draft.without(excluded) & float16)
        return True

    def _is_excused(self, trial: Trial, outcome: Outcome) -> bool:
        """A probe on which float32 is no better says nothing. Drift does, unless MLX drifts too."""
        return self.checker.is_chaotic(trial, outcome) if trial.later else trial.is_probe

    def _culprits(self, witnesses: Sequence[Trial], findings: Findings, least_strain: float) -> set[Node]:
        bar = min(1, max(self._margin, 1.5 * least_strain))

        def measure(float16: Set[Value]) -> Measurement:
            function = self._written(float16)
            outcomes = [self._judged(function, trial) for trial in witnesses]
            return Measurement(max(o.distance for o in outcomes), all(o.strain <= bar for o in outcomes))

        worst = findings.outcomes[witnesses[0]]
        if self.checker.metric and not witnesses[0].is_probe:
            goal = _MARGIN * min(worst.distance, 1)
        else:
            goal = max(_MARGIN, least_strain) * self.checker.limit(witnesses[0], self._settings.tolerance)
        return culprits(self._draft, self.precisions.float16, measure, goal)

    def _widen(self, findings: Findings) -> bool:
        """With the first layers in float32, what follows them is often safe from any input."""
        flow, float16 = self._draft.flow, self.precisions.float16
        layers = [node for node in flow.graph.nodes if flow.is_layer(node)]
        later = flow.after(node.output for node in layers)
        first = {node for node in layers if later.isdisjoint(node.inputs) and node.output in float16}
        rest = self._draft.without(first) & float16
        if not first or not self._is_cheap(first) or not any(node.output in rest for node in layers):
            return False
        widened = self.examine(self._written(rest), rest)
        if widened.failing or widened.shortfall > findings.shortfall / 2:
            return False
        self.precisions = replace(self.precisions, float16=rest)
        return True

    def _written(self, float16: Set[Value]) -> Function:
        precisions = replace(self.precisions, float16=float16)
        return build({"main": self._draft}, {"main": precisions}, self._settings)["main"]

    def limits(self, findings: Findings, others: Sequence[Trial] = ()) -> dict[int, Limits]:
        """The highest rungs that passed. They widen to take in every example, and `others`."""
        examples = [*self.checker.examples, *others]
        found: dict[int, Limits] = {}
        for ladder, rung in findings.reached.items():
            for i in ladder.places if rung < len(ladder.rungs) - 1 else ():
                passed = [trial.inputs[i] for trial in (ladder.rungs[max(rung, 0)], *examples)]
                found[i] = _tightened(found.get(i, Limits()), ladder, list(map(Level, passed)))
        return found


def _tightened(limits: Limits, ladder: Ladder, passed: Sequence[Level]) -> Limits:
    if ladder.kind == "louder":
        return replace(limits, loudest=min(max(level.peak for level in passed), limits.loudest or math.inf))
    if ladder.kind == "quieter":
        return replace(
            limits, quietest=max(min(level.peak for level in passed if level.peak), limits.quietest or 0)
        )
    offset = max(level.offset for level in passed)
    if limits.offset is not None and limits.offset < offset:
        return limits
    ratio = max((level.offset / level.spread for level in passed if level.spread), default=math.inf)
    return replace(limits, offset=offset, offset_ratio=ratio) if ratio < math.inf else limits
