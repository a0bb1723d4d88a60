"""Runs a saved package: on Core ML where there is one, and in the simulator elsewhere."""

import importlib
import platform
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from mlxbridge.accuracy import NUDGES, nudged
from mlxbridge.coreml.compiled import cached_model, checked_units, compile_model, remember_units
from mlxbridge.coreml.reader import MilFunction, Package, read_package
from mlxbridge.coreml.simulator import Observer, Simulator
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.errors import MLXBridgeError, PackageError
from mlxbridge.formats import Feature, Opening
from mlxbridge.pixels import is_picture, pixels_of

_OPSET_WRITTEN = 8
_FIRST_MACOS = {5: 12, 6: 13, 7: 14, 8: 15, 9: 26}  # by opset
_GROSS_ERROR = 0.1  # of the root mean square; far above what another order of summing explains
_NUDGE = 2.0**-11  # about one step of float16
_LINGER_SECONDS = 60
_DEFAULT = Opening()


class SimulatorWarning(UserWarning):
    """A package ran in the simulator, not on Core ML."""


class LastingArray(np.ndarray):
    """An input that its owner passes call after call, such as a cache. Core ML reads it without a copy."""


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
    compared with the simulator's and, unless the units were chosen, the model steps down from the Neural
    Engine until they agree. The outcome is kept with the compiled model, for later processes.

    Attributes:
        compute_units: Those that gave the last result, such as "cpu_and_ne"; None before the first.
    """

    backend = "coreml"

    def __init__(self, package: Package, function: str | None = None, opening: Opening = _DEFAULT) -> None:
        self.package, self.function = package, package.function(function)
        self.function.require_arrays()
        self.inputs, self.outputs = self.function.inputs, self.function.outputs
        self.compute_units: str | None = None
        self._candidates = _candidates(self.function, opening)
        self._coremltools = _framework()
        path = package.path
        # A trial is compiled beside its package, so that it pushes no other model out of the cache.
        beside = path.with_suffix(".mlmodelc")
        self._compiled = compile_model(path, beside) if opening.is_trial else cached_model(path, self)
        self._check = f"{self.function.name} {opening.compute_units}"
        self._loaded: tuple[Any, Any] | None = None  # the model and its state
        self._lock = threading.Lock()
        self._buffers: dict[str, np.ndarray] = {}
        self._lent: dict[str, np.ndarray] = {}  # the buffers that are a caller's own
        self._pictures: dict[str, Any] = {}
        weakref.finalize(self, _retire, self._buffers)

    def predict(self, inputs: Mapping[str, Any], observe: Observer | None = None) -> dict[str, np.ndarray]:
        """Run on arrays given by name. Core ML shows no inner values, so `observe` sees the simulator's."""
        arrays = self.function.checked(inputs)
        with self._lock:
            if self._loaded is None:
                self._load_as_checked()
            expected = self._simulated(arrays, observe) if observe or self._loaded is None else {}
            for feature in self.inputs:
                given = inputs[feature.name]
                if self._lent.get(feature.name) is not given:
                    self._fill(feature, given if type(given) is LastingArray else arrays[feature.name])
            if self._loaded is None:
                return self._first_prediction(arrays, expected)
            try:
                return self._run(*self._loaded)
            except RuntimeError as error:
                raise PackageError(f"Core ML could not run {self.package.path}: {error}") from error

    def _load_as_checked(self) -> None:
        """If the units that passed before now fail to load, the check is simply made again."""
        if (units := checked_units(self._compiled, self._check)) in self._candidates:
            with suppress(RuntimeError):
                self._loaded = self._load(units)
                self.compute_units = units

    def _fill(self, feature: Feature, array: np.ndarray) -> None:
        name, dtype = feature.name, feature.dtype
        if feature.colours:  # the bridge copies a picture into a pixel buffer of Core ML's own
            self._pictures[name] = _picture(array[0], feature.colours)
            return
        # The bridge reads strides as unsigned, and swaps a float16 array for a short-lived copy.
        wide = np.float32 if dtype.kind == "f" else np.int32
        is_lasting = type(array) is LastingArray and array.dtype == wide and array.flags.carray
        held, was_lent = self._buffers.get(name), self._lent.pop(name, None) is not None
        if is_lasting or was_lent or held is None or held.shape != array.shape:
            _retire(held)
            self._buffers[name] = array if is_lasting else np.empty(array.shape, wide)
        if is_lasting:
            self._lent[name] = array
        else:
            self._buffers[name][...] = array

    def _run(self, model: Any, state: Any) -> dict[str, np.ndarray]:
        results = model.predict({**self._buffers, **self._pictures}, state)
        copies = {}
        for feature in self.outputs:  # rows may come back padded, and a scalar as a vector
            copy = np.asarray(_numbers(results[feature.name], feature), feature.dtype, order="C")
            copies[feature.name] = copy.reshape(()) if feature.shape == () else copy
        return copies

    def _simulated(
        self, arrays: dict[str, np.ndarray], observe: Observer | None = None
    ) -> dict[str, np.ndarray]:
        """Nothing, for another tool's package that the simulator cannot run."""
        try:
            return as_arrays(
                Simulator(self.package, self.function.name).predict(arrays, observe), self.outputs
            )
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
        for count in NUDGES if noisy else ():
            inputs = nudged(list(arrays.values()), count * _NUDGE)
            pairs = zip(self.inputs, inputs, strict=True)
            other = self._simulated({f.name: arrays[f.name] if f.colours else x for f, x in pairs})
            wrong = [n for n in wrong if n not in noisy or not _grossly_differs(other[n], expected[n])]
        return wrong

    def _first_prediction(
        self, arrays: dict[str, np.ndarray], expected: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        failures: list[str] = []
        for units in self._candidates:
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
            self._loaded = loaded
            self.compute_units = units
            remember_units(self._compiled, self._check, units)
            return results
        raise PackageError(f"Core ML could not run {self.package.path}: {'; '.join(failures)}")

    def _load(self, units: str) -> tuple[Any, Any]:
        model = self._coremltools.models.CompiledMLModel(
            str(self._compiled),
            compute_units=self._coremltools.ComputeUnit[units.upper()],
            function_name=self.function.name if self.package.is_multifunction else None,
        )
        return model, model.make_state() if self.function.states else None

    def compute_plan(self) -> list[Placement]:
        """Core ML's own plan for this function. Ops that it places nowhere are left out."""
        if self.function.name != self.package.default_function:
            raise PackageError(
                f"Core ML plans only a package's default function, {self.package.default_function}"
            )
        units = self.compute_units or self._candidates[0]
        plan = self._coremltools.models.compute_plan.MLComputePlan.load_from_path(
            str(self._compiled), self._coremltools.ComputeUnit[units.upper()]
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


def as_arrays(results: Mapping[str, Any], outputs: Sequence[Feature]) -> dict[str, np.ndarray]:
    """With a classifier's dict as a vector, in the order of its labels."""
    return {
        feature.name: np.asarray(_numbers(results[feature.name], feature), feature.dtype)
        for feature in outputs
    }


def _numbers(result: Any, feature: Feature) -> Any:
    if feature.labels and isinstance(result, dict):
        return [result[label] for label in feature.labels]
    if feature.colours == "GRAYSCALE_FLOAT16" and is_picture(result):
        return np.asarray(result)[None, ..., None]
    return pixels_of(result, feature.name) if is_picture(result) else result


def _picture(pixels: np.ndarray, colours: str) -> Any:
    """The bridge takes Pillow's modes RGB, L and F, and orders the colours itself."""
    from PIL import Image

    dense = pixels.astype(np.float32 if colours == "GRAYSCALE_FLOAT16" else np.uint8)
    return Image.fromarray(dense[..., 0] if dense.shape[-1] == 1 else dense)


def _candidates(function: MilFunction, opening: Opening) -> tuple[str, ...]:
    """Left to choose among all its devices, Core ML may never use the Neural Engine."""
    if opening.compute_units != "auto":
        return (opening.compute_units,)
    has_float16 = any(value.dtype == "fp16" for op in function.block.walk() for value in op.outputs)
    suits = has_float16 and all(feature.fixed_shape is not None for feature in function.inputs)
    return ("cpu_and_ne", "cpu_and_gpu", "cpu_only") if suits else ("cpu_and_gpu", "cpu_only")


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
    path: str | PathLike[str], function: str | None = None, opening: Opening = _DEFAULT
) -> CoreMLModel | Simulator:
    """Load one function of a package. Without Core ML it is simulated."""
    package = read_package(path)
    if why_absent(package.function(function).opset):
        return Simulator(package, function)
    return CoreMLModel(package, function, opening)
