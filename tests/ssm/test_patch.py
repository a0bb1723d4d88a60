"""patch_mlx_lm against mlx-lm's own results, on small models with random weights."""

from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import mamba, mamba2, plamo2
from mlx_lm.models.cache import ArraysCache
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge.op import recording

COMMON = dict(
    vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, head_dim=8, max_position_embeddings=512, attention_bias=False, rms_norm_eps=1e-5,
    layer_norm_epsilon=1e-5, use_bias=False, use_conv_bias=True, conv_kernel=4, state_size=6, n_groups=2,
    time_step_rank=3, tie_word_embeddings=True, mamba_d_conv=4, mamba_d_state=6, mamba_n_heads=4,
    mamba_num_heads=4, mamba_d_head=8, mamba_n_groups=2, mamba_proj_bias=False, mamba_conv_bias=True,
)  # fmt: skip
MODELS = {
    "mamba": {},
    "falcon_mamba": {},
    "jamba": dict(
        attn_layer_offset=1, attn_layer_period=2, expert_layer_offset=1, expert_layer_period=2,
        mamba_expand=2, num_experts=1, num_experts_per_tok=1,
    ),
    "mamba2": dict(num_heads=4, time_step_limit=(0.01, 1.5)),
    "falcon_h1": dict(mamba_d_ssm=32),
    "granitemoehybrid": dict(
        embedding_multiplier=1, attention_multiplier=1, logits_scaling=1, residual_multiplier=1,
        layer_types=["mamba", "attention"],
    ),
    "nemotron_h": dict(mamba_head_dim=8, ssm_state_size=6, mlp_bias=False, hybrid_override_pattern="M*"),
    "plamo2": dict(hidden_size_per_head=8),
}  # fmt: skip
TOKENS = mx.random.randint(0, 50, (2, 24), key=mx.random.key(0))


@pytest.fixture(autouse=True)
def on_the_cpu(generic_builds):
    """mlx-lm's own results are no oracle on a GPU: it has TF32 products and a step for N = 32k only."""
    # mlx-lm's compiled activations would each cost a C++ build.
    mx.disable_compile()
    with on_path("cpu"):
        yield
    mx.enable_compile()


def build(name, dtype=mx.float32):
    module = import_module(
        f"mlx_lm.models.{name.removeprefix('falcon_') if name == 'falcon_mamba' else name}"
    )
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict({**COMMON, "model_type": name, **MODELS[name]}))
    model.update(tree_map(lambda p: (p + 0.1 * mx.random.normal(p.shape)).astype(dtype), model.parameters()))
    return model


def arrays_in(cache):
    return [v for _, v in tree_flatten([c.state for c in cache]) if isinstance(v, mx.array)]


def generate(model):
    """Logits without a cache; then of a prompt in two parts and of two tokens; then the cache."""
    cache = model.make_cache()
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
    scans = {"selective_scan"} if name.endswith("amba") else {"ssm_rates", "ssm_scan", "ssm_step"}
    assert set(ran) == {(op, "cpu") for op in (*scans, "causal_conv1d")}


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_bfloat16_logits_agree(name):
    model = build(name, mx.bfloat16)
    expected = generate(model)[:5]
    with mlxbridge.patch_mlx_lm():
        assert_same(generate(model)[:5], expected, 4e-2)


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_gradients_agree(name):
    model = build(name)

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


def internals():
    return mamba2.ssm_update, mamba2.Mamba2Block._conv, mamba.MambaBlock._process_sequence


def test_the_patch_holds_from_the_call_until_its_own_exit():
    before = internals()
    patch = mlxbridge.patch_mlx_lm()
    with patch:
        patched = internals()
        with mlxbridge.patch_mlx_lm():
            pass
        assert internals() == patched
    assert not set(patched) & set(before)
    assert internals() == before


@pytest.mark.parametrize(
    ("owner", "name", "stranger"),
    [
        (plamo2.Mamba, "_conv", lambda *_: None),
        (mamba.MambaBlock, "ssm_step", None),
        (plamo2, "ssm_update", print),
    ],
)
def test_unexpected_internals_are_named_and_nothing_changes(monkeypatch, owner, name, stranger):
    monkeypatch.setattr(owner, name, stranger)
    before = internals()
    with pytest.raises(mlxbridge.MLXBridgeError, match=f"not patched.*{name}"):
        mlxbridge.patch_mlx_lm()
    assert internals() == before
