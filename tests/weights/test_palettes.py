"""Calibrated palettes, judged against MLX on inputs that they were not fitted to."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlxbridge
from mlxbridge.coreml.reader import read_package
from mlxbridge.weights.calibration.fitting import Feedback, fitted


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


def normal(*shape):
    return mx.random.normal(shape)


def ragged(*shape):
    """Rows that differ a hundredfold in size, which one table alone cannot serve."""
    sizes = 10 ** mx.random.uniform(-1, 1, (shape[0], *(1,) * (len(shape) - 1)))
    return normal(*shape) * sizes / np.prod(shape[1:]) ** 0.5


def error(got, want, axis=None):
    """Root mean square, relative; the worst along `axis`."""
    others = None if axis is None else tuple(i for i in range(want.ndim) if i != axis % want.ndim)
    return mx.sqrt(mx.square(got - want).sum(others) / mx.square(want).sum(others)).max().item()


def ops(program):
    return read_package(program.plan.segments[0].package).function().ops


def bits(program):
    return [op.input("indices").dtype for op in ops(program) if op.type == "constexpr_lut_to_dense"]


def convolution(**settings):
    weight = ragged(32, 3, 3, 16 // settings.get("groups", 1))
    return lambda x: mx.conv_general(x, weight, **settings) + 0.01, lambda: [normal(2, 12, 12, 16)]


def linear():
    weight, bias = ragged(48, 64), normal(48) / 100
    return lambda x: x @ weight.T + bias, lambda: [normal(3, 20, 64)]


def quantised(*stack, transpose=True):
    weight = ragged(64 * int(np.prod(stack)), 128).reshape(*stack, 64, 128)
    packed = mx.quantize(weight if transpose else weight.swapaxes(-1, -2), bits=8)

    def product(x):
        return mx.quantized_matmul(x, *packed, bits=8, transpose=transpose)

    return product, lambda: [normal(*stack, 40, 128)]


def experts(tokens, is_quantised):
    weights = ragged(4 * 32, 64).reshape(4, 32, 64)
    packed = mx.quantize(weights, bits=8)

    def product(x, chosen):
        if is_quantised:
            return mx.gather_qmm(x, *packed, rhs_indices=chosen, bits=8)
        return mx.gather_mm(x, weights.swapaxes(1, 2), rhs_indices=chosen)

    return product, lambda: [
        normal(tokens, 1, 20, 64),
        mx.random.randint(0, 4, (tokens, 2)).astype(mx.uint32),
    ]


def lookup(is_quantised):
    table = nn.Embedding(40, 64)
    table.weight = ragged(40, 64)
    table = table.to_quantized(bits=8) if is_quantised else table
    return lambda ids: table(ids).T, lambda: [mx.random.permutation(40)]


LAYERS = {
    "linear": linear,
    "convolution": lambda: convolution(stride=2, padding=1, kernel_dilation=(2, 1)),
    "grouped convolution": lambda: convolution(groups=2),
    "transposed convolution": lambda: convolution(input_dilation=2, flip=True, padding=2),
    "quantised": quantised,
    "quantised, not transposed": lambda: quantised(transpose=False),
    "quantised stack": lambda: quantised(3),
    "few experts": lambda: experts(2, False),
    "many quantised experts": lambda: experts(6, True),
    "lookup": lambda: lookup(False),
    "quantised lookup": lambda: lookup(True),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("width", "worst"), [(4, 0.25), (8, 0.02)])
def test_every_channel_of_every_kind_of_layer_survives(name, width, worst):
    layer, draw = LAYERS[name]()
    program = mlxbridge.convert(layer, *draw(), compression=f"palette{width}", verify=False)
    assert bits(program) == [f"uint{width}"]
    inputs = draw()
    assert error(program(*inputs), layer(*inputs), axis=-1) < worst
    assert "constexpr_blockwise_shift_scale" not in {op.type for op in ops(program)}


@pytest.mark.parametrize("shape", [(256,), (6, 6, 16)])
def test_real_examples_spare_most_of_the_loss(shape):
    mixing = normal(6, np.prod(shape))
    first = nn.Linear(256, 64) if len(shape) == 1 else nn.Conv2d(16, 64, 3)
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(64, 16))

    def draw():
        return (normal(200, 6) @ mixing).reshape(-1, *shape) + 0.1 * normal(200, *shape)

    def loss(*examples):
        program = mlxbridge.convert(
            model, examples[0], examples=[(x,) for x in examples], compression="palette4", verify=False
        )
        return error(program(unseen), model(unseen))

    unseen = draw()
    assert loss(*(draw() for _ in range(8))) < 0.6 * loss(normal(200, *shape))


@pytest.mark.parametrize("read", [lambda y: y, lambda y: y.argmax(-1)])
def test_spare_bits_go_to_the_weight_that_matters(read):
    weights = [normal(64, 64) for _ in range(5)]

    def branches(x):
        return read(sum(mx.tanh(x @ w.T / 8) * (1 if i == 3 else 0.02) for i, w in enumerate(weights)))

    program = mlxbridge.convert(branches, normal(30, 64), compression="palette4", verify=False)
    assert bits(program) == ["uint4", "uint4", "uint4", "uint6", "uint4"]


def test_the_loss_on_one_small_example_holds_for_others():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 32))
    program = mlxbridge.convert(model, normal(4, 256), compression="palette4")
    assert "calibrated on the one call" in str(program.report)
    assert all(mlxbridge.verify(program, model, normal(4, 256)) for _ in range(5))


def test_another_function_with_the_same_weights_can_calibrate():
    layer, basis = nn.Linear(128, 64), normal(4, 128)
    calibration = mlxbridge.Example(lambda codes: layer(codes @ basis), [normal(2000, 4)])
    x = normal(50, 4) @ basis

    def loss(**options):
        functions = {"main": mlxbridge.Example(layer, [normal(50, 128)])}
        program = mlxbridge.convert_functions(functions, compression="palette4", verify=False, **options)
        return error(program(x), layer(x))

    assert loss(calibration=calibration) < 0.5 * loss()
    with pytest.raises(ValueError, match="calibration is for"):
        mlxbridge.convert_functions({"main": calibration}, calibration=calibration)


def test_functions_share_a_palette():
    model = nn.Sequential(nn.Conv1d(32, 64, 3), nn.BatchNorm(64)).eval()
    sizes = {f"size_{n}": mlxbridge.Example(model, [normal(1, n, 32)]) for n in (8, 20)}
    (weights,) = mlxbridge.convert_functions(sizes, compression="palette4").weights
    assert weights.stored_bytes < 0.6 * 64 * 3 * 32


def test_weights_with_few_values_lose_nothing():
    weight = mx.random.randint(-1, 2, (64, 64)) * 0.25
    program = mlxbridge.convert(lambda x: x @ weight.T, mx.eye(64), compression="palette4")
    assert bits(program) == ["uint4"]
    assert mx.array_equal(program(mx.eye(64)), weight.T)


@pytest.mark.parametrize("example", [mx.full((64, 64), value) for value in (0.0, mx.nan, 1e30)])
def test_a_useless_example_calibrates_as_none(example):
    weight = ragged(64, 64) * (mx.arange(64) > 9)[:, None]
    program = mlxbridge.convert(lambda x: x @ weight.T, example, compression="palette4", verify=False)
    assert error(program(mx.eye(64)), weight.T) < 0.12
    assert not program(mx.eye(64))[:, :10].any()


def test_what_must_stay_whole_does():
    model = nn.Sequential(nn.Conv1d(16, 64, 4, stride=4), nn.Linear(64, 64), nn.Linear(64, 64))
    program = mlxbridge.convert(model, normal(1, 32, 16), compression="palette6", keep_float32=["layers.2"])
    assert bits(program) == ["uint6"]


def test_a_function_that_is_partly_mlx_is_calibrated():
    before, after = nn.Linear(64, 64), nn.Linear(64, 64)

    def solve(x):
        return after(mx.linalg.inv(before(x) / 20 + mx.eye(64), stream=mx.cpu))

    program = mlxbridge.convert(solve, normal(64, 64), compression="palette4", verify=False)
    assert [0 < weights.error < 0.15 for weights in program.weights] == [True, True]
    x = normal(64, 64)
    assert error(program(x), solve(x)) < 0.15


def test_a_quantised_source_does_not_grow_in_silence(recwarn):
    layer = nn.QuantizedLinear(256, 256)
    with pytest.warns(UserWarning, match='expanded from 41.0 kB to 0.1 MB.*compression="palette4"'):
        assert "expanded" in str(mlxbridge.convert(layer, normal(2, 256)).report)
    (weights,) = mlxbridge.convert(layer, normal(2, 256), compression="palette4").weights
    assert weights.stored_bytes < 41_000


@settings(max_examples=25)
@given(
    st.integers(1, 40),
    st.integers(1, 100),
    st.sampled_from([4, 6, 8]),
    st.integers(-20, 15),
    st.integers(0, 99),
)
def test_feedback_beats_rounding_to_nearest(rows, columns, width, exponent, seed):
    random = np.random.default_rng(seed)
    matrix = np.float32(random.standard_t(5, (rows, columns)) * 10.0**exponent)
    inputs = random.standard_normal((3, columns))
    moments = inputs.T @ inputs + 0.01 * np.eye(columns)

    def loss(feedback):
        palette = fitted(matrix, width, np.ones(rows), feedback)
        difference = (np.float64(palette.values.dense() * palette.scales[:, None]) - matrix) / 10.0**exponent
        return np.einsum("ij,jk,ik", difference, moments, difference)

    energy = np.einsum("ij,jk,ik", matrix / 10.0**exponent, moments, matrix / 10.0**exponent)
    with_feedback = loss(Feedback.of(np.float32(moments)))
    assert with_feedback < 0.05 * energy
    assert rows < 8 or columns < 40 or with_feedback < 0.5 * loss(None)
