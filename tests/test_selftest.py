import json
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import pytest
from parity import KERNEL_PATHS, on_path, parity

import mlxbridge
from mlxbridge import selftest
from mlxbridge.arrays import as_list
from mlxbridge.cli import main
from mlxbridge.msl import Kernel
from mlxbridge.msl.toolchain import SOURCES
from mlxbridge.op import recording
from mlxbridge.selftest import conversions
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import Row, signals


def test_every_public_function_has_a_row():
    packages = ("features", "ops", "signal", "ssm")
    public = {f"{package}.{name}" for package in packages for name in getattr(mlxbridge, package).__all__}
    takes_no_arrays = {"features.mel_filters"}
    assert {row.function for row in ROWS} == public - takes_no_arrays


@pytest.mark.slow
def test_the_rows_launch_every_kernel():
    with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as launches:
        for path in ("cpu", "emulator"):
            for case in map(Row.case, ROWS):
                with on_path(path):
                    mx.vjp(case.function, case.arrays(), as_list(case.function(*case.arrays())))
    launched = {call.args[0].name for call in launches.call_args_list}
    assert launched == {path.stem for path in SOURCES.rglob("*.metal")}


@parity([row.case() for row in ROWS])
def test_each_row_holds_on_every_path(case, path):
    if path in ("cuda", "metal"):
        case = replace(case, tolerance=1e-4)
    case.check(path)
    if path in KERNEL_PATHS:
        with on_path(path), recording() as ran:
            case.function(*case.arrays())
        assert {where for _, where in ran} - {"portable"} == {path}


def test_it_passes_here():
    assert [str(result) for result in selftest.self_test(dtypes=(mx.float32,)) if not result.passed] == []


def test_it_fails_where_no_kernel_runs(monkeypatch):
    monkeypatch.setattr(selftest, "ROWS", ROWS[:1])
    with mlxbridge.backend("portable"):
        result = next(selftest.self_test())
    assert not result.passed and "no kernel could launch" in result.detail


def refuses(x):
    raise RuntimeError("the driver\ngave up")


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda x: x * 1.1, "1e-01"),
        (lambda x: x * mx.nan, "inf"),
        (mx.stop_gradient, "inf"),
        (refuses, "RuntimeError: the driver gave up"),
    ],
)
def test_a_planted_fault_is_reported(fault, finding, monkeypatch, capsys):
    def sound(m, x):
        return m.signal.detrend(x)

    monkeypatch.setattr(selftest, "ROWS", [Row("planted", signals, lambda m, x: fault(sound(m, x)), sound)])
    monkeypatch.setattr(conversions, "cases", list)
    assert main(["doctor", "--self-test"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == "0 passed, 3 failed"
    assert lines[-4].startswith("FAIL  planted, float32") and finding in lines[-4]
    assert main(["doctor", "--self-test", "--json"]) == 1
    results = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["self_test"]
    assert [result["passed"] for result in results] == [False] * 3
