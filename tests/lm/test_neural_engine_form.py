"""What a language model's package looks like to the Neural Engine, and to the host that feeds it."""

import gc
import platform
import weakref
from itertools import islice
from pathlib import Path

import fake_mac
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from small_models import save_model
from ssm.small_recurrent_models import build, configuration

import mlxbridge
from mlxbridge.coreml.neural_engine import estimate
from mlxbridge.coreml.reader import read_package
from mlxbridge.lm.export import convert_cached, convert_logits
from mlxbridge.lm.loading import LanguageModel, load_model
from mlxbridge.lm.session import Session

IDS = np.random.default_rng(0).integers(50, size=60).tolist()


def functions(program):
    return [f for s in program.plan.segments for f in read_package(s.package).functions.values()]


def assert_reads_as(program, model, ends, tolerance):
    session, expected = Session.of(program), np.asarray(model(mx.array([IDS]))[0])
    for end in ends:
        logits = session.read(IDS[session.position : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "context", "widths"),
    [("llama", 64, {64}), ("llama", 70, {96}), ("sliding", 128, {32, 64, 128})],
)
def test_attention_is_aligned_and_its_cache_and_masks_are_float16(tmp_path, name, context, widths):
    model = load_model(save_model(tmp_path / "model", name, mx.bfloat16, vocab_size=17_000))
    program = convert_cached(model, context, chunk=8, verify=False)
    seen = set()
    for function in functions(program):
        assert {f.dtype.name for f in function.inputs[2:]} == {"float16"}
        assert {f.dtype.name for f in function.outputs if f.name != "logits"} == {"float16"}
        makers = {y: op for op in function.ops for y in op.outputs}
        for scores in (op.input("x") for op in function.ops if op.type == "softmax"):
            seen.add(scores.shape[-1])
            assert makers[scores].type == "add"
        found = estimate(function, 0)
        assert found.share_of_work == 1 and not found.notes
    assert seen == widths
    assert_reads_as(program, model, [3, 30, 31, 60], 2e-2)


def test_the_estimate_finds_fault_with_an_earlier_form():
    package = read_package(Path(__file__).parents[1] / "runtime/saves/version1/chat.mlpackage")
    assert any("float16 only" in reason for reason in estimate(package.function(), 0).leaving)

    def attend(x, cache):
        keys = mx.concatenate([cache, (x @ weight)[:, None]], axis=2)
        y = mx.softmax((x @ weight)[:, None] @ keys.swapaxes(2, 3), axis=-1) @ keys
        return y @ weight, keys[:, :, -1:]

    weight = mx.random.normal((64, 64)) / 8
    for slots, leaves in ((16384, True), (16383, False)):
        program = mlxbridge.convert(
            attend, mx.ones((1, 1, 64)), mx.ones((1, 1, slots - 8192, 64)), verify=False
        )
        found = estimate(functions(program)[0], 2 * 10**9)
        assert any("multiple of 32 wide" in reason for reason in found.leaving) == leaves
        assert any("padded to a multiple of 32" in note for note in found.notes) == leaves
        assert any("at most 1 GB" in note for note in found.notes)


def test_a_chunk_that_would_push_entries_out_is_refused(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))
    prefill = convert_cached(model, 32, chunk=8, verify=False)["prefill"]
    cache = {name: mx.zeros(x.shape, x.dtype) for name, x in prefill.signature.parameters["cache"].items()}
    prefill(mx.array([IDS[:8]]), mx.array([24]), cache)
    with pytest.raises(ValueError, match="position must hold values from 0 to 24"):
        prefill(mx.array([IDS[:8]]), mx.array([25]), cache)


def test_keys_that_float16_cannot_hold_get_a_float32_cache(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))
    attention = model.model.model.layers[0].self_attn
    attention.v_proj.weight *= 1e5
    attention.o_proj.weight *= 1e-2
    program = convert_cached(model, 64, chunk=8, verify=False)
    assert program.inputs[2].dtype == mx.float32
    assert_reads_as(program, model, [20, 21], 3e-2)


