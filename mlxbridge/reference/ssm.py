"""The recurrences of `mlxbridge.ssm`, token by token."""

from collections.abc import Callable

import numpy as np

Array = np.ndarray


def ssm_step(x: Array, a: Array, b: Array, c: Array, dt: Array, state: Array) -> tuple[Array, Array]:
    if b.ndim < x.ndim:
        b, c = b[..., None, :], c[..., None, :]
    b, c = (np.repeat(v, x.shape[-2] // v.shape[-2], axis=-2) for v in (b, c))
    state = np.exp(a * dt)[..., None, None] * state + dt[..., None, None] * b[..., None] * x[..., None, :]
    return (c[..., None, :] @ state)[..., 0, :], state


def ssm_scan(
    x: Array, a: Array, b: Array, c: Array, dt: Array, state: Array | None = None, mask: Array | None = None
) -> tuple[Array, Array]:
    *batch, length, heads, width = x.shape
    state = np.zeros((*batch, heads, b.shape[-1], width)) if state is None else state
    dt = dt if mask is None else np.where(mask[..., None], dt, 0)
    y = np.zeros(x.shape)
    for t in range(length):
        now: tuple[slice | int, ...] = (*[slice(None)] * len(batch), t)
        y[now], state = ssm_step(x[now], a, b[now], c[now], dt[now], state)
    return y, state


def ssm_update(
    hidden_states: Array,
    A_log: Array,
    B: Array,
    C: Array,
    D: Array,
    dt: Array,
    dt_bias: Array,
    state: Array | None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: Array | None = None,
    lengths: Array | None = None,
) -> tuple[Array, Array]:
    dt = np.clip(np.logaddexp(dt + dt_bias, 0), *time_step_limit)
    if lengths is not None:
        dt = dt * (np.arange(dt.shape[-2]) < lengths[..., None])[..., None]
    state = None if state is None else state.swapaxes(-1, -2)
    y, state = ssm_scan(hidden_states, -np.exp(A_log), B, C, dt, state, mask)
    return y + D[:, None] * hidden_states, state.swapaxes(-1, -2)


def selective_scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array | None = None,
    state: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, Array]:
    h = np.zeros((*x.shape[:-2], *a.shape)) if state is None else state
    dt = dt if mask is None else np.where(mask[..., None], dt, 0)
    y = np.zeros(x.shape)
    for t in range(x.shape[-2]):
        step = dt[..., t, :, None]
        h = np.exp(a * step) * h + step * x[..., t, :, None] * b[..., t, None, :]
        y[..., t, :] = (h * c[..., t, None, :]).sum(-1)
    return y if d is None else y + d * x, h


def linear_scan(
    a: Array, b: Array, initial: Array | float | None = None, axis: int = -1, reverse: bool = False
) -> Array:
    a, b = (np.moveaxis(v, axis, 0) for v in np.broadcast_arrays(a, b))
    h = 0.0 if initial is None else initial
    states = np.zeros(b.shape, np.result_type(a, b, h))
    for t in range(len(b))[:: -1 if reverse else 1]:
        h = states[t] = a[t] * h + b[t]
    return np.moveaxis(states, 0, axis)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    activation: str | None = None,
) -> tuple[Array, Array]:
    taps = weight.shape[1]
    if state is None:
        state = np.zeros((*x.shape[:-2], taps - 1, x.shape[-1]))
    inputs = np.concatenate([state, x], axis=-2)
    windows = np.lib.stride_tricks.sliding_window_view(inputs, taps, axis=-2)
    y = (windows * weight.reshape(-1, taps)).sum(-1) + (0 if bias is None else bias)
    return y / (1 + np.exp(-y)) if activation else y, inputs[..., x.shape[-2] :, :]


def gated_delta_scan(
    q: Array,
    k: Array,
    v: Array,
    gamma: Array,
    beta: Array,
    state: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, Array]:
    q, k = (np.repeat(x, v.shape[-2] // x.shape[-2], axis=-2) for x in (q, k))
    gamma = gamma if gamma.ndim == v.ndim else gamma[..., None]

    def step(state: Array, t: int) -> Array:
        key = k[..., t, :, None, :]
        state = state * gamma[..., t, :, None, :]
        error = v[..., t, :, :] - (state * key).sum(-1)
        return state + (beta[..., t, :, None] * error)[..., None] * key

    return _read_each_state(step, q, v, state, mask)


def rwkv7_scan(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, Array]:
    def step(state: Array, t: int) -> Array:
        row = np.s_[..., t, :, None, :]
        column = np.s_[..., t, :, :, None]
        return state * w[row] + state @ a[column] * b[row] + v[column] * k[row]

    return _read_each_state(step, r, v, state, mask)


def _read_each_state(
    step: Callable[[Array, int], Array], q: Array, v: Array, state: Array | None, mask: Array | None
) -> tuple[Array, Array]:
    *batch, length, heads, width = v.shape
    state = np.zeros((*batch, heads, width, q.shape[-1])) if state is None else state
    mask = np.ones(length, bool) if mask is None else mask
    y = np.zeros(v.shape)
    for t in range(length):
        state = np.where(mask[..., t, None, None, None], step(state, t), state)
        y[..., t, :, :] = np.where(mask[..., t, None, None], (state @ q[..., t, :, :, None])[..., 0], 0)
    return y, state
