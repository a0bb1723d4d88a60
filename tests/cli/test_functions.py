"""The commands, given file.py:factory and .mlxfn sources."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge.cli.sources import load_examples

pytestmark = pytest.mark.filterwarnings("ignore::mlxbridge.coreml.runner.SimulatorWarning")

SOURCE = """
import signal, time
import mlx.core as mx
import mlx.nn as nn

def alone(seed=0):
    print("[noise that is no part of the report]")
    mx.random.seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 64))

def build():
    return alone(), (mx.random.normal((2, 64)),)

def other():
    return alone(1), mx.random.normal((2, 64))

def hybrid():
    return lambda a, b: mx.linalg.solve(a, b, stream=mx.cpu), (mx.eye(3), mx.ones(3))

def wide():
    return nn.Conv1d(2, 4, 15), mx.ones((1, 40, 2))

def kernel():
    twice = mx.fast.metal_kernel("twice", ["x"], ["y"], "y[0] = 2 * x[0];")
    launch = {"output_shapes": [(1,)], "output_dtypes": [mx.float32], "grid": (1, 1, 1)}
    return lambda x: twice(inputs=[x], threadgroup=(1, 1, 1), **launch), mx.ones(1)

def faulty():
    raise RuntimeError("first line\\nsecond line")

def leaves():
    raise SystemExit(0)

def slow():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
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
        ("convert net.py:alone --inputs 2x64:float33", "'float33' is not a dtype"),
        ("convert net.py:leaves", "net.py called sys.exit(0)"),
        ("convert net.py:build --chunk 8", "--chunk is for language models"),
        ("convert x --seq-len 8 --chunk 8", "--chunk is for a model with a cache"),
        ("convert net.py:faulty", "first line second line"),
        ("convert net.py:build --seq-len 8", "for language models"),
        ("convert net.py:build --compress zip", "int8"),
        ("convert net.py:build -o net.py", ".mlpackage or .mlxbridge"),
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
    assert message in run(*arguments.split()).error
    assert not list(Path().glob("*.ml*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.py:alone --inputs 3x64", "x must have shape (2, 64), not (3, 64)"),
        ("net.py:alone --inputs 2x64:int32", "x must be float32, not int32"),
        ("net.py:wide", "x must have shape (2, 64), not (1, 40, 2)"),
        ("net.py:build --min-agreement 0", "--min-agreement is for language models"),
    ],
)
def test_verify_refuses_what_does_not_fit(run, arguments, message):
    run("convert", "net.py:build")
    assert message in run("verify", "net.mlpackage", *arguments.split()).error


@pytest.mark.parametrize(
    ("source", "file", "damage", "message"),
    [
        ("build", "**/model.mlmodel", lambda data: data[:300], "truncated"),
        ("build", "**/weight.bin", lambda data: data[:3000], "truncated"),
        ("hybrid", "manifest.json", lambda data: data[:300], "damaged"),
        ("hybrid", "manifest.json", lambda data: b'{"name": "app"}', "not written by mlxbridge"),
        ("hybrid", "manifest.json", lambda data: data.replace(b'"version": ', b'"version": 9'), "newer"),
    ],
)
def test_a_damaged_foreign_or_newer_package_is_named(run, source, file, damage, message):
    package = run("convert", f"net.py:{source}", "--json").json["output"]
    (path,) = Path(package).glob(file)
    path.write_bytes(damage(path.read_bytes()))
    for command in (["inspect"], ["verify", f"net.py:{source}"], ["generate", "hello"]):
        error = run(command[0], package, *command[1:]).error
        assert Path(package).name in error and message in error


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:150], lambda data: b"some text" * 9])
def test_a_damaged_or_foreign_input_is_named(run, damage):
    np.save("x.npy", np.ones((2, 64), np.float32))
    mx.export_function("f.mlxfn", lambda x: x + mx.arange(64), mx.ones(64))
    for path in map(Path, ("x.npy", "f.mlxfn")):
        path.write_bytes(damage(path.read_bytes()))
    assert "x.npy is not a whole .npy file" in run("convert", "net.py:alone", "--inputs", "x.npy").error
    assert "f.mlxfn is not a function" in run("convert", "f.mlxfn").error


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_an_input_file_of_any_layout_gives_its_values(run, dtype, order):
    values = np.arange(128).reshape(2, 64)
    np.save("x.npy", values.astype(dtype, order))
    examples = load_examples("net.py:alone", [["x.npy"]], trusted=False)
    np.testing.assert_array_equal(examples["main"].args[0], values)


def test_an_input_file_must_hold_numbers(run):
    np.save("x.npy", ["a"])
    assert "x.npy must hold numbers" in run("convert", "net.py:alone", "--inputs", "x.npy").error


def test_a_stored_kernel_runs_only_on_request(run):
    fn, x = runpy.run_path("net.py")["kernel"]()
    mx.export_function("f.mlxfn", fn, x)
    assert "--trust-remote-code" in run("convert", "f.mlxfn").error
    assert run("convert", "net.py:kernel").status == 0
    assert "--trust-remote-code" in run("verify", "net.mlxbridge", "net.py:kernel").error
    assert run("verify", "net.mlxbridge", "net.py:kernel", "--trust-remote-code").status == 0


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


def test_examples_a_metric_and_float32_modules(run):
    Path("judge.py").write_text("def gap(got, want):\n    return abs(got - want).max()\n")
    np.save("loud.npy", np.full((2, 64), 9, np.float32))
    options = ["--example", "loud.npy", "--metric", "judge.py:gap", "--tolerance", 0.5]
    found = run("convert", "net.py:build", *options, "--keep-float32", "layers.0", "--json").json[
        "verification"
    ]
    assert [c["name"] for c in found["comparisons"] if not c["is_probe"]] == ["the example", "examples[0]"]
    assert list(found["errors"]) == ["metric"] and "Linear in layers.0" in found["kept_float32"]
