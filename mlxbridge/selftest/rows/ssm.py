"""The rows of `mlxbridge.ssm`."""

from functools import partial

import numpy as np
from scipy.special import expit

from mlxbridge.common.device import on_gpu
from mlxbridge.selftest.rows.row import Row, Size, noise, noises


def sequences(size: Size) -> tuple[int, int, int]:
    """Batch, length and heads. Mamba-1 has 64 channels for each head."""
    return {
        "small": (1, 64, 4),
        "large": (4, 2048, 24) if on_gpu() else (1, 512, 24),
        "clips": (13, 608, 10) if on_gpu() else (3, 160, 10),
    }[size]


def tokens(size: Size) -> tuple[int, int]:
    """Batch and heads."""
    return {
        "small": (1, 24),
        "large": (64 if on_gpu() else 8, 80),
        "clips": (37 if on_gpu() else 5, 50),
    }[size]


def channels(size: Size) -> tuple[int, int, int]:
    if size == "check":
        return 2, 150, 40
    batch, length, heads = sequences(size)
    return batch, length, 64 * heads


def rates(*shape: int) -> np.ndarray:
    """Decay rates of 1 to 16, as Mamba is initialised."""
    return -np.resize(np.linspace(1, 16, shape[-1], dtype=np.float32), shape)


def step_sizes(*shape: int) -> np.ndarray:
    return np.logaddexp(noise(shape, 9) / 2 - 4, 0)


def step_inputs(batch: int, heads: int, width: int = 64, size: int = 128) -> list[np.ndarray]:
    x, b, c, state = noises((batch, heads, width), (batch, size), (batch, size), (batch, heads, size, width))
    return [x, rates(heads), b, c, step_sizes(batch, heads), state]


def update_inputs(
    batch: int, length: int, heads: int, width: int = 64, groups: int = 1, size: int = 128
) -> list[np.ndarray]:
    steps = batch, length
    mixer = *steps, groups, size
    x, b, c, d, dt, state = noises(
        (*steps, heads, width), mixer, mixer, (heads,), (*steps, heads), (batch, heads, width, size)
    )
    return [x, np.log(-rates(heads)), b, c, d, dt / 2, np.full(heads, -4, np.float32), state]


def one_step(size: Size) -> list[np.ndarray]:
    return step_inputs(2, 4, 24, 20) if size == "check" else step_inputs(*tokens(size))


def one_token(size: Size) -> list[np.ndarray]:
    if size == "check":
        return update_inputs(2, 1, 4, 24, 2, 20)
    batch, heads = tokens(size)
    return update_inputs(batch, 1, heads)


def scan_inputs(size: Size) -> list[np.ndarray]:
    x, _, b, c, *_ = update_inputs(*((1, 83, 4, 24, 2, 20) if size == "check" else sequences(size)))
    return [x, rates(x.shape[2]), b, c, step_sizes(*x.shape[:3])]


def selective_inputs(size: Size) -> list[np.ndarray]:
    shape = channels(size)
    x, b, c = noises(shape, (*shape[:2], 16), (*shape[:2], 16))
    return [x, step_sizes(*shape), rates(shape[2], 16), b, c]


def linear_inputs(size: Size) -> list[np.ndarray]:
    # The check is long enough to be cut into spans.
    shape = (2, 40_000) if size == "check" else channels(size)
    return [np.exp(-step_sizes(*shape)), noise(shape)]


def delta_shapes(size: Size, decoding: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the keys and of the values."""
    if size == "check":
        steps = (2, 1) if decoding else (1, 83)
        return (*steps, 1, 20), (*steps, 2, 24)
    batch, length, heads = sequences(size)
    steps = (tokens(size)[0], 1) if decoding else (batch, length)
    return (*steps, heads // 2, 128), (*steps, heads, 128)


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def delta_inputs(size: Size, *, per_channel: bool, decoding: bool) -> list[np.ndarray]:
    keys, values = delta_shapes(size, decoding)
    gates = (*values[:3], keys[3]) if per_channel else values[:3]
    q, k, v, beta, state = noises(keys, keys, values, values[:3], (values[0], *values[2:], keys[3]))
    return [unit(q), unit(k), v, np.exp(-step_sizes(*gates)), expit(beta), state]


def rwkv7_inputs(size: Size) -> list[np.ndarray]:
    shape = (1, 83, 2, 20) if size == "check" else (*sequences(size), 64)
    r, k, v, erased, rate, state = noises(*[shape] * 5, (shape[0], *shape[2:], shape[3]))
    return [r, np.exp(-step_sizes(*shape)), k, v, -unit(erased), unit(erased) * expit(rate), state]


def delta_row(note: str, *, per_channel: bool = False, decoding: bool = False) -> Row:
    inputs = partial(delta_inputs, per_channel=per_channel, decoding=decoding)
    return Row(
        f"ssm.gated_delta_scan, {note}", inputs, lambda m, *x: m.ssm.gated_delta_scan(*x), batched=range(6)
    )


ROWS = [
    Row("ssm.ssm_step", one_step, lambda m, *arrays: m.ssm.ssm_step(*arrays), batched=(0, 2, 3, 4, 5)),
    Row(
        "ssm.ssm_update, one token",
        one_token,
        lambda m, *arrays: m.ssm.ssm_update(*arrays),
        batched=(0, 2, 3, 5, 7),
    ),
    Row("ssm.ssm_scan", scan_inputs, lambda m, *arrays: m.ssm.ssm_scan(*arrays), batched=(0, 2, 3, 4)),
    delta_row("a gate per head"),
    delta_row("one token, a gate per channel", per_channel=True, decoding=True),
    Row("ssm.rwkv7_scan", rwkv7_inputs, lambda m, *arrays: m.ssm.rwkv7_scan(*arrays), batched=range(7)),
    Row(
        "ssm.selective_scan",
        selective_inputs,
        lambda m, *arrays: m.ssm.selective_scan(*arrays),
        batched=(0, 1, 3, 4),
    ),
    Row("ssm.linear_scan", linear_inputs, lambda m, a, b: m.ssm.linear_scan(a, b, axis=1), batched=(0, 1)),
    Row(
        "ssm.causal_conv1d, 4 taps, SiLU",
        lambda size: noises(channels(size), (channels(size)[2], 4), channels(size)[2:]),
        lambda m, x, weight, bias: m.ssm.causal_conv1d(x, weight, bias, activation="silu"),
    ),
]
