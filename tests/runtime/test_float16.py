"""Float16 programs are right by default: by rule, by repair, or not at all."""

import json
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from parity import assert_close, wide

import mlxbridge
from mlxbridge import ConversionError
from mlxbridge.coreml.reader import read_package
from mlxbridge.runtime import Report

X = mx.random.normal((4, 32), key=mx.random.key(0))


class Swelling(nn.Module):
    """Its squares pass 65504 on inputs near 300."""

    def __call__(self, x):
        return mx.sqrt(mx.square(x).sum(-1, keepdims=True)) + x


def model():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(32, 32), Swelling(), nn.Linear(32, 4))


def test_ordinary_layers_are_all_float16():
    layers = nn.Sequential(nn.Linear(32, 32), nn.RMSNorm(32), nn.TransformerEncoderLayer(32, 2)).eval()
    program = mlxbridge.convert(lambda x: layers.layers[2](layers.layers[1](x), mask=None), X[None])
    assert program.report.ok and program.report.kept_float32 == []


def test_an_overflow_is_repaired_with_the_ops_that_overflow():
    network = model()
    program = mlxbridge.convert(network, 500 * X)
    assert program.report.kept_float32 == [
        "Square in layers.1",
        "Reduce(sum) in layers.1",
        "Sqrt in layers.1",
    ]
    assert_close(program(500 * X[::-1]), wide(network(500 * X[::-1])), 1e-2)


def test_a_drift_is_repaired_with_the_ops_that_cancel():
    def fn(x):
        return mx.tanh(((x + 1000) - 1000) @ X.T / 8)

    program = mlxbridge.convert(fn, X)
    assert program.report.kept_float32 == ["Add", "Subtract"]
    assert_close(program(-X), wide(fn(-X)), 1e-2)


def test_a_repair_does_not_rest_on_a_lucky_example():
    def fn(x, y):
        return (x + 1000) - 1000, (y + 2000) - 2000

    program = mlxbridge.convert(fn, X, mx.round(X))  # float16 is exact on these whole numbers
    assert_close(program(X, X)[1], wide(X), 1e-2)


def test_a_repair_passes_over_nearby_inputs_that_cannot_run():
    def fn(x, place):
        return mx.tanh((x + 1000) - 1000)[(place - 100).astype(mx.int32)]

    place = mx.array([101.0])
    assert_close(mlxbridge.convert(fn, X, place)(-X, place), np.tanh(-wide(X))[1:2], 1e-2)


def test_verify_names_the_first_op_that_diverges(tmp_path):
    network = model()
    mlxbridge.convert(network, X).save(tmp_path / "m.mlpackage")
    program = mlxbridge.load(tmp_path / "m.mlpackage")
    assert mlxbridge.verify(program, network, -X)
    report = mlxbridge.verify(program, network, 500 * X)
    assert not report
    assert (report.first_divergence.op, report.first_divergence.path) == ("Square", "layers.1")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is False

    network.layers[2].weight *= 2
    assert "first op to diverge is Linear in layers.2" in str(mlxbridge.verify(program, network, X))


NEURAL_ENGINE_OVERFLOWS = {
    "Slice": (lambda x: x[:, 1:] / 8, 3000 * X, "slice_by_index gives .* past 4094"),
    "Linear": (lambda x: x @ mx.ones((32, 4)) / 8, X + 1200, "linear gives .* past 32752"),
}


@pytest.mark.parametrize("op", NEURAL_ENGINE_OVERFLOWS)
def test_what_overflows_only_on_the_neural_engine_is_reported_and_repaired(op):
    fn, large, message = NEURAL_ENGINE_OVERFLOWS[op]
    report = mlxbridge.verify(mlxbridge.convert(fn, X), fn, large)
    assert not report and re.search(message, report.problem)
    program = mlxbridge.convert(fn, large)
    ops = read_package(program.plan.segments[0].package).function().ops
    assert [op.outputs[0].dtype for op in ops if op.type == message.split()[0]] == ["fp32"]
    assert_close(program(large), wide(fn(large)), 1e-2)


def test_other_slices_may_hold_large_values():
    def fn(x):
        return (x / 2)[1:, :5]

    program = mlxbridge.convert(fn, 9000 * X)
    ops = read_package(program.plan.segments[0].package).function().ops
    assert {op.outputs[0].dtype for op in ops if op.type == "slice_by_index"} == {"fp16"}


def test_verify_pairs_a_dicts_arrays_by_key():
    program = mlxbridge.convert(lambda d: {"sum": d["a"] + d["b"], "gap": d["a"] - d["b"]}, {"a": X, "b": -X})
    given = {"b": X, "a": 3 * X}
    assert mlxbridge.verify(program, lambda d: {"gap": d["a"] - d["b"], "sum": d["a"] + d["b"]}, given)
    assert not mlxbridge.verify(program, lambda d: {"gap": d["a"] + d["b"], "sum": d["a"] - d["b"]}, given)


def test_verify_refuses_what_a_call_would():
    program = mlxbridge.convert(lambda i: i + 1, mx.array([1, 2], mx.int64))
    with pytest.raises(ValueError, match=r"i must have shape \(2,\)"):
        mlxbridge.verify(program["main"], lambda i: i + 1, mx.array([[1, 2]], mx.int64))
    with pytest.raises(ValueError, match="i must hold values from"):
        mlxbridge.verify(program, lambda i: i + 1, mx.array([1, 2**40], mx.int64))
    with pytest.raises(TypeError, match="a program and then its function"):
        mlxbridge.verify(mx.negative, program, X)


