import json

import mlx.core as mx
import pytest

import mlxbridge
from mlxbridge.arrays import as_list
from mlxbridge.cli import main, speed
from mlxbridge.msl import toolchain


def test_a_healthy_machine():
    status = mlxbridge.status()
    assert status.broken == ()
    assert status["C++ compiler"].state == status["Emulator"].state == "ready"
    assert status["Metal"].state == ("ready" if mx.metal.is_available() else "absent")
    assert status["CUDA"].state == ("ready" if mx.cuda.is_available() else "absent")
    assert status.memory_bytes > 2**30 and status.device in str(status) and "BROKEN" not in str(status)
    names = [part["name"] for part in json.loads(json.dumps(status.to_dict()))["parts"]]
    assert names == ["Metal", "CUDA", "C++ compiler", "Emulator", "Core ML", "Neural Engine"]


def test_no_compiler_is_absent_and_quiet(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(toolchain, "host_compiler", lambda: None)
    status = mlxbridge.status()
    assert (status["C++ compiler"].state, status["Emulator"].state, status.broken) == ("absent", "absent", ())


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo licence expired >&2; exit 1", "licence expired"),
        ('case "$*" in *-shared*) echo cannot find crti.o >&2; exit 1;; esac; exec c++ "$@"', "crti.o"),
    ],
)
def test_a_broken_compiler_is_loud(script, reason, tmp_path, monkeypatch):
    (tmp_path / "cxx").write_text(script)
    monkeypatch.setenv("CXX", f"sh {tmp_path / 'cxx'}")
    status = mlxbridge.status()
    assert status["C++ compiler"] in status.broken
    assert "BROKEN" in str(status) and reason in str(status)


@pytest.mark.filterwarnings("ignore:clang was not found")
def test_without_clang_the_missing_check_is_named(monkeypatch):
    monkeypatch.setattr(toolchain, "address_space_checker", lambda: None)
    assert "address spaces are not checked" in mlxbridge.status()["Emulator"].detail


def test_the_patch_and_the_backend_change_nothing():
    before = mlxbridge.status()
    with mlxbridge.patch_metal_kernel(), mlxbridge.backend("portable"):
        assert mlxbridge.status() == before


@pytest.fixture
def short_benchmark(monkeypatch):
    every, names = speed.contests, ("ssm.ssm_step", "ssm.ssm_update, one token")
    monkeypatch.setattr(speed, "contests", lambda: [contest for contest in every() if contest.name in names])
    monkeypatch.setattr(speed, "_SECONDS", 0.01)


def test_each_peer_takes_its_contests_inputs():
    with mlxbridge.backend("portable"), mx.stream(mx.cpu):
        for contest in speed.contests():
            arrays = [mx.array(x) for x in contest.inputs()]
            ours, theirs = (as_list(side(*arrays)) for side in (contest.ours, contest.theirs))
            assert [y.shape for y in ours] == [y.shape for y in theirs], contest.name


def test_the_benchmark_times_both_sides(short_benchmark, capsys):
    assert main(["doctor", "--benchmark", "--json"]) == 0
    timings = json.loads(capsys.readouterr().out)["benchmark"]
    assert [timing["peer"] for timing in timings] == ["plain MLX", "mlx-lm"]
    assert all(timing["milliseconds"] > 0 and timing["peer_milliseconds"] > 0 for timing in timings)


def test_the_benchmark_times_no_wrong_result_and_no_fallback(short_benchmark, capsys, monkeypatch):
    monkeypatch.setattr(speed, "_mlx_lm_update", lambda *arrays: (arrays[0], arrays[-1]))
    assert main(["doctor", "--benchmark"]) == 1
    assert "not timed: it differs from mlx-lm" in capsys.readouterr().out
    with mlxbridge.backend("portable"):
        assert {timing.problem for timing in speed.timings()} == {"no kernel could launch"}
