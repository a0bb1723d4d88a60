"""Checks a function against a float64 oracle on every path that this machine has.

    CASES = [Case("odd sizes", fn, oracle, (x, y), ops=["name"]), ...]

    @parity(CASES)
    def test_parity(case, path):
        case.check(path)

A path whose device is absent is skipped; one that is present but broken fails.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge.arrays import as_list
from mlxbridge.op import recording
from mlxbridge.selftest.case import gradient_misses, narrow, wide

PATHS = ("portable", "cpu", "emulator", "cuda", "metal", "coreml")
KERNEL_PATHS = ("cpu", "emulator", "cuda", "metal")
ROUNDING = {mx.float16: 2e-3, mx.bfloat16: 1.6e-2}


def parity(cases, paths=PATHS):
    rows = [
        pytest.param(case, path, id=f"{case.name}-{path}") for case in cases for path in case.paths or paths
    ]
    return pytest.mark.parametrize(("case", "path"), rows)


@contextmanager
def on_path(path):
    """Run the block on one path, or skip if the machine lacks it."""
    if path in ("cuda", "metal") and not getattr(mx, path).is_available():
        pytest.skip(f"no {path} device")
    device = {"cpu": mx.cpu, "cuda": mx.gpu, "metal": mx.gpu}.get(path, mx.default_device())
    with mx.stream(device), mlxbridge.backend(path if path in ("portable", "emulator") else "auto"):
        yield


def assert_close(result, expected, tolerance, what="result"):
    """Shapes agree, NaN and infinity sit in the same places, and the error is within a share of the peak."""
    result, expected = wide(result), np.asarray(expected)
    assert result.shape == expected.shape, f"{what}: shape {result.shape}, expected {expected.shape}"
    peak = np.abs(expected[np.isfinite(expected)].astype(np.complex128)).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * peak, err_msg=what)


@dataclass
class Case:
    """One row of a parity table.

    fn, oracle: take the inputs, as MLX and as float64 NumPy arrays; return an array or a tuple.
    inputs: NumPy arrays. float64 ones are rounded to `dtype` first, and the oracle gets the rounded
        values; float32 ones stay float32 whatever `dtype` is.
    ops: names of the Ops that must run on the path under test. Without any, only the portable and
        Core ML paths differ, so list `paths` too.
    grad: positions of the inputs whose gradient is checked (default: every inexact one), against
        central differences of the oracle.
    out_dtypes: expected dtypes; by default `dtype`, or complex64 where the oracle's is complex.
    """

    name: str
    fn: Callable
    oracle: Callable
    inputs: Sequence[np.ndarray]
    ops: Sequence[str] = ()
    dtype: mx.Dtype = mx.float32
    out_dtypes: Sequence[mx.Dtype] | None = None
    grad: Sequence[int] | None = None
    tolerance: float = 1e-5
    paths: Sequence[str] | None = None

    def check(self, path):
        arrays = [narrow(x, self.dtype) for x in self.inputs]
        if path == "coreml":
            self._check_values(self._run_saved_package(arrays), arrays)
            return
        with on_path(path), recording() as ran:
            self._check_values(self.fn(*arrays), arrays)
            self._check_gradients(arrays)
        assert set(self.ops) <= {name for name, _ in ran}, f"ran only {ran}"
        taken = {where for name, where in ran if name.removesuffix(".backward") in self.ops}
        assert taken <= {path}, f"expected the {path} path, but ran {ran}"

    def _limit(self, dtype):
        return max(self.tolerance, ROUNDING.get(dtype, 0))

    def _run_saved_package(self, arrays):
        program = mlxbridge.convert(self.fn, *arrays, precision="float32", verify=False)
        assert [segment.backend for segment in program.plan.segments] == ["coreml"]
        with tempfile.TemporaryDirectory() as folder:
            program.save(Path(folder, "case.mlpackage"))
            return mlxbridge.load(Path(folder, "case.mlpackage"))(*arrays)

    def _check_values(self, outputs, arrays):
        outputs, expected = as_list(outputs), as_list(self.oracle(*map(wide, arrays)))
        dtypes = self.out_dtypes or [mx.complex64 if np.iscomplexobj(e) else self.dtype for e in expected]
        assert [y.dtype for y in outputs] == list(dtypes)
        for i, (y, e) in enumerate(zip(outputs, expected, strict=True)):
            assert_close(y, e, self._limit(y.dtype), f"output {i}")

    def _check_gradients(self, arrays):
        inexact = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.inexact)]
        positions = inexact if self.grad is None else list(self.grad)
        if not positions:
            return
        for i, grad, miss in gradient_misses(self.fn, self.oracle, arrays, positions, directions=2):
            assert (grad.shape, grad.dtype) == (arrays[i].shape, arrays[i].dtype), f"gradient {i}"
            assert miss <= 4 * self._limit(self.dtype) * np.linalg.norm(wide(grad)) + 1e-7, f"gradient {i}"
