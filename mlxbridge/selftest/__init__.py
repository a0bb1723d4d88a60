"""Runs every kernel and a set of conversions on this machine's own hardware, against float64 oracles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlxbridge.arrays import dtype_name
from mlxbridge.errors import KernelError
from mlxbridge.selftest import conversions
from mlxbridge.selftest.case import Case
from mlxbridge.selftest.rows import ROWS

_FUNCTION_LIMITS = {mx.float32: 1e-4, mx.float16: 1e-2, mx.bfloat16: 5e-2}
_CONVERSION_LIMITS = {"float32": 1e-4, "float16": 2e-2}


@dataclass(frozen=True)
class Result:
    """`error` is a share of the oracle's peak. A check that raised has none, and `detail` says why."""

    name: str
    passed: bool
    error: float | None
    detail: str

    def __str__(self) -> str:
        error = "" if self.error is None else f"{self.error:.0e}"
        return f"{'ok' if self.passed else 'FAIL':<6}{self.name:<60}{error:<8}{self.detail}".rstrip()


def self_test(dtypes: tuple[mx.Dtype, ...] = tuple(_FUNCTION_LIMITS)) -> Iterator[Result]:
    """Each result comes as soon as it is known, so that a crash in a driver shows where it happened."""
    for row in ROWS:
        for dtype in dtypes:
            name = f"{row.name}, {dtype_name(dtype)}"
            yield _result(name, partial(_check_kernels, row.case(dtype)), _FUNCTION_LIMITS[dtype])
    for case in conversions.cases():
        for precision, limit in _CONVERSION_LIMITS.items():
            yield _result(
                f"convert {case.name}, {precision}", partial(conversions.check, case, precision), limit
            )


def _check_kernels(case: Case) -> tuple[float, str]:
    error, targets = case.measure()
    if not targets:
        raise KernelError(f"no kernel could launch; the plain MLX form is off by {error:.0e}")
    return error, ", ".join(sorted(targets))


def _result(name: str, check: Callable[[], tuple[float, str]], limit: float) -> Result:
    try:
        error, where = check()
    except Exception as failure:  # whatever went wrong is the finding
        return Result(name, False, None, " ".join(f"{type(failure).__name__}: {failure}".split())[:600])
    return Result(name, error <= limit, error, where)
