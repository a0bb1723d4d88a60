"""Every Metal kernel in three installed packages, unmodified, against the package's own plain form."""

import importlib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import scipy.signal
from mlx.utils import tree_flatten
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge.msl import MetalKernel

PACKAGES = ("mlx_lm", "mlx_recurrence", "mlx_signal_processing")
SIGNAL = "mlx_signal_processing"


@dataclass
class Row:
    """`run(module)` launches `kernels` when the module believes that it is on a Mac.

    `plain(module)` is the reference. By default it is the same call on a machine without Metal.
    """

    module: str
    kernels: tuple[str, ...]
    run: Callable
    plain: Callable | None = None
    tolerance: float = 2e-5
    race: str | None = None  # the emulator's report, for a kernel that has a data race


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def unit(*shape, seed=1):
    return mx.sigmoid(normal(*shape, seed=seed))


def with_gradients(function, *inputs):
    (out,), grads = mx.vjp(function, list(inputs), [normal(*function(*inputs).shape, seed=9)])
    return out, grads


def rms(x):
    return mx.fast.rms_norm(x, None, 1e-5)


def fused_layer_rows():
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

    def row(module, kernel, run, plain):
        return Row(f"mlx_lm.kernels.{module}", (kernel,), run, plain)

    routing = {"top_k": 4, "multiplier": 2.0, "score_eps": 0.0, "route_scale": 3.0}
    return [
        row("qk_norm", "qk_norm", lambda m: m.qk_norm(qkvg, **sizes), q_and_k),
        row(
            "qk_norm_rope",
            "qk_norm_rope",
            lambda m: m.qk_norm_rope(qkvg, **sizes, rope_base=1e4, offset=2),
            rotated,
        ),
        row("expert_routing", "expert_routing", lambda m: m.expert_routing(logits, bias, **routing), routed),
        row(
            "norm_add_norm",
            "norm_add",
            lambda m: m.norm_add_norm(branch, stream, **add, next_norm=None)[0],
            added,
        ),
        row(
            "norm_add_norm",
            "norm_add_norm",
            lambda m: m.norm_add_norm(branch, stream, **add, next_norm=norm),
            lambda m: (added(m), norm(added(m))),
        ),
        row(
            "norm_add_norm",
            "norm_add_norm_pre_norm",
            lambda m: m.pre_norm(stream, norm, dtype=mx.float32),
            lambda _: norm(stream),
        ),
        row(
            "post_expert_norm_combine",
            "post_expert_norm_combine",
            lambda m: m.post_expert_norm_combine(experts, unit(2, 3), norm_weight=post, eps=1e-5),
            lambda _: (rms(experts * post) * unit(2, 3)[..., None]).sum(1),
        ),
        row(
            "rms_norm_sigmoid_gate",
            "rms_norm_sigmoid_gate",
            lambda m: m.rms_norm_sigmoid_gate(heads, gate, eps=1e-5),
            lambda _: rms(heads).transpose(0, 2, 1, 3).reshape(2, 3, 80) * mx.sigmoid(gate),
        ),
    ]


def gated_delta_row(kernel, function, *, vector=False, masked=False):
    q, k, v = normal(2, 1, 3, 1, 128)[0] / 11, normal(1, 3, 1, 128) / 11, normal(1, 3, 2, 16)
    inputs = (q, k, v, unit(1, 3, 2, *[128] * vector), unit(1, 3, 2), normal(1, 2, 16, 128))
    mask = mx.array([[True, False, True]]) if masked else None

    def kept(y, state):
        return (y if mask is None else y * mask[..., None, None]), state

    return Row(
        "mlx_lm.models.gated_delta",
        (kernel,),
        lambda m: getattr(m, function)(*inputs, mask),
        lambda m: kept(*m.gated_delta_ops(*inputs, mask)),
    )


