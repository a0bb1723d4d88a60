"""mlx-lm's `ssm_update`, on mlxbridge's kernels."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike
from mlxbridge.ssm.arguments import sequence, shaped, shaped_or_zeros, step_mask
from mlxbridge.ssm.scan import grouped, run_scan
from mlxbridge.ssm.step import STEP


def ssm_update(
    hidden_states: ArrayLike,
    A_log: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike,
    dt: ArrayLike,
    dt_bias: ArrayLike,
    state: ArrayLike | None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """A Mamba-2 layer's scan, with the arguments and results of `mlx_lm.models.ssm.ssm_update`.

    It is `ssm_scan` with a = −exp(A_log) and steps of softplus(dt + dt_bias), held within
    `time_step_limit`, plus D·x.

    Args:
        hidden_states: [batch, L, H, P].
        A_log, D, dt_bias: [H].
        B, C: [batch, L, G, N].
        dt: [batch, L, H].
        state: [batch, H, P, N]; zero by default.
        mask: [batch, L]. A step where it is false leaves the state as it was.
        lengths: [batch]. So does every step from this one on.

    Returns:
        y, in the dtype of D·x, and the final state in float32.
    """
    x = sequence(hidden_states, "hidden_states", "L", "H", "P")
    steps, heads = x.shape[:-2], x.shape[-2]
    a_log, d = shaped(A_log, "A_log", (heads,)), shaped(D, "D", (heads,))
    dt, dt_bias = shaped(dt, "dt", (*steps, heads)), shaped(dt_bias, "dt_bias", (heads,))
    b, c = grouped(B, C, steps, heads)
    state = shaped_or_zeros(state, "state", (*steps[:-1], heads, x.shape[-1], b.shape[-1]))
    mask = _within(lengths, step_mask(mask, steps), steps)
    low, high = map(float, time_step_limit)
    if x.dtype != d.dtype:
        x = x.astype(mx.float32)
    if steps[-1] == 1 and len(steps) > 1 and mask is None:
        y, state = STEP(x, a_log, b, c, dt, state, d, dt_bias, limits=(low, high))
        return y, state
    dt = mx.clip(mx.logaddexp(dt.astype(mx.float32) + dt_bias, 0), low, high)
    return run_scan(x, -mx.exp(a_log.astype(mx.float32)), b, c, dt, d, state, mask, swapped=True)


def _within(lengths: ArrayLike | None, mask: mx.array | None, steps: tuple[int, ...]) -> mx.array | None:
    """`mask`, made false from each sequence's length on."""
    if lengths is None:
        return mask
    lengths = lengths if isinstance(lengths, mx.array) else mx.array(np.asarray(lengths))
    if lengths.shape != steps[:-1]:
        raise ValueError(f"lengths must have shape {steps[:-1]}, one per sequence; got {lengths.shape}")
    within = mx.arange(steps[-1]) < lengths[..., None]
    return within if mask is None else mask & within
