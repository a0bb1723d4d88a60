"""One decode step of Mamba-2."""

import math
from functools import lru_cache

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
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


def ssm_step(
    x: ArrayLike, a: ArrayLike, b: ArrayLike, c: ArrayLike, dt: ArrayLike, state: ArrayLike
) -> tuple[mx.array, mx.array]:
    """Advance a Mamba-2 state by one token.

    With s' = exp(a dt) s + dt b[n] x[p], the output is y[p] = sum over n of c[n] s'[n, p].

    Args:
        x: Input, `[..., H, P]`.
        a: Rate of each head, `[H]`; negative for a state that decays.
        b: Input projection, `[..., N]` or `[..., G, N]`. Head h uses group h // (H / G).
        c: Output projection, shaped as `b`.
        dt: Step size, `[..., H]`.
        state: `[..., H, N, P]`.

    Returns:
        `y`, in the shape and dtype of `x`, and the new state in float32.
    """
    x, a, b, c = as_float(x, "x"), as_float(a, "a"), as_float(b, "b"), as_float(c, "c")
    dt, state = as_float(dt, "dt"), as_float(state, "state")
    _check_shapes(x.shape, a.shape, b.shape, c.shape, dt.shape, state.shape)
    if x.ndim == 2:
        y, state = STEP(x[None], a, b[None], c[None], dt[None], state[None])
        return y[0], state[0]
    y, state = STEP(x, a, b, c, dt, state)
    return y, state


@lru_cache(maxsize=256)
def _check_shapes(x: Shape, a: Shape, b: Shape, c: Shape, dt: Shape, state: Shape) -> None:
    if len(x) < 2:
        raise ValueError(f"x must be [..., H, P], got shape {x}")
    heads, width = x[-2:]
    require_groups(b, c, x[:-2], heads)
    require_shape("a", a, (heads,))
    require_shape("dt", dt, x[:-1])
    require_shape("state", state, (*x[:-1], b[-1], width))


def _portable(
    x: mx.array,
    a: mx.array,
    b: mx.array,
    c: mx.array,
    dt: mx.array,
    state: mx.array,
    d: mx.array | None = None,
    dt_bias: mx.array | None = None,
    limits: Limits | None = None,
) -> tuple[mx.array, mx.array]:
    groups = b.shape[-2] if b.ndim == x.ndim else 1
    heads = (math.prod(x.shape[:-2]) * groups, x.shape[-2] // groups)
    if limits and dt_bias is not None:
        a, dt = rates(a, dt, dt_bias, limits=limits)
    wide, a, b, c, dt = (array.astype(mx.float32) for array in (x, a, b, c, dt))
    n_axis, p_axis = (-1, -2) if limits else (-2, -1)
    b, c = (mx.expand_dims(array.reshape(heads[0], 1, array.shape[-1]), p_axis) for array in (b, c))
    drive = mx.expand_dims((dt[..., None] * wide).reshape(*heads, x.shape[-1]), n_axis)
    after = mx.exp(a * dt).reshape(*heads, 1, 1) * state.reshape(*heads, *state.shape[-2:]) + b * drive
    y = (c * after).sum(axis=n_axis).reshape(x.shape)
    if d is not None:
        y = y + d[:, None] * wide
    return y.astype(x.dtype), after.reshape(state.shape)


@cached
def _limits_array(limits: Limits) -> mx.array:
    # Padded, for the reason that `integers` gives.
    return mx.array((*limits, 0, 0), mx.float32)


def _run(
    kernel: Kernel,
    target: Target,
    operands: Arrays,
    cotangents: Arrays,
    more_outputs: list[Output],
    limits: Limits | None,
    tile: int,
    threads: int,
) -> Arrays:
    """Launch a group for each `tile` channels of each head, or with a tile of 0 for each head."""
    x, a, b, _, dt, state = operands[:6]
    outputs = kernel(
        target,
        (*operands, *((_limits_array(limits),) if limits else (a, a, a)), *cotangents),
        ((x.shape, x.dtype), (state.shape, mx.float32), *more_outputs),
        groups=(dt.size * (ceil_div(x.shape[-1], tile) if tile else 1), 1, 1),
        threads=threads,
        template={"T": x.dtype, "TILE": tile, "MLX_LM": limits is not None, "GROUPED": b.ndim == x.ndim},
        sizes={"N": b.shape[-1], "P": x.shape[-1]},
    )
    return tuple(outputs)


def _launch(target: Target, *operands: mx.array, limits: Limits | None = None) -> Arrays:
    on_cpu, on_gpu = (1, 32) if limits else (256, 32 if operands[0].shape[-1] <= 32 else 64)
    return _run(_KERNEL, target, operands, (), [], limits, on_cpu if target == "cpu" else on_gpu, 256)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, limits: Limits | None = None
) -> Arrays:
    _, a, b, _, dt, *_ = operands
    size, groups = b.shape[-1], b.size // b.shape[-1]
    shares = [
        ((2, groups, dt.size // groups, size), mx.float32),
        ((3, dt.size // a.size, a.size), mx.float32),
    ]
    dx, dstate, dmixers, drates = _run(_GRAD, target, operands, cotangents, shares, limits, 0, THREADS)
    (db, dc), (dbias, da, dd) = dmixers.sum(2).reshape(2, *b.shape), long_sum(drates, axis=1)
    return dx, da, db, dc, drates[0].reshape(dt.shape), dstate, dd, dbias


# STEP(x, a, b, c, dt, state), or in mlx-lm's conventions (see the kernel)
# STEP(x, A_log, b, c, dt, state, d, dt_bias, limits=(low, high)).
STEP = Op("ssm_step", _portable, _launch, _backward, batched=(0, 2, 3, 4, 5), float32=True, replay=True)
