import json
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mil_programs import edit, mb, model_file, saved

from mlxbridge.coreml.reader import read_package
from mlxbridge.coreml.simulator import Simulator
from mlxbridge.errors import PackageError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def build(x):
        return mb.softmax(x=mb.linear(x=x, weight=np.ones((16, 4), np.float32)))

    return saved(tmp_path_factory.mktemp("reader") / "m.mlpackage", build, (2, 4))


def truncate(file, size):
    file.write_bytes(file.read_bytes()[:size])


def weights(package):
    return model_file(package).parent / "weights" / "weight.bin"


def point_manifest_outside(package):
    manifest = json.loads((package / "Manifest.json").read_text())
    manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = "../../other"
    (package / "Manifest.json").write_text(json.dumps(manifest))


def point_weights_outside(_, block):
    block.operations[0].attributes["val"].blobFileValue.fileName = "@model_path/../../../other"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda p: (p / "Manifest.json").unlink(), "not a Core ML package"),
        (lambda p: truncate(p / "Manifest.json", 40), "Manifest.json is damaged"),
        (lambda p: truncate(model_file(p), 300), "truncated or damaged"),
        (lambda p: truncate(model_file(p), 0), "only ML programs"),
        (lambda p: truncate(weights(p), 200), "weight file is truncated"),
        (lambda p: truncate(weights(p), 0), "weight file is truncated"),
        (lambda p: weights(p).unlink(), "weight.bin' is missing"),
        (point_manifest_outside, "points outside"),
        (lambda p: edit(p, point_weights_outside), "points outside"),
        (lambda p: edit(p, lambda _, block: block.operations.pop(0)), "before defining it"),
    ],
)
def test_damage_is_named(original, tmp_path, damage, message):
    package = shutil.copytree(original, tmp_path / "café model.mlpackage")
    damage(package)
    with pytest.raises(PackageError, match=message):
        read_package(package).function()


def newer_opset(model, block):
    function = model.mlProgram.functions["main"]
    function.opset = "CoreML10"
    function.block_specializations[function.opset].CopyFrom(block)


def newer_specification(model, block):
    model.specificationVersion = 11


@pytest.mark.parametrize("advance", [newer_opset, newer_specification])
def test_a_package_for_a_newer_core_ml_is_not_simulated(original, tmp_path, advance):
    with pytest.raises(PackageError, match="newer Core ML"):
        Simulator(edit(shutil.copytree(original, tmp_path / "m.mlpackage"), advance))


@settings(max_examples=400)
@given(st.integers(0, 10_000), st.integers(0, 255))
def test_a_changed_byte_never_gives_another_kind_of_error(original, place, byte):
    content = model_file(original).read_bytes()
    place %= len(content)
    model_file(original).write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
    try:
        with suppress(PackageError):
            model = Simulator(original)
            results = model.predict({x.name: np.ones([n or 1 for n in x.shape or ()]) for x in model.inputs})
            assert list(results) == [output.name for output in model.outputs]
    finally:
        model_file(original).write_bytes(content)


def test_reading_does_not_import_coremltools(original):
    code = "import sys, mlxbridge.coreml.reader as r; r.read_package(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, original], text=True).split()
    assert "coremltools" not in modules
