"""The benchmark of every function: that it is complete, and that it refuses a wrong result."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import pytest

import mlxbridge


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts" / "benchmarks")
    return import_module


def test_it_times_every_public_function(script):
    packages = ("features", "ops", "signal", "ssm")
    public = {f"{package}.{name}" for package in packages for name in getattr(mlxbridge, package).__all__}
    assert {workload.function for workload in script("bench_functions").WORKLOADS} == public


@pytest.fixture
def detrend(script):
    (workload,) = (w for w in script("bench_functions").WORKLOADS if w.function == "signal.detrend")
    return replace(workload, oracle=workload.call, peers={"MLX": workload.peers["MLX"]})


def test_a_wrong_peer_is_left_out(script, detrend):
    peers = {**detrend.peers, "MLX, wrong": lambda m, x: -x}
    timings = script("contest").Contest(replace(detrend, peers=peers), "small").run()
    assert {mode: list(timing.peers) for mode, timing in timings.items()} == {
        mode: ["MLX"] for mode in ("eager", "compiled", "grad")
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda y: 1.001 * y, "of peak"), (lambda y: (y + mx.stop_gradient(y)) / 2, "gradient")],
)
def test_our_wrong_result_stops_it(script, detrend, fault, message):
    faulty = replace(detrend, call=lambda m, x: fault(detrend.call(m, x)))
    with pytest.raises(script("harness").WrongResult, match=message):
        script("contest").Contest(faulty, "small").run()
