"""mlx-lm folders with small random weights and a tokenizer of one token per byte."""

import json
from importlib import import_module

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_ATTENTION = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_MAMBA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "state_size": 8,
    "num_hidden_layers": 2,
    "conv_kernel": 4,
    "use_bias": True,
    "use_conv_bias": True,
    "time_step_rank": 4,
    "tie_word_embeddings": False,
}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_HEADS = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "layer_norm_epsilon": 1e-5}
CONFIGS = {
    "llama": {"model_type": "llama", **_ATTENTION},
    "sliding": {"model_type": "llama", **_ATTENTION, **_WINDOW},
    "mamba": {"model_type": "mamba", **_MAMBA},
    "mamba2": {"model_type": "mamba2", **_MAMBA, **_HEADS, "time_step_limit": [0.0, 100.0]},
}


def save_model(folder, name, dtype=mx.float32, **settings):
    config = {"vocab_size": 256, **CONFIGS[name], **settings}
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    parameters = module.Model(module.ModelArgs.from_dict(config)).parameters()
    # Larger than at initialisation, so that the context decides the next token.
    weights = tree_map(lambda w: (2 * w + 0.05 * mx.random.normal(w.shape)).astype(dtype), parameters)
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(weights)))
    (folder / "config.json").write_text(json.dumps(config))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder
