"""Runs a function's ops in order, holding each result to its declared shape and type."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from os import PathLike
from typing import Any

import numpy as np

from mlxbridge.coreml.reader import Block, MilOp, MilValue, Package, read_package
from mlxbridge.coreml.simulator.half import rounded, widened
from mlxbridge.coreml.simulator.table import OPS, Array
from mlxbridge.coreml.stored import DTYPES_BY_NAME
from mlxbridge.errors import PackageError

Observer = Callable[[MilOp, str, Array], None]
Values = MutableMapping[MilValue, Array]

_NEWEST_OPSET, _NEWEST_SPECIFICATION = 9, 10  # iOS 26
_CONTROL = {"cond", "while_loop", "read_state", "write_state"}
_TUPLES = {"values", "ref_tensors", "begins", "ends", "end_masks", "loop_vars"}


class Simulator:
    """One function of a saved package. A state, if it has one, starts at zero and lasts between calls."""

    backend = "simulator"

    def __init__(self, package: str | PathLike[str] | Package, function: str | None = None) -> None:
        self.package = package if isinstance(package, Package) else read_package(package)
        self.function = self.package.function(function)
        self.function.require_arrays()
        self.inputs, self.outputs = self.function.inputs, self.function.outputs
        if self.function.opset > _NEWEST_OPSET or self.package.specification_version > _NEWEST_SPECIFICATION:
            raise PackageError(f"{self.package.path} is for a newer Core ML than the simulator knows")
        ops = list(self.function.block.walk())
        if unknown := sorted({op.type for op in ops} - OPS.keys() - _CONTROL):
            raise PackageError(
                f"the simulator cannot run these ops of {self.package.path}: {', '.join(unknown)}"
            )
        # Weights are decompressed where they are used, so that only one is whole at a time.
        self._compressed = {value: op for op in ops for value in op.outputs if value.is_constant}
        self._last_uses = _last_uses(self.function.block)
        self._states = {
            state: _as_declared(np.zeros([size or 0 for size in state.shape or ()]), state)
            for state in self.function.states
        }

    def predict(self, inputs: Mapping[str, Any], observe: Observer | None = None) -> dict[str, Any]:
        """Run on arrays given by name.

        `observe(op, name, value)` sees each result as it is computed, a float16 one held as float32. Images
        are Pillow's, or arrays of [1, height, width, channels]. A classifier gives its label and a dict.
        """
        arrays, block = self.function.checked(inputs), self.function.block
        for image in (feature for feature in self.inputs if feature.colours):
            arrays[image.name] = np.moveaxis(arrays[image.name], -1, 1)[:, _order(image.colours)]
        with np.errstate(all="ignore"):
            values = {v: _as_declared(arrays[v.name], v) for v in block.inputs if not v.is_state}
            computed = dict(
                zip((v.name for v in block.outputs), self._run(block, values, observe), strict=True)
            )
        results: dict[str, Any] = {}
        if classifier := self.function.classifier:
            labels, chances = (
                self.outputs[0].labels,
                computed[classifier.input("probabilities").name].reshape(-1),
            )
            results[classifier.outputs[0].name] = labels[chances.argmax()]
            results[classifier.outputs[1].name] = dict(zip(labels, chances.tolist(), strict=True))
        for feature in (feature for feature in self.outputs if not feature.labels):
            y = computed[feature.name]
            y = np.moveaxis(y[:, _order(feature.colours)], 1, -1) if feature.colours else y
            y = np.rint(y.clip(0, 255)) if feature.colours not in (None, "GRAYSCALE_FLOAT16") else y
            results[feature.name] = y.astype(feature.dtype, order="C")
        return results

    def _run(self, block: Block, values: Values, observe: Observer | None) -> list[Array]:
        for op in block.ops:
            if op.type.startswith("constexpr_"):
                continue
            for value, result in zip(op.outputs, self._results(op, values), strict=True):
                values[value] = result
                if observe:
                    observe(op, value.name, result)
            for value in self._last_uses.get(op, ()):
                del values[value]
        return [self._fetch(value, values) for value in block.outputs]

    def _fetch(self, value: MilValue, values: Values, narrow: bool = False) -> Any:
        if value.stored is not None:
            array = value.stored.array()
            return array.item() if value.dtype == "string" else array if narrow else widened(array)
        if value in self._compressed:
            op = self._compressed[value]
            return self._results(op, values)[op.outputs.index(value)]
        return values[value]

    def _results(self, op: MilOp, values: Values) -> list[Array]:
        if op.type in _CONTROL:
            return self._control(op, values)
        entry = OPS[op.type]
        arguments: dict[str, Any] = {"opset": self.function.opset} if _takes_opset(op.type) else {}
        try:
            for parameter, operands in op.inputs.items():
                arrays = [self._fetch(operand, values, parameter in entry.narrow) for operand in operands]
                arguments[parameter] = arrays if parameter in _TUPLES else arrays[0]
            results = entry.run(**arguments)
            for operand in op.operands():
                if operand.stored:
                    operand.stored.release()
            pairs = zip(results if isinstance(results, tuple) else (results,), op.outputs, strict=True)
            return [_as_declared(np.asarray(result), value, entry.exact) for result, value in pairs]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise PackageError(f"{op.type} {op.name!r} failed in the simulator: {error}") from error

    def _control(self, op: MilOp, values: Values) -> list[Array]:
        def call(block: Block, arguments: list[Array]) -> list[Array]:
            return self._run(block, ChainMap(dict(zip(block.inputs, arguments, strict=True)), values), None)

        if op.type == "read_state":
            return [self._states[op.input("input")]]
        if op.type == "write_state":
            self._states[op.input("input")] = self._fetch(op.input("data"), values).copy()
            return []
        if op.type == "cond":
            return call(op.blocks[0 if self._fetch(op.input("pred"), values).item() else 1], [])
        carried = [self._fetch(value, values) for value in op.inputs["loop_vars"]]
        while call(op.blocks[0], carried)[0].item():
            carried = call(op.blocks[1], carried)
        return carried


def _order(colours: str | None) -> slice:
    """From RGB to a package's own order of colours, and back."""
    return slice(None, None, -1 if colours == "BGR" else 1)


@cache
def _takes_opset(op_type: str) -> bool:
    return "opset" in inspect.signature(OPS[op_type].run).parameters


def _as_declared(array: Array, value: MilValue, exact: bool = False) -> Array:
    if not value.can_have(array.shape):
        raise ValueError(f"its result has shape {array.shape}, but the package declares {value.shape}")
    if not array.size and value.shape and 0 not in value.shape:
        raise ValueError(f"its result has shape {array.shape}, and Core ML has no empty tensors")
    if value.dtype != "fp16":
        return array.astype(DTYPES_BY_NAME[value.dtype].numpy, copy=False)
    return widened(array) if exact or array.dtype == np.float16 else rounded(array)


def _last_uses(block: Block) -> dict[MilOp, list[MilValue]]:
    """For each op, the results that nothing after it needs."""
    last: dict[MilValue, MilOp] = {}
    for op in block.ops:
        used = list(op.operands())
        for inner in op.blocks:
            used += [*inner.outputs, *(value for nested in inner.walk() for value in nested.operands())]
            used += [out for nested in inner.walk() for deeper in nested.blocks for out in deeper.outputs]
        last.update((value, op) for value in used if value in last)
        last.update((value, op) for value in op.outputs if not value.is_constant)
    for value in block.outputs:
        last.pop(value, None)
    finished: dict[MilOp, list[MilValue]] = {}
    for value, op in last.items():
        finished.setdefault(op, []).append(value)
    return finished
