"""mlx-vlm's matrix products, against float32 products with the weights that `mx.dequantize` gives."""

import importlib
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn

from foreign_kernels.lm import bit_linear_row
from foreign_kernels.row import BFLOAT, Row, brain, integers, normal, single, unit
from foreign_kernels.vlm_layers import expanded, streams

DEPTH, WIDTH = 512, 16
EXPERTS = mx.array([[[0, 2], [2, 1]]])  # two tokens, with two of three experts each
SORTED = mx.array([0, 0, 0, 2], mx.uint32)
FORMATS = {"affine": (64, 4), "nvfp4": (16, 4), "mxfp4": (32, 4), "mxfp8": (32, 8)}


def row(module, run, plain, tolerance=BFLOAT):
    return Row(f"mlx_vlm.models.{module}", run, plain, tolerance)


def weights(*experts, depth=DEPTH, width=WIDTH, seed=0):
    return brain(*experts, width, depth, seed=seed, scale=depth**-0.5)


def tokens(*shape, depth=DEPTH):
    return brain(*shape, depth, seed=7)


def quantized(layer, weight, mode="affine", bits=None):
    layer.group_size, layer.bits, layer.mode = FORMATS[mode][0], bits or FORMATS[mode][1], mode
    # On the CPU, so that both copies of the package get the same codes.
    parts = mx.quantize(weight, layer.group_size, layer.bits, mode, stream=mx.cpu)
    layer.weight, layer.scales, layer.biases = (*parts, None)[:3]
    layer.eval()
    return layer


def linear(mode="affine", bits=None, **sizes):
    return quantized(nn.QuantizedLinear(64, 8, bias=False), weights(**sizes), mode, bits)


def switch(mode="affine", kind=None, **sizes):
    kind = kind or importlib.import_module("mlx_vlm.models.switch_layers").QuantizedSwitchLinear
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    return quantized(layer, weights(3, **sizes), mode)


