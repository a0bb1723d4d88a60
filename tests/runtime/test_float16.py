"""Float16 programs are right on inputs that conversion never saw: by rule, scaling or repair."""

import importlib
from functools import reduce
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from parity import assert_close, wide

import mlxbridge
from mlxbridge import ConversionError, features, signal
from mlxbridge.coreml.reader import read_package


def noise(*shape, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed))


X, AUDIO = noise(4, 32), noise(16_000)
W = noise(6, 32, 32, seed=1) / 32**0.5
TONE = mx.sin(2 * np.pi * 440 / 16_000 * mx.arange(16_000))
BANK = mx.abs(noise(201, 32)) * (noise(201, 32, seed=2) > 1.5)


def between(fn):
    """`fn` inside a trunk, where float16 is the rule."""
    return lambda x, *rest: fn(x @ W[0], *rest) @ W[1]


def dtypes_of(program, *types):
    ops = read_package(program.plan.segments[0].package).function().ops
    return [op.outputs[0].dtype for op in ops if op.type in types]


def log_mel(audio):
    frames = audio.reshape(-1, 400) * mx.array(np.hanning(400), mx.float32)
    return mx.log(mx.maximum(mx.abs(mx.fft.rfft(frames)).square() @ BANK, 1e-10))


def bilinear(image, places):
    left = mx.floor(places)
    i = left.astype(mx.int32)
    return image[i] * (1 - (places - left)) + image[i + 1] * (places - left)


def low_pass(x, hertz):
    angle = 2 * np.pi * hertz / 48_000
    alpha, cosine = mx.sin(angle) / 2**0.5, mx.cos(angle)
    row = mx.stack([(1 - cosine) / 2, 1 - cosine, (1 - cosine) / 2, 1 + alpha, -2 * cosine, 1 - alpha])
    return signal.sosfilt((row / (1 + alpha))[None], x)


def attention(x, mask):
    heads = x.reshape(1, 1, 4, 32)
    return mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=0.1, mask=mask).reshape(4, 32)


def upcast_norm(x):
    x = x.astype(mx.float32)
    return (x / mx.linalg.norm(x, axis=-1, keepdims=True)).astype(mx.float16)


def hand_written_norm(x):
    return x * mx.rsqrt(x.square().mean(-1, keepdims=True) + 1e-6)