def model_rows():
    r, k, v, a, b = normal(5, 1, 3, 2, 32) / 4
    wkv = (r, unit(1, 3, 2, 32), k, v, a, b)
    step = (
        normal(2, 1, 4, 8),
        normal(4),
        *normal(2, 2, 1, 2, 64),
        normal(4, seed=1),
        normal(2, 1, 4),
        normal(4),
    )
    ternary = np.random.default_rng(0).integers(0, 3, (4, 2, 128))

    def wkv_steps(m):
        state, outputs = normal(1, 2, 32, 32), []
        for t in range(3):
            y, state = m._wkv7_step_ops(*(x[:, t] for x in wkv), state)
            outputs.append(y[..., 0])
        return mx.stack(outputs, 1), state

    def attention_residual(m):
        blocks = m.ResidualBlocks(1e-5)
        for x in normal(3, 1, 2, 700):
            blocks.append(x)
        return m._attn_res_mix(blocks, normal(1, 2, 700), normal(700) / 26, 1e-5)

    def bit_linear(m):
        packed = mx.array(sum(ternary[i] << 2 * i for i in range(4)).astype(np.uint8))
        return m.BitLinear(128, 8).execute_matmul_kernel(normal(3, 128), packed)

    def row(module, kernel, run, plain=None):
        return Row(f"mlx_lm.models.{module}", (kernel,), run, plain)

    return [
        row("ssm", "ssm_kernel", lambda m: m.ssm_update(*step, normal(2, 4, 8, 64))),
        row("rwkv7", "wkv7_kernel", lambda m: m.wkv7_kernel(*wkv, normal(1, 2, 32, 32)), wkv_steps),
        row("kimi_k3", r"\w*attn_?res\w*", attention_residual),
        row(
            "deepseek_v41",
            r"\w*sinkhorn\w*",
            lambda m: m._sinkhorn(unit(300, 4, 4), iters=3, eps=mx.array([1e-6])),
        ),
        row(
            "bitlinear_layers",
            "bitlinear_matmul",
            bit_linear,
            lambda _: normal(3, 128) @ mx.array(ternary.reshape(8, 128).T - 1.0),
        ),
        gated_delta_row("gated_delta_step_packed_btree", "gated_delta_kernel"),
        gated_delta_row("gated_delta_step_xtree", "gated_delta_kernel_xtree"),
        gated_delta_row("gated_delta_step", "gated_delta_kernel_unpacked"),
        gated_delta_row("gated_delta_step_mask", "gated_delta_kernel", masked=True),
        gated_delta_row("gated_delta_step_vec", "gated_delta_kernel", vector=True),
        gated_delta_row("gated_delta_step_vec_mask", "gated_delta_kernel", vector=True, masked=True),
    ]


def loss_rows():
    """Each reads `shared` after a barrier and writes it again with no barrier between."""
    q, p = normal(2, 2, 5000)
    race = "missing barrier: thread 32 of the threadgroup reads byte 0 of 'shared'"

    def backward(kind, m):
        if kind == "kl" and m.can_run_metal():
            # Its gradient does not depend on the forward kernel, which the emulator stops at first.
            launch = {
                "grid": (1024, 2, 1),
                "threadgroup": (1024, 1, 1),
                "template": [("T", q.dtype), ("V", 5000)],
            }
            outputs = {"output_shapes": [q.shape], "output_dtypes": [q.dtype]}
            return m._kl_backward_kernel(inputs=[q, p, mx.ones(2)], **launch, **outputs)
        return mx.grad(lambda q: getattr(m, f"{kind}_div_loss")(q, p).sum())(q)

    module = "mlx_lm.tuner.losses"
    return [
        Row(module, ("kl_forward",), lambda m: m.kl_div_loss(q, p), race=race),
        Row(module, ("kl_backward",), partial(backward, "kl"), race=race),
        Row(module, ("js_forward",), lambda m: m.js_div_loss(q, p), race=race),
        Row(module, ("js_forward", "js_backward"), partial(backward, "js"), race=race),
    ]


def recurrence_rows():
    u, (k, v) = normal(1, 32, 2, 32), normal(2, 1, 32, 2, 32) / 4
    angle, x = normal(1, 32, 32), normal(1, 32, 64)

    def row(module, name, fast, plain, *inputs):
        return Row(
            f"mlx_recurrence.{module}",
            (rf"{name}_fwd\w+", rf"{name}_bwd\w+"),
            lambda m: with_gradients(getattr(m, fast), *inputs),
            lambda m: with_gradients(getattr(m, plain), *inputs),
            1e-4,
        )

    rotation = (unit(1, 32, 32), mx.cos(angle), mx.sin(angle), x)
    ssd = (u, unit(1, 32, 2) / 4, *normal(2, 1, 32, 2, 8), -unit(2, 8))
    mamba = (x, unit(1, 32, 64) / 4, *normal(2, 1, 32, 8), -unit(64, 8))
    gla = (u, k, v, 0.8 + unit(1, 32, 2) / 5)
    return [
        row("ssd", "ssd", "ssd_scan", "ssd_scan_reference", *ssd),
        row("gla", "gla", "gla_scan", "gla_scan_reference", *gla),
        row("rglru", "rglru", "rglru_scan", "rglru_scan_reference", unit(1, 32, 64), x),
        row("rotlru", "rotlru", "rotlru_scan", "rotlru_scan_reference", *rotation),
        row("legacy.ssm_scan", "ssm", "selective_scan_metal", "selective_scan_chunked", *mamba),
        row("legacy.gla_scan", "gla", "gla_scan_metal", "gla_scan_chunked", *gla),
    ]


