"""Runs a saved .aimodel in Apple's runtime: the system's on macOS 27, and coreai-core's own elsewhere."""

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mlxbridge.coreai import library
from mlxbridge.coreai.asset import Asset
from mlxbridge.errors import PackageError
from mlxbridge.formats import Arrays, ComputeUnits, Feature
from mlxbridge.lowering.expr import INT32

_STDERR = 2
_ANNOUNCEMENT = re.compile(rb"ODIE \[default\]: Loading function '\w+'\n")
_INDEX_ERROR = re.compile(r"Index (-?\d+) is out of range \[-(\d+),")


def is_native() -> bool:
    return bool(library.runtime().SpecializationOptions.is_supported())


class _Loaded(dict[str, Any]):
    """An asset's functions, by name."""


# The runtime compiles a whole asset at once, so its functions share one loading, and one copy of the weights.
_loaded: weakref.WeakValueDictionary[tuple[bytes, str], _Loaded] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def _functions(asset: Asset, compute_units: ComputeUnits) -> _Loaded:
    async def load() -> _Loaded:
        async with asset.loaded.executable(_specialization(compute_units)) as model:
            with _without_announcements():
                return _Loaded({name: model.load_function(name) for name in model.function_names})

    key = asset.checked_digest(), compute_units
    with _loading:
        if (functions := _loaded.get(key)) is None:
            try:
                functions = _loaded[key] = library.awaited(load())
            except (RuntimeError, ValueError) as error:
                raise PackageError(f"Core AI could not load {asset.path}: {error}") from error
        return functions


def _specialization(compute_units: ComputeUnits) -> Any:
    """Core AI can be kept to the CPU. Other hardware can only be preferred."""
    if not is_native() or compute_units in ("auto", "all"):
        return None
    options, kinds = library.runtime().SpecializationOptions, library.runtime().ComputeUnitKind
    if compute_units == "cpu_only":
        return options.cpu_only()
    preferred = kinds.neural_engine() if compute_units == "cpu_and_ne" else kinds.gpu()
    return options.from_preferred_compute_unit_kind(preferred)


@contextmanager
def _without_announcements() -> Iterator[None]:
    """The runtime prints a line for each function that it loads, and has no setting for that."""
    with tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(_ANNOUNCEMENT.sub(b"", held.read()))


class RunningFunction:
    """One function of an asset, in the runtime. Any number of threads may call it."""

    def __init__(self, asset: Asset, name: str, compute_units: ComputeUnits) -> None:
        self._path = asset.path
        self._functions = _functions(asset, compute_units)
        if name not in self._functions:
            raise PackageError(f"{asset.path} has no function {name!r}, only {', '.join(self._functions)}")
        self._function = self._functions[name]
        described = self._function.desc
        if described.state_names:
            raise PackageError(f"{asset.path} keeps a Core AI state, which mlxbridge does not run")
        self.inputs = [_feature(x, described.input_descriptor(x)) for x in described.input_names]
        self.outputs = [_feature(y, described.output_descriptor(y)) for y in described.output_names]

    def __call__(self, inputs: Arrays) -> dict[str, np.ndarray]:
        wrapped = library.runtime().NDArray
        arrays = {feature.name: wrapped(_fed(feature, inputs[feature.name])) for feature in self.inputs}
        try:
            results = library.awaited(self._function(arrays))
        except RuntimeError as error:
            raise PackageError(f"Core AI could not run {self._path}: {_cause(str(error))}") from error
        # A result may be a view of an input, or of a buffer that the next call fills.
        return {feature.name: results[feature.name].numpy().copy() for feature in self.outputs}


def _cause(report: str) -> str:
    if found := _INDEX_ERROR.search(report):
        index = "a negative index" if int(found[1]) == INT32[1] else f"index {found[1]}"
        return f"{index} is out of bounds for an axis of size {found[2]}"
    return report


def _feature(name: str, descriptor: Any) -> Feature:
    shape = tuple(None if size in (None, -1) else size for size in descriptor.shape)
    return Feature(name, shape, np.dtype(descriptor.dtype))


def _fed(feature: Feature, array: np.ndarray) -> np.ndarray:
    if not array.size:
        # The runtime would read past its end.
        raise ValueError(f"input {feature.name!r} is empty, and Core AI has no empty tensors")
    with np.errstate(over="ignore"):
        return np.asarray(feature.fitted(array), feature.dtype, order="C")
