"""Core ML behind the interface that conversion knows."""

import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from mlxbridge.coreml import neural_engine
from mlxbridge.coreml.origins import origin_of
from mlxbridge.coreml.reader import MilOp, read_package
from mlxbridge.coreml.runner import CoreMLModel, SimulatorWarning, as_arrays, open_model, probe
from mlxbridge.coreml.simulator import Simulator
from mlxbridge.coreml.writer.package import PROGRAM_PATH, WEIGHTS_PATH, relabel_package, write_package
from mlxbridge.formats import (
    Arrays,
    Compression,
    Entry,
    Interface,
    Model,
    Opening,
    Watch,
    WeightReport,
    Workload,
)
from mlxbridge.lowering import Vocabulary


class CoreML:
    name = "coreml"
    suffix = ".mlpackage"
    vocabulary = Vocabulary("Core ML")
    is_readable = True
    weight_files = (WEIGHTS_PATH,)
    program_files = (PROGRAM_PATH,)
    files = ("Manifest.json", PROGRAM_PATH, WEIGHTS_PATH)

    def is_native(self) -> bool:
        return _is_ready()

    def require(self, compression: Compression | None) -> None:
        """Every compression can be written anywhere."""

    def write(
        self, path: Path, functions: Mapping[str, Entry], compression: Compression | None
    ) -> WeightReport:
        return write_package(path, functions, compression)

    def relabel(self, path: Path, default_function: str, metadata: Mapping[str, str]) -> None:
        relabel_package(path, default_function, metadata)

    def metadata(self, path: Path) -> dict[str, str]:
        return read_package(path).metadata

    def interfaces(self, path: Path) -> dict[str, Interface]:
        package = read_package(path)
        found = {}
        for name in dict.fromkeys([package.default_function, *package.function_names]):
            function = package.function(name)
            function.require_arrays()
            found[name] = Interface(function.inputs, function.outputs, [op.type for op in function.ops])
        return found

    def open(self, path: Path, function: str, opening: Opening) -> Model:
        return _OpenFunction(open_model(path, function, opening))


@cache
def _is_ready() -> bool:
    return probe()["Core ML"][0] == "ready"


class _OpenFunction:
    def __init__(self, model: CoreMLModel | Simulator) -> None:
        self._model = model
        self.inputs = model.inputs
        self.outputs = model.outputs
        self.has_state = bool(model.function.states)

    @property
    def runner(self) -> str:
        return self._model.backend

    @property
    def compute_units(self) -> str | None:
        return self._model.compute_units if isinstance(self._model, CoreMLModel) else None

    def predict(self, inputs: Arrays) -> Arrays:
        if isinstance(self._model, Simulator):
            warnings.warn("There is no Core ML here, so programs run in the simulator", SimulatorWarning, 1)
        return as_arrays(self._model.predict(inputs), self.outputs)

    def examine(self, inputs: Arrays, watch: Watch | None) -> tuple[Arrays, str | None]:
        overflows = []

        def observe(op: MilOp, name: str, result: np.ndarray) -> None:
            if overflow := neural_engine.overflow(op, result):
                overflows.append(overflow)
            if watch and (origin := origin_of(name)):
                watch(origin, result)

        return as_arrays(self._model.predict(inputs, observe), self.outputs), next(iter(overflows), None)

    def workload(self) -> Workload:
        return neural_engine.workload(self._model.function)
