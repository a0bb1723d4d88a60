import json
from unittest import mock

import mlx.core as mx
import pytest
from parity import PATHS, on_path

from mlxbridge import selftest
from mlxbridge.cli import main
from mlxbridge.msl import Kernel
from mlxbridge.msl.toolchain import SOURCES
from mlxbridge.selftest import conversions, functions
from mlxbridge.selftest.case import Case, normal


def test_it_passes_here_and_launches_every_kernel():
    with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as launches:
        results = list(selftest.self_test(dtypes=(mx.float32,)))
    assert [str(result) for result in results if not result.passed] == []
    launched = {call.args[0].name for call in launches.call_args_list}
    only_on_gpus = {"ssm_carry"} if mx.default_device() == mx.cpu else set()
    assert launched == {path.stem for path in SOURCES.rglob("*.metal")} - only_on_gpus


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", functions.cases(), ids=lambda case: case.name)
def test_each_row_holds_on_every_path(case, path):
    """So the self-test's table is a parity table too, and the only one in which a new op needs a row."""
    if path == "coreml":
        error, _ = conversions.check(case, "float32")
    else:
        with on_path(path):
            error, where = functions.check(case, mx.float32)
        assert where == ("plain MLX" if path == "portable" else path)
    assert error <= (1e-4 if path in ("cuda", "metal") else 1e-5)


def refuses(x):
    raise RuntimeError("the driver\ngave up")


@pytest.mark.parametrize(
    ("function", "finding"),
    [
        (lambda x: x * 1.1, "1e-01"),
        (lambda x: x * mx.nan, "nan"),
        (mx.stop_gradient, "inf"),
        (refuses, "RuntimeError: the driver gave up"),
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_planted_fault_is_reported(function, finding, monkeypatch, capsys):
    monkeypatch.setattr(functions, "cases", lambda: [Case("planted", function, lambda x: x, [normal(9)])])
    monkeypatch.setattr(conversions, "cases", list)
    assert main(["doctor", "--self-test"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert (
        lines[-1] == "0 passed, 3 failed"
        and lines[-4].startswith("FAIL  planted, float32")
        and finding in lines[-4]
    )
    assert main(["doctor", "--self-test", "--json"]) == 1
    results = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["self_test"]
    assert [result["passed"] for result in results] == [False] * 3
