"""Every layer of mlx.nn, and a sample of mlx-lm's architectures, as one Core ML segment."""

import runpy
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map
from parity import assert_close, wide

import mlxbridge

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "sweep_mlx_lm.py"))
LINE, PLANE, VOLUME, WIDE, IDS = (2, 6, 8), (1, 6, 7, 8), (1, 4, 5, 6, 8), (2, 64), (2, 5)
BY_RANK = {"1d": LINE, "2d": PLANE, "3d": VOLUME}

# The constructor's arguments and the inputs' shapes. Any other layer takes no arguments and a LINE.
LAYERS = {
    **{f"Conv{n}": ((8, 4, 3, 2, 1), [shape]) for n, shape in BY_RANK.items()},
    **{f"ConvTranspose{n}": ((8, 4, 3, 2, 1, 1, 1), [shape]) for n, shape in BY_RANK.items()},
    **{f"{kind}Pool{n}": ((3, 2, 1), [shape]) for kind in ("Avg", "Max") for n, shape in BY_RANK.items()},
    **{f"Dropout{n}": ((), [BY_RANK[n]]) for n in ("2d", "3d")},
    **dict.fromkeys(("GRU", "LSTM", "Linear", "RNN"), ((8, 5), [LINE])),
    **dict.fromkeys(("BatchNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "RoPE"), ((8,), [LINE])),
    "FullyShardedModule": ((nn.Linear(8, 4),), [LINE]),
    "ALiBi": ((), [(1, 4, 6, 6)]),
    "Bilinear": ((8, 8, 3), [LINE, LINE]),
    "Embedding": ((10, 8), [IDS]),
    "GroupNorm": ((2, 8), [PLANE]),
    "MultiHeadAttention": ((8, 2), [LINE] * 3),
    "QuantizedEmbedding": ((10, 64), [IDS]),
    "QuantizedLinear": ((64, 8), [WIDE]),
    "QQLinear": ((64, 32), [WIDE]),
    "Sequential": ((nn.Linear(8, 8), nn.Mish()), [LINE]),
    "SinusoidalPositionalEncoding": ((8,), [LINE]),
    "Transformer": ((8, 2, 1, 1), [LINE, LINE, None, None, None]),
    "TransformerDecoder": ((1, 8, 2), [LINE, LINE, None, None]),
    "TransformerDecoderLayer": ((8, 2), [LINE, LINE, None, None]),
    "TransformerEncoder": ((1, 8, 2), [LINE, (6, 6)]),
    "TransformerEncoderLayer": ((8, 2), [LINE, None]),
    "Upsample": ((1.5, "cubic"), [PLANE]),
    **dict.fromkeys(("AllToShardedLinear", "ShardedToAllLinear"), ((8, 4), [LINE])),
    **dict.fromkeys(("QuantizedAllToShardedLinear", "QuantizedShardedToAllLinear"), ((64, 8), [WIDE])),
}
NAMES = [name for name, x in vars(nn).items() if isinstance(x, type) and nn.Module in x.__mro__[1:]]
# It quantises its input to 4-bit floats, which Core ML has no op for.
IN_MLX = {"QQLinear"}


def drawn(shape):
    """Floats that float16 holds exactly, so that none is rounded across a layer's threshold."""
    if shape is IDS:
        return mx.random.randint(0, 10, shape)
    return shape and mx.random.normal(shape).astype(mx.float16).astype(mx.float32)


@pytest.mark.parametrize("name", NAMES)
def test_layer(name):
    mx.random.seed(0)
    arguments, shapes = LAYERS.get(name, ((), [LINE]))
    layer = getattr(nn, name)(*arguments)
    layer.update(tree_map(lambda x: x + 0.1 * mx.random.uniform(shape=x.shape), layer.trainable_parameters()))
    layer.eval()
    example, fresh = (list(map(drawn, shapes)) for _ in range(2))
    for precision, limit in SWEEP["LIMITS"].items():
        program = mlxbridge.convert(layer, *example, precision=precision)
        assert program.plan.is_hybrid == (name in IN_MLX), program.plan
        for (_, y), (_, e) in zip(tree_flatten(program(*fresh)), tree_flatten(layer(*fresh)), strict=True):
            assert_close(y, wide(e), limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "gemma2", "gpt2", "gpt_oss", "deepseek_v3", "mamba2", "qwen3_next"]
)
def test_architecture(name):
    model = SWEEP["small_model"](name)
    for precision, limit in SWEEP["LIMITS"].items():
        assert SWEEP["error_after_conversion"](model, precision) <= limit
