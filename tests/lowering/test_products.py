"""Matrix products, convolutions and transforms, and the forms in which they reach Core ML."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlxbridge.capture import trace
from mlxbridge.graph.patterns import with_layers


def test_a_dense_layer_is_one_linear_and_one_relu(converted, normal):
    weight, bias = normal(8, 4), normal(4)
    assert converted(lambda x: nn.relu(x @ weight + bias), normal(3, 8)).check().op_types == [
        "linear",
        "relu",
    ]


def test_grouped_attention_copies_no_keys(converted, normal):
    def attention(q, k, v):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask="causal")

    inputs = normal(1, 6, 5, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 8)
    ops = converted(attention, *inputs, precision="float16").check(tolerance=5e-3).ops
    assert [(op.input("y").shape, bool(op.constant("transpose_y"))) for op in ops if op.type == "matmul"] == [
        ((1, 2, 5, 8), True),
        ((1, 2, 5, 8), False),
    ]


@pytest.mark.parametrize("tokens", [1, 9])
def test_mixture_of_experts(converted, normal, tokens):
    router, experts = normal(8, 6), normal(6, 5, 8)

    def mixture(x):
        chosen = mx.argsort(x @ router)[:, :2]
        return mx.gather_mm(x[:, None, None], experts.swapaxes(1, 2), rhs_indices=chosen)

    ops = converted(mixture, normal(tokens, 8)).check().ops
    assert max(np.prod(op.outputs[0].shape) for op in ops) < max(tokens, 3) * 2 * 5 * 8


@pytest.mark.parametrize("names", [["mask_out"], ["mask_lhs"], ["mask_out", "mask_lhs", "mask_rhs"]])
@pytest.mark.parametrize("boolean", [True, False])
def test_block_masked_product(converted, normal, names, boolean):
    def product(a, b, mask):
        return mx.block_masked_mm(a, b, 32, **dict.fromkeys(names, mask > 0 if boolean else mask))

    converted(product, normal(40, 50), normal(50, 64), mx.array([[1.5, -1], [0.5, 2]])).check()


@pytest.mark.parametrize("size", [8, 12, 20 * 64, 28 * 512, 8192])
def test_hadamard_transform(converted, normal, size):
    converted(lambda x: mx.hadamard_transform(x, 0.3), normal(2, size)).check()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("layer", "settings", "op"),
    [
        ("Conv", {"stride": 2, "padding": 1, "dilation": 2}, "conv"),
        ("ConvTranspose", {"stride": 2, "padding": 1, "output_padding": 1}, "conv_transpose"),
        ("ConvTranspose", {"stride": 3, "dilation": 2}, "conv_transpose"),
    ],
)
def test_convolution_layers(converted, normal, rank, layer, settings, op):
    module = getattr(nn, f"{layer}{rank}d")(2, 4, 3, **settings).eval()
    module.bias = normal(4)
    assert op in converted(module, normal(2, *(7, 6, 5)[:rank], 2)).check().op_types


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("spread", [1, 2])
def test_general_convolution(converted, normal, constant, spread):
    def convolve(x, weight):
        return mx.conv_general(x, weight, (2, 1), ([-1, 2], [3, -2]), (1, 2), spread, groups=2, flip=True)

    x, weight = normal(2, 7, 8, 4), normal(6, 3, 2, 2)
    result = converted(lambda x: convolve(x, weight), x) if constant else converted(convolve, x, weight)
    assert ("matmul" in result.check().op_types) != constant


def test_a_3d_convolution_with_a_variable_weight_runs_in_mlx(converted, normal):
    result = converted(mx.conv3d, normal(1, 4, 4, 4, 2), normal(3, 2, 2, 2, 2)).check(native=False)
    assert "constant weight" in result.segments[0].why


class Block(nn.Module):
    """One of each thing that image models put between convolutions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.mix = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()
        )
        self.gate = nn.Conv2d(8, 8, 1)
        self.down = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 8, 1), nn.Upsample(2), nn.Conv2d(8, 8, 1))
        self.head = nn.Sequential(nn.ConvTranspose2d(16, 4, 3, 2, 1), nn.SiLU(), nn.Conv2d(4, 4, 1))

    def __call__(self, x):
        x = self.stem(x)
        x = x + self.mix(x)
        x = x * mx.sigmoid(self.gate(x.mean((1, 2), keepdims=True)))
        return self.head(mx.pad(mx.concatenate([x, self.down(x)], -1), [(0, 0), (1, 0), (0, 2), (0, 0)]))