def dense(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = weight
    layer.eval()
    return layer


def matrix(layer):
    if "scales" not in layer:
        return single(layer.weight)
    layout = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    if layer.mode == "affine":
        return mx.dequantize(layer.weight, single(layer.scales), single(layer.biases), **layout)
    return mx.dequantize(layer.weight, layer.scales, **layout, dtype=mx.float32)


def product(layer, x):
    return single(x) @ matrix(layer).T


def routed(layer, x, experts):
    """`x` has a row for each of `experts`, or one that they share."""
    return (matrix(layer)[experts] * single(x)[..., None, :]).sum(-1)


def product_row(module, launch, make, *shape, depth=DEPTH):
    x = tokens(*shape, depth=depth)
    return row(module, lambda m: launch(m, make(), x), lambda _: product(make(), x))


def dense_rows():
    def swiglu(m):
        return m._small_row_swiglu(dense(weights()), dense(weights(seed=1)), tokens(1, 3), 8)

    def projection(m, layer, x):
        return m.OutputProjection.__call__(layer, x)

    def wide():
        return dense(weights(width=64))

    return [
        product_row(
            "exact_speculative_verify",
            lambda m, w, x: m.exact_speculative_verify_weight(w.weight, x),
            wide,
            1,
            3,
        ),
        row(
            "exact_speculative_verify",
            lambda m: m.exact_speculative_verify_switch_weight(weights(3, width=64), tokens(1, 2), EXPERTS),
            lambda _: routed(dense(weights(3, width=64)), tokens(1, 2)[:, :, None], EXPERTS),
        ),
        product_row("wide_linear", lambda m, w, x: m.native_wide_linear(w.weight, x), wide, 2, 3),
        product_row("linear", lambda m, w, x: m.native_block_linear(w, x), wide, 1, 3),
        product_row("mistral5.output", projection, wide, 1, 3),
        product_row("nemotron_labs_diffusion.language", lambda m, w, x: m._bm32_linear(w, x), wide, 1, 32),
        product_row(
            "nemotron_labs_diffusion.language",
            lambda m, w, x: m._small_row_gemv_weight(w.weight, x, 8),
            wide,
            1,
            3,
        ),
        row(
            "nemotron_labs_diffusion.language",
            swiglu,
            lambda _: (
                nn.silu(product(dense(weights()), tokens(1, 3)))
                * product(dense(weights(seed=1)), tokens(1, 3))
            ),
        ),
    ]


def verifier_rows(length):
    """The number of tokens chooses among three families of kernels."""
    x, allowed = tokens(1, length), integers(1 << WIDTH, length, 1) | 1

    def best(layer, mask=True):
        return mx.argmax(mx.where(mask, product(layer, x), -mx.inf), -1)

    rows = [
        product_row("quantized_verifier", lambda m, w, x: m.optimized_affine_linear(w, x), linear, 1, length),
        row(
            "quantized_verifier",
            lambda m: m.optimized_affine_argmax(linear(), x),
            lambda _: best(linear()),
            0,
        ),
        row(
            "quantized_verifier",
            lambda m: m.optimized_affine_argmax(linear(), x, allowed),
            lambda _: best(linear(), allowed >> mx.arange(WIDTH) & 1),
            0,
        ),
    ]
    fused = row(
        "quantized_verifier",
        lambda m: m.optimized_affine_linears([linear(), linear(seed=1)], x),
        lambda _: [product(linear(seed=seed), x) for seed in (0, 1)],
    )
    return [*rows, fused] if length <= 8 else rows


def expert_rows():
    x, shares, shared = tokens(1, 2, 2), unit(1, 2, 2), brain(1, 2, WIDTH)

    def mixed(outputs):
        return (single(outputs) * shares[..., None]).sum(2) + shared

    def gate_and_up(m):
        layers = SimpleNamespace(up_proj=switch(), gate_proj=switch(seed=1))
        return m.exact_affine_switch_gate_up(layers, tokens(1, 2), EXPERTS)

    def into_streams(mode, **routed):
        return lambda m: m.exact_quantized_moe_hc_expand(
            switch(mode), x, EXPERTS, shares, shared, *streams(WIDTH), **routed
        )

    def from_layer(mode):
        return lambda _: expanded(mixed(routed(switch(mode), x, EXPERTS)), *streams(WIDTH))

    def sorted_row(module, launch, mode):
        return row(
            module,
            lambda m: launch(m, tokens(4), switch(mode)),
            lambda _: routed(switch(mode), tokens(4), SORTED),
        )

    def masked_row(name, mode):
        return sorted_row(
            "masked_quantized", lambda m, x, w: getattr(m, name)(x, w, SORTED.astype(mx.int32)), mode
        )

    def tiled(m):
        return switch("mxfp4", m.ExpertLinear, depth=1024, width=32)(tokens(4, 1, depth=1024), SORTED, True)[
            :, 0
        ]

    places = mx.arange(4, dtype=mx.uint32)
    given = brain(1, 2, 2, WIDTH)
    return [
        row(
            "fast_ops",
            gate_and_up,
            lambda _: [routed(switch(seed=s), tokens(1, 2)[:, :, None], EXPERTS) for s in (0, 1)],
        ),
        row(
            "fast_ops",
            lambda m: m.exact_affine_moe_down(switch(), x, EXPERTS, shares, shared),
            lambda _: mixed(routed(switch(), x, EXPERTS)),
        ),
        *(row("quantized_verifier", into_streams(mode), from_layer(mode)) for mode in ("affine", "mxfp4")),
        row(
            "quantized_verifier",
            into_streams("affine", routed=given),
            lambda _: expanded(mixed(given), *streams(WIDTH)),
        ),
        *(masked_row(f"{kind}masked_qmv", "nvfp4") for kind in ("", "paired_", "grouped_")),
        masked_row("paired_masked_mxfp8_qmv", "mxfp8"),
        sorted_row(
            "inkling2.grouped_experts", lambda m, x, w: m._project(x, w, SORTED, places, places), "mxfp8"
        ),
        row(
            "mistral5.mxfp4",
            tiled,
            lambda _: routed(switch("mxfp4", depth=1024, width=32), tokens(4, 1, depth=1024)[:, 0], SORTED),
        ),
        row(
            "mistral5.expert_reduce",
            lambda m: m.reduce_experts(brain(2, 6, 128), unit(3, 2), mx.arange(6, dtype=mx.uint32)[::-1]),
            None,
        ),
    ]


def sparse_mixture(module):
    """Routes tokens with one kernel, and sums the experts' last products with another."""
    sizes = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
    mx.random.seed(0)
    with mx.stream(mx.cpu):
        layer = module.InklingSparseMoE(
            SimpleNamespace(**sizes, route_scale=2.0, intermediate_size=2048, hidden_size=64)
        )
        layer.gate_weight = normal(5, 64) / 8
        layer.switch_mlp.down_proj = layer.switch_mlp.down_proj.to_quantized(64, 4)
    return layer(normal(1, 2, 64))


def one_bit_row(count):
    inputs = (normal(count, DEPTH), integers(2**32, WIDTH, DEPTH // 32, dtype="uint32"), *normal(2, WIDTH, 8))
    return Row("mlx_vlm.quantization.one_bit", lambda m: m.one_bit_quantized_matmul(*inputs, group_size=64))


def scaled_nvfp4(_, layer, x):
    scaled = importlib.import_module("mlx_vlm.quantization.nvfp4").ScaledQuantizedLinear
    layer = scaled(layer, mx.array(1.0), "weight_global_scale")
    layer.eval()
    return importlib.import_module("mlx_vlm.models.linear").native_block_linear(layer, x)


ROWS = [
    *dense_rows(),
    *(row for length in (3, 6, 9) for row in verifier_rows(length)),
    row(
        "quantized_verifier",
        lambda m: m.optimized_nvfp4_argmax(linear("nvfp4"), tokens(1, 3)),
        lambda _: mx.argmax(product(linear("nvfp4"), tokens(1, 3)), -1),
        0,
    ),
    product_row("quantized", lambda m, w, x: m.native_affine_batch_linear(w, x), linear, 2, 3),
    product_row("quantized", scaled_nvfp4, lambda: linear("nvfp4"), 1, 3),
    product_row(
        "glm_moe_dsa.speculative_verifier", lambda m, w, x: m._quantized_head_logits(w, x), linear, 1, 3
    ),
    *expert_rows(),
    row("inkling.language", sparse_mixture, None, 1e-4),
    one_bit_row(2),
    one_bit_row(17),
    bit_linear_row("mlx_vlm.models.bitnet.bitlinear"),
]