def signal_rows():
    """The package's plain form is SciPy, to which it hands whatever its kernels do not take."""
    short, long, other = (np.array(x) for x in (normal(33, 300), normal(2, 5000), normal(2, 5000, seed=1)))
    sos, ba, taps = scipy.signal.butter(4, 0.3, output="sos"), scipy.signal.butter(2, 0.3), np.hanning(130)
    sos, taps = sos.astype(np.float32), taps.astype(np.float32)
    spectrum = scipy.signal.stft(long[0], nperseg=128)[2]
    wave = normal(2**18) + 1j * normal(2**18, seed=1)

    def three_pass_fft(module):
        # The package only takes this route from 2**21 points, which the emulator needs half a minute for.
        with mock.patch.object(module, "_digits", lambda _: (64, 64, 64)):
            return module.fft3_last(wave)

    def upfirdn_with_wide_indices(module):
        with mock.patch.object(module, "_fits_u32", lambda *_: False):
            return module.upfirdn_gpu(mx.array(long), mx.array(taps), 33, 32, 5000)

    def row(module, kernels, function, *args, **kwargs):
        def call(dispatch, _):
            package = importlib.import_module(SIGNAL)
            with package.config_context(dispatch=dispatch):
                return getattr(package, function)(*args, **kwargs)

        names = tuple(rf"{SIGNAL}_{name}[\d_]*" for name in kernels.split())
        return Row(f"{SIGNAL}.{module}", names, partial(call, "mlx"), partial(call, "scipy"))

    return [
        row("_sosfilt_metal", "sosfilt", "sosfilt", sos, short),
        row("_sosfilt_metal", "sos_scan_p1 sos_scan_p2 sos_scan_p3", "sosfilt", sos, long),
        row("_lfilter_metal", "lfilter", "lfilter", *ba, short),
        row("_lfilter_metal", "lfilter_scan_p1 lfilter_scan_p2 lfilter_scan_p3", "lfilter", *ba, long),
        row("_upfirdn_metal", "upfirdn_001_u32", "upfirdn", taps, short, 3, 2),
        row("_upfirdn_metal", "upfirdn_000", "upfirdn", taps, long, 1, 16),
        Row(
            f"{SIGNAL}._upfirdn_metal",
            (f"{SIGNAL}_upfirdn_001",),
            upfirdn_with_wide_indices,
            lambda _: scipy.signal.upfirdn(taps, long, 33, 32)[:, :5000],
        ),
        row("_stft_metal", "stft", "stft", long, nperseg=128),
        row("_stft_metal", "csd", "coherence", long, other, nperseg=128),
        row("_stft_metal", "istft ola", "istft", spectrum, nperseg=128),
        row("_ola_metal", "fftconv_fwd fftconv_inv conv_ola", "oaconvolve", long, taps[None], axes=1),
        row("_peaks_metal", "peak_prominence_bases", "find_peaks", long[0], prominence=1),
        Row(
            f"{SIGNAL}._fourstep_metal",
            tuple(rf"{SIGNAL}_fft3_p{i}\w+" for i in (1, 2, 3)),
            three_pass_fft,
            lambda _: np.fft.fft(np.array(wave, np.complex128)),
        ),
    ]


ROWS = [*fused_layer_rows(), *model_rows(), *loss_rows(), *recurrence_rows(), *signal_rows()]


@cache
def imported_as_on_a_mac(name):
    """A second copy of a module, since it decides on import whether to make its kernels."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def arrays_in(tree):
    return [wide(mx.array(x)) for _, x in tree_flatten(tree)]


@pytest.mark.parametrize("path", ["emulator", "cuda", "metal"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.module}:{row.kernels[-1]}")
def test_kernel_matches_the_plain_form(row, path):
    original = importlib.import_module(row.module)
    with (
        on_path(path),
        mlxbridge.patch_metal_kernel(),
        mock.patch.object(mx, "default_device", lambda: mx.Device(mx.gpu)),
        mock.patch.object(
            MetalKernel, "__call__", autospec=True, side_effect=MetalKernel.__call__
        ) as launches,
    ):
        module = imported_as_on_a_mac(row.module)
        if row.race and path == "emulator":
            with pytest.raises(mlxbridge.KernelError, match=row.race):
                row.run(module)
            return
        results = [mx.array(x) for _, x in tree_flatten(row.run(module))]
        mx.eval(results)
    launched = {call.args[0].definition.name for call in launches.call_args_list}
    for pattern in row.kernels:
        assert any(re.fullmatch(pattern, name) for name in launched), f"{pattern} is not among {launched}"
    with mx.stream(mx.cpu), mock.patch.object(mx.metal, "is_available", lambda: False):
        expected = arrays_in((row.plain or row.run)(original))
    for i, (result, reference) in enumerate(zip(results, expected, strict=True)):
        assert_close(result, reference, row.tolerance, f"result {i}")


def test_every_file_that_launches_a_kernel_has_a_row():
    modules = set()
    for package in PACKAGES:
        root = Path(importlib.util.find_spec(package).origin).parent
        for path in root.rglob("*.py"):
            if re.search(r"\bgrid(=|\": )", path.read_text(encoding="utf-8")):
                modules.add(".".join(path.relative_to(root.parent).with_suffix("").parts))
    assert modules == {row.module for row in ROWS}
