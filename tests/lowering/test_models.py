"""Whole models, and mlxbridge's own ops, as programs that coremltools accepts."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxbridge import ops, ssm


def llama():
    module = pytest.importorskip("mlx_lm.models.llama")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return module.Model(module.ModelArgs("llama", rms_norm_eps=1e-6, rope_theta=1e6, **sizes, **heads)).eval()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
@pytest.mark.parametrize("compression", [None, "keep"])
def test_llama(converted, normal, precision, tolerance, compression):
    model, ids = llama(), mx.argsort(normal(2, 40)).astype(mx.int32)
    if compression:
        nn.quantize(model)
    result = converted(model, ids, precision=precision, compression=compression).check(tolerance=tolerance)
    assert result.op_types.count("linear") == 2 * 7 + 1
    if precision == "float16":
        assert [op.name for op in result.ops if op.outputs[0].dtype == "fp32"] == [result.ops[-1].name]


def test_a_recurrent_state_stays_float32(converted, normal):
    inputs = (
        normal(2, 4, 3),
        -abs(normal(4)),
        normal(2, 2, 5),
        normal(2, 2, 5),
        abs(normal(2, 4)),
        normal(2, 4, 5, 3),
    )
    converted(ssm.ssm_step, *inputs, precision="float16").check()


def test_butterfly_stage(converted, normal):
    tables = normal(8) > -1, normal(8), normal(8), normal(8)
    converted(lambda z: ops.fft_butterfly_stage(z, *tables, 2), normal(3, 32)).check()
