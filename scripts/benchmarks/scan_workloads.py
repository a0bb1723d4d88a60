"""The chunked scans' inputs, their peers on NVIDIA's GPUs, and float64 oracles, all in PyTorch.

Inputs are in mlxbridge's order. Gates are logarithms, as the peers take them.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec, module_from_spec

import torch
from torch.nn.functional import logsigmoid, normalize, softplus

from mlxbridge import ssm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Scan:
    """
    Attributes:
        inputs: Makes them for a size, which is the batch, the length, and then the counts that `heads` names.
        peers: Ways to call the peer library, of which the fastest counts.
        sizes: The last is one that nothing was tuned to.
        targets: The speed-up aimed at for each size.
        gate: The position of the input that mlxbridge takes the exponential of.
    """

    name: str
    library: str
    heads: str
    inputs: Callable[..., list[torch.Tensor]]
    ours: Callable
    peers: Sequence[Callable]
    oracle: Callable
    sizes: Sequence[tuple[int, ...]]
    targets: Sequence[int]
    gate: int | None = None


def noise(*shape):
    return torch.randn(shape, device=DEVICE)


def mamba_inputs(batch, length, heads):
    steps = batch, length
    x, b, c = (noise(*steps, *rest).bfloat16() for rest in [(heads, 64), (1, 128), (1, 128)])
    return [x, -torch.linspace(1, 16, heads, device=DEVICE), b, c, softplus(noise(*steps, heads) / 2 - 4)]


def delta_inputs(batch, length, key_heads, heads, *, per_channel):
    steps = batch, length
    q, k = normalize(noise(2, *steps, key_heads, 128), dim=-1).bfloat16()
    gate = logsigmoid(noise(*steps, heads, *[128] * per_channel) + 4)
    return [q, k, noise(*steps, heads, 128).bfloat16(), gate, noise(*steps, heads).sigmoid().bfloat16()]


def rwkv_inputs(*shape):
    r, k, v = noise(3, *shape).bfloat16()
    erased = normalize(noise(*shape), dim=-1)
    w = -0.606531 * (noise(*shape) - 3).sigmoid()
    return [r, w, k, v, -erased.bfloat16(), (erased * noise(*shape).sigmoid()).bfloat16()]


@cache
def mamba_ssm_scan():
    """The Triton scan needs none of the compiled extensions that the package's `__init__` imports."""
    sys.modules["mamba_ssm"] = module_from_spec(find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined


def mamba_peer(x, a, b, c, dt, *, chunk):
    return mamba_ssm_scan()(x, dt, a, b, c, chunk, return_final_states=True)[0]


def delta_peer(q, k, v, gate, beta):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    scan = chunk_kda if gate.ndim == 4 else chunk_gated_delta_rule
    return scan(q, k, v, gate, beta, scale=1.0, output_final_state=True)[0]


def rwkv_peer(*inputs):
    """The bound on the decay, which RWKV-7 keeps to, allows the peer its fastest kernels."""
    from fla.ops.rwkv7 import chunk_rwkv7

    return chunk_rwkv7(*inputs, output_final_state=True, safe_gate=True, lower_bound=-0.606531)[0]


def rwkv_oracle(*inputs):
    state, outputs = 0 * inputs[3][:, 0, ..., None] * inputs[0][:, 0, :, None], []
    for r, w, k, v, a, b in zip(*(x[..., None, :].unbind(1) for x in inputs), strict=True):
        state = state * w.exp() + state @ a.mT * b + v.mT * k
        outputs.append(r @ state.mT)
    return torch.stack(outputs, 1)[..., 0, :]


def delta_oracle(q, k, v, gate, beta):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    gate = gate if gate.ndim == 4 else gate[..., None]
    return rwkv_oracle(q, gate, beta[..., None] * k, v, -gate.exp() * k, beta[..., None] * k)


def mamba_oracle(x, a, b, c, dt):
    return rwkv_oracle(c, (a * dt)[..., None], dt[..., None] * b, x, 0 * b, 0 * b)


def delta_scan(name, per_channel):
    sizes = [(1, 2048, 16, 32), (4, 2048, 16, 32), (2, 16384, 16, 32), (5, 1111, 16, 32)]
    inputs = partial(delta_inputs, per_channel=per_channel)
    ours = ssm.gated_delta_scan
    return Scan(name, "fla", "Hk {}, Hv {}", inputs, ours, [delta_peer], delta_oracle, sizes, (2, 1, 1, 1), 3)


SCANS = {
    "mamba2": Scan(
        "ssm_scan, P 64, N 128",
        "mamba-ssm",
        "H {}",
        mamba_inputs,
        ssm.ssm_scan,
        [partial(mamba_peer, chunk=chunk) for chunk in (256, 128)],
        mamba_oracle,
        sizes=[(4, 2048, 24), (3, 3000, 48), (4, 8192, 80), (2, 5000, 64)],
        targets=(2, 2, 1, 1),
    ),
    "delta": delta_scan("gated_delta_scan, a gate per head, D 128", per_channel=False),
    "kda": delta_scan("gated_delta_scan, a gate per channel, D 128", per_channel=True),
    "rwkv7": Scan(
        "rwkv7_scan",
        "fla",
        "H {}, D {}",
        rwkv_inputs,
        ssm.rwkv7_scan,
        [rwkv_peer],
        rwkv_oracle,
        sizes=[(1, 2048, 32, 128), (4, 2048, 32, 128), (2, 16384, 32, 128), (5, 1111, 40, 64)],
        targets=(2, 1, 1, 1),
        gate=1,
    ),
}
