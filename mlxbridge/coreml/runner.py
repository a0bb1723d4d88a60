"""Runs a saved package: on Core ML where there is one, and in the simulator elsewhere."""

import importlib
import platform
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from mlxbridge.coreml.compiled import cached_model, compile_model
from mlxbridge.coreml.reader import Package, read_package
from mlxbridge.coreml.simulator import Observer, Simulator
from mlxbridge.coreml.stored import PackageError
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.errors import MLXBridgeError

_OPSET_WRITTEN = 8
_FIRST_MACOS = {5: 12, 6: 13, 7: 14, 8: 15, 9: 26}  # by opset
_COMPUTE_UNITS = ("ALL", "CPU_AND_GPU", "CPU_ONLY")
_GROSS_ERROR = 0.1  # of the root mean square; far above what another order of summing explains
_NUDGES = (0.998, 0.999, 0.9995)  # inputs scaled so are all but the same, and round differently
_LINGER_SECONDS = 60


class SimulatorWarning(UserWarning):
    """A package ran in the simulator, not on Core ML."""


def why_absent(opset: int = _OPSET_WRITTEN) -> str | None:
    """Why this machine has no Core ML for programs of `opset`, or None if it has."""
    if platform.system() != "Darwin":
        return "Core ML needs macOS"
    needed, release = _FIRST_MACOS.get(opset, 0), platform.mac_ver()[0]
    if int(release.partition(".")[0]) < needed:
        return f"Core ML needs macOS {needed} for this kind of package, and this is {release}"
    return None


def _framework() -> Any:
    """coremltools, once its bridge to Core ML is known to load. It would only log that failure."""
    try:
        coremltools = import_coremltools()
        importlib.import_module("coremltools.libcoremlpython")
    except ImportError as error:
        raise MLXBridgeError(f"coremltools cannot reach Core ML ({error}): reinstall its wheel") from error
    return coremltools


def probe() -> dict[str, tuple[str, str]]:
    """Whether Core ML and the Neural Engine are "ready", "absent" or "broken", each with a detail."""
    if reason := why_absent():
        return {
            "Core ML": ("absent", f"{reason}; packages run in the simulator"),
            "Neural Engine": ("absent", "it is reached through Core ML"),
        }
    try:
        coremltools = _framework()
        kinds = coremltools.models.compute_device
        devices = kinds.MLComputeDevice.get_all_compute_devices()
    except (MLXBridgeError, RuntimeError) as error:
        return {"Core ML": ("broken", str(error)), "Neural Engine": ("absent", "Core ML is broken")}
    cores = sum(d.total_core_count for d in devices if isinstance(d, kinds.MLNeuralEngineComputeDevice))
    return {
        "Core ML": ("ready", f"macOS {platform.mac_ver()[0]}, coremltools {coremltools.__version__}"),
        "Neural Engine": ("ready", f"{cores} cores") if cores else ("absent", "Core ML lists none"),
    }


# Core ML lets go of its inputs about a second after a prediction, on its own thread and without
# Python's lock. Were that the last reference, the process would crash: so buffers linger here.
_retired: deque[tuple[float, object]] = deque()
_retiring = threading.RLock()


def _retire(buffers: object) -> None:
    with _retiring:
        now = time.monotonic()
        _retired.append((now, buffers))
        while _retired[0][0] < now - _LINGER_SECONDS:
            _retired.popleft()


@dataclass(frozen=True)
class Placement:
    """Where Core ML plans to run one op, and its share of the estimated cost."""

    name: str
    type: str
    device: str  # "CPU", "GPU" or "Neural Engine"
    cost: float