def test_what_float32_cannot_repair_fails_and_names_the_op():
    class Chaos(nn.Module):
        def __call__(self, x):
            return mx.sin(mx.exp(mx.tanh(x) + 20))

    with pytest.raises(ConversionError, match=r"disagrees with MLX.*first op to diverge is Sin in layers\.1"):
        mlxbridge.convert(nn.Sequential(nn.Linear(32, 32), Chaos()), X)


def hand_written_norm(x):
    return x * mx.rsqrt(x.square().mean(-1, keepdims=True) + 1e-6)


def upcast_norm(x):
    x = x.astype(mx.float32)
    return (x / mx.linalg.norm(x, axis=-1, keepdims=True)).astype(mx.float16)


def attention(x, keep):
    heads = x.reshape(1, 1, 4, 32)
    return mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=0.1, mask=keep)


POSITIONS = mx.array([1, 2, 3])
UNSEEN = {
    "large values in a norm": (hand_written_norm, [X], [3000 * X]),
    "silence in a norm": (hand_written_norm, [X], [0 * X]),
    "silence under a logarithm": (lambda x: mx.log(x.square() + 1e-10), [X + 9], [0 * X]),
    "a division by a large constant": (lambda x: x / 1e9, [X], [X + 1]),
    "a cast up in a float16 function": (upcast_norm, [X.astype(mx.float16)], [(900 * X).astype(mx.float16)]),
    "late positions": (lambda i: mx.sin(i[:, None] * X[0]), [POSITIONS], [POSITIONS + 5000]),
    "a fully masked row": (attention, [X, mx.ones((4, 4), mx.bool_)], [X, mx.tri(4, k=-1, dtype=mx.bool_)]),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_inputs_unlike_the_example(name):
    fn, example, unseen = UNSEEN[name]
    assert_close(mlxbridge.convert(fn, *example)(*unseen), wide(fn(*unseen)), 1e-2)


def test_a_slowly_decaying_state_does_not_stick():
    state = mx.zeros((2,))
    step = mlxbridge.convert(lambda h: 0.999 * h + 0.001, state)
    for _ in range(2000):
        state = step(state)
    np.testing.assert_allclose(state, 1 - 0.999**2000, atol=1e-3)


def test_a_bfloat16_model_is_not_held_to_its_own_rounding():
    network = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    network.set_dtype(mx.bfloat16)
    report = mlxbridge.convert(network, X.astype(mx.bfloat16)).report
    assert report.ok and report.kept_float32 == []


@pytest.mark.parametrize("seed", range(5))
def test_an_output_that_cancels_to_noise_is_accepted(seed):
    x = mx.random.normal((8, 32), key=mx.random.key(seed)) + 1
    assert abs(mlxbridge.convert(lambda x: (x - x.mean()).mean(), x)(x).item()) < 1e-4


def test_masked_outputs_do_not_hide_an_error_in_the_others():
    program = mlxbridge.convert(lambda x: mx.where(x > 0, x, -1e30), X)
    assert not mlxbridge.verify(program, lambda x: mx.where(x > 0, 2 * x, -1e30), X)


def test_the_open_order_of_a_partition_is_accepted():
    program = mlxbridge.convert(lambda x: mx.topk(x, 9), X, precision="float32")
    assert mx.array_equal(mx.sort(program(-X)), mx.sort(-X)[:, -9:])


def test_compression_reports_size_and_error():
    layer = nn.Linear(256, 256)
    x = mx.random.normal((2, 256))
    plain, compressed = (mlxbridge.convert(layer, x, compression=c).report for c in (None, "int8"))
    assert compressed.size < 0.6 * plain.size
    assert plain.error < compressed.error < 0.03


@pytest.mark.parametrize("compression", ["keep", "int8"])
def test_compression_does_not_hide_what_float16_loses(compression):
    weight = mx.random.normal((64, 64), key=mx.random.key(0)) / 8

    def centred(x):
        shifted = x @ weight + 300  # float16 steps by a quarter here
        return shifted - shifted.mean(-1, keepdims=True)

    x = mx.random.normal((4, 64), key=mx.random.key(1))
    program = mlxbridge.convert(centred, x, compression=compression)
    assert program.report.kept_float32
    assert mx.abs(program(x) - centred(x)).max() < 0.015 * mx.abs(centred(x)).max()


def test_float32_is_not_held_to_a_gpus_rounded_products():
    weights = mx.random.normal((24, 64, 64), key=mx.random.key(0)) / 8

    def deep(x):
        for weight in weights:
            x = x @ weight
        return x

    x = mx.random.normal((64, 64), key=mx.random.key(1))
    program = mlxbridge.convert(deep, x, precision="float32", tolerance=1e-4)
    assert_close(program(x), np.linalg.multi_dot([wide(x), *wide(weights)]), 1e-5)


def test_the_report_counts_ops_of_one_name():
    report = Report({"y": 0.0}, 1e-2, "simulator", 0, ["Add", "Exp", "Add"])
    assert str(report).endswith("Kept in float32: Add (2 times), Exp.")
