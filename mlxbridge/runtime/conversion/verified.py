"""Writes a program, runs it, and rewrites it until it is right; then measures what compression loses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from mlxbridge.errors import ConversionError
from mlxbridge.precision import Precisions
from mlxbridge.runtime.conversion.build import Settings, build
from mlxbridge.runtime.conversion.compression import is_lossy, with_palettes
from mlxbridge.runtime.conversion.flexible import OtherSizes
from mlxbridge.runtime.conversion.tuning import Tuner
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.options import LOSS_MARGIN, TOLERANCES, Metric, Progress
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.report import Loss, Report, joint_runner
from mlxbridge.runtime.verification.checker import Checker, Outcome
from mlxbridge.runtime.verification.divergence import first_divergence

# Compression loses accuracy on request, so by default only a result that is lost altogether is refused.
LOSSY_TOLERANCE = 0.5
# A float16 model need be no more accurate than it is in MLX, unless it is this far off there.
_ROUGHEST = 0.1


def verified(
    drafts: Mapping[str, Draft],
    settings: Settings,
    tolerance: float | None,
    metric: Metric | None,
    progress: Progress,
) -> Program:
    """`tolerance` is the user's own, if there is one."""
    progress("Running it in MLX")
    checkers = {name: Checker(draft, metric) for name, draft in drafts.items()}
    strict, notes = TOLERANCES[settings.precision], []
    if tolerance is None and not metric and settings.precision == "float16":
        own = max(c.reference[trial].rounding for c in checkers.values() for trial in c.examples)
        if strict < own < _ROUGHEST:
            strict, settings = own, replace(settings, tolerance=max(own, settings.tolerance))
            notes.append("The tolerance is how far MLX's own float16 results are from those in float32.")
    exact = settings
    if is_lossy(settings.compression):
        # The loose tolerance of compression must not hide what float16 does.
        strict = strict if tolerance is None else tolerance if metric else min(strict, tolerance)
        exact, notes = replace(settings, compression=None, tolerance=strict), []
    tuners = {name: Tuner(checker, exact) for name, checker in checkers.items()}
    sizes = {name: OtherSizes(survey, tuners[name].checker) for name, survey in settings.surveys.items()}
    program, outcomes = _tuned(tuners, sizes, exact, progress)
    reports = _reports(program, tuners, outcomes, exact.tolerance)
    if exact is not settings:
        settings = with_palettes(drafts, settings, progress)
        progress("Compressing")
        compressed = build(drafts, {name: tuner.precisions for name, tuner in tuners.items()}, settings)
        is_exact = not any(weights.error for weights in compressed.weights)
        for name, tuner in tuners.items():
            compressed[name].limits = program[name].limits
            if is_exact:
                compressed[name].tolerance = exact.tolerance
                outcomes[name] = [
                    tuner.checker.judge(compressed[name], t, exact.tolerance) for t in tuner.trials
                ] + (sizes[name].judge(compressed[name], exact.tolerance)[0] if name in sizes else [])
            else:
                outcomes[name] = _with_loss(compressed[name], tuner, sizes.get(name), settings)
        program = compressed
        reports = _reports(
            program, tuners, outcomes, exact.tolerance if metric or is_exact else settings.tolerance
        )
    for name, function in program.functions.items():
        if metric or function.is_lossy:
            # What a later verification, which has no metric, is to hold the function to.
            measured = LOSS_MARGIN * max((outcome.distance for outcome in outcomes[name]), default=0)
            ceiling = measured if metric else settings.tolerance
            function.tolerance = max(TOLERANCES[settings.precision], min(measured, ceiling))
    reports |= {name: others.noted_in(reports[name]) for name, others in sizes.items()}
    report = _merged(reports)
    return replace(program, report=replace(report, notes=[*notes, *report.notes]))


