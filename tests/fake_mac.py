"""A stand-in for coremltools' native bridge, which only exists on macOS.

Everything above the bridge is coremltools' real code. The stand-in has the signatures of
coremlpython/CoreMLPython.mm, refuses what that refuses, and computes with the simulator.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
from PIL import Image

from mlxbridge.coreml.simulator import Simulator
from mlxbridge.coreml.tools import import_coremltools

ct = import_coremltools()
plans, devices = ct.models.compute_plan, ct.models.compute_device


class DeviceProxy:
    def get_total_core_count(self):
        return 16


class PlanProxy:
    """Puts gathers on the CPU, casts nowhere, and the rest on the Neural Engine."""

    def __init__(self, package):
        functions = {
            name: plans.MLModelStructureProgramFunction(
                [], plans.MLModelStructureProgramBlock([], [self._op(op) for op in function.ops], [])
            )
            for name, function in package.functions.items()
        }
        self.model_structure = plans.MLModelStructure(None, plans.MLModelStructureProgram(functions), None)

    def _op(self, op):
        outputs = [plans.MLModelStructureProgramNamedValueType(value.name, None) for value in op.outputs]
        return plans.MLModelStructureProgramOperation({}, f"ios18.{op.type}", outputs, [], None)

    def get_compute_device_usage_for_mlprogram_operation(self, op):
        cpu, engine = ModelProxy.get_all_compute_devices()
        device = {"ios18.gather": cpu, "ios18.cast": None}.get(op.operator_name, engine)
        return device and plans.MLComputePlanDeviceUsage(device, [device])

    def get_estimated_cost_for_mlprogram_operation(self, op):
        return plans.MLComputePlanCost(0.25)


class ModelProxy:
    def __init__(self, path, compute_units, function_name, optimization_hints, asset):
        self.compute_units = compute_units
        self.open = lambda: Simulator(path, function_name or None)
        self.model = self.open()
        if function_name and not self.model.package.is_multifunction:
            raise RuntimeError("functionName must be nil unless the model has several functions")

    def newState(self):
        return self.open()

    def predict(self, data, state):
        if self.model.function.states and state is None:
            raise RuntimeError("the model needs an MLState")
        results = (state or self.model).predict(
            {f.name: self.accepted(f, data[f.name]) for f in self.model.inputs}
        )
        images = {f.name for f in self.model.outputs if f.colours}
        return {
            name: _picture(y) if name in images else _as_core_ml_returns(y) for name, y in results.items()
        }

    def accepted(self, feature, array):
        if feature.colours:
            assert array.mode == ("L" if feature.colours == "GRAYSCALE" else "RGB")
            return array
        assert array.dtype in (np.float32, np.int32) and array.flags.c_contiguous and array.flags.writeable
        return array

    @staticmethod
    def compileModel(path):
        if any(file.is_symlink() for file in Path(path).rglob("*")):
            raise RuntimeError("the package holds links")
        compiled = shutil.copytree(path, Path(tempfile.mkdtemp()) / "model.mlmodelc")
        (compiled / "coremldata.bin").touch()
        return str(compiled)

    @staticmethod
    def get_compute_plan(path, compute_units):
        assert (Path(path) / "coremldata.bin").exists(), "Core ML would abort the process"
        return plans.MLComputePlan(PlanProxy(Simulator(path).package))

    @staticmethod
    def get_all_compute_devices():
        return [devices.MLCPUComputeDevice(DeviceProxy()), devices.MLNeuralEngineComputeDevice(DeviceProxy())]

    @staticmethod
    def maximum_supported_specification_version():
        return 10


def _picture(pixels):
    return Image.fromarray(pixels[0].astype(np.uint8)).convert("RGBA")


def _as_core_ml_returns(result):
    """Float16 as float32, a scalar as a vector, and rows with padding between them."""
    if not isinstance(result, np.ndarray):
        return result
    result = np.atleast_1d(result.astype(np.float32) if result.dtype == np.float16 else result)
    return np.pad(result, [(0, 0)] * (result.ndim - 1) + [(0, 3)])[..., :-3]


def install(patch, proxy=ModelProxy):
    """Make coremltools believe that it runs on macOS 26. `patch` is a pytest.MonkeyPatch."""
    bridge = ModuleType("coremltools.libcoremlpython")
    bridge._MLModelProxy = proxy
    patch.setitem(sys.modules, bridge.__name__, bridge)
    replacements = SimpleNamespace(
        _MLModelProxy=proxy,
        _MLComputePlanProxy=PlanProxy,
        _MLCPUComputeDeviceProxy=DeviceProxy,
        _MLNeuralEngineComputeDeviceProxy=DeviceProxy,
        _IS_MACOS=True,
        _is_macos=lambda: True,
        _macos_version=lambda: (26, 0),
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("coremltools.") and module is not bridge:
            for attribute in vars(replacements).keys() & vars(module).keys():
                patch.setattr(module, attribute, getattr(replacements, attribute))
