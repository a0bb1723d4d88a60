"""mlx-vlm's recurrences, convolutions, hyper-connections, caches and image kernels."""

import importlib
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from foreign_kernels import lm
from foreign_kernels.row import BFLOAT, Row, brain, integers, normal, rms, single, unit

X, STATE, TAPS = normal(2, 3, 40), normal(2, 3, 40, seed=1), normal(40, 4, 1)
MASK = mx.array([[True, False, True], [True, True, True]])


def row(module, run, plain=None, tolerance=2e-5):
    return Row(f"mlx_vlm.models.{module}", run, plain, tolerance)


def convolution_rows():
    joined = mx.concatenate([STATE, X], 1)

    def convolved():
        return mx.conv1d(joined, TAPS, groups=40)

    def kimi(m):
        layer = m.ShortConv1d(40, 4)
        layer.conv.weight = TAPS
        layer.eval()
        return layer(X[:, :1], STATE, None, None)

    def inkling(m):
        layer, cache = m.InklingShortConvolution(40, 4, 0), [STATE]
        layer.conv.weight = TAPS
        return layer(X, cache, residual=STATE), cache

    return [
        row("fast_ops", lambda m: m.short_conv_block(X, STATE, TAPS), lambda _: (nn.silu(convolved()), X)),
        row("kimi_k3.language", kimi),
        row("inkling.language", inkling),
        row(
            "inkling2.kernels",
            lambda m: m.short_convolution(STATE, TAPS, X, None, 4, STATE, write_window=True),
            lambda _: ((convolved() + X) / 5**0.5 + STATE, joined),
        ),
        row("inkling2.language", lambda m: m._conv_state_history(STATE, X, MASK)),
    ]


def streams(width):
    """Four residual streams of two tokens, how much each takes of a layer's output, and how they mix."""
    return brain(1, 2, 4, width), unit(1, 2, 4), unit(1, 2, 4, 4)


def expanded(x, residual, post, mixing):
    return post[..., None] * single(x)[:, :, None] + mixing.swapaxes(-1, -2) @ single(residual)


def hyper_connection_rows():
    mixes, scale, base = normal(1, 2, 24), unit(3), normal(24)
    settings = (scale, base, 4, 3, 1e-6)
    connection = SimpleNamespace(
        scale=scale, base=base, sinkhorn_iters=3, hc_eps=1e-6, fn=brain(24, 4 * 4096, scale=0.01)
    )

    def norm(width):
        return SimpleNamespace(weight=brain(width), eps=1e-5)

    def collapsed(x, mixes):
        plain = importlib.import_module("mlx_vlm.models.deepseek_v4.hyper_connection")._hc_ops
        y, *rest = plain(x, single(x), mixes, *settings)
        return rms(y, norm(x.shape[-1]).weight), *rest

    x, wide_x = brain(1, 2, 4, 256), brain(1, 2, 4, 4096)
    return [
        row("deepseek_v4.hyper_connection", lambda m: m.hc_split_sinkhorn(mixes, *settings)),
        row(
            "deepseek_v4.hyper_connection",
            lambda m: m._hc_kernel(x, single(x), mixes, *settings),
            lambda m: m._hc_ops(x, single(x), mixes, *settings),
            BFLOAT,
        ),
        row(
            "fast_ops",
            lambda m: m.exact_hc_norm(connection, norm(256), x, mixes),
            lambda _: collapsed(x, mixes),
            BFLOAT,
        ),
        row(
            "fast_ops",
            lambda m: m.exact_hc_normalized_norm(connection, norm(4096), wide_x),
            lambda _: collapsed(wide_x, rms(wide_x.flatten(2)) @ single(connection.fn).T),
            BFLOAT,
        ),
        row(
            "fast_ops",
            lambda m: m.exact_hc_expand(brain(1, 2, 32), *streams(32)),
            lambda _: expanded(brain(1, 2, 32), *streams(32)),
            BFLOAT,
        ),
    ]


