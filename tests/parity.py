"""Checks a function against a float64 oracle on every path that this machine has.

    CASES = [Case("odd sizes", function, oracle, (x, y), ops=["name"]), ...]

    @parity(CASES)
    def test_parity(case, path):
        case.check(path)

A path whose device is absent is skipped; one that is present but broken fails.
"""

import mlx.core as mx
import numpy as np
import pytest

from mlxbridge.selftest.case import PATHS, Case, largest_error, running_on, wide

__all__ = ["KERNEL_PATHS", "PATHS", "Case", "assert_close", "on_path", "parity", "wide"]

KERNEL_PATHS = ("cpu", "emulator", "cuda", "metal")


def is_absent(path):
    return path in ("cuda", "metal") and not getattr(mx, path).is_available()


def parity(cases, paths=PATHS):
    def row(case, path):
        skip = pytest.mark.skipif(is_absent(path), reason=f"no {path} device")
        return pytest.param(case, path, id=f"{case.name}-{path}", marks=skip)

    rows = [row(case, path) for case in cases for path in case.paths or paths]
    return pytest.mark.parametrize(("case", "path"), rows)


def on_path(path):
    """A context that runs its block on one path. Skips if the machine lacks it."""
    if is_absent(path):
        pytest.skip(f"no {path} device")
    return running_on(path)


def assert_close(result, expected, tolerance, what="result"):
    """Shapes agree, NaN and infinity sit in the same places, and the error is within a share of the peak."""
    error = largest_error(result, np.asarray(np.asarray(expected) + 0.0))
    assert error <= tolerance, f"{what} is off by {error:.1e} of the peak"
