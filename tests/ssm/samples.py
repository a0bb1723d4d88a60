"""Seeded arguments for the state-space functions."""

import numpy as np


def softplus(x):
    return np.logaddexp(x, 0)


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def scan_inputs(batch, length, heads, width, groups, size, seed=0):
    """x, a, b, c, dt, state; the state is remembered for tens of steps."""
    steps, mixer = (*batch, length), (size,) if groups is None else (groups, size)
    shapes = (*steps, heads, width), heads, steps + mixer, steps + mixer, (*steps, heads)
    x, a, b, c, dt, state = normal(*shapes, (*batch, heads, size, width), seed=seed)
    return x, -0.2 * np.exp(a), b, c, softplus(dt - 2), state.astype(np.float32)


def update_inputs(batch, length, heads, width, groups, size, seed=0):
    """x, A_log, B, C, D, dt, dt_bias, state."""
    x, a, b, c, _, state = scan_inputs((batch,), length, heads, width, groups, size, seed)
    d, dt, dt_bias = normal(heads, (batch, length, heads), heads, seed=seed + 1)
    return x, np.log(-a), b, c, d, dt, dt_bias - 2, state.swapaxes(-1, -2).copy()


def selective_inputs(batch, length, channels, size, seed=0):
    """x, dt, a, b, c, d, state."""
    wide, narrow = (*batch, length, channels), (*batch, length, size)
    x, dt, a, b, c, d, state = normal(
        wide, wide, (channels, size), narrow, narrow, channels, (*batch, channels, size), seed=seed
    )
    return x, softplus(dt - 2), -0.5 * np.exp(a), b, c, d, state.astype(np.float32)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def delta_inputs(batch, length, key_heads, heads, size, width, per_channel=False, seed=0):
    """q, k, v, gamma, beta, state; beta reaches 2."""
    keys, by_head = (*batch, length, key_heads, size), (*batch, length, heads)
    shapes = keys, keys, (*by_head, width), by_head + (size,) * per_channel, by_head
    q, k, v, gamma, beta, state = normal(*shapes, (*batch, heads, width, size), seed=seed)
    return q, unit(k), v, sigmoid(gamma + 4), 2 * sigmoid(beta), state.astype(np.float32)


def rwkv7_inputs(batch, length, heads, size, width, seed=0):
    """r, w, k, v, a, b, state."""
    keys = *batch, length, heads, size
    shapes = *[keys] * 5, (*keys[:-1], width), (*batch, heads, width, size)
    r, w, k, erased, rate, v, state = normal(*shapes, seed=seed)
    return r, sigmoid(w + 4), k, v, -unit(erased), unit(erased) * sigmoid(rate), state.astype(np.float32)


def conv_inputs(batch, length, channels, taps, seed=0):
    """x, weight, bias, state."""
    return normal(
        (*batch, length, channels), (channels, taps), channels, (*batch, taps - 1, channels), seed=seed
    )


def random_mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.7
