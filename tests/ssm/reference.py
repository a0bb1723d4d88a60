"""The recurrences, token by token in float64 NumPy, and seeded inputs for them."""

import numpy as np


def softplus(x):
    return np.logaddexp(x, 0)


def ssm_scan(x, a, b, c, dt, state=None, mask=None):
    *batch, length, heads, width = x.shape
    if b.ndim < x.ndim:
        b, c = b[..., None, :], c[..., None, :]
    b, c = (np.repeat(v, heads // v.shape[-2], axis=-2) for v in (b, c))
    state = np.zeros((*batch, heads, b.shape[-1], width)) if state is None else state
    y = np.zeros(x.shape)
    for t in range(length):
        step = dt[..., t, :, None, None]
        moved = np.exp(a[:, None, None] * step) * state + step * b[..., t, :, :, None] * x[..., t, :, None, :]
        state = moved if mask is None else np.where(mask[..., t, None, None, None], moved, state)
        y[..., t, :, :] = (c[..., t, :, None, :] @ state)[..., 0, :]
    return y, state


def ssm_update(x, a_log, b, c, d, dt, dt_bias, state=None, limit=(0.001, 100.0), mask=None):
    state = None if state is None else state.swapaxes(-1, -2)
    y, state = ssm_scan(x, -np.exp(a_log), b, c, np.clip(softplus(dt + dt_bias), *limit), state, mask)
    return y + d[:, None] * x, state.swapaxes(-1, -2)


def selective_scan(x, dt, a, b, c, d=None, state=None, mask=None):
    state = np.zeros((*x.shape[:-2], *a.shape)) if state is None else state
    y = np.zeros(x.shape)
    for t in range(x.shape[-2]):
        step = dt[..., t, :, None]
        moved = np.exp(a * step) * state + step * x[..., t, :, None] * b[..., t, None, :]
        state = moved if mask is None else np.where(mask[..., t, None, None], moved, state)
        y[..., t, :] = (state * c[..., t, None, :]).sum(-1)
    return y if d is None else y + d * x, state


def linear_scan(a, b, initial=0.0, axis=-1, reverse=False):
    a, b = (np.moveaxis(v, axis, 0) for v in np.broadcast_arrays(a, b))
    h, states = initial, np.zeros(b.shape, np.result_type(a, b, initial))
    for t in range(len(b))[:: -1 if reverse else 1]:
        h = states[t] = a[t] * h + b[t]
    return np.moveaxis(states, 0, axis)


def causal_conv1d(x, weight, bias=None, state=None, activation=None):
    weight = weight.reshape(weight.shape[:2])
    if state is None:
        state = np.zeros((*x.shape[:-2], weight.shape[1] - 1, x.shape[-1]))
    inputs = np.concatenate([state, x], axis=-2)
    windows = np.lib.stride_tricks.sliding_window_view(inputs, weight.shape[1], axis=-2)
    y = (windows * weight).sum(-1) + (0 if bias is None else bias)
    return y / (1 + np.exp(-y)) if activation else y, inputs[..., x.shape[-2] :, :]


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


def conv_inputs(batch, length, channels, taps, seed=0):
    """x, weight, bias, state."""
    return normal(
        (*batch, length, channels), (channels, taps), channels, (*batch, taps - 1, channels), seed=seed
    )


def random_mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.7
