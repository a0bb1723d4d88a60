import json

import mlx.core as mx
import pytest

import mlxbridge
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
