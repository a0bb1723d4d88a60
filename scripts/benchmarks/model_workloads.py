"""The workloads of `mlxbridge.ssm` and `mlxbridge.ops`, and the plain maths that they are timed beside."""

from typing import Any

import numpy as np
from harness import ON_GPU
from signal_workloads import SHAPES, rows
from workload import Workload, noise

# Batch, length and heads. A head has 64 channels and 128 states; Mamba-1 has as many channels, and 16 states.
SEQUENCES = {
    "small": (1, 64, 4),
    "large": (4, 2048, 24) if ON_GPU else (1, 512, 24),
    "clips": (13, 608, 10) if ON_GPU else (3, 160, 10),
}
STEPS = {"small": (1, 24), "large": (64 if ON_GPU else 8, 80), "clips": (37 if ON_GPU else 5, 50)}
ARRAY_LIBRARIES = ("SciPy", "CuPy", "PyTorch", "MLX")


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [noise(shape, seed) for seed, shape in enumerate(shapes)]


def rates(*shape: int) -> np.ndarray:
    """Decay rates of 1 to 16, as Mamba is initialised."""
    return -np.resize(np.linspace(1, 16, shape[-1], dtype=np.float32), shape)


def step_sizes(*shape: int) -> np.ndarray:
    return np.logaddexp(noise(shape, 9) / 2 - 4, 0)


def step_inputs(batch: int, heads: int, width: int = 64, size: int = 128) -> list[np.ndarray]:
    x, b, c, state = normal((batch, heads, width), *[(batch, size)] * 2, (batch, heads, size, width))
    return [x, rates(heads), b, c, step_sizes(batch, heads), state]


def update_inputs(
    batch: int, length: int, heads: int, width: int = 64, groups: int = 1, size: int = 128
) -> list[np.ndarray]:
    steps, state = (batch, length), (batch, heads, width, size)
    x, b, c, d, dt, state = normal(
        (*steps, heads, width), *[(*steps, groups, size)] * 2, (heads,), (*steps, heads), state
    )
    return [x, np.log(-rates(heads)), b, c, d, dt / 2, np.full(heads, -4, np.float32), state]


def scan_inputs(size: str) -> list[np.ndarray]:
    x, _, b, c, *_ = update_inputs(*SEQUENCES[size])
    return [x, rates(x.shape[2]), b, c, step_sizes(*x.shape[:3])]


def channels(size: str) -> tuple[int, int, int]:
    batch, length, heads = SEQUENCES[size]
    return batch, length, 64 * heads


def selective_inputs(size: str) -> list[np.ndarray]:
    shape = channels(size)
    x, b, c = normal(shape, *[(*shape[:2], 16)] * 2)
    return [x, step_sizes(*shape), rates(shape[2], 16), b, c]


