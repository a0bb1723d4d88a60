"""A tiny model with random weights for each type that patch_mlx_lm covers."""

from importlib import import_module

import mlx.core as mx
from mlx.utils import tree_map

COMMON = dict(
    vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, head_dim=8, max_position_embeddings=512, attention_bias=False, rms_norm_eps=1e-5,
    tie_word_embeddings=True, rope_theta=1e4, norm_eps=1e-5,
)  # fmt: skip
MAMBA = dict(
    layer_norm_epsilon=1e-5, use_bias=False, use_conv_bias=True, conv_kernel=4, state_size=6, n_groups=2,
    time_step_rank=3, mamba_d_conv=4, mamba_d_state=6, mamba_n_heads=4, mamba_num_heads=4, mamba_d_head=8,
    mamba_n_groups=2, mamba_proj_bias=False, mamba_conv_bias=True,
)  # fmt: skip
EXPERTS = dict(
    num_experts=2, num_experts_per_tok=2, num_experts_per_token=2, moe_intermediate_size=8, n_group=1,
    topk_group=1, num_shared_experts=1, shared_expert_intermediate_size=8, norm_topk_prob=True,
    first_k_dense_replace=2, routed_scaling_factor=1.0, decoder_sparse_step=1, mlp_only_layers=[],
)  # fmt: skip
DELTA = dict(
    linear_num_value_heads=4, linear_num_key_heads=2, linear_key_head_dim=8, linear_value_head_dim=6,
    linear_conv_kernel_dim=4, full_attention_interval=2, partial_rotary_factor=0.5,
)  # fmt: skip
LATENT = dict(kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, q_lora_rank=8)
KIMI = dict(
    linear_attn_config=dict(
        num_heads=2, head_dim=8, kda_layers=[1], short_conv_kernel_size=4, gate_lower_bound=-5.0
    ),
    model_max_length=512, num_key_value_heads=2, **EXPERTS, **LATENT,
)  # fmt: skip
BAILING = dict(layer_group_size=2, group_norm_size=1, num_key_value_heads=2, **EXPERTS, **LATENT)
LFM2 = dict(
    conv_bias=True, conv_L_cache=4, block_dim=16, block_multiple_of=8, block_ffn_dim_multiplier=1,
    block_auto_adjust_ff_dim=False, block_ff_dim=32, full_attn_idxs=[1],
)  # fmt: skip

# For each type, what its configuration adds, and the ops that it runs besides the convolution.
MAMBA1_OPS, MAMBA2_OPS = {"selective_scan"}, {"ssm_rates", "ssm_scan", "ssm_update_step"}
DELTA_OPS, LIGHTNING_OPS = {"gated_delta_scan"}, {"ssm_scan", "ssm_step"}
MODELS = {
    "mamba": (MAMBA, MAMBA1_OPS),
    "falcon_mamba": (MAMBA, MAMBA1_OPS),
    "jamba": (
        dict(
            MAMBA, attn_layer_offset=1, attn_layer_period=2, expert_layer_offset=1, expert_layer_period=2,
            mamba_expand=2, num_experts=1, num_experts_per_tok=1,
        ),
        MAMBA1_OPS,
    ),
    "mamba2": (dict(MAMBA, num_heads=4, time_step_limit=(0.01, 1.5)), MAMBA2_OPS),
    "falcon_h1": (dict(MAMBA, mamba_d_ssm=32), MAMBA2_OPS),
    "granitemoehybrid": (
        dict(
            MAMBA, embedding_multiplier=1, attention_multiplier=1, logits_scaling=1, residual_multiplier=1,
            layer_types=["mamba", "attention"],
        ),
        MAMBA2_OPS,
    ),
    "nemotron_h": (
        dict(MAMBA, mamba_head_dim=8, ssm_state_size=6, mlp_bias=False, hybrid_override_pattern="M*"),
        MAMBA2_OPS,
    ),
    "plamo2": (dict(MAMBA, hidden_size_per_head=8), MAMBA2_OPS),
    "qwen3_5": (DELTA, DELTA_OPS),
    "qwen3_5_moe": (DELTA | EXPERTS, DELTA_OPS),
    "qwen3_next": (DELTA | EXPERTS, DELTA_OPS),
    "olmo_hybrid": (
        dict(DELTA, linear_allow_neg_eigval=True, layer_types=["linear_attention", "full_attention"]),
        DELTA_OPS,
    ),
    "kimi_linear": (KIMI, DELTA_OPS),
    "kimi_k3": (dict(KIMI, attn_res_block_size=1), DELTA_OPS),
    "bailing_moe_v3": (BAILING, DELTA_OPS),
    "rwkv7": (
        dict(a_low_rank_dim=4, v_low_rank_dim=4, gate_low_rank_dim=4, decay_low_rank_dim=4), {"rwkv7_scan"}
    ),
    "bailing_hybrid": (BAILING, LIGHTNING_OPS),
    "bailing_moe_linear": (BAILING, LIGHTNING_OPS),
    "recurrent_gemma": (
        dict(
            conv1d_width=4, logits_soft_cap=30, attention_window_size=64,
            block_types=["recurrent", "attention"],
        ),
        {"linear_scan"},
    ),
    "lfm2": (LFM2, set()),
    "lfm2-vl": (dict(text_config=dict(COMMON, **LFM2, model_type="lfm2")), set()),
    "lfm2_moe": (dict(LFM2, **EXPERTS, use_expert_bias=False, num_dense_layers=2), set()),
    "gear": (dict(conv_L_cache=4, layer_types=["conv_mixer", "full_attention"]), set()),
}  # fmt: skip


def configuration(name):
    return {**COMMON, "model_type": name, **MODELS[name][0]}


def build(name, dtype=mx.float32):
    module = import_module(f"mlx_lm.models.{'mamba' if name == 'falcon_mamba' else name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(configuration(name)))
    model.update(tree_map(lambda p: (p + 0.1 * mx.random.normal(p.shape)).astype(dtype), model.parameters()))
    model.eval()
    return model
