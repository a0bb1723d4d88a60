"""The files that are written, as coremltools reads them."""

import importlib
import json
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge.capture import trace
from mlxbridge.coreml.runner import open_model
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.coreml.writer.package import relabel_package, write_package
from mlxbridge.coreml.writer.tensors import WeightFile
from mlxbridge.formats import Entry
from mlxbridge.lowering import Vocabulary, lower
from mlxbridge.precision import Precisions, prepared
from mlxbridge.weights.blobs import Blob


def written(path, **functions):
    report = write_package(path, functions)
    relabel_package(path, next(iter(functions)), {"note": "naïve"})
    return report


def entry(graph, inputs, outputs):
    return Entry(
        lower(prepared(graph, Precisions())[0], Vocabulary("Core ML"), {}, origins={}), inputs, outputs
    )


def test_the_weight_file_is_what_apples_writer_makes(tmp_path):
    import_coremltools()
    floats, codes = np.arange(11, dtype=np.float32), np.arange(11, dtype=np.uint8)
    theirs = importlib.import_module("coremltools.libmilstoragepython")._BlobStorageWriter(
        str(tmp_path / "theirs")
    )
    offsets = [
        theirs.write_float_data(floats),
        theirs.write_uint4_data(codes),
        theirs.write_uint8_data(codes),
    ]
    del theirs
    nibbles = Blob("uint4", (11,), codes[::2] | np.append(codes[1::2], np.uint8(0)) << 4)
    with (tmp_path / "ours").open("wb") as file:
        ours = WeightFile(file)
        messages = [ours.message(t) for t in (Blob.of(floats, "fp32"), nibbles, Blob.of(codes, "uint8"))]
        ours.finish()
    assert [message.blobFileValue.offset for message in messages] == offsets
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_functions_share_one_copy_of_their_weights(tmp_path, normal, validate):
    weight, path = normal(64, 64), tmp_path / "two sizes é.mlpackage"
    inputs = {"long": normal(7, 64), "short": normal(1, 64)}
    # Each trace computes its own copy of the doubled weight.
    functions = {
        name: entry(trace(lambda x: x @ (weight * 2), x), ["x"], ["y"]) for name, x in inputs.items()
    }
    assert written(path, **functions).stored_bytes == (64 * 64 + 64) * 4
    assert set(validate(path).functions) == set(inputs)
    description = import_coremltools().utils.load_spec(str(path)).description
    assert (description.defaultFunctionName, description.metadata.userDefined["note"]) == ("long", "naïve")
    for name, x in inputs.items():
        result = open_model(path, name).predict({"x": np.asarray(x)})["y"]
        np.testing.assert_allclose(result, x @ (weight * 2), atol=1e-4)


def test_every_feature_gets_a_legal_name_of_its_own(tmp_path, validate):
    def awkward(a, b, unused):
        return [a, a * b, a * b, mx.array([1.0, 2.0])]

    graph = trace(awkward, mx.array(2.0), mx.array(3.0), mx.ones(3))
    written(tmp_path / "m.mlpackage", main=entry(graph, ["state", "0.é", "c"], ["state", "t", "t", "n0"]))
    assert all(x.child_ops for x in validate(tmp_path / "m.mlpackage").functions["main"].inputs.values())
    model = open_model(tmp_path / "m.mlpackage")
    assert len({feature.name for feature in (*model.inputs, *model.outputs)}) == 7
    results = model.predict({x.name: np.full(x.shape, n, np.float32) for n, x in enumerate(model.inputs, 2)})
    assert [y.tolist() for y in results.values()] == [[2], [6], [6], [1, 2]]


@pytest.mark.parametrize("name", ["batch 1", "8", "func"])
def test_a_function_name_that_core_ml_forbids_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="does not allow a function named"):
        written(tmp_path / "m.mlpackage", **{name: entry(trace(mx.exp, mx.ones(2)), ["x"], ["y"])})
    assert not list(tmp_path.iterdir())


def test_converting_imports_neither_coremltools_nor_torch():
    script = (
        "import sys, mlx.core as mx, mlxbridge; mlxbridge.convert(mx.exp, mx.ones(2), verify=False);"
        "print(sorted({'coremltools', 'torch'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize(
    "step", [lambda x: x.T + 1, lambda x: x.T.reshape(3, 2) + 1, lambda x: mx.concatenate([x[1:], x[:1]])]
)
def test_a_deep_graph_needs_no_recursion(tmp_path, step):
    def deep(x):
        for _ in range(1100):
            x = step(x)
        return x

    x = mx.arange(6.0).reshape(3, 2)
    written(tmp_path / "m.mlpackage", main=entry(trace(deep, x), ["x"], ["y"]))
    result = open_model(tmp_path / "m.mlpackage").predict({"x": np.asarray(x)})["y"]
    np.testing.assert_array_equal(result, deep(x))


def test_the_manifest_lists_its_items_as_coremltools_does(tmp_path):
    def items(package):
        entries = json.loads((package / "Manifest.json").read_text())["itemInfoEntries"]
        return sorted(entries.values(), key=lambda item: item["name"])

    ours, theirs = tmp_path / "ours.mlpackage", tmp_path / "theirs.mlpackage"
    weight = mx.arange(64.0).reshape(8, 8)
    mlxbridge.convert(lambda x: x @ weight, mx.ones(8), verify=False).save(ours)
    models = import_coremltools().models
    model = models.MLModel(str(ours), skip_model_load=True)
    models.MLModel(model.get_spec(), weights_dir=model.weights_dir, skip_model_load=True).save(str(theirs))
    assert items(ours) == items(theirs)
