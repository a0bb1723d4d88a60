"""The macOS runner, on coremltools' real Python layer with a stand-in for its native bridge."""

import gc
import json
import os
import platform
import shutil
import sys
import tempfile
import weakref
from types import SimpleNamespace

import fake_mac
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mil_programs import ct, mb, saved, types

import mlxbridge
from mlxbridge.cli import main
from mlxbridge.coreml import compiled, format, runner
from mlxbridge.errors import ConversionError, MLXBridgeError, PackageError
from mlxbridge.runtime import Example, convert_functions

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LAYER = nn.Linear(8, 8)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Calling it swaps in another bridge. `mac.fed` lists the arrays that Core ML was given."""

    class Recording(fake_mac.ModelProxy):
        def accepted(self, feature, array):
            install.fed.append(array)
            return super().accepted(feature, array)

    def install(**methods):
        fake_mac.install(monkeypatch, type("Proxy", (Recording,), methods))

    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.3.1", ("", "", ""), "arm64"))
    monkeypatch.setenv("HOME", str(tmp_path))
    install.fed = []
    install()
    return install


def scaled(path, factor=2):
    def build(x):
        y = mb.mul(x=mb.gather(x=x, indices=[1, 0]), y=np.float16(factor), name="y")
        return y, mb.reduce_sum(x=y, name="total")

    return saved(path, build, ((2, 3), types.fp16))


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return scaled(tmp_path_factory.mktemp("runner") / "m.mlpackage")


def test_results_are_the_callers_own_in_their_declared_types(package, mac):
    model = runner.open_model(package)
    results = model.predict({"x": X.astype(np.float16)[::-1]})
    assert model.backend == "coreml"
    assert results["y"].dtype == np.float16 and results["y"].flags.c_contiguous
    np.testing.assert_array_equal(results["y"], 2 * X)
    assert results["total"].shape == () and results["total"] == 30


def test_core_ml_never_holds_the_last_reference_to_an_input(package, mac, monkeypatch):
    model = runner.open_model(package)
    model.predict({"x": X}), model.predict({"x": X + 1})
    assert mac.fed[0] is mac.fed[1]
    buffer = weakref.ref(mac.fed[0])
    del model, mac.fed[:]
    gc.collect()
    assert buffer() is not None
    monkeypatch.setattr(runner, "_LINGER_SECONDS", 0)
    runner.open_model(package).predict({"x": X})
    assert buffer() is None


def compiled_path(package):
    """For a model that is closed at once."""
    return compiled.cached_model(package, lambda: None)


def test_a_package_compiles_once_wherever_it_lies_and_again_when_it_changes(package, mac, tmp_path):
    first = compiled_path(package)
    assert compiled_path(scaled(tmp_path / "other.mlpackage", 3)) != first
    mac(compileModel=None)
    assert compiled_path(shutil.copytree(package, tmp_path / "copy.mlpackage")) == first


def test_a_broken_entry_is_rebuilt_and_the_cache_is_bounded(package, mac, tmp_path, monkeypatch):
    first = compiled_path(package)
    (first / "coremldata.bin").unlink()
    assert (compiled_path(shutil.copytree(package, tmp_path / "no suffix")) / "coremldata.bin").exists()
    monkeypatch.setattr(compiled, "_MOST_MODELS", 1)
    second = compiled_path(scaled(tmp_path / "other.mlpackage", 3))
    assert list(first.parent.iterdir()) == [second]


def test_an_open_model_stays_in_a_full_cache(package, mac, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_MOST_MODELS", 1)
    models = [runner.open_model(path) for path in (package, scaled(tmp_path / "other.mlpackage", 3))]
    assert [model.predict({"x": X})["total"] for model in models] == [30, 45]


def test_a_package_of_links_compiles(package, mac, tmp_path):
    linked = shutil.copytree(package, tmp_path / "linked.mlpackage", copy_function=os.symlink)
    assert runner.open_model(linked).predict({"x": X})["total"] == 30


def refuse(*_):
    """Core ML's reports are the description of a dictionary, on several lines."""
    raise RuntimeError('{\n    NSLocalizedDescription = "error -14";\n}')


@pytest.mark.parametrize(
    ("compile_model", "message"),
    [
        (refuse, r'could not compile .*: \{ NSLocalizedDescription = "error -14"; \}$'),
        (lambda _: tempfile.mkdtemp(), "left no compiled model"),
    ],
)
def test_a_failure_to_compile_is_one_line(package, mac, compile_model, message):
    mac(compileModel=staticmethod(compile_model))
    with pytest.raises(PackageError, match=message):
        runner.open_model(package)


def test_a_later_failure_is_a_package_error(package, mac):
    model = runner.open_model(package)
    model.predict({"x": X})
    mac.fed = SimpleNamespace(append=refuse)
    with pytest.raises(PackageError, match=r"could not run .*error -14"):
        model.predict({"x": X})