RATES, POSITIONS, KEEP = (
    1e-4 ** mx.linspace(0, 1, 32),
    mx.array([1, 2, 3, 4]),
    mx.tri(4, k=-1, dtype=mx.bool_),
)
OPEN = mx.where(mx.tri(4, dtype=mx.bool_), 0, -1e9)
UNSEEN = {
    "a unit vector": (lambda x: x / mx.linalg.norm(x), [AUDIO], [3 * AUDIO]),
    "standardising": (lambda x: (x - x.mean()) / x.std(), [AUDIO], [6000 * AUDIO]),
    "a tone in decibels": (
        lambda x: mx.maximum(features.mel_spectrogram(0.9 * x, 16000, 400, 160, 40, log="db"), -60),
        [AUDIO],
        [TONE],
    ),
    "a quiet front end": (lambda x: log_mel(x) @ W[0], [AUDIO], [noise(16_000, seed=3) / 100]),
    "a tone in a front end": (lambda x: log_mel(x) @ W[0], [AUDIO], [TONE + AUDIO / 3000]),
    "a late time": (lambda t: mx.sin(t[:, None] * RATES) @ W[0], [mx.array([1.0])], [mx.array([998.39])]),
    "a phase inside a trunk": (
        between(lambda h, t: h * mx.sin(t[:, None] * RATES)),
        [X, POSITIONS],
        [X, POSITIONS + 5000],
    ),
    "durations": (
        lambda d: mx.cumsum(mx.round(d)).astype(mx.int32),
        [mx.array([1.0, 2, 3])],
        [mx.array([1024.0, 1024, 1])],
    ),
    "learnt durations": (lambda x: mx.round(500 * x @ W[0] @ W[1]).astype(mx.int32)[0], [X], [X[::-1]]),
    "bilinear sampling": (bilinear, [AUDIO[:256], mx.arange(200.0)], [AUDIO[:256], mx.arange(200.0) + 54.37]),
    "a filter from an input": (low_pass, [AUDIO, mx.array(1000.0)], [AUDIO, mx.array(50.0)]),
    "large values in a norm": (between(hand_written_norm), [X], [3000 * X]),
    "silence in a norm": (between(hand_written_norm), [X], [0 * X]),
    "a deviation inside a trunk": (between(lambda h: h / (h.std() + 1e-5)), [X], [3000 * X]),
    "silence under a logarithm": (between(lambda h: mx.log(h.square() + 1e-10)), [X + 9], [0 * X]),
    "a power law near zero": (
        lambda x: (x @ W[0] @ W[1] - X @ W[0] @ W[1]).square() ** 0.15,
        [X[::-1]],
        [X * (1 + 2e-3 * (mx.arange(4) < 2)[:, None]) + 2 * (mx.arange(4) >= 2)[:, None]],
    ),
    "a large constant": (between(lambda h: h / 1e9), [X], [X + 1]),
    "a cast up in a float16 function": (upcast_norm, [X.astype(mx.float16)], [(900 * X).astype(mx.float16)]),
    "a fully masked row": (between(attention), [X, mx.ones((4, 4), mx.bool_)], [X, KEEP]),
    "a row of -1e9 as an input": (between(attention), [X, OPEN], [X, mx.where(KEEP, 0, -1e9)]),
    "a row of -1e4 as an input": (between(attention), [X, OPEN], [X, mx.where(KEEP, 0, -1e4)]),
    "a mask that is subtracted": (
        between(lambda h, m: mx.softmax((h - (1 - m) * 1e9) / 2, axis=-1)),
        [X, mx.ones((4, 1))],
        [X, mx.array([[1.0], [0], [1], [0]])],
    ),
    "a plain masked softmax": (
        lambda s, m: mx.softmax(s + m, axis=-1),
        [X[:, :4], OPEN],
        [X[:, :4], OPEN - 1e9],
    ),
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", UNSEEN)
def test_inputs_unlike_the_example(name, verify):
    fn, example, unseen = UNSEEN[name]
    assert_close(mlxbridge.convert(fn, *example, verify=verify)(*unseen), wide(fn(*unseen)), 1e-2)


def test_a_function_without_learnt_layers_is_all_float32():
    program = mlxbridge.convert(lambda x: mx.tanh(x) * x.sum(), X)
    assert set(dtypes_of(program, "tanh", "mul", "reduce_sum")) == {"fp32"}
    assert "all float32" in str(program.report)


def test_float16_runs_from_the_first_layer_to_the_last():
    layer = nn.TransformerEncoderLayer(32, 2).eval()

    def encode(x, keep):
        mask = (1 - keep[:, None, None]) * -10000.0
        return mx.softmax(nn.elu(layer(mx.log1p(x * x) @ W[0], mask)) @ W[1], axis=-1)

    program = mlxbridge.convert(encode, X[None], mx.array([[1, 1, 1, 0]]))
    assert dtypes_of(program, "softmax") == ["fp16", "fp32"]
    assert (program.report.float16_share, program.report.crossings) == (1, 2)


class Outliers(nn.Module):
    """One token in its vocabulary drives the residual stream to 300,000, as T5's special tokens do."""

    def __init__(self, norm):
        super().__init__()
        self.table = (4 * noise(1000, 32)).at[:, 0].multiply(0).at[613, 0].add(500)
        self.norm = norm(32)

    def __call__(self, ids):
        x = self.table[ids]
        detector = mx.zeros((32, 32)).at[0].add(10) + W[0] / 4
        x = x + nn.relu(self.norm(x) @ detector - 25) @ (mx.zeros((32, 32)).at[:, 3].add(300) + W[1])
        x = x + nn.gelu(self.norm(x) @ W[2]) @ W[3]
        return self.norm(x) @ W[4]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_a_residual_stream_has_headroom_that_no_probe_asked_for(norm, verify):
    model, rare = Outliers(norm), mx.array([5, 613, 9, 613])
    program = mlxbridge.convert(model, mx.array([5, 6, 7, 8]), verify=verify)
    assert set(dtypes_of(program, "linear")) == {"fp16"}
    assert_close(program(rare), wide(model(rare)), 1e-2)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh])