def test_core_ml_reads_the_cache_where_it_lies(tmp_path, monkeypatch):
    model = load_model(save_model(tmp_path / "model", "llama"))
    convert_cached(model, 64, chunk=8, verify=False).save(tmp_path / "m.mlpackage")
    fed = []

    class Recording(fake_mac.ModelProxy):
        def accepted(self, feature, array):
            fed.extend([id(array)] * (feature.name == "cache_keys_0"))
            return super().accepted(feature, array)

    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.3.1", ("", "", ""), "arm64"))
    monkeypatch.setenv("HOME", str(tmp_path))
    fake_mac.install(monkeypatch, Recording)
    program = mlxbridge.load(tmp_path / "m.mlpackage")
    session = Session.of(program)
    session.read(IDS[:20])
    assert set(fed) == {id(session.cache["keys_0"])}

    # Other callers of the same program leave the session's arrays alone.
    before = session.cache["keys_0"].copy()
    program["decode"](*(mx.ones(x.shape, x.dtype) for x in program.inputs[:2]), {
        name: mx.ones(x.shape, mx.float16) for name, x in session.cache.items()
    })  # fmt: skip
    assert_reads_as(program, model, [9, 10], 2e-2)
    np.testing.assert_array_equal(session.cache["keys_0"], before)
    # Core ML may let go of them a while after the last call.
    lent = weakref.ref(session.cache["keys_0"])
    del session, program
    gc.collect()
    assert lent() is not None


@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_model_in_parts_reads_as_a_whole(tmp_path, compression):
    folder = save_model(tmp_path / "model", "llama", num_hidden_layers=4, tie_word_embeddings=True)
    model, limit = load_model(folder), 70_000 if compression else 140_000
    program = convert_cached(model, 64, chunk=8, part_size=limit, compression=compression, verify=False)
    assert len(program.weights) == 2 and max(weights.stored_bytes for weights in program.weights) < limit
    for function in program.functions.values():
        first, second = function.plan.segments
        assert len(set(first.writes) & set(second.reads)) == 1
    program.save(tmp_path / "m.mlxbridge")
    assert_reads_as(
        mlxbridge.load(tmp_path / "m.mlxbridge"), model, [20, 21, 60], 0.2 if compression else 0.04
    )


def test_a_model_that_is_partly_mlx_generates(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))

    class Solving(type(model.model)):
        def __call__(self, ids, cache=None):
            logits = super().__call__(ids, cache)
            return mx.linalg.inv(logits[..., None, None] + 100, stream=mx.cpu)[..., 0, 0]

    model.model.__class__ = Solving
    program = convert_cached(model, 64, chunk=8, verify=False)
    assert program.plan.is_hybrid
    assert_reads_as(program, model, [20, 21], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "rwkv7"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 2e-2)])
def test_recurrent_families_have_a_cache(tmp_path, name, precision, tolerance):
    model = LanguageModel(build(name), configuration(name), tmp_path)
    program = convert_cached(model, 64, chunk=8, precision=precision, verify=False)
    assert not program.plan.is_hybrid
    assert_reads_as(program, model, [19, 20, 60], tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"rope_type": "dynamic", "factor": 6}, "max_position_embeddings": 24},
        {
            "rope_scaling": {"type": "dynamic", "factor": 3},
            "max_position_embeddings": 24,
            "rope_traditional": True,
        },
        {"model_type": "internlm2", "max_position_embeddings": 128},
    ],
)
def test_dynamic_rope_generates_mlx_lms_tokens(tmp_path, settings):
    folder = save_model(tmp_path / "model", "llama", **settings)
    program = convert_cached(load_model(folder), 64, chunk=8, precision="float32", verify=False)
    plain = mlx_lm.utils.load_model(folder)[0]
    expected = [token for token, _ in generate_step(mx.array(IDS[:21]), plain, max_tokens=40)]
    assert list(islice(Session.of(program).generate(IDS[:21]), 40)) == expected


def test_a_model_that_needs_its_position_in_python_is_told_to_use_seq_len(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))

    class Branching(type(model.model)):
        def __call__(self, ids, cache=None):
            return super().__call__(ids, cache) * (2 if cache and cache[0].offset > 99 else 1)

    model.model.__class__ = Branching
    with pytest.raises(mlxbridge.ConversionError, match=r"cannot use a fixed-size cache .*use --seq-len$"):
        convert_cached(model, 32, chunk=4)
    assert convert_logits(model, [4], verify=False).outputs[0].name == "logits"
