"""mlx-lm's `ssm_update`, on mlxbridge's kernels."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float, holds_arrays, stacked
from mlxbridge.common.entry import entry_point
from mlxbridge.op import Op
from mlxbridge.ssm.arguments import (
    Shape,
    rates,
    require_axes,
    require_groups,
    require_shape,
    shaped,
    shaped_or_zeros,
    step_mask,
)
from mlxbridge.ssm.scan import run_scan
from mlxbridge.ssm.step import UPDATE_STEP

_NAMES = ("hidden_states", "A_log", "B", "C", "D", "dt", "dt_bias")

# Its kernel is MLX's ops. As an op, it stays in float32 when it is converted.
_RATES = Op(
    "ssm_rates", rates, lambda _, *arrays, limits: rates(*arrays, limits=limits), float32=True, replay=True
)


@entry_point(*_NAMES, "state", "time_step_limit", "mask", "lengths", float32=False)
def ssm_update(
    hidden_states: ArrayLike,
    A_log: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike,
    dt: ArrayLike,
    dt_bias: ArrayLike,
    state: ArrayLike | None = None,
    time_step_limit: Sequence[float | mx.array] | mx.array = (0.001, 100.0),
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """A Mamba-2 layer's scan, with the arguments and results of `mlx_lm.models.ssm.ssm_update`.

    It is `ssm_scan` with a = −exp(A_log) and steps of softplus(dt + dt_bias), held within
    `time_step_limit`, plus D·x. Unlike mlx-lm's, it takes any state size, and a masked step does not decay
    the state.

    Args:
        hidden_states: [batch, L, H, P].
        A_log, D, dt_bias: [H].
        B, C: [batch, L, G, N].
        dt: [batch, L, H].
        state: [batch, H, P, N]; zero by default.
        time_step_limit: The smallest and the largest step.
        mask: [batch, L]. A step where it is false leaves the state as it was.
        lengths: [batch]. So does every step from this one on.

    Returns:
        y, in the dtype of D·x, and the final state in float32.

    >>> x, zero = mx.ones((1, 2, 1, 1)), mx.zeros(1)
    >>> y, state = ssm_update(x, zero, x, x, zero, x[..., 0], zero, time_step_limit=(1, 1))
    >>> [round(value, 3) for value in y.flatten().tolist()]
    [1.0, 1.368]
    """
    x, a_log, b, c, d, dt, dt_bias = map(as_float, (hidden_states, A_log, B, C, D, dt, dt_bias), _NAMES)
    steps, state_shape = _layout(x.shape, a_log.shape, b.shape, c.shape, d.shape, dt.shape, dt_bias.shape)
    state = shaped_or_zeros(state, "state", state_shape)
    mask = _within(lengths, step_mask(mask, steps), steps)
    dtype = x.dtype if x.dtype == d.dtype else mx.float32
    if isinstance(time_step_limit, mx.array) or holds_arrays(time_step_limit):
        # As numbers, they would lose their gradient.
        lowest, highest = shaped(time_step_limit, "time_step_limit", (2,))
        a, dt = rates(a_log, dt, dt_bias, limits=(lowest, highest))
        return run_scan(x, a, b, c, dt, d, state, mask, keys_first=False, dtype=dtype)
    low, high = map(float, time_step_limit)
    if steps[-1] == 1 and len(steps) > 1 and mask is None:
        x = x if x.dtype == dtype else x.astype(dtype)
        y, state = UPDATE_STEP(x, a_log, b, c, dt, state, d, dt_bias, limits=(low, high))
        return y, state
    a, dt = _RATES(a_log, dt, dt_bias, limits=(low, high))
    return run_scan(x, a, b, c, dt, d, state, mask, keys_first=False, dtype=dtype)


def _layout(
    x: Shape, a_log: Shape, b: Shape, c: Shape, d: Shape, dt: Shape, dt_bias: Shape
) -> tuple[Shape, Shape]:
    """Checks the shapes, and gives those of the steps and the state."""
    require_axes("hidden_states", x, "L", "H", "P")
    steps, (heads, width) = x[:-2], x[-2:]
    for name, shape in (("A_log", a_log), ("D", d), ("dt_bias", dt_bias)):
        require_shape(name, shape, (heads,))
    require_shape("dt", dt, x[:-1])
    require_groups(b, c, steps, heads)
    return steps, (*steps[:-1], heads, width, b[-1])


def _within(lengths: ArrayLike | None, mask: mx.array | None, steps: Shape) -> mx.array | None:
    """`mask`, made false from each sequence's length on."""
    if lengths is None:
        return mask
    lengths = stacked(lengths, "lengths")
    lengths = lengths if isinstance(lengths, mx.array) else mx.array(np.asarray(lengths))
    if lengths.shape != steps[:-1]:
        raise ValueError(f"lengths must have shape {steps[:-1]}, one per sequence; got {lengths.shape}")
    within = mx.arange(steps[-1]) < lengths[..., None]
    return within if mask is None else mask & within
