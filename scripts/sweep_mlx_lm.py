"""Converts each of mlx-lm's architectures, small and with random weights, and checks it on fresh input.

    python scripts/sweep_mlx_lm.py [NAME ...] [--flexible] [--format coreai]

An architecture passes if, at both precisions, it is one package which, saved and loaded, is within LIMITS
of MLX. With --flexible, that package takes from 1 to 64 tokens, and is checked at several lengths.
"""

import argparse
import copy
import importlib
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
from mlx.utils import tree_map

import mlxbridge
from mlxbridge.accuracy import error_of
from mlxbridge.runtime.formats import FORMATS

LIMITS = {"float32": 1e-4, "float16": 2e-2}
TARGET, FLEXIBLE_TARGET = 110, 80
RANGE, LENGTHS = (1, 64), (1, 2, 6, 21, 43, 64)
TOKENS, VOCABULARY, LAYERS, WIDTH, HEAD = 12, 96, 4, 64, 16
ALTERNATING = ["sliding_attention", "full_attention"] * (LAYERS // 2)

# Settings under every name that some architecture gives them. Each takes those that it knows.
NAMES_BY_VALUE = [
    (VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input"),
    (LAYERS, "num_hidden_layers num_layers n_layers n_layer num_transformer_layers"),
    (WIDTH, "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base mamba_d_ssm"),
    (96, "intermediate_size intermediate_size_mlp n_inner ffn_hidden_size ff_intermediate_size"),
    (96, "dense_intermediate_size block_ff_dim"),
    (32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size share_expert_dim"),
    (32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size moe_hidden_size"),
    (4, "num_attention_heads num_heads n_heads n_head swa_num_attention_heads"),
    (2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads num_attention_groups"),
    (
        HEAD,
        "head_dim v_head_dim swa_head_dim swa_v_head_dim global_head_dim kv_channels hidden_size_per_head",
    ),
    (HEAD, "kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim index_head_dim query_pre_attn_scalar"),
    (
        8,
        "qk_rope_head_dim rotary_dim laurel_rank hidden_size_per_layer_input block_multiple_of",
    ),
    (8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim ffn_dim_divisor"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k zero_expert_num"),
    (1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group first_k_dense_replace"),
    (1, "moe_layer_freq decoder_sparse_step num_dense_layers group_norm_size interleave_moe_layer_step"),
    (1, "attn_layer_offset expert_layer_offset n_groups mamba_n_groups"),
    (2, "layer_group_size attn_layer_period expert_layer_period full_attention_interval index_n_heads"),
    (2, "dense_attention_every_n_layers cla_share_factor mamba_expand o_groups num_kv_reuse_layers"),
    (64, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    (5, "sliding_window sliding_window_size attention_window_size window_size index_topk loop_window_size"),
    (8, "attention_chunk_size state_size ssm_state_size mamba_d_state time_step_rank"),
    (4, "conv_kernel mamba_d_conv conv1d_width conv_L_cache linear_conv_kernel_dim"),
    (4, "mamba_n_heads mamba_num_heads linear_num_value_heads"),
    (HEAD, "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads"),
    (1e6, "rope_theta rotary_emb_base rope_embedding_base rope_freq_constant"),
    (500.0, "rope_local_base_freq swa_rope_theta rope_local_theta"),
    (3e-4, "rms_norm_eps layer_norm_epsilon layer_norm_eps norm_eps layernorm_epsilon post_norm_eps"),
    (0.5, "partial_rotary_factor rotary_pct residual_multiplier attention_multiplier"),
    (
        1.5,
        "routed_scaling_factor logits_scaling embedding_multiplier scale_depth scale_emb output_multiplier",
    ),
    (20.0, "final_logit_softcapping logits_soft_cap gegelu_limit"),
    (True, "attention_bias use_bias use_conv_bias conv_bias use_qkv_bias norm_topk_prob use_qk_norm qk_norm"),
    (True, "use_expert_bias mla_scale_q_lora mla_scale_kv_lora use_mixed_mlp_moe"),
    (False, "mlp_bias tie_word_embeddings mamba_proj_bias post_norm"),
]
COMMON = {name: value for value, names in NAMES_BY_VALUE for name in names.split()}
COMMON |= {"mlp_only_layers": [0], "n_shared_head": 2}

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "mscale_all_dim": 0.7}
ROPE = {"rope_type": "default", "rope_theta": 1e6}
SCALED_ROPE = {**ROPE, **YARN, "rope_type": "yarn", "llama_4_scaling_beta": 0.1}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LINEAR_ATTENTION = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": HEAD}
SHORT_CONVOLUTIONS = {
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
    "layer_types": ["conv", "full_attention"] * 2,
}
GEMMA4 = {"layer_types": ALTERNATING, "num_kv_shared_layers": 2}

# What single architectures need besides.
SPECIAL = {
    "afmoe": {"layer_types": ALTERNATING},
    "baichuan_m1": {"sliding_window_layers": [1, 3], "conv_window": 2},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 1e6},
    },
    "deepseek_v2": {"rope_scaling": YARN},
    "exaone4": {"rope_scaling": None, "sliding_window_pattern": "LG"},
    "exaone_moe": {"layer_types": ALTERNATING, "is_moe_layer": [False, True] * 2},
    "gear": {"layer_types": ALTERNATING},
    "gemma3": {"sliding_window_pattern": 2},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma3n": {
        **GEMMA4,
        "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0],
        "altup_num_inputs": 2,
        "altup_coef_clip": 1.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
    },
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "glm4_moe": {"rope_scaling": None},
    "glm_moe_dsa": {**ROUTING, "rope_parameters": ROPE},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_conv_bias": True},
    "hunyuan": {"use_cla": True, "rope_scaling": {"alpha": 10.0, "factor": 1.0, "type": "dynamic"}},
    "kimi_k3": {"linear_attn_config": {**LINEAR_ATTENTION, "short_conv_kernel_size": 4}},
    "kimi_linear": {"linear_attn_config": LINEAR_ATTENTION},
    "lfm2": SHORT_CONVOLUTIONS,
    "lfm2-vl": SHORT_CONVOLUTIONS,
    "lfm2_moe": SHORT_CONVOLUTIONS,
    "llama4": {"rope_scaling": None, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": {"attention_method": "MLA", "zero_expert_type": "identity"},
    "mamba2": {"time_step_limit": (0.01, 2.0)},
    "mellum": {"layer_types": ALTERNATING, "rope_parameters": dict.fromkeys(ALTERNATING, ROPE)},
    "mimo_v2_flash": {
        **ROUTING,
        "hybrid_layer_pattern": [0, 1] * 2,
        "moe_layer_freq": [0, 1] * 2,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 8}},
    "minimax_m3_vl": {"moe_layer_freq": [0, 1] * 2},
    "ministral3": {"rope_parameters": SCALED_ROPE},
    "mistral4": {"rope_parameters": SCALED_ROPE},
    "muse_spark": {
        "rope_parameters": ROPE,
        "layer_rope_theta": [1e6, 0] * 2,
        "num_shared_experts": 0,
        "layer_types": ALTERNATING,
    },
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.5}}] * LAYERS
    },
    "nemotron_h": {"hybrid_override_pattern": ["M", "*", "-", "E"]},
    "olmo_hybrid": {"linear_allow_neg_eigval": True},
    "openelm": {
        "num_query_heads": [4] * LAYERS,
        "num_kv_heads": [2] * LAYERS,
        "ffn_multipliers": [1.5] * LAYERS,
    },
    # It writes to fixed places in its logits.
    "phi3small": {"vocab_size": 100352},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "spark2_5": {"layer_types": ALTERNATING, "rope_parameters": dict.fromkeys(ALTERNATING, ROPE)},
}


