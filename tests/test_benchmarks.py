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
    contest = script("contest").Contest(DETREND, script("workload").Peers(forms))
    contest.check(["small"])
    found = contest.time("small", DETREND.inputs("small"))
    assert {record.mode: list(record.peers) for record in found} == {
        mode: ["MLX"] for mode in ("eager", "compiled", "grad")
    }


def test_saving_replaces_only_what_was_timed_again(script, tmp_path):
    records, path = script("records"), tmp_path / "speed.csv"
    kept = records.Record("A, 2 cores", "f, long", "large", "grad", 2.0, {"P, by FFT": 5.0, "Q": 1e-5})
    new = kept._replace(machine="B", ms=3.0, peers={})
    records.update([kept, new._replace(ms=9.0)], path)
    records.update([new], path)
    assert records.read(path) == [kept, new]


def test_the_page_shows_the_data_which_has_every_row(script):
    records, report = script("records"), script("report")
    data, page = records.read(), (records.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    assert report.with_tables(page, data) == page
    assert {record.function for record in data} == {row.name for row in ROWS}


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda y: 1.001 * y, "of peak"), (lambda y: (y + mx.stop_gradient(y)) / 2, "gradient")],
)
def test_our_wrong_result_stops_it(script, fault, message):
    faulty = replace(DETREND, call=lambda m, x: fault(DETREND.call(m, x)), oracle=DETREND.call)
    with pytest.raises(script("harness").WrongResult, match=message):
        script("contest").Contest(faulty, script("workload").Peers()).check(["small"])
