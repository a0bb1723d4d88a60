"""The lowering's own tests, run through both formats.

Apple's runtime shares nothing with our simulator. Its result must pass each test's own check, and be the
simulator's but for rounding. Every other difference is listed here, with its cause.
"""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import mlxbridge
from mlxbridge.arrays import as_list

LOWERING = Path(__file__).parents[1] / "lowering"
SHARED = runpy.run_path(str(LOWERING / "conftest.py"))
host, normal = SHARED["host"], SHARED["normal"]

# As a share of the peak. The simulator rounds a layer once; Core AI rounds its product, and then its bias.
ROUNDING = {"float32": 2e-6, "float16": 5e-3}
# Between +0 and -0, IEEE 754 lets a maximum or a minimum be either.
EITHER_ZERO = ("function_of_two[maximum]", "function_of_two[minimum]", "complex_order_reductions_and_scans")
QUICK = ("elementwise",)

for part in (*QUICK, "every_primitive", "indexing", "integers", "models", "products"):
    for name, case in runpy.run_path(str(LOWERING / f"test_{part}.py")).items():
        if name.startswith("test_") and "converted" in inspect.signature(case).parameters:
            assert name not in globals()
            globals()[name] = case if part in QUICK else pytest.mark.slow(case)


def assert_alike(result, simulated, precision, either_zero):
    if result.dtype.kind not in "fc":
        np.testing.assert_array_equal(result, simulated)
        return
    peak = float(np.abs(simulated[np.isfinite(simulated)]).max(initial=0))
    np.testing.assert_allclose(result, simulated, rtol=0, atol=ROUNDING[precision] * peak)
    if not either_zero and np.array_equal(result, simulated, equal_nan=True):
        zeros = result == 0
        np.testing.assert_array_equal(np.signbit(result.real[zeros]), np.signbit(simulated.real[zeros]))


@pytest.fixture
def converted(request):
    either_zero = request.node.name.removeprefix("test_") in EITHER_ZERO

    class InBothFormats(SHARED["Converted"]):
        def __init__(self, fn, *inputs, precision="float32", compression=None, **options):
            if compression == "keep":
                pytest.skip("Core AI's public API cannot store MLX's packed codes")
            super().__init__(fn, *inputs, precision=precision, **options)
            self.precision = precision
            self.in_core_ai = mlxbridge.convert(
                fn, *inputs, precision=precision, verify=False, format="coreai", **options
            )

        def __call__(self, *inputs):
            simulated = super().__call__(*inputs)
            results = list(map(host, as_list(self.in_core_ai(*inputs or self.inputs))))
            for result, wanted in zip(results, as_list(simulated), strict=True):
                assert_alike(result, wanted, self.precision, either_zero)
            return results if isinstance(simulated, list) else results[0]

    return InBothFormats
