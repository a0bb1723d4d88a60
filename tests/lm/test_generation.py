from itertools import islice

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import ChunkedKVCache
from small_models import CONFIGS, save_model

import mlxbridge
from mlxbridge.coreml.reader import read_package
from mlxbridge.lm.export import convert_cached
from mlxbridge.lm.loading import load_model
from mlxbridge.lm.session import Session

pytestmark = pytest.mark.filterwarnings("ignore::mlxbridge.coreml.runner.SimulatorWarning")
IDS = np.random.default_rng(0).integers(256, size=60).tolist()


@pytest.fixture(scope="module", params=CONFIGS)
def converted(request, tmp_path_factory):
    """The saved float32 program, and the model as mlx-lm loads it."""
    folder = save_model(tmp_path_factory.mktemp("lm") / "model", request.param)
    convert_cached(load_model(folder), 60, chunk=8, precision="float32").save(folder / "m.mlpackage")
    return mlxbridge.load(folder / "m.mlpackage"), mlx_lm.utils.load_model(folder)[0]


def test_32_greedy_tokens_are_mlx_lms(converted):
    program, model = converted
    expected = [token for token, _ in generate_step(mx.array(IDS[:21]), model, max_tokens=32)]
    assert len(set(expected)) > 8
    assert list(islice(Session.of(program).generate(IDS[:21]), 32)) == expected


@settings(max_examples=10)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=3, unique=True))
def test_text_may_be_split_anywhere(converted, ends):
    program, model = converted
    session, expected = Session.of(program), np.asarray(model(mx.array([IDS]))[0])
    for end in sorted(ends):
        logits = session.read(IDS[session.position : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=1e-4 * np.abs(expected).max())


def test_the_context_is_a_limit(converted):
    assert len(list(Session.of(converted[0]).generate(IDS[:58]))) == 3
    with pytest.raises(ValueError, match="61 tokens do not fit the context of 60"):
        Session.of(converted[0]).read([*IDS, 0])


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_a_mamba_state_stays_float32_in_a_float16_package(tmp_path, name):
    model = load_model(save_model(tmp_path / "model", name, mx.bfloat16))
    convert_cached(model, 32, chunk=8, verify=False).save(tmp_path / "m.mlpackage")
    for function in read_package(tmp_path / "m.mlpackage").functions.values():
        carried = {value for value in function.block.inputs if value.name == "cache_state_0_1"}
        for op in function.ops:
            carried.update(
                y for y in op.outputs if y.dtype == "fp32" and not carried.isdisjoint(op.operands())
            )
        assert "new_state_0_1" in {value.name for value in carried}
        assert any(op.type == "linear" and op.outputs[0].dtype == "fp16" for op in function.ops)


def test_the_two_functions_share_their_weights(tmp_path):
    folder = save_model(tmp_path / "model", "llama", mx.bfloat16)
    convert_cached(load_model(folder), 32).save(tmp_path / "m.mlpackage")
    (weights,) = (tmp_path / "m.mlpackage").rglob("weight.bin")
    assert weights.stat().st_size < 1.1 * (folder / "model.safetensors").stat().st_size


def test_a_cache_that_has_no_fixed_form_is_refused(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))
    model.model.make_cache = lambda: [ChunkedKVCache(8), ChunkedKVCache(8)]
    with pytest.raises(mlxbridge.ConversionError, match="ChunkedKVCache has no fixed-size form"):
        convert_cached(model, 32)


def test_a_model_that_counts_its_cached_keys_is_refused(tmp_path):
    model = load_model(save_model(tmp_path / "model", "llama"))

    class Counting(type(model.model)):
        def __call__(self, ids, cache):
            return super().__call__(ids, cache) * cache[0].keys_and_values()[0].shape[2]

    model.model.__class__ = Counting
    with pytest.raises(mlxbridge.ConversionError, match="logits are not mlx-lm's"):
        convert_cached(model, 32, chunk=4, verify=False)


@pytest.mark.parametrize("tied", [True, False])
def test_the_reference_is_mlx_lms_model_in_float32(tmp_path, tied):
    folder = save_model(
        tmp_path / "model", "llama", mx.bfloat16, tie_word_embeddings=tied, attention_bias=True
    )
    plain, ids = mlx_lm.utils.load_model(folder)[0], mx.array([IDS])
    plain.set_dtype(mx.float32)
    np.testing.assert_allclose(load_model(folder)(ids), plain(ids), atol=1e-3)


@pytest.mark.parametrize("verify", [True, False])
def test_a_first_token_with_huge_activations_generates_as_in_mlx(tmp_path, verify):
    model = load_model(save_model(tmp_path / "model", "llama"))
    layer = model.model.model.layers[0].mlp.down_proj
    layer.weight = layer.weight.at[7].multiply(20_000)
    program = convert_cached(model, 32, chunk=8, verify=verify)
    prompt = [3, 1, 4, 1, 5]
    got, want = Session.of(program).read(prompt), model(mx.array([prompt]))[0, -1]
    assert mx.abs(got - want).max() < 1e-2 * mx.abs(want).max()
    if verify:
        assert {"decode: position 0", "decode: the last position"} < {
            c.name for c in program.report.comparisons
        }


def test_generation_stops_at_logits_that_are_not_finite():
    session = Session(None, lambda _: [np.array([[[1.0, np.nan]]])], {}, chunk=4, context=8)
    with pytest.raises(mlxbridge.MLXBridgeError, match="logits are not finite after 1 tokens"):
        next(session.generate([1]))
