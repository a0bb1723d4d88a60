"""Converting, checking, saving and loading in Core AI."""

import asyncio
import hashlib
import importlib
import json
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from coreai import authoring as ai

import mlxbridge
from mlxbridge import ConversionError, Example, MLXBridgeError
from mlxbridge.coreai import library, model, ops, runner

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def layers():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)).eval()


@pytest.fixture(scope="module")
def x():
    return mx.random.normal((8, 32), key=mx.random.key(1))


@pytest.fixture(scope="module")
def program(layers, x):
    return mlxbridge.convert(layers, x, format="coreai", metadata={"author": "Zoë", "note": "左"})


@pytest.fixture
def saved(program, tmp_path):
    program.save(tmp_path / "my model.aimodel")
    return tmp_path / "my model.aimodel"


def test_the_report_says_what_ran(program, layers, x):
    report = program.report
    assert (report.ok, report.runner, report.float16_share, report.crossings) == (True, "coreai", 1, 2)
    assert report.verdict.startswith("Run by Core AI in float16")
    assert report.neural_engine_share is None and "expected on the Neural Engine" not in str(report)
    exact = mlxbridge.convert(layers, x, format="coreai", precision="float32").report
    assert exact.verdict.startswith("Run by Core AI in float32") and exact.error < 1e-5


def test_a_save_loads_verifies_and_saves_again(saved, program, layers, x, capfd):
    loaded = mlxbridge.load(saved)
    assert mx.array_equal(loaded(x), program(x))
    assert loaded.metadata == {"author": "Zoë", "note": "左"}
    assert ai.AIModelAsset.load(saved).metadata.author == "Zoë"
    report = mlxbridge.verify(loaded, layers, x + 1)
    assert report and report.float16_share == 1
    assert not mlxbridge.verify(loaded, lambda x: layers(x) * 1.1, x)
    loaded.metadata = {}
    loaded.save(saved)
    assert mlxbridge.load(saved).metadata == {}
    assert capfd.readouterr().err == ""


def test_a_save_names_no_path_of_this_machine(saved):
    assert not [file for file in saved.iterdir() if str(ROOT).encode() in file.read_bytes()]


def test_a_download_cache_may_rename_and_link_it(saved, program, x):
    cached = saved.with_name("0123abcd")
    cached.mkdir()
    for file in saved.iterdir():
        (cached / file.name).symlink_to(file)
    assert mx.array_equal(mlxbridge.load(cached)(x), program(x))


def test_a_program_is_saved_only_in_its_own_format(program, tmp_path):
    with pytest.raises(ValueError, match=r'Core AI program: save it as m\.aimodel.*format="coreml"'):
        program.save(tmp_path / "m.mlpackage")
    with pytest.raises(ValueError, match=r'Core ML program: save it as m\.mlpackage.*format="coreai"'):
        mlxbridge.convert(mx.sin, mx.ones(2)).save(tmp_path / "m.aimodel")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["main.mlirb", "main.hash", "metadata.json"])
