"""mlxbridge.ssm beside mlx-lm, and beside the Metal kernels of mlx-lm and mlx-recurrence.

Usage: bench_ssm.py [update] [models] [kernels] [shapes]; by default, all four.
"""

import sys
from functools import partial

import mlx.core as mx
import numpy as np
from harness import ON_GPU, checked_error, latency, peak_memory, print_table, throughput
from libraries import OURS
from mlx_lm.models import mamba, mamba2
from mlx_lm.models import ssm as lm_ssm

import mlxbridge
from mlxbridge import ssm
from mlxbridge.reference import ssm as reference
from mlxbridge.selftest.rows import ssm as rows

LIMIT = 5e-5
# mlx-lm's float32 products run as TF32 on CUDA.
PEER_LIMIT = 5e-3
CHECKED_HEADS = 2


def random(*shapes):
    arrays = [mx.random.normal(shape) for shape in shapes]
    mx.eval(arrays)
    return arrays


def ready(*arrays):
    arrays = [mx.contiguous(x) for x in arrays]
    mx.eval(arrays)
    return arrays


def float64(x):
    return np.array(x.astype(mx.float32), dtype=np.float64)


def update_inputs(*sizes):
    return [OURS.array(x) for x in rows.update_inputs(*sizes)]


def update_error(inputs, outputs):
    """Against float64, on the first heads of the last sequence."""
    x, a_log, b, c, d, dt, dt_bias, state = inputs
    few = slice(min(CHECKED_HEADS, x.shape[2] // b.shape[2]))
    sample = x[-1:, :, few], a_log[few], b[-1:, :, :1], c[-1:, :, :1], d[few], dt[-1:, :, few], dt_bias[few]
    y, last = reference.ssm_update(*map(float64, (*sample, state[-1:, few])))
    return max(
        checked_error(outputs[0][-1:, :, few], y, LIMIT), checked_error(outputs[1][-1:, few], last, LIMIT)
    )


def training(function, inputs):
    """A call of the forward and backward pass of `function`, which gives every gradient and then y."""

    def output(*arrays):
        y = function(*arrays)
        return y[0] if isinstance(y, tuple) else y

    def call():
        outputs, gradients = mx.vjp(output, list(inputs), [inputs[0]])
        return gradients + outputs

    return call


def speeds(ours, peer, timer=latency):
    ours_ms, peer_ms = timer(ours), timer(peer)
    return ours_ms, peer_ms, f"{peer_ms / ours_ms:.1f}×"


def update_row(work, inputs, target, train=False, timer=latency):
    ours, peer = (
        training(f, inputs) if train else partial(f, *inputs) for f in (ssm.ssm_update, lm_ssm.ssm_update)
    )
    error = update_error(inputs, ssm.ssm_update(*inputs))
    for result, expected in zip(ours(), peer(), strict=True):
        checked_error(result, expected, PEER_LIMIT)
    return work, *speeds(ours, peer, timer), target, peak_memory(ours), peak_memory(peer), error


def update_rows():
    if not ON_GPU:
        yield update_row("prefill, B 1, L 1024, H 24", update_inputs(1, 1024, 24), "4×")
        yield update_row("forward and backward, B 1, L 512, H 24", update_inputs(1, 512, 24), "", train=True)
        yield update_row("decode step, B 1, H 80", update_inputs(1, 1, 80), "4×")
        yield update_row("decode step, B 8, H 80", update_inputs(8, 1, 80), "4×")
        return
    eighth = ", an eighth of the memory"
    yield update_row("prefill, B 1, L 2048, H 24", update_inputs(1, 2048, 24), "5×")
    yield update_row("prefill, B 4, L 2048, H 80", update_inputs(4, 2048, 80), "6×" + eighth)
    yield update_row(
        "forward and backward, B 4, L 2048, H 24", update_inputs(4, 2048, 24), "3×" + eighth, True
    )
    for batch, target in ((1, "10×"), (64, "4×")):
        inputs = update_inputs(batch, 1, 80)
        yield update_row(f"decode step, B {batch}, H 80", inputs, target)
        yield update_row("the same, in a stream of calls", inputs, target, timer=throughput)


def shape_rows():
    """Sizes that nothing was tuned to: (batch, length, heads, head size, groups, state size)."""
    shapes = [(1, 13, 24, 64, 1, 128), (3, 300, 6, 80, 2, 48), (2, 500, 8, 16, 1, 16)]
    if ON_GPU:
        shapes += [(32, 4, 80, 64, 1, 128), (1, 4000, 128, 64, 8, 128), (1, 32768, 4, 128, 1, 64)]
    for shape in shapes:
        yield update_row("B {}, L {}, H {}, P {}, G {}, N {}".format(*shape), update_inputs(*shape), "")


def model_row(work, call, target, limit):
    expected, peer_ms = float64(call()), latency(call)
    with mlxbridge.patch_mlx_lm():
        error, ours_ms = checked_error(call(), expected, limit), latency(call)
    return work, ours_ms, peer_ms, f"{peer_ms / ours_ms:.1f}×", target, error


def model_rows():
    shared = dict(
        vocab_size=50288, hidden_size=768, intermediate_size=1536, num_hidden_layers=24, conv_kernel=4
    )
    shared |= dict(use_bias=False, use_conv_bias=True, time_step_rank=48, tie_word_embeddings=True)
    length = 2048 if ON_GPU else 128
    block = mamba.MambaBlock(mamba.ModelArgs("mamba", state_size=16, **shared))
    (hidden,) = random((1, length, 768))
    work = f"Mamba-1 block, width 768, L {length}"
    yield model_row(work, partial(block, hidden, None), "100×" if ON_GPU else "", PEER_LIMIT)
    if not ON_GPU:
        return

    shared |= dict(
        num_heads=24, head_dim=64, n_groups=1, layer_norm_epsilon=1e-5, time_step_limit=(0.0, 100.0)
    )
    model = mamba2.Model(mamba2.ModelArgs("mamba2", state_size=128, **shared))
    model.set_dtype(mx.bfloat16)
    tokens, cache = mx.random.randint(0, 50288, (1, length)), model.make_cache()
    mx.eval(model(tokens, cache))
    states = [ready(*layer.cache) for layer in cache]

    def decode():
        for layer, state in zip(cache, states, strict=True):
            layer.cache = list(state)
        return model(tokens[:, :1], cache)

    # Two bfloat16 runs of 24 random layers drift apart by their rounding alone.
    name = "Mamba-2, 130 M, bfloat16"
    yield model_row(
        f"{name}, prefill of {length}", lambda: model(tokens, model.make_cache())[:, -8:], "3×", 0.2
    )
    yield model_row(f"{name}, decode", decode, "2×", 0.2)


def kernel_row(work, ours, peer, target, timer=latency):
    error = checked_error(ours()[0], peer()[0], 4 * LIMIT)
    return work, *speeds(ours, peer, timer), target, error


def scan_rows(work, ours, our_inputs, peer, peer_inputs):
    """Forward alone, then with every gradient. The first input of both sides is the same, and shaped as y."""
    yield kernel_row(work, partial(ours, *our_inputs), lambda: [peer(*peer_inputs)], "2×")
    ours, peer = training(ours, our_inputs), training(peer, peer_inputs)
    yield kernel_row("the same, forward and backward", ours, peer, "2×")


def kernel_rows():
    import mlx_recurrence

    lm_ssm._ssm_kernel = lm_ssm.make_ssm_kernel()
    for batch in (1, 64):
        inputs = (*update_inputs(batch, 1, 80), (0.001, 100.0))
        ours, peer = partial(ssm.ssm_update, *inputs), partial(lm_ssm.ssm_update_kernel, *inputs)
        yield kernel_row(f"mlx-lm's step, B {batch}, H 80, in a stream", ours, peer, "1×", throughput)

    for batch in (1, 4):
        x, a_log, b, c, _, dt, dt_bias, _ = update_inputs(batch, 2048, 24)
        a, dt = ready(-mx.exp(a_log), mx.logaddexp(dt + dt_bias, 0))
        per_head = ready(
            mx.repeat(b, 24, axis=2), mx.repeat(c, 24, axis=2), mx.repeat(a[:, None], 128, axis=1)
        )
        work = f"ssd_scan, B {batch}, L 2048, H 24"
        yield from scan_rows(
            work, ssm.ssm_scan, (x, a, b, c, dt), mlx_recurrence.ssd_scan, (x, dt, *per_head)
        )

        x, dt, a, b, c = random(*[(batch, 2048, 1536)] * 2, (1536, 16), *[(batch, 2048, 16)] * 2)
        dt, a, gate = ready(mx.logaddexp(dt - 4, 0), -mx.exp(a), mx.sigmoid(dt + 3))
        work, peer = f"selective_scan_metal, B {batch}, L 2048, D 1536", mlx_recurrence.selective_scan_metal
        yield from scan_rows(work, ssm.selective_scan, (x, dt, a, b, c), peer, (x, dt, b, c, a))

        work, peer = f"rglru_scan, B {batch}, L 2048, D 1536", mlx_recurrence.rglru_scan
        yield from scan_rows(work, lambda a, b: (ssm.linear_scan(a, b, axis=1),), (gate, x), peer, (gate, x))


def main():
    mx.random.seed(0)
    sections = sys.argv[1:] or ["update", "models", "kernels", "shapes"]
    timing = ["Work", "mlxbridge ms", "peer ms", "Speed-up", "Target"]
    detailed = [*timing, "mlxbridge GB", "peer GB", "Error against float64"]
    if "update" in sections:
        print_table("ssm_update beside mlx-lm, P 64, N 128", detailed, update_rows())
    if "models" in sections:
        print_table("mlx-lm patched, beside unpatched", [*timing, "Difference"], model_rows())
    if "kernels" in sections and ON_GPU:
        with mlxbridge.patch_metal_kernel():
            title = "Beside the Metal kernels of mlx-lm and mlx-recurrence, run by mlxbridge.metal_kernel"
            print_table(title, [*timing, "Difference"], kernel_rows())
    if "shapes" in sections:
        print_table("ssm_update beside mlx-lm, other sizes", detailed, shape_rows())


if __name__ == "__main__":
    main()