class CoreMLModel:
    """One function of a saved package, on Core ML. Calls from several threads take turns.

    A model can fail to load, or be grossly wrong, on one compute unit alone. So the first result is
    compared with the simulator's, and the model steps down from the Neural Engine until they agree.

    Unless `cached`, it is compiled beside the package, so that it pushes no other model out of the cache.
    """

    backend = "coreml"

    def __init__(self, package: Package, function: str | None = None, cached: bool = True) -> None:
        self.package, self.function = package, package.function(function)
        self.function.require_arrays()
        self.inputs, self.outputs = self.function.inputs, self.function.outputs
        self.compute_units = _COMPUTE_UNITS[0]
        self._coremltools = _framework()
        path = package.path
        self._compiled = str(
            cached_model(path, self) if cached else compile_model(path, path.with_suffix(".mlmodelc"))
        )
        self._loaded: tuple[Any, Any] | None = None  # the model and its state
        self._lock = threading.Lock()
        self._buffers: dict[str, np.ndarray] = {}
        weakref.finalize(self, _retire, self._buffers)

    def predict(self, inputs: Mapping[str, Any], observe: Observer | None = None) -> dict[str, np.ndarray]:
        """Run on arrays given by name. Core ML shows no inner values, so `observe` sees the simulator's."""
        arrays = self.function.checked(inputs)
        with self._lock:
            expected = self._simulated(arrays, observe) if observe or self._loaded is None else {}
            for feature in self.inputs:
                self._fill(feature.name, arrays[feature.name], feature.dtype)
            if self._loaded is None:
                return self._first_prediction(arrays, expected)
            try:
                return self._run(*self._loaded)
            except RuntimeError as error:
                raise PackageError(f"Core ML could not run {self.package.path}: {error}") from error

    def _fill(self, name: str, array: np.ndarray, dtype: np.dtype) -> None:
        # The bridge reads strides as unsigned, and swaps a float16 array for a short-lived copy.
        if name not in self._buffers or self._buffers[name].shape != array.shape:
            _retire(self._buffers.get(name))
            self._buffers[name] = np.empty(array.shape, np.float32 if dtype.kind == "f" else np.int32)
        self._buffers[name][...] = array

    def _run(self, model: Any, state: Any) -> dict[str, np.ndarray]:
        results = model.predict(dict(self._buffers), state)
        copies = {}
        for feature in self.outputs:  # rows may come back padded, and a scalar as a vector
            copy = np.array(results[feature.name], feature.dtype, order="C")
            copies[feature.name] = copy.reshape(()) if feature.shape == () else copy
        return copies

    def _simulated(
        self, arrays: dict[str, np.ndarray], observe: Observer | None = None
    ) -> dict[str, np.ndarray]:
        """Nothing, for another tool's package that the simulator cannot run."""
        try:
            return Simulator(self.package, self.function.name).predict(arrays, observe)
        except PackageError as error:
            if isinstance(error.__cause__, IndexError):  # the input's fault, and undefined in Core ML
                raise
            return {}

    def _wrong(
        self, results: dict[str, np.ndarray], arrays: dict[str, np.ndarray], expected: dict[str, np.ndarray]
    ) -> list[str]:
        """The outputs that are grossly off, except those that rounding alone moves as far."""
        wrong = [name for name in expected if _grossly_differs(results[name], expected[name])]
        noisy = {n for n in wrong if results[n].shape == expected[n].shape and np.isfinite(results[n]).all()}
        for nudge in _NUDGES if noisy else ():
            other = self._simulated({k: x * nudge if x.dtype.kind == "f" else x for k, x in arrays.items()})
            wrong = [n for n in wrong if n not in noisy or not _grossly_differs(other[n], expected[n])]
        return wrong

    def _first_prediction(
        self, arrays: dict[str, np.ndarray], expected: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        failures: list[str] = []
        for units in _COMPUTE_UNITS:
            try:
                loaded = self._load(units)
                results = self._run(*loaded)
            except RuntimeError as error:
                failures.append(f"with {units}, {error}")
                continue
            if wrong := self._wrong(results, arrays, expected):
                failures.append(f"with {units}, {', '.join(wrong)} disagreed with the simulator")
                continue
            if failures:
                warnings.warn(f"Core ML uses {units}, because {'; '.join(failures)}", stacklevel=3)
            self._loaded, self.compute_units = loaded, units
            return results
        raise PackageError(f"Core ML could not run {self.package.path}: {'; '.join(failures)}")

    def _load(self, units: str) -> tuple[Any, Any]:
        model = self._coremltools.models.CompiledMLModel(
            self._compiled,
            compute_units=self._coremltools.ComputeUnit[units],
            function_name=self.function.name if self.package.is_multifunction else None,
        )
        return model, model.make_state() if self.function.states else None

    def compute_plan(self) -> list[Placement]:
        """Core ML's own plan for this function. Ops that it places nowhere are left out."""
        plan = self._coremltools.models.compute_plan.MLComputePlan.load_from_path(
            self._compiled, self._coremltools.ComputeUnit[self.compute_units]
        )
        kinds = self._coremltools.models.compute_device
        devices = {
            kinds.MLCPUComputeDevice: "CPU",
            kinds.MLGPUComputeDevice: "GPU",
            kinds.MLNeuralEngineComputeDevice: "Neural Engine",
        }
        placements = []
        for op in plan.model_structure.program.functions[self.function.name].block.operations:
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(op):
                cost = plan.get_estimated_cost_for_mlprogram_operation(op)
                name = op.outputs[0].name if op.outputs else ""
                kind = op.operator_name.rpartition(".")[2]  # it reads "ios18.linear"
                device = devices[type(usage.preferred_compute_device)]
                placements.append(Placement(name, kind, device, cost.weight if cost else 0.0))
        return placements


def _grossly_differs(result: np.ndarray, expected: np.ndarray) -> bool:
    if result.shape != expected.shape:
        return True
    if expected.dtype.kind != "f":  # an index may flip at a near tie
        return False
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    allowed = _GROSS_ERROR * np.linalg.norm(wanted) + np.finfo(np.float16).smallest_normal * wanted.size**0.5
    return not np.linalg.norm(result[finite] - wanted) <= allowed


def open_model(
    path: str | PathLike[str], function: str | None = None, *, cached: bool = True
) -> CoreMLModel | Simulator:
    """Load one function of a package. Without Core ML it is simulated."""
    package = read_package(path)
    if why_absent(package.function(function).opset):
        return Simulator(package, function)
    return CoreMLModel(package, function, cached)