@pytest.mark.parametrize("example", [X, mx.zeros_like(X), 1e-3 * X], ids=["noise", "zeros", "quiet"])
def test_a_network_on_raw_inputs_is_right_at_any_level(activation, example):
    mx.random.seed(0)
    network = nn.Sequential(
        nn.Linear(32, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 8)
    )
    program = mlxbridge.convert(network, example)
    assert dtypes_of(program, "linear")[1:] == ["fp16", "fp16"]
    for level in (0, 1e-4, 1e-2, 1, 1e2, 1e4):
        x = level * (mx.abs(example).max() / 3 or 1) * noise(4, 32, seed=4)
        assert_close(program(x), wide(network(x)), 1e-2)


def test_a_call_past_what_float16_can_do_is_refused(tmp_path):
    def sharp(x):
        return attention(x @ W[0] @ W[1] @ W[2], None) @ W[3]

    program = mlxbridge.convert(sharp, X)
    assert "A call is refused unless x has" in str(program.report)
    program.save(tmp_path / "m.mlpackage")
    with pytest.raises(ValueError, match=r"x must have .*peak of .* but its peak is .* examples="):
        mlxbridge.load(tmp_path / "m.mlpackage")(1e4 * X)
    assert not mlxbridge.verify(program, sharp, 1e4 * X)
    assert_close(mlxbridge.convert(sharp, X, examples=[(1e4 * X,)])(-1e4 * X), wide(sharp(-1e4 * X)), 1e-2)


def test_a_repair_takes_the_ops_that_cancel_and_leaves_the_layers():
    def fn(x):
        return mx.tanh((mx.tanh(x) @ W[0] + 1000) - 1000) @ W[1] @ W[2]

    program = mlxbridge.convert(fn, X)
    assert dtypes_of(program, "sub") == ["fp32"] and dtypes_of(program, "linear")[1:] == ["fp16", "fp16"]
    assert_close(program(-X), wide(fn(-X)), 1e-2)


def test_a_repair_does_not_rest_on_a_lucky_example():
    def fn(x):
        return ((x @ mx.eye(32)) * 2 + 2000 - 2000) @ W[0]

    assert_close(
        mlxbridge.convert(fn, mx.round(X))(X), wide(fn(X)), 1e-2
    )  # float16 is exact on whole numbers


def test_probes_that_are_not_valid_inputs_are_passed_over():
    def fn(x, place):
        return (x @ W[0])[(place - 100).astype(mx.int32)] @ W[1]

    place = mx.array([101.0])
    program = mlxbridge.convert(fn, X, place)
    assert program.report.skipped["silence"] == "it is not a valid input"
    assert_close(program(-X, place), wide(fn(-X, place)), 1e-2)


@pytest.mark.parametrize(
    ("fn", "level"), [(between(lambda h: h[:, 1:] @ W[2, 1:]), 3000), (between(mx.abs), 14_000)]
)
def test_the_neural_engines_narrower_range_is_kept_to(fn, level):
    report = mlxbridge.verify(mlxbridge.convert(fn, X, verify=False), fn, level * X)
    assert not report and "overflows on the Neural Engine" in report.problem
    program = mlxbridge.convert(fn, X)
    assert program.report.float16_share == 1 and mlxbridge.verify(program, fn, level * X)


def test_modules_can_be_kept_in_float32():
    network = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    program = mlxbridge.convert(network, X, keep_float32=["layers.1"])
    assert dtypes_of(program, "linear") == ["fp16", "fp32", *10 * ["fp16"]]
    assert program.report.float32_by_module == {"layers.*": 1} and program.report.crossings == 4
    with pytest.raises(ValueError, match=r"'layer\.1', in which no op runs: the nearest are layers\.1"):
        mlxbridge.convert(network, X, keep_float32=["layer.1"])
    with pytest.raises(TypeError, match="a list of module paths"):
        mlxbridge.convert(network, X, keep_float32="layers.1")


