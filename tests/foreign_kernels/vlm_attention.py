"""mlx-vlm's attention kernels, against MLX's attention with the mask that each one stands for."""

import mlx.core as mx
import numpy as np

from foreign_kernels.row import BFLOAT, Row, attention, brain, integers, normal, rms, single

Q, (K, V) = brain(1, 2, 3, 64), brain(2, 1, 1, 64, 64)
KEYS = mx.arange(64)
TOKENS = mx.array([[[3, 9, 40, 41, 63], [0, 1, 2, 30, 31], [7, 8, 20, 50, 51]]])
BLOCKS = mx.array([[[0, 5], [2, 9], [1, 3]]])  # of four keys
ENDS = mx.array([[42, 63, 17]])


def among(chosen, size=1):
    return (KEYS // size == chosen[..., None]).any(-2)


def row(module, run, plain, tolerance=BFLOAT):
    return Row(f"mlx_vlm.models.{module}", run, plain, tolerance)


def ragged_row(length):
    q, (k, v), pads = brain(2, 2, 1, 64), brain(2, 2, 1, length, 64), [0, 5]
    mask = mx.arange(length) >= mx.array(pads).reshape(2, 1, 1, 1)
    return row(
        "qwen3_5.language",
        lambda m: m._qwen3_5_ragged_decode_attention(q, k, v, pads, 0.125),
        lambda _: attention(q, k, v, 0.125, mask),
    )


def latent_row(module, length, launch):
    """The keys are a latent part and a rotary part, and the values are the latent part again."""
    latent, rotary = normal(1, 1, 64, 40), normal(1, 1, 64, 8)
    q_latent, q_rotary = normal(1, 2, length, 40), normal(1, 2, length, 8)
    mask = mx.broadcast_to(KEYS != 9, (1, 1, length, 64))
    q, k = mx.concatenate([q_latent, q_rotary], -1), mx.concatenate([latent, rotary], -1)
    return row(
        f"mistral_large4.{module}",
        lambda m: launch(m, q_latent, q_rotary, latent, rotary, TOKENS[:, :length], mask, 0.125),
        lambda _: attention(q, k, latent, 0.125, mask & among(TOKENS[:, :length])),
        2e-5,
    )


def flux_rows():
    """RMS norms and a rotation of neighbouring pairs, over text tokens and then image tokens."""
    image, text, norms = brain(1, 3, 384), brain(1, 2, 384), list(brain(4, 64))
    angles = normal(5, 32)
    cos, sin = mx.cos(angles), mx.sin(angles)

    def launch(kernel, inputs, length):
        shapes = {"output_shapes": [(1, 2, length, 64)] * 3, "output_dtypes": [mx.bfloat16] * 3}
        threads = {"grid": (length * 2 * 32, 1, 1), "threadgroup": (32, 1, 1)}
        inputs = [*inputs, cos[:length], sin[:length]]
        return kernel(inputs=inputs, template=[("T", mx.bfloat16)], **shapes, **threads)

    def spec(m):
        return m.Flux2KleinBlockSpec(dim=128, num_heads=2, head_dim=64, mlp_ratio=0.0)

    def heads(x, q_norm, k_norm):
        q, k, v = single(x).reshape(1, -1, 3, 2, 64).transpose(2, 0, 3, 1, 4)
        return mx.stack([rms(q, q_norm, 1e-6), rms(k, k_norm, 1e-6), v])

    def rotated(qkv):
        c, s, even, odd = cos[: qkv.shape[3]], sin[: qkv.shape[3]], qkv[:2, ..., ::2], qkv[:2, ..., 1::2]
        return [*mx.stack([even * c - odd * s, odd * c + even * s], -1).flatten(-2), qkv[2]]

    return [
        row(
            "bonsai.klein_fast.blocks",
            lambda m: launch(m._get_fused_single_norm_rope_kernel(spec(m), 3), [image, *norms[:2]], 3),
            lambda _: rotated(heads(image, *norms[:2])),
        ),
        row(
            "bonsai.klein_fast.blocks",
            lambda m: launch(m._get_fused_double_norm_rope_kernel(spec(m), 3, 2), [image, text, *norms], 5),
            lambda _: rotated(mx.concatenate([heads(text, *norms[2:]), heads(image, *norms[:2])], 3)),
        ),
    ]


def rope_rows(pairing):
    q, k = normal(2, 1, 2, 3, 20)
    tables = (integers(9, 3, 1, 3), 1 / (1 + mx.arange(8.0)), integers(3, 8))
    angles = mx.tile(normal(1, 3, 8), 2)
    cos, sin = mx.cos(angles), mx.sin(angles)
    layout = {"pairing": pairing, "cos_layout": "half", "sectioned": False, "mrope_section": None}
    return [
        row(
            "rope_utils",
            lambda m: m._fast_mrope_apply(m._mrope_apply_kernel(16, 3, pairing), q, k, *tables, pairing),
            lambda m: m._mrope_apply(q, k, *tables, pairing),
            2e-5,
        ),
        row(
            "rope_utils",
            lambda m: m._fast_rotary_apply(
                m._rotary_apply_kernel(16, pairing, 3, False, "half"), q, k, cos, sin, **layout
            ),
            lambda m: m._precomputed_rotary(q, k, cos, sin, **layout),
            2e-5,
        ),
    ]


def clipped_heads_row():
    q, (k, v), r = brain(1, 2, 3, 128), brain(2, 1, 2, 1, 128), brain(1, 2, 3, 16)
    q_scale, r_scale = brain(3, 128), brain(3, 16)

    def clipped(x, limit):
        return x * mx.minimum(limit / (mx.linalg.norm(x, axis=-1, keepdims=True) + 1e-6), 1)

    return row(
        "inkling2.kernels",
        lambda m: m.prepare_attention_heads(q, k, v, r, q_scale, r_scale, 11.0, 3.0, 1e-5),
        lambda _: (
            clipped(single(q) * q_scale, 11),
            clipped(single(k), 11),
            rms(v),
            clipped(single(r) * r_scale, 3),
        ),
    )


def banded_mask_row(shape_ref):
    def mask(module):
        additive = module.banded_additive_mask(
            normal(1, 3, 2, 8), normal(8, 4), 6, 9, 7, 4, shape_ref=shape_ref
        )
        return mx.maximum(additive, -20)  # so that the masked places do not hide the others

    return row("inkling.language", mask, None, 2e-5)


def indexer_row():
    q, pooled, weights = normal(2, 3, 4, 8), normal(2, 70, 8), normal(2, 4, 3)
    scores = np.einsum("bhld,bnd->blhn", q, pooled).clip(0)
    return row(
        "longcat_flash_sparse.indexer_kernel",
        lambda m: m.indexer_dense_scores(q, pooled, weights, 0.5),
        lambda _: 0.5 * np.einsum("blhn,blh->bln", scores, weights),
        2e-5,
    )


ROWS = [
    row(
        "sparse_attention",
        lambda m: m.indexed_sparse_attention(Q, K, V, TOKENS, 0.125),
        lambda _: attention(Q, K, V, 0.125, among(TOKENS)),
    ),
    row(
        "minimax_m3_vl.language",
        lambda m: m._minimax_m3_sparse_prefill_attention(Q, K, V, BLOCKS[None], ENDS - 4, 0.125, 4),
        lambda _: attention(Q, K, V, 0.125, among(BLOCKS, 4) & (ENDS[..., None] - 4 >= KEYS)),
    ),
    row(
        "qwen4_exp.qsa_kernel",
        lambda m: m.qsa_sparse_attention(Q, K, V, BLOCKS, ENDS, scale=0.125, block_size=4),
        lambda _: attention(
            Q, K, V, 0.125, (among(BLOCKS, 4) | among(ENDS[..., None] // 4, 4)) & (ENDS[..., None] > KEYS)
        ),
    ),
    ragged_row(40),
    ragged_row(1030),
    latent_row("mla_kernel", 1, lambda m, *x: m.sparse_mla(*x[:4], x[4][:, 0], *x[5:], chunk=2)),
    latent_row("block_mla_kernel", 3, lambda m, *inputs: m.block_sparse_mla(*inputs, [5, 5, 5], chunk=2)),
    *flux_rows(),
    *rope_rows("half_split"),
    *rope_rows("even_odd"),
    clipped_heads_row(),
    banded_mask_row(None),
    banded_mask_row(mx.zeros((1, 2, 9, 4))),
    indexer_row(),
]
