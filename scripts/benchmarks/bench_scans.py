"""The chunked scans in bfloat16, beside mamba-ssm, flash-linear-attention (fla), MLX and mlx-lm.

Usage: bench_scans.py [mamba2] [delta] [kda] [rwkv7] [mlx]; by default, all that this machine can run.
The first four need an NVIDIA GPU, `fla-core`, mamba-ssm's Python files, and Triton 3.7.1 or later.
"""

import sys
from functools import partial
from itertools import repeat

import mlx.core as mx
import torch
from harness import ON_GPU, WrongResult, checked_error, latency, measure, peak_memory, print_table, throughput
from mlx_lm.models import gated_delta, rwkv7
from scan_workloads import DEVICE, SCANS

import mlxbridge

# Of the largest value, between two results that were each rounded to bfloat16 several times.
AGREEMENT = 4e-2
CHECKED_TOKENS = 512
QUEUED_CALLS = 32


def to_mlx(x):
    if x.dtype == torch.bfloat16:
        return mx.array(x.view(torch.int16).cpu().numpy()).view(mx.bfloat16) * 1
    return mx.array(x.cpu().numpy()) * 1


def our_inputs(scan, inputs):
    """As results of MLX's ops, since an array from the host would start out in the host's memory."""
    arrays = [to_mlx(x.exp() if i == scan.gate else x) for i, x in enumerate(inputs)]
    mx.eval(arrays)
    return arrays


def our_training(function, arrays, dy):
    outputs, gradients = mx.vjp(lambda *inputs: function(*inputs)[0], arrays, [dy])
    return [*outputs, *gradients]


def our_results(scan, arrays, dy):
    """y and the gradients, with the gate's as that of its logarithm."""
    y, *gradients = our_training(scan.ours, arrays, dy)
    return [y, *(dx * arrays[i] if i == scan.gate else dx for i, dx in enumerate(gradients))]


def peer_training(function, inputs, dy):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def peer_latency(call):
    return measure(lambda: (call(), torch.cuda.synchronize()))


def peer_throughput(call):
    """Milliseconds per call where, as in a model, only the last of many is waited for."""
    return peer_latency(lambda: [call().shape for _ in range(QUEUED_CALLS)]) / QUEUED_CALLS


def peer_memory(call):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def distance(result, expected):
    """The norm of the error, as a share of that of the expected array."""
    result, expected = (to_mlx(x.float()) if torch.is_tensor(x) else x for x in (result, expected))
    return (mx.linalg.norm(result.astype(mx.float32) - expected) / mx.linalg.norm(expected)).item()


def error_rows(scan):
    inputs = scan.inputs(1, CHECKED_TOKENS, *scan.sizes[0][2:])
    dy = torch.randn_like(scan.peers[0](*inputs))
    expected = peer_training(scan.oracle, [x.double() for x in inputs], dy.double())
    ours = our_results(scan, our_inputs(scan, inputs), to_mlx(dy))
    for name, results in [("mlxbridge", ours), (scan.library, peer_training(scan.peers[0], inputs, dy))]:
        yield name, *map(distance, results, expected)


def speed_rows(scan):
    for (batch, length, *heads), target in zip(scan.sizes, scan.targets, strict=True):
        inputs = scan.inputs(batch, length, *heads)
        dy = torch.randn_like(scan.peers[0](*inputs))
        arrays, our_dy = our_inputs(scan, inputs), to_mlx(dy)
        results = zip(
            our_results(scan, arrays, our_dy), peer_training(scan.peers[0], inputs, dy), strict=True
        )
        difference = max(distance(*(x if x.ndim == 1 else x[-1] for x in pair)) for pair in results)
        if not difference <= AGREEMENT:
            raise WrongResult(f"{scan.name} differs from {scan.library} by {difference:.1e}")

        forward = partial(scan.ours, *arrays), [partial(peer, *inputs) for peer in scan.peers]
        training = (
            partial(our_training, scan.ours, arrays, our_dy),
            [partial(peer_training, peer, inputs, dy) for peer in scan.peers],
        )
        for work, (ours, peers) in [("forward", forward), ("forward and backward", training)]:
            ours_ms, peer_ms = latency(ours), min(map(peer_latency, peers))
            size = f"B {batch}, L {length}, {scan.heads.format(*heads)}"
            memory = peak_memory(ours), min(map(peer_memory, peers))
            yield size, work, ours_ms, peer_ms, f"{peer_ms / ours_ms:.1f}×", f"{target}×", *memory
        ours_ms, peer_ms = throughput(forward[0], calls=4), min(map(peer_throughput, forward[1]))
        yield size, "forward, queued", ours_ms, peer_ms, f"{peer_ms / ours_ms:.1f}×", "", "", ""
        mx.clear_cache()
        torch.cuda.empty_cache()


