"""patch_mlx_lm against mlx-lm's own results, on small models with random weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta, mamba, mamba2, plamo2, qwen3_5
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from parity import assert_close, on_path, wide
from ssm.small_recurrent_models import MODELS, build

import mlxbridge
from mlxbridge.lm.patch import patched_in_this_thread
from mlxbridge.op import recording

TOKENS = mx.random.randint(0, 50, (2, 24), key=mx.random.key(0))


@pytest.fixture(autouse=True)
def on_the_cpu(generic_builds, uncompiled):
    """mlx-lm's own results are no oracle on a GPU: it has TF32 products and a step for N = 32k only."""
    with on_path("cpu"):
        yield


def arrays_in(cache):
    return [v for _, v in tree_flatten([c.state for c in cache]) if isinstance(v, mx.array)]


def generate(model):
    """Logits without a cache; then of a prompt in two parts and of two tokens; then the cache."""
    cache = make_prompt_cache(model)
    parts = [model(part, cache=cache) for part in mx.split(TOKENS, [17, 22, 23], axis=1)]
    return [model(TOKENS), *parts, *arrays_in(cache)]


def assert_same(results, expected, tolerance=2e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result, wide(wanted), tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_gives_the_same_logits_and_caches(name):
    model = build(name)
    expected = generate(model)
    with mlxbridge.patch_mlx_lm(), recording() as ran:
        assert_same(generate(model), expected)
    assert {op for op, _ in ran} - {"causal_conv1d"} == MODELS[name][1]
    assert {path for _, path in ran} == {"cpu"}
    assert (("causal_conv1d", "cpu") in ran) == any("conv" in path for path, _ in model.named_modules())


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5", "rwkv7"])
def test_bfloat16_logits_agree(name):
    model = build(name, mx.bfloat16)
    expected = generate(model)[:5]
    with mlxbridge.patch_mlx_lm():
        assert_same(generate(model)[:5], expected, 4e-2)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5", "kimi_linear", "rwkv7", "bailing_hybrid"])
def test_gradients_agree(name):
    model = build(name)
    model.train()

    def gradients():
        loss = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(TOKENS), TOKENS[::-1]).mean())
        return [grad for _, grad in tree_flatten(loss()[1])]

    expected = gradients()
    with mlxbridge.patch_mlx_lm():
        assert_same(gradients(), expected, 1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_continues_as_each_sequence_does_alone(side):
    model, short = build("mamba2"), slice(-2, None) if side == "left" else slice(2)
    expected = []
    for prompt in (TOKENS[:1], TOKENS[1:, short]):
        expected.append(model(mx.concatenate([prompt, TOKENS[:1, :1]], axis=1))[:, -1:])
    cache = [ArraysCache(2, [0, 22] if side == "left" else None) for _ in model.layers]
    with mlxbridge.patch_mlx_lm():
        for layer in cache if side == "right" else ():
            layer.prepare(lengths=[24, 2])
        model(TOKENS, cache=cache)
        for layer in cache:
            layer.finalize()
        assert_same([model(mx.tile(TOKENS[:1, :1], (2, 1)), cache=cache)], [mx.concatenate(expected)])


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "bailing_hybrid", "lfm2"])
def test_padding_on_both_sides_leaves_the_caches_as_mlx_lm_does(name):
    model = build(name)

    def recurrent_caches():
        cache = make_prompt_cache(model)
        recurrent = [layer for layer in cache if isinstance(layer, ArraysCache)]
        for layer in recurrent:
            layer.left_padding = mx.array([0, 5])
            layer.prepare(lengths=[24, 19])
        model(TOKENS, cache=cache)
        return arrays_in(recurrent)

    expected = recurrent_caches()
    with mlxbridge.patch_mlx_lm():
        assert_same(recurrent_caches(), expected)


def ops_of(model):
    with mx.stream(mx.cpu), recording() as ran:
        model(TOKENS)
    return {op for op, _ in ran}


def internals():
    return mamba2.ssm_update, qwen3_5.GatedDeltaNet.__call__, mamba.MambaBlock._process_sequence


def test_the_patch_holds_from_the_call_until_its_own_exit():
    model, before = build("qwen3_5"), internals()
    first = mlxbridge.patch_mlx_lm()
    with mlxbridge.patch_mlx_lm() as second:
        first.close()
        assert ops_of(model) == {"gated_delta_scan", "causal_conv1d"}
    assert not ops_of(model) and internals() == before
    assert set(second.covered) == set(MODELS) and not second.left


def test_every_model_with_a_recurrent_cache_is_covered():
    folder = Path(mamba.__file__).parent
    recurrent = {path.stem for path in folder.glob("*.py") if "ArraysCache" in path.read_text("utf-8")}
    # The two models keep a few past tokens in that cache, and have no loop or convolution op to replace.
    assert recurrent - set(MODELS) == {"cache", "baichuan_m1", "longcat_flash_ngram"}


@pytest.mark.parametrize(
    ("owner", "name", "stranger", "models"),
    [
        (plamo2.Mamba, "_conv", lambda *_: None, {"plamo2"}),
        (mamba.MambaBlock, "ssm_step", None, {"mamba", "falcon_mamba"}),
        (plamo2, "ssm_update", print, {"plamo2"}),
    ],
)
def test_a_changed_function_is_named_and_left_alone(monkeypatch, owner, name, stranger, models):
    monkeypatch.setattr(owner, name, stranger)
    with pytest.warns(UserWarning, match=f"Not patched.*{name}"), mlxbridge.patch_mlx_lm() as patch:
        assert getattr(owner, name) is stranger
        assert "gated_delta_scan" in ops_of(build("qwen3_5"))
    assert set(patch.left) == models and set(patch.covered) == set(MODELS) - models
    assert name in str(patch) and "qwen3_5" in str(patch)


def test_a_patch_for_one_thread_leaves_the_others_alone():
    model, before = build("qwen3_5"), internals()
    mx.eval(model.parameters(), TOKENS)
    with patched_in_this_thread(model), ThreadPoolExecutor(1) as other:
        assert ops_of(model) == {"gated_delta_scan", "causal_conv1d"}
        assert not other.submit(ops_of, model).result()
        with mlxbridge.patch_mlx_lm():
            assert other.submit(ops_of, model).result()
        assert ops_of(model) and not other.submit(ops_of, model).result()
    assert internals() == before


def test_a_patch_for_one_thread_refuses_only_a_model_that_it_cannot_cover(monkeypatch):
    monkeypatch.setattr(gated_delta, "gated_delta_ops", print)
    with patched_in_this_thread(build("mamba2")):
        pass
    with pytest.raises(mlxbridge.MLXBridgeError, match=r"qwen3_5.*gated_delta_ops"):
        patched_in_this_thread(build("qwen3_5")).__enter__()


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_k3", "rwkv7", "bailing_moe_linear", "recurrent_gemma"])
def test_a_converted_model_does_not_grow_per_token(name):
    model = build(name)

    def converted(length):
        tokens = mx.tile(TOKENS[:1], (1, length // 24))
        with patched_in_this_thread(model):
            program = mlxbridge.convert(model, tokens, precision="float32", verify=False)
        assert_close(program(tokens), wide(model(tokens)), 1e-4)
        return sum(len(segment.ops) for segment in program.plan.segments)

    assert converted(480) < 1.5 * converted(120)
