"""One decode step of Mamba-2."""

from __future__ import annotations

import math

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ssm.arguments import Shape, rates, require_groups, require_shape
from mlxbridge.ssm.geometry import THREADS, Output

Limits = tuple[float, float]

_KERNEL = Kernel(
    "ssm/ssm_step",
    inputs=("x", "a", "b", "c", "dt", "state", "d", "dt_bias", "limits"),
    outputs=("y", "state_out"),
)
_GRAD = Kernel(
    "ssm/ssm_step_grad",
    inputs=(*_KERNEL.inputs, "dy", "dlast"),
    outputs=("dx", "dstate", "dmixers", "drates"),
)


@entry_point("x", "a", "b", "c", "dt", "state", float32=False)
def ssm_step(
    x: ArrayLike, a: ArrayLike, b: ArrayLike, c: ArrayLike, dt: ArrayLike, state: ArrayLike
) -> tuple[mx.array, mx.array]:
    """Advance a Mamba-2 state by one token.

    It is one step of `ssm_scan`: s ← exp(a·dt)·s + dt·b[n]·x[p], then y[p] = Σₙ c[n]·s[n, p].

    Args:
        x: [..., H, P].
        a: [H], each head's rate; negative for a state that decays.
        b, c: [..., N], or [..., G, N], where head h uses group h // (H/G).
        dt: [..., H], the step sizes.
        state: [..., H, N, P].

    Returns:
        y, shaped and typed as x, and the new state in float32.

    >>> y, state = ssm_step([[2.0]], [0.0], [1.0], [10.0], [0.5], mx.ones((1, 1, 1)))
    >>> y.tolist(), state.tolist()
    ([[20.0]], [[[2.0]]])
    """
    x, a, b, c = as_float(x, "x"), as_float(a, "a"), as_float(b, "b"), as_float(c, "c")
    dt, state = as_float(dt, "dt"), as_float(state, "state")
    _check_shapes(x.shape, a.shape, b.shape, c.shape, dt.shape, state.shape)
    if x.ndim == 2:
        y, state = STEP(x[None], a, b[None], c[None], dt[None], state[None])
        return y[0], state[0]
    y, state = STEP(x, a, b, c, dt, state)
    return y, state


def _check_shapes(x: Shape, a: Shape, b: Shape, c: Shape, dt: Shape, state: Shape) -> None:
    if len(x) < 2:
        raise ValueError(f"x must be [..., H, P], got shape {x}")
    heads, width = x[-2:]
    require_groups(b, c, x[:-2], heads)
    require_shape("a", a, (heads,))
    require_shape("dt", dt, x[:-1])
    require_shape("state", state, (*x[:-1], b[-1], width))


def _step(x: mx.array, a: mx.array, b: mx.array, c: mx.array, dt: mx.array, state: mx.array) -> Arrays:
    groups = b.shape[-2] if b.ndim == x.ndim else 1
    heads = (math.prod(x.shape[:-2]) * groups, x.shape[-2] // groups)
    wide, a, b, c, dt = (array.astype(mx.float32) for array in (x, a, b, c, dt))
    b, c = (array.reshape(heads[0], 1, array.shape[-1], 1) for array in (b, c))
    drive = (dt[..., None] * wide).reshape(*heads, 1, x.shape[-1])
    after = mx.exp(a * dt).reshape(*heads, 1, 1) * state.reshape(*heads, *state.shape[-2:]) + b * drive
    return (c * after).sum(axis=-2).reshape(x.shape).astype(x.dtype), after.reshape(state.shape)


def _update_step(*operands: mx.array, limits: Limits) -> Arrays:
    x, a_log, b, c, dt, state, d, dt_bias = operands
    a, dt = rates(a_log, dt, dt_bias, limits=limits)
    wide = x.astype(mx.float32)
    y, state = _step(wide, a, b, c, dt, state.swapaxes(-1, -2))
    return (y + d[:, None] * wide).astype(x.dtype), state.swapaxes(-1, -2)


@cached
def _limits_array(limits: Limits) -> mx.array:
    # Padded, for the reason that `integers` gives.
    return mx.array((*limits, 0, 0), mx.float32)


def _launch(
    kernel: Kernel,
    target: Target,
    inputs: Arrays,
    more_outputs: list[Output],
    *,
    mlx_lm: bool,
    tile: int,
    threads: int,
) -> Arrays:
    """Launch a group for each `tile` channels of each head, or with a tile of 0 for each head."""
    x, _, b, _, dt, state = inputs[:6]
    outputs = kernel(
        target,
        inputs,
        ((x.shape, x.dtype), (state.shape, mx.float32), *more_outputs),
        groups=(dt.size * (ceil_div(x.shape[-1], tile) if tile else 1), 1, 1),
        threads=threads,
        template={"T": x.dtype, "TILE": tile, "MLX_LM": mlx_lm, "GROUPED": b.ndim == x.ndim},
        sizes={"N": b.shape[-1], "P": x.shape[-1]},
    )
    return tuple(outputs)


def _gradients(target: Target, inputs: Arrays, *, mlx_lm: bool) -> Arrays:
    _, a, b, _, dt, *_ = inputs
    size, groups = b.shape[-1], b.size // b.shape[-1]
    shares = [
        ((2, groups, dt.size // groups, size), mx.float32),
        ((3, dt.size // a.size, a.size), mx.float32),
    ]
    dx, dstate, dmixers, drates = _launch(
        _GRAD, target, inputs, shares, mlx_lm=mlx_lm, tile=0, threads=THREADS
    )
    db, dc = dmixers.sum(2).reshape(2, *b.shape)
    dbias, da, dd = long_sum(drates, axis=1)
    return dx, da, db, dc, drates[0].reshape(dt.shape), dstate, dd, dbias


def _with_stand_ins(operands: Arrays) -> Arrays:
    """`a` takes the places of d, dt_bias and the limits, which the kernels then ignore."""
    return *operands, *[operands[1]] * 3


def _step_forward(target: Target, *operands: mx.array) -> Arrays:
    on_gpu = 32 if operands[0].shape[-1] <= 32 else 64
    tile = 256 if target == "cpu" else on_gpu
    return _launch(_KERNEL, target, _with_stand_ins(operands), [], mlx_lm=False, tile=tile, threads=256)


def _step_backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    return _gradients(target, (*_with_stand_ins(operands), *cotangents), mlx_lm=False)[: len(operands)]


def _update_forward(target: Target, *operands: mx.array, limits: Limits) -> Arrays:
    tile = 1 if target == "cpu" else 32
    inputs = *operands, _limits_array(limits)
    return _launch(_KERNEL, target, inputs, [], mlx_lm=True, tile=tile, threads=256)


def _update_backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, limits: Limits
) -> Arrays:
    return _gradients(target, (*operands, _limits_array(limits), *cotangents), mlx_lm=True)


_BATCHED = (0, 2, 3, 4, 5)
# Of (x, a, b, c, dt, state), with the state as [..., H, N, P].
STEP = Op("ssm_step", _step, _step_forward, _step_backward, batched=_BATCHED, float32=True, replay=True)
# Of (x, A_log, b, c, dt, state, D, dt_bias) as mlx-lm has them, with the state as [..., H, P, N].
UPDATE_STEP = Op(
    "ssm_update_step",
    _update_step,
    _update_forward,
    _update_backward,
    batched=_BATCHED,
    float32=True,
    replay=True,
)