def architectures() -> list[str]:
    """Every module of mlx-lm that defines a model, but for two that cannot be built from settings alone."""
    files = Path(mlx_lm.models.__file__).parent.glob("*.py")
    return sorted(
        f.stem
        for f in files
        if "\nclass Model(" in f.read_text() and f.stem not in ("olmo", "prism_hadamard_qwen35")
    )


def small_model(name: str) -> nn.Module:
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = copy.deepcopy({**COMMON, "model_type": name, **SPECIAL.get(name, {})})
    config["text_config"] = dict(config)
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))

    def disturbed(x: mx.array) -> mx.array:
        """Many weights start as zeros or ones, which would hide one that was dropped."""
        is_float = mx.issubdtype(x.dtype, mx.floating)
        return x.astype(mx.float32) + 0.05 * mx.random.normal(x.shape) if is_float else x

    model.update(tree_map(disturbed, model.parameters()))
    model.eval()
    return model


class NearTie(Exception):
    """The package chose another expert than MLX did, where their scores were all but equal."""


def error_after_conversion(
    model: nn.Module, precision: str, format: str = "coreml", is_flexible: bool = False
) -> float:
    """The saved package's error on tokens that it was not traced with, as a share of the logits' peak."""
    example, fresh = mx.random.randint(0, VOCABULARY, (2, 1, TOKENS), key=mx.random.key(1))
    calls = [fresh]
    if is_flexible:
        example = mlxbridge.Flexible(example, {1: RANGE})
        calls = [mx.random.randint(0, VOCABULARY, (1, n), key=mx.random.key(n + 1)) for n in LENGTHS]
    program = mlxbridge.convert(model, example, precision=precision, format=format)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model").with_suffix(FORMATS[format].suffix)
        program.save(path)
        loaded = mlxbridge.load(path)
        errors = [error_of(np.asarray(loaded(ids)), np.asarray(model(ids))) for ids in calls]
        if max(errors) > LIMITS[precision] and mlxbridge.verify(loaded, model, calls[np.argmax(errors)]):
            raise NearTie(f"off by {max(errors):.1e} in {precision}, and right given its own choices")
        return max(errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures; all by default")
    parser.add_argument("--format", choices=FORMATS, default="coreml")
    parser.add_argument("--flexible", action="store_true")
    options = parser.parse_args()
    names = options.names
    passed = 0
    print("| Architecture | float32 | float16 | Passes |\n|---|---|---|---|")
    for name in names or architectures():
        try:
            model = small_model(name)
            errors = [
                error_after_conversion(model, precision, options.format, options.flexible)
                for precision in LIMITS
            ]
        except Exception as error:
            print(f"| {name} | | | no: {type(error).__name__}: {str(error)[:200]} |", flush=True)
            continue
        ok = all(error <= limit for error, limit in zip(errors, LIMITS.values(), strict=True))
        passed += ok
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} | {'yes' if ok else 'no'} |", flush=True)
    print(f"\n{passed} of {len(names or architectures())} pass")
    return 0 if passed >= (len(names) or (FLEXIBLE_TARGET if options.flexible else TARGET)) else 1


if __name__ == "__main__":
    sys.exit(main())