@pytest.mark.parametrize("fault", ["wrong", "error"])
def test_it_steps_down_from_a_compute_unit_that_fails(package, mac, fault):
    def predict(self, data, state):
        results = fake_mac.ModelProxy.predict(self, data, state)
        if self.compute_units == "CPU_AND_NE" and fault == "error":
            raise RuntimeError("error -14")
        return {name: y * (self.compute_units != "CPU_AND_NE") for name, y in results.items()}

    mac(predict=predict)
    model = runner.open_model(package)
    with pytest.warns(UserWarning, match="uses cpu_and_gpu, because with cpu_and_ne"):
        np.testing.assert_array_equal(model.predict({"x": X})["y"], 2 * X[::-1])
    assert model.predict({"x": X + 1})["total"] == 42


def test_a_model_that_is_wrong_everywhere_gives_no_result(package, mac):
    mac(predict=lambda *_: {"y": np.full((2, 3), np.nan), "total": np.float32([30])})
    with pytest.raises(PackageError, match="with cpu_only, y disagreed with the simulator"):
        runner.open_model(package).predict({"x": X})


def altered(change):
    """A `predict` whose results pass through `change`."""
    return lambda *arguments: {k: change(y) for k, y in fake_mac.ModelProxy.predict(*arguments).items()}


def test_a_result_of_another_shape_is_wrong(package, mac):
    mac(predict=altered(lambda y: y.T))
    with pytest.raises(PackageError, match="y disagreed with the simulator"):
        runner.open_model(package).predict({"x": X})


@pytest.mark.filterwarnings("error::UserWarning")
def test_rounding_noise_and_near_ties_may_differ_from_the_simulators(mac):
    def fn(x):
        return (x - x.mean()).sum(), x.argmax()

    x = mx.array([10.1, 20.3, 33.3, 33.3, 47.7, 47.7])
    program = mlxbridge.convert(fn, x, verify=False)
    mac(predict=altered(lambda y: y + 1 if y.dtype == np.int32 else np.zeros_like(y)))
    assert [y.item() for y in program(x)] == [0, 5]


def test_a_bad_first_input_does_not_use_up_the_check(mac):
    program = mlxbridge.convert(lambda i: mx.array(X)[i], mx.array([1]), verify=False)
    mac(predict=altered(np.negative))
    with pytest.raises(PackageError, match="index 7 is out of bounds"):
        program(mx.array([7]))
    with pytest.raises(PackageError, match="disagreed with the simulator"):
        program(mx.array([1]))


def test_a_package_that_the_simulator_cannot_run_goes_unchecked(mac, tmp_path):
    path = saved(tmp_path / "m.mlpackage", lambda x: mb.random_categorical(x=x, name="y"), (2, 3))
    mac(__init__=lambda *_: None, predict=lambda *_: {"y": np.float32([[2], [1]])})
    assert runner.open_model(path).predict({"x": X})["y"].tolist() == [[2], [1]]


def test_conversion_compares_core_mls_own_results_with_mlx(mac, tmp_path):
    x = mx.array(X)
    program = convert_functions({"exp": Example(mx.exp, [x]), "sin": Example(mx.sin, [x])})
    assert program.report.runner == "coreml" and mlxbridge.verify(program["sin"], mx.sin, -x)
    mac(predict=altered(lambda y: 1.03 * y))  # too little for the runner's own check
    with pytest.raises(
        ConversionError, match=r"Run by Core ML with cpu_and_gpu, the program disagrees .* off by 0\.03"
    ):
        mlxbridge.convert(mx.exp, x)


def test_the_trials_of_a_repair_stay_out_of_the_cache(mac, tmp_path):
    program = mlxbridge.convert(lambda x: LAYER((LAYER(x) + 1000) - 1000), mx.ones((2, 8)))
    assert "Add" in program.report.kept_float32
    assert len(list(tmp_path.rglob("*.mlmodelc"))) == 2  # the first attempt and the result


@pytest.mark.parametrize(
    ("precision", "asked", "used"),
    [("float16", "auto", "cpu_and_ne"), ("float32", "auto", "cpu_and_gpu"), ("float16", "all", "all")],
)
def test_compute_units(mac, tmp_path, precision, asked, used):
    seen, x = set(), mx.ones((2, 8))
    mac(predict=lambda self, *rest: seen.add(self.compute_units) or fake_mac.ModelProxy.predict(self, *rest))
    program = mlxbridge.convert(LAYER, x, precision=precision, compute_units=asked)
    assert program.report.compute_units == used and f"Core ML with {used}" in str(program.report)
    program.save(tmp_path / "m.mlpackage")
    loaded = mlxbridge.load(tmp_path / "m.mlpackage", compute_units=asked)
    assert mx.allclose(loaded(x), LAYER(x), atol=1e-2)
    assert loaded["main"].compute_units == used and seen == {used.upper()}


