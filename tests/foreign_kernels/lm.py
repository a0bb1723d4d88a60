"""mlx-lm."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from foreign_kernels.row import Row, normal, rms, unit


def fused_layer_rows(package):
    """These have no plain form of their own, so the reference is their documented MLX ops."""
    qkvg, sizes = normal(2, 3, 2 * 3 * 40), {"n_heads": 2, "n_kv_heads": 1, "head_dim": 40}
    sizes |= {"eps": 1e-5, "query_scale": 0.5}
    branch, stream, (alpha, beta, post, pre) = normal(3, 600), normal(3, 600, seed=1), normal(4, 600)
    norm = nn.RMSNorm(600)
    norm.weight = pre
    add = {"alpha": alpha, "beta": beta, "post_weight": post, "post_eps": 1e-5}
    logits, bias, experts, gate = normal(3, 40), normal(40) / 9, normal(2, 3, 600), normal(2, 3, 80)
    heads = normal(2, 3, 2, 40).transpose(0, 2, 1, 3)

    def q_and_k(_):
        normed = rms(qkvg[..., :120].reshape(2, 3, 3, 40))
        return normed[:, :, :2] * 0.5, normed[:, :, 2:]

    def rotated(_):
        rope = partial(mx.fast.rope, dims=40, traditional=True, base=1e4, scale=1, offset=2)
        return [rope(x.swapaxes(1, 2)).swapaxes(1, 2) for x in q_and_k(_)]

    def routed(_):
        chosen = mx.argsort(-(mx.sigmoid(2 * logits) + bias), axis=-1)[:, :4]
        scores = mx.take_along_axis(mx.sigmoid(2 * logits), chosen, -1)
        return chosen, 3 * scores / scores.sum(-1, keepdims=True)

    def added(_):
        return alpha * stream + beta * rms(post * branch)

    def row(module, run, plain):
        return Row(f"{package}.kernels.{module}", run, plain)

    routing = {"top_k": 4, "multiplier": 2.0, "score_eps": 0.0, "route_scale": 3.0}
    return [
        row("qk_norm", lambda m: m.qk_norm(qkvg, **sizes), q_and_k),
        row(
            "qk_norm_rope",
            lambda m: m.qk_norm_rope(qkvg, **sizes, rope_base=1e4, offset=2),
            rotated,
        ),
        row("expert_routing", lambda m: m.expert_routing(logits, bias, **routing), routed),
        row(
            "norm_add_norm",
            lambda m: m.norm_add_norm(branch, stream, **add, next_norm=None)[0],
            added,
        ),
        row(
            "norm_add_norm",
            lambda m: m.norm_add_norm(branch, stream, **add, next_norm=norm),
            lambda m: (added(m), norm(added(m))),
        ),
        row(
            "norm_add_norm",
            lambda m: m.pre_norm(stream, norm, dtype=mx.float32),
            lambda _: norm(stream),
        ),
        row(
            "post_expert_norm_combine",
            lambda m: m.post_expert_norm_combine(experts, unit(2, 3), norm_weight=post, eps=1e-5),
            lambda _: (rms(experts * post) * unit(2, 3)[..., None]).sum(1),
        ),
        row(
            "rms_norm_sigmoid_gate",
            lambda m: m.rms_norm_sigmoid_gate(heads, gate, eps=1e-5),
            lambda _: rms(heads).transpose(0, 2, 1, 3).reshape(2, 3, 80) * mx.sigmoid(gate),
        ),
    ]


def gated_delta_row(module, function="gated_delta_kernel", *, vector=False, masked=False):
    q, k, v = normal(2, 1, 3, 1, 128)[0] / 11, normal(1, 3, 1, 128) / 11, normal(1, 3, 2, 16)
    inputs = (q, k, v, unit(1, 3, 2, *[128] * vector), unit(1, 3, 2), normal(1, 2, 16, 128))
    mask = mx.array([[True, False, True]]) if masked else None

    def kept(y, state):
        return (y if mask is None else y * mask[..., None, None]), state

    return Row(
        module,
        lambda m: kept(*getattr(m, function)(*inputs, mask)),
        lambda m: kept(*m.gated_delta_ops(*inputs, mask)),
    )


def gated_delta_rows(module):
    return [gated_delta_row(module, vector=v, masked=m) for v in (False, True) for m in (False, True)]


def ssm_row(module):
    """Several packages have their own copies of this kernel and the next three."""
    x, (b, c), state = normal(2, 1, 4, 8), normal(2, 2, 1, 2, 64), normal(2, 4, 8, 64)
    step = (x, normal(4), b, c, normal(4, seed=1), normal(2, 1, 4), normal(4), state)
    return Row(module, lambda m: m.ssm_update(*step))


def wkv_row(module):
    r, k, v, a, b = normal(5, 1, 3, 2, 32) / 4
    wkv = (r, unit(1, 3, 2, 32), k, v, a, b)

    def steps(m):
        state, outputs = normal(1, 2, 32, 32), []
        for t in range(3):
            y, state = m._wkv7_step_ops(*(x[:, t] for x in wkv), state)
            outputs.append(y[..., 0])
        return mx.stack(outputs, 1), state

    return Row(module, lambda m: m.wkv7_kernel(*wkv, normal(1, 2, 32, 32)), steps)


def kimi_rows(module):
    def attention_residual(m):
        blocks = m.ResidualBlocks(1e-5)
        for x in normal(3, 1, 2, 700):
            blocks.append(x)
        return m._attn_res_mix(blocks, normal(1, 2, 700), normal(700) / 26, 1e-5)

    return [Row(module, attention_residual)]


def bit_linear_row(module):
    ternary = np.random.default_rng(0).integers(0, 3, (4, 2, 128))
    packed = mx.array(sum(ternary[i] << 2 * i for i in range(4)).astype(np.uint8))
    return Row(
        module,
        lambda m: m.BitLinear(128, 8).execute_matmul_kernel(normal(3, 128), packed),
        lambda _: normal(3, 128) @ mx.array(ternary.reshape(8, 128).T - 1.0),
    )


def loss_rows():
    """Each reads `shared` after a barrier and writes it again with no barrier between."""
    q, p = normal(2, 2, 5000)
    race = "missing barrier: thread 32 of the threadgroup reads byte 0 of 'shared'"

    def backward(kind, m):
        if not m.can_run_metal():
            return mx.grad(lambda q: getattr(m, f"{kind}_div_loss")(q, p).sum())(q)
        # Without the forward kernel, which the emulator would stop at first.
        log_q, log_p = nn.log_softmax(q), nn.log_softmax(p)
        from_middle = nn.losses.kl_div_loss(mx.logaddexp(log_q, log_p) - float(np.log(2)), log_q)
        inputs = [q, p, mx.ones(2), *[from_middle] * (kind == "js")]
        launch = {
            "grid": (1024, 2, 1),
            "threadgroup": (1024, 1, 1),
            "template": [("T", q.dtype), ("V", 5000)],
        }
        kernel = getattr(m, f"_{kind}_backward_kernel")
        return kernel(inputs=inputs, output_shapes=[q.shape], output_dtypes=[q.dtype], **launch)

    runs = [lambda m: m.kl_div_loss(q, p), lambda m: m.js_div_loss(q, p)]
    runs += [partial(backward, "kl"), partial(backward, "js")]
    return [Row("mlx_lm.tuner.losses", run, fault=race, right_on_a_gpu=True) for run in runs]


ROWS = [
    *fused_layer_rows("mlx_lm"),
    *loss_rows(),
    ssm_row("mlx_lm.models.ssm"),
    wkv_row("mlx_lm.models.rwkv7"),
    *kimi_rows("mlx_lm.models.kimi_k3"),
    bit_linear_row("mlx_lm.models.bitlinear_layers"),
    Row("mlx_lm.models.deepseek_v41", lambda m: m._sinkhorn(unit(300, 4, 4), iters=3, eps=mx.array([1e-6]))),
    *gated_delta_rows("mlx_lm.models.gated_delta"),
    gated_delta_row("mlx_lm.models.gated_delta", "gated_delta_kernel_xtree"),
    gated_delta_row("mlx_lm.models.gated_delta", "gated_delta_kernel_unpacked"),
]