def mlx_row(scan, size, peer_name, ours, peer, target):
    checked_error(ours()[0][-1], peer()[0][-1].astype(mx.float32), AGREEMENT)
    ours_ms, peer_ms = latency(ours), latency(peer)
    work = f"{scan.name}, B {size[0]}, L {size[1]}"
    return work, peer_name, ours_ms, peer_ms, f"{peer_ms / ours_ms:.1f}×", f"{target}×"


def mlx_gpu_rows():
    """Forward only, since mlx-lm's kernels have no gradient. Off a Mac, mlxbridge runs them."""
    with mlxbridge.patch_metal_kernel():
        gated_delta._gated_delta_kernel_packed = gated_delta._make_gated_delta_packed_kernel()
        gated_delta._gated_delta_kernel_vec = gated_delta._make_gated_delta_kernel(vectorized=True)
        rwkv7._wkv7_kernel = rwkv7._make_wkv7_kernel()
    delta_peers = {"mlx-lm's kernel": gated_delta.gated_delta_kernel, "mx.fast": mx.fast.gated_delta_update}
    rwkv7_peers = {"mlx-lm's kernel": rwkv7.wkv7_kernel}
    for name, peers in [("delta", delta_peers), ("kda", delta_peers), ("rwkv7", rwkv7_peers)]:
        scan = SCANS[name]
        decoding = [(batch, 1, *scan.sizes[0][2:]) for batch in (1, 64)]
        for size, target in [*zip(scan.sizes, repeat(4)), *zip(decoding, repeat(1))]:
            arrays = our_inputs(scan, scan.inputs(*size))
            arrays.append(scan.ours(*arrays)[1])
            ours = partial(scan.ours, *arrays)
            for peer_name, peer in peers.items():
                yield mlx_row(scan, size, peer_name, ours, partial(peer, *arrays), target)


def mlx_cpu_rows():
    for name in ("delta", "kda"):
        scan, size = SCANS[name], (1, 512, 16, 32)
        arrays = our_inputs(scan, scan.inputs(*size))
        functions = scan.ours, gated_delta.gated_delta_ops
        yield mlx_row(scan, size, "mlx-lm, forward", *(partial(f, *arrays) for f in functions), 10)
        training = (partial(our_training, f, arrays, arrays[2]) for f in functions)
        yield mlx_row(scan, size, "mlx-lm, forward and backward", *training, 10)


def main():
    torch.manual_seed(0)
    sections = sys.argv[1:] or [*(SCANS if ON_GPU and DEVICE == "cuda" else ()), "mlx"]
    timing = ["mlxbridge ms", "peer ms", "Speed-up", "Target"]
    for scan in (SCANS[name] for name in sections if name != "mlx"):
        title = f"{scan.name}, beside {scan.library}"
        rows = list(error_rows(scan))
        gradients = [f"gradient {i}" for i in range(len(rows[0]) - 2)]
        print_table(f"{title}: error against float64", ["", "y", *gradients], rows)
        print_table(title, ["Size", "Work", *timing, "mlxbridge GB", "peer GB"], speed_rows(scan))
    if "mlx" in sections:
        print_table(
            "Beside MLX and mlx-lm", ["Work", "Peer", *timing], (mlx_gpu_rows if ON_GPU else mlx_cpu_rows)()
        )


if __name__ == "__main__":
    main()
