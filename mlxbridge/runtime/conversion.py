"""Conversion from end to end: capture, plan, write, verify what was written, and repair it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mlxbridge.coreml import COMPRESSIONS
from mlxbridge.errors import ConversionError
from mlxbridge.graph.float16 import mark_float32
from mlxbridge.runtime import manifest
from mlxbridge.runtime.build import Draft, Settings, build
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.repair import repair
from mlxbridge.runtime.report import TOLERANCES, Report
from mlxbridge.runtime.signature import Call, Example
from mlxbridge.runtime.verification import Checker

Progress = Callable[[str], object]

# Compression loses accuracy on request, so by default only a result that is lost altogether is refused.
_COMPRESSED_TOLERANCE = 0.5
_LOSSY = tuple(name for name in COMPRESSIONS if name != "keep")


def convert(
    fn: Callable[..., Any],
    /,
    *args: Any,
    precision: str = "float16",
    verify: bool = True,
    tolerance: float | None = None,
    compression: str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    **kwargs: Any,
) -> Program:
    """Convert a function or module, for arguments with the shapes and dtypes of `args` and `kwargs`.

    Arrays among the arguments become inputs. Python values, and arrays that `fn` holds, are fixed.

    Args:
        precision: "float16", which the Neural Engine needs, or "float32".
        verify: Run the written package on these arguments. Where float16 is not enough, keep some ops in
            float32; if the results still differ from MLX's, raise `ConversionError`.
        tolerance: The largest error to accept, as a share of an output's peak.
        compression: How to store the weights, if not at `precision`.
        metadata: Strings to store with the program.
        progress: Called with the name of each stage as it starts.
    """
    return convert_functions(
        {"main": Example(fn, args, kwargs)},
        precision=precision,
        verify=verify,
        tolerance=tolerance,
        compression=compression,
        metadata=metadata,
        progress=progress,
    )


def convert_functions(
    examples: Mapping[str, Example],
    *,
    precision: str = "float16",
    verify: bool = True,
    tolerance: float | None = None,
    compression: str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Program:
    """Like `convert`, for several named functions, or sizes of one, which share one copy of their weights."""
    settings = _settings(precision, tolerance, compression, metadata or {})
    if not examples or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in examples):
        raise ValueError(f"functions need names of letters, digits and underscores, not {list(examples)}")
    progress = progress or (lambda stage: None)
    progress("Tracing")
    drafts = {name: Draft(Call(example)) for name, example in examples.items()}
    if precision == "float16":
        for draft in drafts.values():
            mark_float32(draft.graph)
    if not verify:
        progress("Writing")
        return build(drafts, settings)
    checkers = {name: Checker(draft) for name, draft in drafts.items()}
    if compression in _LOSSY:
        # The loose tolerance of compression must not hide what float16 does.
        _verified(checkers, _settings(precision, tolerance, None, {}), progress)
        progress("Compressing")
        return _with_report(build(drafts, settings), checkers)
    return _verified(checkers, settings, progress)


def _verified(checkers: Mapping[str, Checker], settings: Settings, progress: Progress) -> Program:
    """Write the program and check it, keeping ops in float32 where float16 fails."""
    drafts = {name: checker.draft for name, checker in checkers.items()}
    progress("Writing")
    program = build(drafts, settings)
    progress("Verifying")
    reports = _reports(program, checkers)
    failing = [name for name, report in reports.items() if not report.ok and drafts[name].native_nodes]
    if not failing or settings.precision != "float16":
        return _with_report(program, checkers, reports)
    progress("Finding the ops that need float32")
    for name in failing:
        repair(checkers[name], partial(_trial, drafts[name], settings))
    return _with_report(build(drafts, settings), checkers)


def _reports(program: Program, checkers: Mapping[str, Checker]) -> dict[str, Report]:
    return {name: checker.check(program[name]) for name, checker in checkers.items()}


def _with_report(
    program: Program, checkers: Mapping[str, Checker], reports: Mapping[str, Report] | None = None
) -> Program:
    """The program with its report, or an error if it disagrees with MLX."""
    reports = reports or _reports(program, checkers)
    for name, report in reports.items():
        if not report.ok:
            explained = replace(checkers[name].explained(program[name], report), kept_float32=[])
            raise ConversionError(
                f"Conversion{f' of {name}' if len(reports) > 1 else ''} failed. {explained}"
            )
    return replace(program, report=_merged(reports))


def check_precision(precision: str) -> None:
    if not isinstance(precision, str) or precision not in TOLERANCES:
        raise ValueError(f'precision must be "float16" or "float32", not {precision!r}')


def _settings(
    precision: str, tolerance: float | None, compression: str | None, metadata: Mapping[str, str]
) -> Settings:
    check_precision(precision)
    if tolerance is None:
        tolerance = _COMPRESSED_TOLERANCE if compression in _LOSSY else TOLERANCES[precision]
    if not 0 <= tolerance < float("inf"):
        raise ValueError(f"tolerance must be finite and not negative, not {tolerance}")
    if manifest.FORMAT in metadata or not all(isinstance(x, str) for item in metadata.items() for x in item):
        raise ValueError(f"metadata must map strings to strings, and the key {manifest.FORMAT!r} is taken")
    return Settings(precision, tolerance, compression, metadata)


def _trial(draft: Draft, settings: Settings) -> Function:
    function = build({"main": draft}, settings)["main"]
    for segment in function.native_segments:
        segment.is_cached = False
    return function


def _merged(reports: Mapping[str, Report]) -> Report:
    if len(reports) == 1:
        return next(iter(reports.values()))
    return replace(
        max(reports.values(), key=lambda report: report.tolerance),
        errors={
            f"{name}.{output}": e for name, report in reports.items() for output, e in report.errors.items()
        },
        kept_float32=[f"{name}: {op}" for name, report in reports.items() for op in report.kept_float32],
    )