@pytest.mark.parametrize("damage", ["deleted", "truncated", "flipped"])
def test_damage_is_refused_before_the_runtime_sees_it(saved, name, damage):
    data = (saved / name).read_bytes()
    (saved / name).unlink()
    if damage != "deleted":
        (saved / name).write_bytes(data[: len(data) // 2] if damage == "truncated" else b"\x01" + data[1:])
    with pytest.raises(MLXBridgeError, match=r"my model\.aimodel"):
        mlxbridge.load(saved)


@pytest.mark.parametrize("text", ["a\0b", "\udcff"])
def test_text_that_the_runtime_would_cut_or_crash_on(saved, text):
    loaded = mlxbridge.load(saved)
    with pytest.raises(ValueError, match="must be Unicode text"):
        mlxbridge.Program(loaded.functions, {"note": text}).save(saved)
    assert mlxbridge.load(saved).metadata == loaded.metadata


def test_a_hybrid_bundle(tmp_path):
    weight = mx.random.normal((16, 16), key=mx.random.key(0)) / 16

    def refine(a):
        return mx.linalg.solve(a @ weight + mx.eye(16), a, stream=mx.cpu) @ weight

    a = mx.random.normal((16, 16), key=mx.random.key(1))
    hybrid = mlxbridge.convert(refine, a, format="coreai", precision="float32")
    assert [segment.backend for segment in hybrid.plan.segments] == ["coreai", "mlx", "coreai"]
    assert "solve: Core AI has no op" in str(hybrid.plan)
    with pytest.raises(ConversionError, match="Save the program as a bundle"):
        hybrid.save(tmp_path / "m.aimodel")
    for _ in range(2):
        hybrid.save(tmp_path / "m.mlxbridge")
    assert mlxbridge.verify(mlxbridge.load(tmp_path / "m.mlxbridge"), refine, 2 * a)
    shutil.rmtree(tmp_path / "m.mlxbridge/segment0.aimodel")
    shutil.copytree(tmp_path / "m.mlxbridge/segment1.aimodel", tmp_path / "m.mlxbridge/segment0.aimodel")
    with pytest.raises(MLXBridgeError, match="from another save"):
        mlxbridge.load(tmp_path / "m.mlxbridge")


@pytest.mark.parametrize(("precision", "width"), [("float16", 2), ("float32", 4)])
def test_functions_and_tied_layers_share_one_copy_of_a_weight(precision, width, tmp_path):
    table = nn.Embedding(2000, 64)

    def logits(ids):
        return table.as_linear(table(ids))

    sizes = {f"length_{n}": Example(logits, [mx.arange(n)]) for n in (3, 5)}
    both = mlxbridge.convert_functions(sizes, format="coreai", precision=precision, verify=False)
    both.save(tmp_path / "m.aimodel")
    assert 1 <= (tmp_path / "m.aimodel/main.mlirb").stat().st_size / (table.weight.size * width) < 1.1
    assert mlxbridge.verify(mlxbridge.load(tmp_path / "m.aimodel"), logits, mx.arange(5) + 7)


def test_every_feature_gets_a_name_of_its_own():
    def echo(**arrays):
        return arrays["return"], arrays["return"], mx.ones(2), arrays["größe"] > 0

    arrays = {name: mx.array([i, -1.0]) for i, name in enumerate(["return", "return_", "größe", "2d"])}
    echoed = mlxbridge.convert(echo, **arrays, format="coreai")
    assert [y.tolist() for y in echoed(**arrays)] == [y.tolist() for y in echo(**arrays)]


def test_images_are_refused_and_a_classifier_keeps_its_labels(layers, x, tmp_path):
    with pytest.raises(ConversionError, match="pass the pixels as an array"):
        mlxbridge.convert(mx.mean, mlxbridge.Image(np.zeros((4, 4, 3), np.uint8)), format="coreai")
    classifier = mlxbridge.Classifier(lambda x: mx.softmax(layers(x), axis=-1), list("abcd"))
    mlxbridge.convert(classifier, x[:1], format="coreai", verify=False).save(tmp_path / "m.aimodel")
    assert mlxbridge.load(tmp_path / "m.aimodel")(x[:1])[0] == "abcd"[layers(x[:1]).argmax().item()]


def test_the_first_op_to_diverge_is_named(monkeypatch):
    monkeypatch.setitem(ops.OPS, "tanh", lambda result, x: ai.sin(x))
    with pytest.raises(ConversionError, match="first op to diverge is Tanh"):
        mlxbridge.convert(lambda x: mx.exp(mx.tanh(mx.cos(x))), mx.arange(4.0), format="coreai")


def test_what_would_overflow_a_neural_engine_is_seen(x):
    weight = mx.ones((32, 32))
    summed = mlxbridge.convert(lambda x: x @ weight, x, format="coreai", verify=False)
    (segment,) = summed.plan.segments
    assert segment.examine([mx.full(x.shape, 10.0)], None)[1] is None
    overflows = {segment.examine([mx.full(x.shape, 2.0**n * 1.5)], None)[1] for n in range(10, 15)}
    assert "a linear gives 49152, and past 32752 overflows on the Neural Engine" in overflows


def test_large_attention_is_checked_on_a_copy_and_the_report_says_so(monkeypatch, tmp_path):
    mx.random.seed(0)
    attention = nn.MultiHeadAttention(16, 2)

    def attend(x):
        x = mx.fast.rms_norm(x, None, 1e-5)
        return attention(x, x, x)

    monkeypatch.setattr(model, "_MOST_IN_FLOAT16", 2000)
    sizes = {f"length_{n}": Example(attend, [mx.random.normal((1, n, 16))]) for n in (2, 12)}
    both = mlxbridge.convert_functions(sizes, format="coreai")
    assert both.report.runner == "coreai_widened"
    assert "but for float32 sums in attention" in both.report.verdict and "not run" in str(both.report)
    both.save(tmp_path / "m.aimodel")
    later = mlxbridge.verify(mlxbridge.load(tmp_path / "m.aimodel"), attend, mx.random.normal((1, 12, 16)))
    assert later and later.runner == "coreai"


def test_calls_from_threads_and_from_an_event_loop(program, x):
    inputs = [np.asarray(x) + i for i in range(8)]
    expected = [np.asarray(program(each)) for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda x: np.asarray(program(x)), inputs)), expected)

    async def in_a_notebook():
        return program(x)

    np.testing.assert_array_equal(asyncio.run(in_a_notebook()), expected[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_where_it_would_hang(program):
    running = program.plan.segments[0].model()

    def child():
        with pytest.raises(MLXBridgeError, match='start workers with "spawn"'):
            running.predict({"x": np.zeros((8, 32), np.float32)})

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.fixture
def foreign(tmp_path):
    with ai.Module.create() as module:

        @ai.graph
        def peak(
            rows: Annotated[ai.Value, ai.TensorType((-1, 2), np.float16)],
            count: Annotated[ai.Value, ai.TensorType((), np.int8)],
        ) -> Annotated[ai.Value, ai.TensorType((1, 2), np.float16, "largest")]:
            return ai.broadcasting_mul(ai.reduce_max(rows, [0]), ai.cast(count, np.float16))

    asset = ai.AIProgram(module).save_asset(tmp_path / "foreign.aimodel")
    asset.update_metadata(
        lambda stored: (stored.set_custom("sizes", [1, 2]), setattr(stored, "license", "MIT"))
    )
    return asset.path


def test_another_tools_model(foreign):
    loaded = mlxbridge.load(foreign)
    assert loaded(np.array([[1.0, 5], [3, 2]]), count=np.array(2)).tolist() == [[6, 10]]
    assert (json.loads(loaded.metadata["sizes"]), loaded.metadata["license"]) == ([1, 2], "MIT")
    for rows, count, cause in [((0, 2), 1, "is empty"), ((2, 3), 1, "shape"), ((2, 2), 300, "int8")]:
        with pytest.raises(ValueError, match=cause):
            loaded(np.ones(rows), np.array(count))
    with pytest.raises(MLXBridgeError, match="did not write"):
        mlxbridge.convert(mx.sin, mx.ones(2), format="coreai").save(foreign)


def test_a_program_that_does_not_parse(foreign):
    (foreign / "main.mlirb").write_bytes(b"junk")
    (foreign / "main.hash").write_bytes(hashlib.sha256(b"junk").digest())
    with pytest.raises(MLXBridgeError, match="finds no function"):
        mlxbridge.load(foreign)


@pytest.mark.parametrize(
    ("units", "wanted"),
    [("auto", None), ("all", None), ("cpu_only", "cpu"), ("cpu_and_ne", "engine"), ("cpu_and_gpu", "gpu")],
)
def test_compute_units_on_a_mac(monkeypatch, units, wanted):
    options = library.runtime().SpecializationOptions
    monkeypatch.setattr(options, "is_supported", lambda: True)
    monkeypatch.setattr(options, "cpu_only", lambda: "cpu")
    monkeypatch.setattr(options, "from_preferred_compute_unit_kind", lambda kind: kind)
    kinds = SimpleNamespace(neural_engine=lambda: "engine", gpu=lambda: "gpu")
    monkeypatch.setattr(library.runtime(), "ComputeUnitKind", kinds, raising=False)
    assert runner._specialization(units) == wanted


@pytest.mark.parametrize("seed", range(20))
def test_random_program(monkeypatch, seed):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    converted = importlib.import_module("fuzz_conversion").run_case(seed, "coreai")
    assert {segment.backend for segment in converted.plan.segments} <= {"coreai", "mlx"}


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_are_unrolled(layer):
    recurrent = mlxbridge.convert(layer(4, 8), mx.ones((2, 5, 4)), format="coreai", precision="float32")
    assert recurrent.report.ok and not recurrent.plan.is_hybrid
