"""The benchmark of every function: that each row has a peer, and that it refuses a wrong result."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import pytest

from mlxbridge.selftest.rows import ROWS

(DETREND,) = (row for row in ROWS if row.function == "signal.detrend")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts" / "benchmarks")
    return import_module


def test_every_row_has_peers(script):
    assert set(script("bench_functions").PEERS) == {row.name for row in ROWS}


def test_a_wrong_peer_is_left_out(script):
    forms = {"MLX": script("signal_workloads").plain_detrend, "MLX, wrong": lambda m, x: -x}
    timings = script("contest").Contest(DETREND, script("workload").Peers(forms), "small").run()
    assert {mode: list(timing.peers) for mode, timing in timings.items()} == {
        mode: ["MLX"] for mode in ("eager", "compiled", "grad")
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda y: 1.001 * y, "of peak"), (lambda y: (y + mx.stop_gradient(y)) / 2, "gradient")],
)
def test_our_wrong_result_stops_it(script, fault, message):
    faulty = replace(DETREND, call=lambda m, x: fault(DETREND.call(m, x)), oracle=DETREND.call)
    with pytest.raises(script("harness").WrongResult, match=message):
        script("contest").Contest(faulty, script("workload").Peers(), "small").run()
