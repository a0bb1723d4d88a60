import importlib
import warnings

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge.coreml.reader import read_package
from mlxbridge.coreml.runner import SimulatorWarning
from mlxbridge.coreml.tools import import_coremltools


def host(x):
    return np.asarray(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)


def load_in_coremltools(package):
    """Rebuild the program with coremltools, which checks each op's parameters and result type."""
    model = import_coremltools().models.MLModel(str(package), skip_model_load=True)
    spec = model.get_spec()
    loader = importlib.import_module("coremltools.converters.mil.frontend.milproto.load")
    program = loader.load(spec, spec.specificationVersion, model.weights_dir)
    for name, function in program.functions.items():
        block = spec.mlProgram.functions[name].block_specializations["CoreML8"]
        written = {op.outputs[0].name: op for op in block.operations}
        for op in (op for op in function.operations if op.op_type != "const"):
            assert set(op.inputs) == set(written[op.outputs[0].name].inputs), "a default was left to Core ML"
    return program


class Converted:
    """A function converted without repairs, with each package validated by coremltools."""

    def __init__(self, fn, *inputs, precision="float32", **options):
        self.fn, self.inputs = fn, inputs
        self.program = mlxbridge.convert(fn, *inputs, precision=precision, verify=False, **options)
        self.segments = self.program.plan.segments
        self.packages = [segment.package for segment in self.segments if segment.backend == "coreml"]
        self.rebuilt = [load_in_coremltools(package) for package in self.packages]

    @property
    def ops(self):
        return [op for path in self.packages for op in read_package(path).functions["main"].block.ops]

    @property
    def op_types(self):
        return [op.type for op in self.ops]

    def __call__(self, *inputs):
        with warnings.catch_warnings(action="ignore", category=SimulatorWarning):
            results = self.program(*inputs or self.inputs)
        return [host(y) for y in results] if isinstance(results, list | tuple) else host(results)

    def check(self, expected=None, tolerance=1e-5, rtol=0, native=True):
        """Compare with `expected`, or else with MLX. `tolerance` is a share of the largest finite value."""
        if native is not None:
            assert ([s.backend for s in self.segments] == ["coreml"]) == native, self.program.plan
        results, expected = self(), self.fn(*self.inputs) if expected is None else expected
        pairs = zip(results, expected, strict=True) if isinstance(results, list) else [(results, expected)]
        for result, wanted in pairs:
            wanted = host(wanted) if isinstance(wanted, mx.array) else np.asarray(wanted)
            assert result.shape == wanted.shape
            if result.dtype.kind in "fc":
                peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(result, wanted, rtol=rtol, atol=tolerance * float(peak))
            else:
                np.testing.assert_array_equal(result, wanted)
        return self


@pytest.fixture
def converted():
    return Converted


@pytest.fixture
def validate():
    return load_in_coremltools


@pytest.fixture
def normal():
    """Seeded float32 noise of a given shape."""
    mx.random.seed(0)
    return lambda *shape: mx.random.normal(shape)
