"""The Mamba-2 scan: checks, and the portable form. Its launches are in scan_kernels.py."""

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.matmul import exact_matmul
from mlxbridge.op import Arrays, Op
from mlxbridge.ssm import scan_kernels
from mlxbridge.ssm.arguments import (
    masked,
    one_batch_axis,
    require_groups,
    sequence,
    shaped,
    shaped_or_zeros,
    skipped,
    step_mask,
)
from mlxbridge.ssm.linear import scan_in_pairs

_CHUNK = 64


def ssm_scan(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    dt: ArrayLike,
    state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """Mamba-2 over a sequence: s ← exp(a·dt)·s + dt·b[n]·x[p], then y[p] = Σₙ c[n]·s[n, p].

    Args:
        x: [..., L, H, P].
        a: [H].
        b, c: [..., L, N], or [..., L, G, N], where head h uses group h // (H/G).
        dt: [..., L, H].
        state: [..., H, N, P]; zero by default.
        mask: [..., L]. A step where it is false leaves the state as it was.

    Returns:
        y, shaped and typed as x, and the final state in float32.
    """
    x = sequence(x, "x", "L", "H", "P")
    steps, heads = x.shape[:-2], x.shape[-2]
    a, dt = shaped(a, "a", (heads,)), shaped(dt, "dt", (*steps, heads))
    b, c = as_float(b, "b"), as_float(c, "c")
    require_groups(b.shape, c.shape, steps, heads)
    state = shaped_or_zeros(state, "state", (*steps[:-1], heads, b.shape[-1], x.shape[-1]))
    return run_scan(x, a, b, c, dt, None, state, step_mask(mask, steps), swapped=False)


def run_scan(
    x: mx.array,
    a: mx.array,
    b: mx.array,
    c: mx.array,
    dt: mx.array,
    d: mx.array | None,
    state: mx.array,
    mask: mx.array | None,
    *,
    swapped: bool,
) -> tuple[mx.array, mx.array]:
    """The scan of checked arguments, plus d·x. With `swapped`, the state is [..., H, P, N]."""
    if mask is not None:
        x_kept, b, dt = (masked(mask, v) for v in (x, b, dt))
        y, state = run_scan(x_kept, a, b, c, dt, d, state, None, swapped=swapped)
        return (y if d is None else y + skipped(mask, d[:, None], x)), state
    d = mx.zeros_like(a) if d is None else d
    if not x.size or not b.size:
        return (d[:, None] * x).astype(x.dtype), state
    if b.ndim < x.ndim:
        b, c = b[..., None, :], c[..., None, :]
    a, b, c, dt, d = (v.astype(mx.float32) for v in (a, b, c, dt, d))
    y, last = SCAN(*one_batch_axis(x.shape[:-3], x, b, c, dt, state), a, d, swapped=swapped)
    return y.reshape(x.shape), last.reshape(state.shape)


def _portable(
    x: mx.array,
    b: mx.array,
    c: mx.array,
    dt: mx.array,
    state: mx.array,
    a: mx.array,
    d: mx.array,
    *,
    swapped: bool,
) -> Arrays:
    """Within a chunk the scan is a masked matrix product; a log-depth scan joins the chunks."""
    batch, length, heads, width = x.shape
    groups, size = b.shape[2:]
    chunks = ceil_div(length, _CHUNK)
    steps = ceil_div(length, chunks)

    def chunked(v: mx.array) -> mx.array:
        """[batch, L, parts, k] as [batch·chunks, G, parts / G, steps, k]. Zero padding changes no state."""
        if chunks * steps > length:
            v = mx.pad(v, [(0, 0), (0, chunks * steps - length), (0, 0), (0, 0)])
        return v.reshape(batch * chunks, steps, groups, -1, v.shape[-1]).transpose(0, 2, 3, 1, 4)

    wide = x.astype(mx.float32)
    inputs, exponents = chunked(wide * dt[..., None]), chunked((a * dt)[..., None])
    keys, queries = chunked(b).swapaxes(-1, -2), chunked(c)
    # Each pair's exponent is summed afresh: a difference of running sums would lose its digits.
    times = mx.arange(steps)
    between = mx.exp(mx.cumsum(mx.where(times[:, None] > times, exponents, 0), axis=-2))
    since_start = mx.exp(mx.cumsum(exponents, axis=-2))

    added = exact_matmul(keys * between[..., -1:, :], inputs).reshape(batch, chunks, heads, -1)
    kept = since_start[..., -1, :].reshape(batch, chunks, heads, 1)
    first = (state.swapaxes(-1, -2) if swapped else state).reshape(batch, heads, -1)
    ends = scan_in_pairs(kept, added, first)
    starts = mx.concatenate([first[:, None], ends[:, :-1]], axis=1) if chunks > 1 else first

    y = exact_matmul(mx.where(times[:, None] >= times, exact_matmul(queries, keys) * between, 0), inputs)
    y += since_start * exact_matmul(queries, starts.reshape(batch * chunks, groups, -1, size, width))
    y = y.transpose(0, 3, 1, 2, 4).reshape(batch, -1, heads, width)[:, :length] + d[:, None] * wide
    last = ends[:, -1].reshape(batch, heads, size, width)
    return y.astype(x.dtype), last.swapaxes(-1, -2) if swapped else last


SCAN = Op(
    "ssm_scan",
    _portable,
    scan_kernels.forward,
    scan_kernels.backward,
    batched=range(5),
    float32=True,
    replay=True,
)
