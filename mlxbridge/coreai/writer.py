"""Writes lowered functions as an .aimodel."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from mlxbridge.coreai.constants import Constants
from mlxbridge.coreai.library import require_text
from mlxbridge.coreai.ops import OPS, Value, ai, type_of
from mlxbridge.coreai.workload import elements
from mlxbridge.errors import ConversionError
from mlxbridge.formats import Compression, Entry, WeightReport
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var


def write_asset(
    path: Path,
    functions: Mapping[str, Entry],
    compression: Compression | None,
    ops: Mapping[str, Callable[..., Value]] = OPS,
) -> WeightReport:
    require_text(str(path), "a path")
    constants = Constants([entry.lowered for entry in functions.values()], compression)
    try:
        with ai.Module.create() as module:
            for name, entry in functions.items():
                ai.graph(_annotated(entry, _Body(entry, constants, ops).write), provided_name=name)
        ai.AIProgram(module).save_asset(path)
    except RuntimeError as error:
        raise ConversionError(f"Core AI's compiler failed: {error.__cause__ or error}") from error
    return constants.report()


def _annotated(entry: Entry, write: Callable[..., list[Value]]) -> Any:
    """A function as `graph` wants it, with the features' names and types in its signature."""
    names = _distinct_identifiers([*entry.input_names, *entry.output_names])
    count = len(entry.input_names)
    inputs = dict(zip(names[:count], entry.lowered.inputs, strict=True))
    outputs = dict(zip(names[count:], entry.lowered.outputs, strict=True))
    function: Any = lambda *values: write(values)  # noqa: E731
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in inputs]
    )
    annotated: Any = Annotated
    results = tuple(annotated[ai.Value, type_of(y.shape, y.dtype, name)] for name, y in outputs.items())
    function.__annotations__ = {
        name: annotated[ai.Value, type_of(x.shape, x.dtype)] for name, x in inputs.items()
    }
    function.__annotations__["return"] = GenericAlias(tuple, results)
    return function


def _distinct_identifiers(wanted: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for name in wanted:
        name = re.sub(r"^(?=\d|$)", "x", re.sub(r"\W", "_", name, flags=re.ASCII))
        while name in names or keyword.iskeyword(name):
            name += "_"
        names[name] = None
    return list(names)


class _Body:
    """The ops of one function."""

    def __init__(self, entry: Entry, constants: Constants, ops: Mapping[str, Callable[..., Value]]) -> None:
        self._lowered = entry.lowered
        self._constants = constants
        self._ops = ops
        self._values: dict[Var, Value] = {}

    def write(self, inputs: Sequence[Value]) -> list[Value]:
        self._values.update(zip(self._lowered.inputs, inputs, strict=True))
        for x in expr.reached(self._lowered.outputs):
            if x.op not in ("const", "input"):
                self._values[x] = self._result(x)
        return list(map(self._operand, self._lowered.outputs))

    def _result(self, x: Var) -> Value:
        if x.op not in self._ops:
            raise ConversionError(f"Core AI has no op for the tensor op {x.op!r}")
        if elements(x.shape) > expr.INT32[1]:
            # The runtime crashes where it cannot allocate one.
            raise ConversionError(f"a tensor of shape {x.shape} has over 2³¹ elements, too many for Core AI")
        arguments = dict(x.params)
        inputs = dict(x.inputs)
        if x.op == "linear":
            _, weight, bias = x.operands()
            if bias.is_all(0):
                del inputs["bias"]
            if self._constants.is_transposed(weight):
                del inputs["weight"]
                arguments.update(weight=self._constants.transposed(weight), is_transposed=True)
        if x.op == "conv_transpose":
            _, weight = x.operands()
            self._values[weight] = self._constants.value(weight, channel_axis=1)
        for name, given in inputs.items():
            arguments[name] = (
                [*map(self._operand, given)] if isinstance(given, tuple) else self._operand(given)
            )
        # Where sizes vary, bounds are only those of one size.
        y = self._ops[x.op](replace(x, bounds=expr.INT32) if self._lowered.ranges else x, **arguments)
        # After a setting that is a tensor, Core AI has to be told which sizes are still fixed.
        declared = type_of(x.shape, x.dtype)
        return y if y.type == declared else ai.cast(y, declared)

    def _operand(self, x: Var) -> Value:
        if x not in self._values:
            self._values[x] = self._constants.value(x)
        return self._values[x]
