"""The macOS runner, on coremltools' real Python layer with a stand-in for its native bridge."""

import gc
import json
import platform
import shutil
import sys
import weakref

import fake_mac
import numpy as np
import pytest
from mil_programs import ct, mb, saved, types

from mlxbridge.cli import main
from mlxbridge.coreml import compiled, runner
from mlxbridge.coreml.stored import PackageError
from mlxbridge.errors import MLXBridgeError

X = np.arange(6, dtype=np.float32).reshape(2, 3)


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


def test_core_ml_never_holds_the_last_reference_to_an_input(package, mac):
    model = runner.open_model(package)
    model.predict({"x": X}), model.predict({"x": X + 1})
    assert mac.fed[0] is mac.fed[1]
    buffer = weakref.ref(mac.fed[0])
    del model, mac.fed[:]
    gc.collect()
    assert buffer() is not None


def test_a_package_compiles_once_wherever_it_lies_and_again_when_it_changes(package, mac, tmp_path):
    first = compiled.compiled_path(package)
    assert compiled.compiled_path(scaled(tmp_path / "other.mlpackage", 3)) != first
    mac(compileModel=None)
    assert compiled.compiled_path(shutil.copytree(package, tmp_path / "copy.mlpackage")) == first


def test_a_broken_entry_is_rebuilt_and_the_cache_is_bounded(package, mac, tmp_path, monkeypatch):
    first = compiled.compiled_path(package)
    (first / "coremldata.bin").unlink()
    assert (
        compiled.compiled_path(shutil.copytree(package, tmp_path / "no suffix")) / "coremldata.bin"
    ).exists()
    monkeypatch.setattr(compiled, "_MOST_MODELS", 1)
    second = compiled.compiled_path(scaled(tmp_path / "other.mlpackage", 3))
    assert list(first.parent.iterdir()) == [second]


@pytest.mark.parametrize("fault", ["wrong", "error"])
def test_it_steps_down_from_a_compute_unit_that_fails(package, mac, fault):
    def predict(self, data, state):
        results = fake_mac.ModelProxy.predict(self, data, state)
        if self.compute_units == "ALL" and fault == "error":
            raise RuntimeError("error -14")
        return {name: y * (self.compute_units != "ALL") for name, y in results.items()}

    mac(predict=predict)
    model = runner.open_model(package)
    with pytest.warns(UserWarning, match="uses CPU_AND_GPU, because with ALL"):
        np.testing.assert_array_equal(model.predict({"x": X})["y"], 2 * X[::-1])
    assert model.predict({"x": X + 1})["total"] == 42


def test_a_model_that_is_wrong_everywhere_gives_no_result(package, mac):
    mac(predict=lambda *_: {"y": np.full((2, 3), np.nan), "total": np.float32([30])})
    with pytest.raises(PackageError, match="with CPU_ONLY, y disagreed with the simulator"):
        runner.open_model(package).predict({"x": X})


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
    with pytest.warns(runner.SimulatorWarning, match="run in the simulator"):
        assert runner.open_model(package).backend == "simulator"