def _tuned(
    tuners: Mapping[str, Tuner], sizes: Mapping[str, OtherSizes], settings: Settings, progress: Progress
) -> tuple[Program, dict[str, list[Outcome]]]:
    drafts = {name: tuner.checker.draft for name, tuner in tuners.items()}
    while True:
        progress("Writing")
        program = build(drafts, {name: tuner.precisions for name, tuner in tuners.items()}, settings)
        progress("Verifying")
        findings = {
            name: tuner.examine(program[name], tuner.precisions.float16) for name, tuner in tuners.items()
        }
        # A list, so that every function gets its turn before the next writing.
        if any([tuner.improve(findings[name], progress) for name, tuner in tuners.items()]):
            continue
        outcomes = {name: list(found.outcomes.values()) for name, found in findings.items()}
        is_settled = True
        for name, others in sizes.items():
            progress("Verifying other sizes")
            more, failed = others.judge(program[name], settings.tolerance)
            outcomes[name] += more
            if failed and (precisions := tuners[name].precisions).float16:
                tuned = partial(_precisions_for, settings, progress)
                tuners[name].precisions, is_settled = others.repaired(precisions, failed, tuned), False
        if is_settled:
            break
    for name, tuner in tuners.items():
        program[name].limits = tuner.limits(findings[name], sizes[name].examples if name in sizes else ())
    return program, outcomes


def _precisions_for(settings: Settings, progress: Progress, checker: Checker) -> Precisions:
    """Those of a program for one fixed size."""
    tuner = Tuner(checker, settings)
    _tuned({"main": tuner}, {}, replace(settings, surveys={}), progress)
    return tuner.precisions


def _with_loss(
    function: Function, tuner: Tuner, others: OtherSizes | None, settings: Settings
) -> list[Outcome]:
    """Made-up inputs say little about a model's quality, so the loss is that on the examples."""
    function.is_lossy = True
    trials = [trial for trial in tuner.trials if not trial.is_probe]
    outcomes = [tuner.checker.judge(function, trial, settings.tolerance) for trial in trials]
    outcomes += others.judge(function, settings.tolerance)[0] if others else []
    function.loss = max((outcome.distance for outcome in outcomes), default=None)
    return outcomes


def _reports(
    program: Program, tuners: Mapping[str, Tuner], outcomes: Mapping[str, Sequence[Outcome]], tolerance: float
) -> dict[str, Report]:
    """Raises if a function disagrees with MLX."""
    reports = {}
    for name, tuner in tuners.items():
        report = tuner.checker.report(program[name], outcomes[name], tolerance)
        report = reports[name] = replace(report, choices=[*report.choices, *tuner.sharp_choices])
        if report.ok or report.worst is None:
            continue
        trial = next((trial for trial in tuner.trials if trial.name == report.worst.name), None)
        if trial and not (report.problem or trial.later or report.has_metric):
            found = first_divergence(tuner.checker.draft, program[name], trial.inputs, report.tolerance)
            report = replace(report, first_divergence=found)
        subject = f" of {name}" if len(tuners) > 1 else ""
        where = (
            "" if report.worst is None or report.worst.name == "the example" else f" on {report.worst.name}"
        )
        raise ConversionError(f"Conversion{subject} failed{where}. {report.verdict}")
    return reports


def _merged(reports: Mapping[str, Report]) -> Report:
    """The shares are those of the function that has least in float16."""
    if len(reports) == 1:
        return next(iter(reports.values()))
    pairs = reports.items()
    losses = [report.loss for report in reports.values() if report.loss]
    loss = Loss(
        max((loss.error or 0 for loss in losses), default=0),
        sum(loss.changed for loss in losses),
        sum(loss.rows for loss in losses),
    )
    return replace(
        min(reports.values(), key=lambda report: 2 if report.float16_share is None else report.float16_share),
        comparisons=[
            replace(
                c, name=f"{name}: {c.name}", errors={f"{name}.{output}": e for output, e in c.errors.items()}
            )
            for name, report in pairs
            for c in report.comparisons
        ],
        tolerance=max(report.tolerance for report in reports.values()),
        runner=joint_runner(report.runner for report in reports.values()),
        size=max(report.size for report in reports.values()),
        kept_float32=[f"{name}: {op}" for name, report in pairs for op in report.kept_float32],
        skipped={f"{name}: {trial}": why for name, report in pairs for trial, why in report.skipped.items()},
        crossings=max(report.crossings for report in reports.values()),
        choices=[choice for report in reports.values() for choice in report.choices],
        limits={f"{name}'s {x}": limits for name, report in pairs for x, limits in report.limits.items()},
        loss=loss if losses else None,
        ranges={f"{name}'s {x}": extent for name, report in pairs for x, extent in report.ranges.items()},
        sizes=[
            replace(tried, names=[f"{name}'s {x}" for x in tried.names])
            for name, report in pairs
            for tried in report.sizes
        ],
        notes=list(dict.fromkeys(note for report in reports.values() for note in report.notes)),
    )
