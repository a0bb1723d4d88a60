"""mlx-vlm's kernels for a quantised cache, against plain attention over what the cache dequantises to."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import mlx.core as mx

from foreign_kernels.row import Row, attention, integers, normal

MODULE = "mlx_vlm.turboquant"
TOLERANCE = 1e-3  # norms are kept in float16


def row(run, plain=None, without=()):
    """The package falls back on older kernels where the makers of newer ones, `without`, give None."""

    def run_without(module):
        with ExitStack() as stack:
            for name in without:
                stack.enter_context(mock.patch.object(module, name, lambda *_, **__: None))
            return run(module)

    return Row(MODULE, run_without, plain, TOLERANCE)


def encoded(m, kind, x, bits=3):
    """On the CPU for both sides, so that they get the same codes."""
    with mx.stream(mx.cpu):
        codec = (
            m._TurboQuantPolarProdCodec(x.shape[-1], 4, 0)
            if kind == "polar"
            else m._build_codec(x, bits, kind, 0)
        )
        return codec, codec.quantize(x)


def score_row(kind, repeats, without=()):
    q, keys = normal(1, 2, repeats, 1, 32), normal(1, 2, 5, 32)

    def run(m):
        codec, state = encoded(m, kind, keys)
        return codec.score(q, state)

    def plain(m):
        codec, state = encoded(m, kind, keys)
        return q @ codec.dequantize(state)[:, :, None].swapaxes(-1, -2)

    return row(run, plain, without)


def value_row(method, repeats):
    def run(m):
        codec, state = encoded(m, "mse", normal(1, 2, 5, 32))
        return getattr(codec, method)(normal(1, 2, repeats, 1, 5), state)

    return row(run)


def attention_row(kind, launch, *, bits=3, tokens=5, heads=1, queries=1, size=48, without=()):
    """`launch(cache, q, keys, values)` attends with two query heads for each of the cache's."""
    q, (keys, values) = normal(1, 2 * heads, queries, size) / 7, normal(2, 1, heads, tokens, size)

    def states(m):
        cache = m.TurboQuantKVCache(bits)
        cache.key_codec, key_state = encoded(m, kind, keys, bits)
        cache.value_codec, value_state = encoded(m, "mse", values, bits)
        return cache, key_state, value_state

    def run(m):
        cache, *both = states(m)
        return launch(cache, q, *both).reshape(q.shape)

    def plain(m):
        cache, key_state, value_state = states(m)
        return attention(
            q, cache.key_codec.dequantize(key_state), cache.value_codec.dequantize(value_state), 1.0
        )

    return row(run, plain, without)


def public(name):
    return lambda cache, q, *states: getattr(cache, name)(q, *states)


def grouped(name):
    return lambda cache, q, *states: getattr(cache, name)(q.reshape(1, -1, 2, 1, q.shape[-1]), *states)


def quantize_row(kind, size, without=()):
    def run(m):
        codec = m._build_codec(normal(1, 2, 1, size), 3, kind, 0)
        return codec.dequantize(codec.quantize(normal(1, 2, 1, size)))

    return row(run, without=without)


def both_quantized_row():
    """Below 225 dimensions the kernel adds in the sums of SIMD groups that it does not have."""
    keys, values = normal(2, 1, 2, 1, 240)

    def codecs(m):
        cache = m.TurboQuantKVCache(3)
        cache.key_codec, cache.value_codec = (m._TurboQuantMSECodec(240, 3, seed) for seed in (0, 1))
        return cache, (cache.key_codec, cache.value_codec)

    def run(m):
        cache, pair = codecs(m)
        states = cache._try_fused_kv_quantize(keys, values)
        return [codec.dequantize(state) for codec, state in zip(pair, states, strict=True)]

    def plain(m):
        return [
            codec.dequantize(codec.quantize(x)) for codec, x in zip(codecs(m)[1], (keys, values), strict=True)
        ]

    return row(run, plain)


INTEGER = grouped("_compiled_integer_decode_attention")
ROWS = [
    Row(MODULE, lambda m: m._pack_lowbit(integers(8, 2, 50), 3), tolerance=0),
    score_row("mse", 2),
    score_row("mse", 2, ["_mse_score_tiled_kernel"]),
    score_row("prod", 1),
    score_row("prod", 2),
    score_row("polar", 2),
    score_row("polar", 2, ["_polar_turbo_score_repeat_kernel"]),
    value_row("weighted_sum", 1),
    value_row("weighted_sum", 2),
    value_row("weighted_sum_from_scores", 2),
    value_row("weighted_sum_stats_from_scores", 2),
    attention_row("mse", public("decode_attention"), size=64),
    attention_row(
        "mse", public("decode_attention"), size=64, tokens=70, without=["_fused_mse_decode_kernel"]
    ),
    attention_row("prod", public("prefill_attention"), queries=2),
    attention_row("prod", INTEGER),
    attention_row("prod", INTEGER, without=["_fully_fused_decode_kernel"]),
    attention_row("prod", INTEGER, heads=64, tokens=2, size=240, without=["_fully_fused_decode_kernel"]),
    attention_row("prod", grouped("_compiled_split_decode_attention"), bits=3.5),
    quantize_row("mse", 48),
    quantize_row("mse", 48, ["_fused_norot_quantize_kernel"]),
    quantize_row("prod", 96),
    # At a size that is no multiple of 32, the spare lanes write to element 0.
    replace(quantize_row("prod", 48), fault="missing barrier.*overwrites byte 0 of 'shared_signs'"),
    both_quantized_row(),
]