def stage_inputs(count: int, n: int) -> list[np.ndarray]:
    gate, *tables = np.random.default_rng(0).random((4, n // 2), np.float32)
    return [noise((count, 2 * n)), np.where(gate < 0.1, 0, gate), *tables]


def plain_step(xp: Any, x: Any, a: Any, b: Any, c: Any, dt: Any, state: Any) -> tuple[Any, Any]:
    state = xp.exp(a * dt)[..., None, None] * state + (dt[..., None] * x)[:, :, None] * b[:, None, :, None]
    return (c[:, None, :, None] * state).sum(2), state


def plain_stage(xp: Any, z: Any, gate: Any, rev: Any, tw_re: Any, tw_im: Any, stage: int) -> Any:
    pairs = z.reshape(z.shape[0], -1, 2, 2**stage, 2)
    gate, rev, re, im = (table.reshape(-1, 2**stage, 1) for table in (gate, rev, tw_re, tw_im))
    u, v = pairs[:, :, 0], pairs[:, :, 1]
    t = xp.concatenate([re * v[..., :1] - im * v[..., 1:], re * v[..., 1:] + im * v[..., :1]], axis=-1)
    t = xp.where(rev >= 0.5, -t, t)
    return xp.stack([xp.where(gate != 0, u + t, u), xp.where(gate != 0, u - t, v)], axis=2).reshape(z.shape)


def lm_scan(m: Any, x: Any, a: Any, b: Any, c: Any, dt: Any) -> tuple[Any, Any]:
    xp = m.ssm.mx
    return m.ssm.ssm_attn(x, xp.log(-a), b, c, 0 * a, xp.log(xp.expm1(dt)), 0 * a, None, (0.0, 100.0))


def lm_step(m: Any, *arrays: Any) -> tuple[Any, Any]:
    m.ssm._ssm_kernel = m.ssm._ssm_kernel or m.ssm.make_ssm_kernel()
    return m.ssm.ssm_update(*arrays)


def looped_scan(m: Any, a: Any, b: Any) -> Any:
    states = [0]
    for factor, term in zip(a.swapaxes(0, 1), b.swapaxes(0, 1), strict=True):
        states.append(factor * states[-1] + term)
    return m.xp.stack(states[1:], 1)


def mlx_conv(m: Any, x: Any, weight: Any, bias: Any) -> Any:
    y = m.xp.conv1d(m.xp.pad(x, [(0, 0), (3, 0), (0, 0)]), weight[..., None], groups=x.shape[2]) + bias
    return y * m.xp.sigmoid(y)


def torch_conv(m: Any, x: Any, weight: Any, bias: Any) -> Any:
    return m.nn.silu(m.nn.conv1d(x.mT, weight[:, None], bias, padding=3, groups=x.shape[2])[..., :-3]).mT


def plain_quantize(m: Any, x: Any) -> Any:
    return x + m.xp.stop_gradient(m.xp.clip(m.xp.round(x * 16), -127, 127) / 16 - x)


def mlx_nearest(m: Any, x: Any, codes: Any) -> Any:
    return codes[m.xp.stop_gradient(((codes * codes).sum(1) / 2 - x @ codes.T).argmin(-1))]


def vectors(size: str) -> list[np.ndarray]:
    """Each is near a code, so that rounding cannot change which."""
    count, length = SHAPES[size][0], SHAPES[size][1] // (1024 if ON_GPU else 512) + 1
    x, codes = normal((count, length, 64), (1024, 64))
    return [x / 2 + codes[np.random.default_rng(0).integers(1024, size=x.shape[:2])], codes]


WORKLOADS = [
    Workload(
        "ssm.ssm_step",
        lambda size: step_inputs(*STEPS[size]),
        lambda m, *arrays: m.ssm.ssm_step(*arrays),
        dict.fromkeys(ARRAY_LIBRARIES, lambda m, *arrays: plain_step(m.xp, *arrays)),
        batched=(0, 2, 3, 4, 5),
    ),
    Workload(
        "ssm.ssm_update, one token",
        lambda size: update_inputs(STEPS[size][0], 1, STEPS[size][1]),
        lambda m, *arrays: m.ssm.ssm_update(*arrays),
        {"mlx-lm, kernel": lm_step, "mlx-lm": lambda m, *arrays: m.ssm.ssm_attn(*arrays)},
        batched=(0, 2, 3, 5, 7),
    ),
    Workload(
        "ssm.ssm_scan",
        scan_inputs,
        lambda m, *arrays: m.ssm.ssm_scan(*arrays),
        {"mlx-lm": lambda m, *arrays: lm_scan(m, *arrays)},
        batched=(0, 2, 3, 4),
    ),
    Workload(
        "ssm.selective_scan",
        selective_inputs,
        lambda m, *arrays: m.ssm.selective_scan(*arrays),
        {
            "mlx-recurrence, kernel": lambda m, x, dt, a, b, c: m.ssm.selective_scan_metal(x, dt, b, c, a),
            "mlx-recurrence": lambda m, x, dt, a, b, c: m.ssm.selective_scan_chunked(x, dt, b, c, a),
        },
        batched=(0, 1, 3, 4),
    ),
    Workload(
        "ssm.linear_scan",
        lambda size: [np.exp(-step_sizes(*channels(size))), noise(channels(size))],
        lambda m, a, b: m.ssm.linear_scan(a, b, axis=1),
        {
            "mlx-recurrence": lambda m, a, b: m.ssm.rglru_scan(a, b),
            "SciPy": looped_scan,
            "PyTorch": looped_scan,
        },
        batched=(0, 1),
    ),
    Workload(
        "ssm.causal_conv1d, 4 taps, SiLU",
        lambda size: normal(channels(size), (channels(size)[2], 4), channels(size)[2:]),
        lambda m, x, weight, bias: m.ssm.causal_conv1d(x, weight, bias, activation="silu"),
        {"MLX": mlx_conv, "PyTorch": torch_conv},
    ),
    Workload(
        "ops.fft_butterfly_stage",
        lambda size: stage_inputs(max(np.prod(SHAPES[size]) // 8192, 8), 512 if size == "small" else 4096),
        lambda m, *arrays: m.ops.fft_butterfly_stage(*arrays, 5),
        dict.fromkeys(ARRAY_LIBRARIES, lambda m, *arrays: plain_stage(m.xp, *arrays, 5)),
    ),
    Workload(
        "ops.vector_quantize, 1024 codes of 64",
        vectors,
        lambda m, x, codes: m.ops.vector_quantize(x, codes)[1],
        {"PyTorch": lambda m, x, codes: codes[m.xp.cdist(x, codes).argmin(-1)], "MLX": mlx_nearest},
    ),
    Workload(
        "ops.fake_quantize",
        rows,
        lambda m, x: m.ops.fake_quantize(x, 1 / 16),
        {
            "PyTorch": lambda m, x: m.xp.fake_quantize_per_tensor_affine(x, 1 / 16, 0, -127, 127),
            "MLX": plain_quantize,
        },
        slope=lambda m, x: x,
        inexact=["PyTorch", "MLX"],  # they round ties to even
    ),
    Workload(
        "ops.interpolate1d, to twice the length",
        rows,
        lambda m, x: m.ops.interpolate1d(x, 2 * x.shape[1] - 1),
        {
            "PyTorch": lambda m, x: m.nn.interpolate(
                x[None], 2 * x.shape[1] - 1, mode="linear", align_corners=True
            )[0]
        },
    ),
    Workload(
        "ops.complex_norm_sq",
        lambda size: [rows(size)[0].view(np.complex64)],
        lambda m, z: m.ops.complex_norm_sq(z),
        dict.fromkeys(ARRAY_LIBRARIES, lambda m, z: z.real * z.real + z.imag * z.imag)
        | {"PyTorch, conjugate": lambda m, z: (z * z.conj()).real},
    ),
]
