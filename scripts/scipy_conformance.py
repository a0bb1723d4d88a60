"""Runs SciPy's own tests, from the installed package, against `mlxbridge.signal`.

    python scripts/scipy_conformance.py [--sample N] [pytest options, such as -k Welch --tb=short]

A comparison passes at the test's own tolerance, or else within 2e-5 of the expected peak. Results are
first cast to the dtype that SciPy returns, if both are real or both complex, so this checks no
precision of a dtype. Only tests that call one of our functions are counted.
"""

import argparse
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal

import mlxbridge.signal
from mlxbridge.accuracy import error_of

TOLERANCE = 2e-5
REQUIRED_SHARE = 0.9
FILES = (
    "test_signaltools.py",
    "test_upfirdn.py",
    "test_spectral.py",
    "test_result_type.py",
    "test_savitzky_golay.py",
)
NAMES = [name for name in mlxbridge.signal.__all__ if hasattr(scipy.signal, name)]
COMPARISON = re.compile(r"(xp_)?assert_(array_)?(close|allclose|equal|almost_equal(_nulp)?)")


class Reason(NamedTuple):
    tests: str  # a pattern for their ids
    applies: bool
    why: str


REASONS = (
    Reason(r"TestCorrelateReal::.*int\d", False, "asks for an integer result; integers become float32"),
    Reason(
        "test_invalid_params|test_lfilter_notimplemented_input",
        False,
        "asks `lfilter` to refuse integers, which become float32",
    ),
    Reason("test_fft_nan", True, "asks for a warning about a NaN, which a lazy result cannot give"),
    Reason(
        "test_roundtrip_nola_not_cola",
        True,
        "windows that barely overlap magnify the float32 rounding of the spectra to 3e-5",
    ),
)
UNEXPLAINED = Reason("", True, "unexplained")


class Substitution:
    """A pytest plugin that puts our functions, and comparisons fit for float32, into SciPy's test modules."""

    def __init__(self, sample: int) -> None:
        self.sample = sample
        self.functions = {name: self._adapted(name) for name in NAMES}
        self.called, self.input_peak = False, 0.0
        self.spared: str | None = None
        self.passed: list[str] = []
        self.failed: list[str] = []

    def _adapted(self, name: str) -> Callable[..., Any]:
        ours, theirs = getattr(mlxbridge.signal, name), getattr(scipy.signal, name)

        @wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            if name == self.spared:
                return theirs(*args, **kwargs)
            self.called = True
            result = ours(*args, **kwargs)
            self.input_peak = max((_peak(x) for x in args if isinstance(x, np.ndarray | list)), default=0)
            with warnings.catch_warnings(action="ignore"):
                try:
                    model = theirs(*args, **kwargs)
                except Exception:
                    # The test expects this error from us, and must not get it from SciPy.
                    model = result
            return _like(result, model)

        return call

    def _loosened(self, compare: Callable[..., None]) -> Callable[..., None]:
        def check(actual: Any, desired: Any, *args: Any, **kwargs: Any) -> None:
            try:
                compare(actual, desired, *args, **kwargs)
            except AssertionError:
                actual, desired = np.asarray(actual), np.asarray(desired)
                inexact = {actual.dtype.kind, desired.dtype.kind} & set("fc")
                if not (self.called and inexact) or desired.shape not in (actual.shape, ()):
                    raise
                # Where zeros are expected, rounding is relative to what went in.
                limit = TOLERANCE * (1 if _peak(desired) else self.input_peak)
                error = error_of(*np.broadcast_arrays(actual, desired + 0.0))
                assert error <= limit, f"off by {error:.1e} of the peak"

        return check

    def _substitute(self, module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            if name in self.functions:
                setattr(module, name, self.functions[name])
            elif value is scipy.signal:
                setattr(module, name, SimpleNamespace(**vars(value) | self.functions))
            elif COMPARISON.fullmatch(name):
                setattr(module, name, self._loosened(value))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        for module in {item.module for item in items}:
            self._substitute(module)
        for item in items:
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            for key, value in parameters.items():
                if callable(value) and getattr(value, "__name__", None) in self.functions:
                    parameters[key] = self.functions[value.__name__]
        # The tests of `convolve2d` need gigabytes, and call nothing of ours.
        items[:] = [item for item in items if "TestConvolve2d" not in item.nodeid][:: self.sample]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.called = False
        # This test's reference is an optimiser around `lfilter`, which should stay SciPy's.
        self.spared = "lfilter" if item.name.startswith("test_filtfilt_gust") else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and self.called and not report.skipped:
            (self.passed if report.passed else self.failed).append(report.nodeid.partition("::")[2])


def _peak(values: Any) -> float:
    return float(np.abs(np.nan_to_num(np.asarray(values, np.complex128), posinf=0, neginf=0)).max(initial=0))


def _like(result: Any, model: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_like(*pair) for pair in zip(result, model, strict=True))
    if not isinstance(result, mx.array):
        return result
    values, dtype = np.array(result), np.asarray(model).dtype
    same_field = dtype.kind in ("c" if np.iscomplexobj(values) else "f")
    return values.astype(dtype) if same_field else values


def report(passing: list[str], failed: list[str]) -> bool:
    """Print the share that passed and why the others did not. Returns whether that is good enough."""
    groups = Counter(
        (next((r for r in REASONS if re.search(r.tests, test)), UNEXPLAINED), test.partition("[")[0])
        for test in failed
    )
    print("\n| Tests | Failing | Applies | Reason |\n|---|---|---|---|")
    for (reason, test), count in sorted(groups.items()):
        print(f"| {test} | {count} | {'yes' if reason.applies else 'no'} | {reason.why} |")
    passed, total = len(passing), len(passing) + len(failed)
    functions = {test.partition("[")[0] for test in passing + failed}
    applicable = passed + sum(count for (reason, _), count in groups.items() if reason.applies)
    print(
        f"\nSciPy {scipy.__version__}: {passed} of {total} tests pass ({passed / max(total, 1):.1%}), "
        f"which is {passed / max(applicable, 1):.2%} of the {applicable} that apply. Counting each test "
        f"function once, {len(functions - {test for _, test in groups})} of {len(functions)} pass in full."
    )
    return passed >= max(REQUIRED_SHARE * applicable, 1) and all(r is not UNEXPLAINED for r, _ in groups)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="run every Nth test")
    arguments, options = parser.parse_known_args()
    package, plugin = Path(scipy.__file__).parent, Substitution(arguments.sample)
    files = [str(package / "signal" / "tests" / name) for name in FILES]
    isolated = ["-c", os.devnull, f"--rootdir={package}", f"--confcutdir={package}", "-p", "no:cacheprovider"]
    status = pytest.main(
        [*files, *isolated, "-q", "--tb=no", "-rN", "--disable-warnings", *options], [plugin]
    )
    finished = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return 0 if finished and report(plugin.passed, plugin.failed) else 1


if __name__ == "__main__":
    sys.exit(main())