def recurrence_rows():
    q, k = normal(2, 1, 3, 1, 64) / 8
    delta = (q, k, normal(1, 3, 2, 16), *normal(2, 1, 3, 2), *normal(2, 2), normal(1, 2, 16, 64))
    b, c = normal(2, 1, 3, 2, 32)
    mamba = (
        normal(1, 3, 4, 8),
        normal(4),
        b,
        c,
        normal(4, seed=1),
        normal(1, 3, 4),
        normal(4),
        normal(1, 4, 8, 32),
    )

    def verified(m, length=3):
        prefixes = [x[:, :length] if x.ndim > 1 and x is not mamba[-1] else x for x in mamba]
        return m._mamba_update_exact(*prefixes, (0.001, 100.0), None)

    def inverse_row(heads):
        lower = mx.tril(normal(1, heads, 64, 64), -1) / 8
        expected = np.linalg.inv(np.eye(64) + np.array(lower))
        return row("mistral5.gdp", lambda m: m._unit_lower_inverse(lower), lambda _: expected)

    return [
        lm.ssm_row("mlx_vlm.models.ssm"),
        lm.wkv_row("mlx_vlm.models.rwkv7.language"),
        *lm.gated_delta_rows("mlx_vlm.models.gated_delta"),
        *lm.gated_delta_rows("mlx_vlm.models.qwen3_5.gated_delta"),
        row("qwen3_5.gated_delta", lambda m: m.gated_delta_update_with_states(*delta)),
        row("nemotron_h.speculative_verifier", lambda m: verified(m)[:2]),
        row(
            "nemotron_h.speculative_verifier",
            lambda m: m.replay_mamba_state(verified(m)[2], 2),
            lambda m: verified(m, 2)[1],
        ),
        inverse_row(2),
        inverse_row(24),
    ]


def cache_rows():
    middle, final, initial = normal(3, 2, 5, 6), normal(3, 5, 6), normal(3, 5, 6, seed=1)
    (old_keys, old_values), (keys, values) = normal(2, 2, 2, 6, 8), normal(2, 2, 2, 3, 8)

    def committed(m):
        cache = importlib.import_module("mlx_vlm.models.cache").BatchRotatingKVCache(6, [0, 0])
        before = vars(cache) | {"keys": old_keys, "values": old_values, "rotated": True, "_idx": 2}
        assert m.commit_rotating_prefix(cache, before, [(keys, values)], [3, 1], 3)
        return cache.keys, cache.values

    def in_order(old, new):
        """The oldest place makes room, and a row that keeps fewer tokens is rolled to end with its last."""
        joined = mx.concatenate([mx.roll(old, -2, 2)[:, :, 1:], new], 2)
        return mx.stack([joined[0], mx.roll(joined[1], 2, 1)])

    return [
        Row(
            "mlx_vlm.speculative.cache_kernels",
            lambda m: m.select_temporal_states(middle, final, initial, [0, 2, 3], 3),
            lambda _: mx.stack([initial[0], middle[1, 1], final[2]]),
        ),
        Row(
            "mlx_vlm.speculative.cache_kernels",
            committed,
            lambda _: (in_order(old_keys, keys), in_order(old_values, values)),
        ),
    ]


def image_rows():
    image, taps = normal(1, 2, 9, 11), (integers(9, 5, 3), normal(5, 3), integers(11, 7, 2), normal(7, 2))
    planes = [
        np.array(integers(256, *shape, dtype=np.uint8, seed=i))
        for i, shape in enumerate([(4, 16), (2, 8), (2, 8)])
    ]

    def rgb(_):
        """ITU-R BT.601, from limited range."""
        y, u, v = planes[0] - 16.0, *(plane.repeat(2, 0).repeat(2, 1) - 128.0 for plane in planes[1:])
        channels = [1.164 * y + 1.596 * v, 1.164 * y - 0.392 * u - 0.813 * v, 1.164 * y + 2.017 * u]
        return np.stack(channels, -1).clip(0, 255)

    video = {"colorspace": 6, "format": "yuv420p", "depth": 8, "log2_chroma_w": 1, "log2_chroma_h": 1}
    return [
        row("kernels", lambda m: m.nearest_interpolate(image, (14, 5))),
        row("kernels", lambda m: m.bicubic_interpolate(image, (14, 5), antialias=True)),
        row("kernels", lambda m: m.grid_sample(normal(1, 9, 11, 2), unit(1, 4, 5, 2) - 0.5)),
        # For a point outside the image it reads first, and only then asks whether it may.
        Row(
            "mlx_vlm.models.kernels",
            lambda m: m.grid_sample(normal(1, 9, 11, 2), mx.ones((1, 4, 5, 2))),
            fault="out-of-bounds read.*'x'",
        ),
        row("kernels", lambda m: m.separable_interpolate(normal(1, 9, 11, 2), *taps)),
        row("embedding_gemma2._video_kernel", lambda m: m.yuv_to_rgb(planes, video), rgb, 2 / 255),
    ]


ROWS = [
    *lm.fused_layer_rows("mlx_vlm"),
    *lm.kimi_rows("mlx_vlm.models.kimi_k3.language"),
    *convolution_rows(),
    *hyper_connection_rows(),
    *recurrence_rows(),
    *cache_rows(),
    *image_rows(),
    row("deepseek_v41.fakequant", lambda m: m.fake_quant_fp8_ue8m0(normal(3, 64))),
    Row(
        "mlx_vlm.structured",
        lambda m: mx.maximum(m._apply_llguidance_mask(normal(2, 70), integers(2**31, 2, 3)), -9),
    ),
]