def test_a_metric_decides_in_place_of_the_largest_difference():
    def coarse(x):
        return {"y": ((mx.tanh(x) @ W[0] + 100) - 100) @ W[1]}

    def rms(got, want):
        return mx.linalg.norm(got["y"] - want["y"]) / mx.linalg.norm(want["y"])

    loose, strict = (mlxbridge.convert(coarse, X, metric=rms, tolerance=t) for t in (0.1, 0.003))
    assert dtypes_of(loose, "sub") == ["fp16"] and dtypes_of(strict, "sub") == ["fp32"]
    assert loose.report.errors == {"metric": pytest.approx(rms(loose(X), coarse(X)).item())}
    assert "the metric is" in str(loose.report) and mlxbridge.verify(loose, coarse, -X)
    with pytest.raises(ConversionError, match="the metric is 1"):
        mlxbridge.convert(coarse, X, metric=lambda got, want: 1)


def test_the_worst_example_decides():
    def fn(x, special):
        return ((mx.tanh(x) @ W[0] + (special == 77) * 1000) - (special == 77) * 1000) @ W[1]

    plain, special = mx.array(0), mx.array(77)
    assert not mlxbridge.verify(mlxbridge.convert(fn, X, plain), fn, X, special)
    for call in ((X, special), {"special": special}):
        assert mlxbridge.verify(mlxbridge.convert(fn, X, plain, examples=[call]), fn, -X, special)
    with pytest.raises(ValueError, match=r"examples\[0\] is unlike the first call: x must have shape"):
        mlxbridge.convert(fn, X, plain, examples=[(X[0], plain)])
    with pytest.raises(TypeError, match="must be a tuple of arguments"):
        mlxbridge.convert(fn, X, plain, examples=[X])


def routed(x):
    hidden = mx.tanh(x) @ W[0]
    expert = (hidden @ W[1, :, :4]).argmax(-1)
    return (hidden[:, None] @ W[2:][expert])[:, 0] @ W[1], expert


def test_choices_flip_only_at_near_ties_and_the_report_names_them():
    x = noise(4000, 32)
    program = mlxbridge.convert(routed, x)
    assert program.report.choices == ["ArgReduce(max)"] and "near tie" in str(program.report)
    assert dtypes_of(program, "linear")[0] == "fp16" and sum(c.flips for c in program.report.comparisons)
    fresh = noise(4000, 32, seed=9)
    scores, chosen = wide(mx.tanh(fresh) @ W[0] @ W[1, :, :4]), np.array(program(fresh)[1])
    assert (scores.max(-1) - scores[np.arange(4000), chosen]).max() < 2.0**-9 * np.abs(scores).max()
    assert not mlxbridge.verify(program, lambda x: routed(x + 0.02), x)


def test_sharp_attention_is_float32_under_a_metric_too_and_the_report_names_it():
    def attend(x):
        hidden = mx.fast.layer_norm(mx.tanh(x) @ W[0], None, None, 1e-5)
        # An offset that all keys share changes no weight, but takes the scores' digits.
        scores = hidden @ W[1] @ (hidden @ W[2] + 500).T / 8
        return mx.softmax(scores, axis=-1) @ hidden @ W[3]

    program = mlxbridge.convert(attend, X, metric=lambda got, want: 0)
    assert dtypes_of(program, "softmax") == ["fp32"] and dtypes_of(program, "linear")[0] == "fp16"
    assert [choice.split()[0] for choice in program.report.choices] == ["Softmax"]
    for seed in range(1, 6):
        assert_close(program(noise(4, 32, seed=seed)), attend(noise(4, 32, seed=seed)), 1e-2)


@pytest.mark.parametrize("gelu", [nn.gelu, lambda x: 0.5 * x * (mx.erf(x * 0.5**0.5) + 1)])
def test_a_gelu_keeps_the_digits_of_its_negative_tail(gelu):
    def tail(x):
        return gelu(mx.tanh(x) @ W[0] / 4 - 3) @ W[1]

    program = mlxbridge.convert(tail, X, verify=False)
    assert dtypes_of(program, "gelu") == ["fp16"]
    assert_close(program(-X), tail(-X), 1e-2)


