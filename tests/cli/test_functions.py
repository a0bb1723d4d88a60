"""The commands, given file.py:factory and .mlxfn sources."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge

pytestmark = pytest.mark.filterwarnings("ignore::mlxbridge.coreml.runner.SimulatorWarning")

SOURCE = """
import time
import mlx.core as mx
import mlx.nn as nn

def alone(seed=0):
    print("noise that is no part of the report")
    mx.random.seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 64))

def build():
    return alone(), (mx.random.normal((2, 64)),)

def other():
    return alone(1), mx.random.normal((2, 64))

def hybrid():
    return lambda a, b: mx.linalg.solve(a, b, stream=mx.cpu), (mx.eye(3), mx.ones(3))

def wide():
    return nn.Conv1d(2, 2, 15), mx.ones((1, 40, 2))

def faulty():
    raise RuntimeError("first line\\nsecond line")

def slow():
    print("waiting", flush=True)
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def _source(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)


def test_convert_verify_and_inspect(run):
    converted = run("convert", "net.py:build", "-o", "mon modèle [v2].mlpackage", "--json")
    assert converted.json["verification"]["ok"] and "Verifying" in converted.err
    assert run("verify", converted.json["output"], "net.py:build").status == 0
    wrong = run("verify", converted.json["output"], "net.py:other", "--json")
    assert wrong.status == 1 and not wrong.json["ok"]

    function = run("inspect", converted.json["output"], "--json").json["functions"]["main"]
    assert function["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2, 64]}]
    (segment,) = function["segments"]
    assert segment["ops"]["linear"] == 3
    assert segment["neural_engine_estimate"]["share_of_work"] == 1
    assert "an estimate" in run("inspect", converted.json["output"]).out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["net.py:build", "--precision", "float32"], "float16 only: linear 3"),
        (["net.py:wide"], "width of 13: conv 1"),
    ],
)
def test_inspect_says_why_ops_leave_the_neural_engine(run, arguments, reason):
    run("convert", *arguments)
    assert reason in run("inspect", "net.mlpackage").out


def test_several_sizes_from_shapes_and_files(run):
    np.save("x.npy", np.ones((5, 64), np.float32))
    assert run("convert", "net.py:alone", "--inputs", "1x64", "--inputs", "x.npy").status == 0
    program = mlxbridge.load("net.mlpackage")
    assert [program(mx.ones((rows, 64))).shape for rows in (1, 5)] == [(1, 64), (5, 64)]


def test_an_exported_function_needs_no_shapes(run):
    with mx.exporter("f.mlxfn", lambda x, n, *, bias: x * n + bias) as export:
        for rows in (2, 3):
            export(mx.ones((rows, 4)), mx.array(2), bias=mx.ones(4, mx.float16))
    assert run("convert", "f.mlxfn").status == 0
    assert run("verify", "f.mlpackage", "f.mlxfn").status == 0
    (result,) = mlxbridge.load("f.mlpackage")(mx.ones((3, 4)), mx.array(5), bias=mx.ones(4, mx.float16))
    np.testing.assert_array_equal(result, np.full((3, 4), 6))


def test_compression_reports_size_and_error(run):
    (weights,) = run("convert", "net.py:build", "--compress", "int8", "--json").json["weights"]
    assert weights["stored_bytes"] < 0.6 * weights["dense_bytes"] and 0 < weights["error"] < 0.01


def test_a_hybrid_plan_needs_a_bundle(run):
    assert "net.mlxbridge" in run("convert", "net.py:hybrid", "-o", "net.mlpackage").error
    assert "stays in MLX" in run("convert", "net.py:hybrid").out
    assert "runs in MLX" in run("inspect", "net.mlxbridge").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("convert net.py", "net.py:build"),
        ("convert gone.py:build", "gone.py does not exist"),
        ("convert net.py:gone", "no function 'gone'"),
        ("convert net.py:alone", "--inputs"),
        ("convert net.py:alone --inputs 2y3", "neither an .npy file nor a shape"),
        ("convert net.py:alone --inputs gone.npy", "gone.npy"),
        ("convert net.py:alone --inputs 2x3", "must match"),
        ("convert net.py:faulty", "first line second line"),
        ("convert net.py:build --seq-len 8", "for language models"),
        ("convert net.py:build --compress zip", "int8"),
        ("convert net.py:build -o net.py", "saved as .mlpackage"),
        ("convert net.py:build --tolerance 0", "disagrees"),
        ("convert ./gone", "does not exist"),
        ("convert . -o m.mlpackage", "no config.json"),
        ("convert x --context 0", "above zero"),
        ("inspect gone.mlpackage", "does not exist"),
        ("inspect .", "not a Core ML package"),
        ("generate net.py hello", "is a file"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(run, arguments, message):
    result = run(*arguments.split())
    result.err = result.err.replace("noise that is no part of the report\n", "")
    assert message in result.error
    assert not list(Path().glob("*.ml*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_being_stopped_is_one_line(tmp_path, stop):
    script = Path(__file__).parents[2] / "scripts" / "convert_model.py"
    command = [sys.executable, script, "net.py:slow"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert "waiting\n" in iter(process.stderr.readline, "")
        process.send_signal(stop)
        assert process.stderr.read() == "mlxbridge: interrupted\n"
    assert process.returncode == 130


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "mlxbridge", "convert", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "--seq-len" in done.stdout
    assert imported.isdisjoint({"coremltools", "mlx_lm", "mlxbridge.runtime", "rich", "scipy"})


def test_a_terminal_gets_a_line_per_stage(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = run("convert", "net.py:build")
    assert result.status == 0 and "✓" in result.err and "Saving" in result.err


def test_doctor_fails_only_for_what_is_broken(run, monkeypatch):
    assert run("doctor").out.strip() == str(mlxbridge.status())
    monkeypatch.setattr(mlxbridge, "status", lambda: SimpleNamespace(broken=("CUDA",), to_dict=dict))
    assert run("doctor", "--json").status == 1