def test_chosen_units_that_are_wrong_are_an_error(package, mac):
    mac(predict=altered(np.negative))
    with pytest.raises(PackageError, match=r": with cpu_and_ne, y, total disagreed with the simulator$"):
        mlxbridge.load(package, compute_units="cpu_and_ne")(X)
    with pytest.raises(ValueError, match=r'compute_units must be "auto", .* not \'ane\''):
        mlxbridge.load(package, compute_units="ane")


def test_the_first_check_is_remembered(package, mac, monkeypatch):
    def predict(self, data, state):
        results = fake_mac.ModelProxy.predict(self, data, state)
        return {name: y * (self.compute_units != "CPU_AND_NE") for name, y in results.items()}

    mac(predict=predict)
    with pytest.warns(UserWarning, match="uses cpu_and_gpu"):
        mlxbridge.load(package)(X)
    monkeypatch.setattr(runner.CoreMLModel, "_simulated", None)
    again = mlxbridge.load(package)
    assert again(X)[1].item() == 30 and again["main"].compute_units == "cpu_and_gpu"


def test_inspect_says_when_there_is_no_compute_plan(mac, tmp_path, capsys):
    x = mx.array(X)
    convert_functions({"exp": Example(mx.exp, [x]), "sin": Example(mx.sin, [x])}).save(
        tmp_path / "m.mlpackage"
    )
    main(["inspect", str(tmp_path / "m.mlpackage")])
    first, second = capsys.readouterr().out.split("Function ")[1:]
    assert "compute plan on this Mac" in first
    assert "no compute plan: Core ML plans only a package's default function, exp" in second


def test_compile_runs_in_core_ml_or_else_in_mlx(mac, monkeypatch):
    monkeypatch.setattr(format, "_is_ready", format._is_ready.__wrapped__)
    x = mx.array(X)
    np.testing.assert_array_equal(mlxbridge.compile(mx.square)(x), X * X)
    assert len(mac.fed) == 2
    mac(compileModel=staticmethod(refuse))
    with pytest.warns(RuntimeWarning, match=r"runs this call in MLX.*error -14"):
        np.testing.assert_array_equal(mlxbridge.compile(mx.negative)(x), -X)


def test_a_state_lasts_between_calls(mac, tmp_path):
    specs = [mb.TensorSpec((1,), types.fp16), mb.StateTensorSpec((1,), types.fp16)]

    @mb.program(input_specs=specs, opset_version=ct.target.iOS18)
    def program(x, total):
        return mb.coreml_update_state(state=total, value=mb.add(x=x, y=mb.read_state(input=total)), name="y")

    ct.convert(program, minimum_deployment_target=ct.target.iOS18).save(str(tmp_path / "m.mlpackage"))
    model = runner.open_model(tmp_path / "m.mlpackage")
    assert [model.predict({"x": [2]})["y"].item() for _ in range(3)] == [2, 4, 6]


def test_inspect_shows_the_compute_plan(package, mac, capsys):
    assert main(["inspect", str(package), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)["functions"]["main"]["segments"][0]["compute_plan"]
    assert [(op["type"], op["device"]) for op in plan][:2] == [("gather", "CPU"), ("mul", "Neural Engine")]
    main(["inspect", str(package)])
    assert "Neural Engine, 50.0% of the cost" in capsys.readouterr().out


def test_the_compute_plan_leaves_out_what_is_placed_nowhere(mac):
    program = mlxbridge.convert(LAYER, mx.ones((2, 8)), verify=False)  # between two casts
    assert [op.type for op in runner.open_model(program.plan.segments[0].package).compute_plan()] == [
        "linear"
    ]


def test_probe_tells_ready_from_broken(package, mac, monkeypatch):
    assert runner.probe()["Core ML"][0] == "ready"
    assert runner.probe()["Neural Engine"] == ("ready", "16 cores")
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", None)
    assert runner.probe()["Core ML"][0] == "broken"
    with pytest.raises(MLXBridgeError, match="cannot reach Core ML"):
        runner.open_model(package)


@pytest.mark.parametrize(("system", "reason"), [("Linux", "needs macOS;"), ("Darwin", "needs macOS 15")])
def test_without_core_ml_the_simulator_runs(package, monkeypatch, system, reason):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.6", ("", "", ""), "arm64"))
    state, detail = runner.probe()["Core ML"]
    assert state == "absent" and reason in detail
    program = mlxbridge.load(package)
    with pytest.warns(runner.SimulatorWarning, match="run in the simulator"):
        assert program(X)[1].item() == 30
    assert program["main"].runner == "simulator"


def test_sizes_that_vary_go_to_the_gpu(mac):
    program = mlxbridge.convert(LAYER, mlxbridge.Flexible(mx.random.normal((4, 8)), {0: (1, 9)}))
    assert (program.report.compute_units, program.report.float16_share) == ("cpu_and_gpu", 1)
    for rows in (9, 1, 5):
        np.testing.assert_allclose(program(mx.ones((rows, 8))), LAYER(mx.ones((rows, 8))), atol=1e-2)
