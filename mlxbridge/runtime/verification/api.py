"""`verify`: one comparison of a program with its function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.formats import DEFAULT
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.report import Report
from mlxbridge.runtime.signature import Call, Example
from mlxbridge.runtime.trees import Spec
from mlxbridge.runtime.verification.checker import Checker
from mlxbridge.runtime.verification.divergence import first_divergence
from mlxbridge.runtime.wrappers import Image


def verify(program: Program | Function, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run a program and its function on the same arguments, and compare their results.

    Args:
        program: From `convert` or `load`, or one of its functions.
        fn: The MLX function or module that it stands for.
        *args, **kwargs: The arguments for both.

    Returns:
        A report, which is true if the results are within the program's tolerance. A program with compressed
        weights is held to the loss that was measured when it was converted.

    Example:
        >>> import mlx.core as mx, mlxbridge
        >>> program = mlxbridge.convert(mx.sin, mx.zeros(4))
        >>> bool(mlxbridge.verify(program, mx.sin, mx.ones(4)))
        True
        >>> bool(mlxbridge.verify(program, mx.cos, mx.ones(4)))
        False
    """
    if not isinstance(program, Program | Function):
        raise TypeError(f"verify takes a program and then its function, not a {type(program).__name__} first")
    program = program if isinstance(program, Program) else Program({"main": program})
    function, inputs = program.select(args, kwargs)
    function.check_bounds(inputs)
    format = next((segment.format for segment in function.package_segments), DEFAULT)
    args, kwargs = _with_images(function, args, kwargs)
    call = Call(Example(fn, args, kwargs), like=function.signature)
    checker = Checker(Draft(call, format, is_float16=function.precision == "float16"))
    trials = checker.valid(checker.examples)
    outcomes = [checker.judge(function, trial, function.tolerance) for trial in trials]
    report = checker.report(function, outcomes, function.tolerance)
    if report.ok and (breach := function.breach(inputs)):
        refused = replace(report.comparisons[0], problem=f"a call would be refused: {breach}")
        return replace(report, comparisons=[refused])
    if report.ok or report.problem:
        return report
    return replace(
        report, first_divergence=first_divergence(checker.draft, function, call.inputs, report.tolerance)
    )


def _with_images(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The arguments with each picture as the function gets it."""
    parameters = function.signature.parameters

    def converted(name: str, given: Any) -> Any:
        spec = parameters[name]
        return Image(spec.accept(given)) if isinstance(spec, Spec) and spec.is_image else given

    return list(map(converted, parameters, args)), {name: converted(name, x) for name, x in kwargs.items()}