def test_a_batch_norm_goes_into_the_convolution_before_it(converted, normal):
    norm = nn.BatchNorm(4)
    norm.update(
        {"weight": normal(4), "bias": normal(4), "running_mean": normal(4), "running_var": normal(4) ** 2}
    )
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), norm).eval()
    assert converted(layers, normal(2, 5, 6, 3)).check().op_types == ["transpose", "conv", "transpose"]


@pytest.mark.parametrize("batch", [1, 2])
def test_no_transposes_are_left_between_convolutions(converted, normal, batch):
    ops = (
        converted(Block().eval(), normal(batch, 18, 14, 3), precision="float16")
        .check(tolerance=1e-2)
        .op_types
    )
    inner = [op for op in ops if op != "cast"]
    assert inner[0] == inner[-1] == "transpose"
    assert "transpose" not in inner[1:-1]
    assert {"max_pool", "avg_pool", "reduce_mean"} <= set(inner)


@pytest.mark.parametrize("compatible", [True, False])
def test_group_norms_and_skip_connections_keep_channels_first(converted, normal, compatible):
    norm = nn.GroupNorm(2, 8, pytorch_compatible=compatible)
    norm.update({"weight": normal(8), "bias": normal(8)})
    block, last = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), norm).eval(), nn.Conv2d(8, 4, 1).eval()
    assert (
        converted(lambda x: last(x + block(x)), normal(2, 5, 6, 8)).check().op_types.count("transpose") == 2
    )


@pytest.mark.parametrize("n", [1, 2, 15, 400, 1021, 2048, 2 * 1021, 44_100, 2**19])
def test_fourier_transforms_of_any_length(converted, normal, n):
    def transforms(x, y, fft=mx.fft):
        z = x + 1j * y
        return [fft.fft(z), fft.ifft(z), fft.rfft(x), fft.irfft(z[: n // 2 + 1], n) if n > 1 else x]

    x, y = normal(n), normal(n)
    result = converted(transforms, x, y).check(
        transforms(np.array(x, float), np.array(y, float), np.fft), tolerance=1e-6
    )
    assert result.program.weights[0].stored_bytes < 4_000_000 + 100 * n


def test_fourier_transform_over_several_axes(converted, normal):
    def there_and_back(x):
        spectrum = mx.fft.rfftn(x, axes=(2, 0))
        return [spectrum, mx.fft.irfftn(spectrum, (4, 5), (2, 0))]

    converted(there_and_back, normal(5, 3, 4)).check()


@pytest.mark.parametrize("n", [1021, 2**16])
def test_long_transforms_stay_in_float16_range(converted, normal, n):
    x = normal(n)
    converted(lambda x: mx.fft.irfft(mx.fft.rfft(x), n), x, precision="float16").check(x, tolerance=5e-3)


def test_forms_that_fail_on_some_macs_are_lowered_around(converted, normal):
    convolution = nn.Conv2d(16, 2, 3, dilation=2, groups=2, padding=2)
    result = converted(lambda x: nn.AvgPool2d(7, 4, 3)(convolution(x)), normal(1, 12, 12, 16)).check()
    convolutions = [op for op in result.ops if op.type == "conv"]
    assert [op.constant("groups") for op in convolutions] == [1, 1]
    assert not next(op for op in result.ops if op.type == "avg_pool").constant("pad").any()


@pytest.mark.parametrize("axes", [-1, (1, 2), 0])
def test_hand_written_norms_are_one_layer(converted, normal, axes):
    def norms(x):
        centred = x - x.mean(axes, keepdims=True)
        return [
            centred * mx.rsqrt(x.var(axes, keepdims=True, ddof=1) + 0.5),
            x / mx.sqrt((x**2).sum(axes, keepdims=True)),
            mx.rsqrt(0.1 + (x * x).mean(axes, keepdims=True)) * x,
        ]

    x = normal(3, 3, 3)
    converted(norms, x).check()
    assert [node.op for node in with_layers(trace(norms, x)).nodes].count("Normalize") == 3
    # Without keepdims the statistic meets other axes than its own.
    converted(lambda x: x * mx.rsqrt(x.square().mean(axes)), x).check()