@pytest.mark.parametrize(("inner", "one", "outer"), [(1, 1, 2), (2**0.5, 2, 2), (2**0.5, 1, 3)])
def test_what_only_looks_like_a_gelu_is_left_alone(inner, one, outer):
    fn = between(lambda x: x * (one + mx.erf(x / inner)) / outer)
    assert_close(mlxbridge.convert(fn, X, verify=False)(X), fn(X), 3e-3)


def test_a_long_chain_of_scalings_converts():
    fn = between(lambda x: reduce(lambda y, i: y * (2.0, 0.5)[i % 2], range(1500), x))
    assert_close(mlxbridge.convert(fn, X, verify=False)(X), fn(X), 3e-3)


def test_a_slowly_decaying_state_does_not_stick():
    def step(x, state):
        state = 0.999 * state + x @ mx.eye(32) / 1000
        return state @ W[0], state

    program, state = mlxbridge.convert(step, X, 0 * X, verify=False), 0 * X
    for _ in range(2000):
        state = program(mx.ones_like(X), state)[1]
    np.testing.assert_allclose(state, 1 - 0.999**2000, atol=1e-3)


def test_a_state_is_followed_over_many_steps():
    def step(x, state):
        state = state + (mx.tanh(x) @ W[0] + 1) / 3000
        return state @ W[1], state

    program = mlxbridge.convert(step, X, mx.ones_like(X))
    assert any("steps with its own state" in c.name for c in program.report.comparisons)
    got = want = mx.ones_like(X)
    for _ in range(500):
        got, want = program(X, got)[1], step(X, want)[1]
    assert_close(got, wide(want), 2e-3)


def test_a_state_that_drifts_in_float32_is_refused_unless_mlx_drifts_too():
    def drifting(x, state):
        return x, state * (1 if mx.cuda.is_available() else 1.0001)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(ConversionError, match="steps with its own state"),
    ):
        patch.setattr(mx.cuda, "is_available", lambda: True)
        mlxbridge.convert(drifting, X, X, precision="float32")
    chaos = mlxbridge.convert(lambda x, state: (x, mx.sin(3 * state @ W[0])), X, X, precision="float32")
    assert chaos.report and "rounding alone" in str(chaos.report)


def test_what_float32_cannot_repair_fails_and_names_the_op():
    class Chaos(nn.Module):
        def __call__(self, x):
            return mx.sin(mx.exp(mx.tanh(x) + 20))

    with pytest.raises(ConversionError, match=r"disagrees with MLX.*first op to diverge is Sin in layers\.1"):
        mlxbridge.convert(nn.Sequential(nn.Linear(32, 32), Chaos()), X)


def test_a_bfloat16_model_is_not_held_to_its_own_rounding():
    network = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    network.set_dtype(mx.bfloat16)
    report = mlxbridge.convert(network, X.astype(mx.bfloat16)).report
    assert report.ok and report.kept_float32 == []


@pytest.mark.parametrize("compression", ["keep", "int8"])
@pytest.mark.filterwarnings("ignore:.*changed nothing")
def test_compression_does_not_hide_what_float16_loses(compression):
    weight = mx.random.normal((64, 64), key=mx.random.key(0)) / 8

    def centred(x):
        shifted = x @ weight + 300  # float16 steps by a quarter here
        return (shifted - shifted.mean(-1, keepdims=True)) @ weight

    x = mx.random.normal((4, 64), key=mx.random.key(1))
    program = mlxbridge.convert(centred, x, compression=compression)
    assert program.report.kept_float32
    assert mx.abs(program(x) - centred(x)).max() < 0.02 * mx.abs(centred(x)).max()


def test_float32_is_not_held_to_a_gpus_rounded_products():
    weights = mx.random.normal((24, 64, 64), key=mx.random.key(0)) / 8

    def deep(x):
        for weight in weights:
            x = x @ weight
        return x

    x = mx.random.normal((64, 64), key=mx.random.key(1))
    program = mlxbridge.convert(deep, x, precision="float32", tolerance=1e-4)
    assert_close(program(x), np.linalg.multi_dot([wide(x), *wide(weights)]), 1e-5)


def test_a_state_that_is_chaotic_only_after_it_has_forgotten_its_start_is_not_refused(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    assert "rounding alone" in str(importlib.import_module("fuzz_conversion").run_case(2610).report)
