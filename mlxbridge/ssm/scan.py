"""The Mamba-2 scan."""

from __future__ import annotations

from functools import partial

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.matmul import exact_matmul
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Target, choose_target, current_backend
from mlxbridge.op import Arrays, Op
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
from mlxbridge.ssm.chunked import Kind, Recurrence
from mlxbridge.ssm.linear import linear_scan, scan_in_pairs
from mlxbridge.ssm.step import STEP

_CHUNK = 64
_SPAN = 1024
_FEW_ROWS = 2048


@entry_point("x", "a", "b", "c", "dt", "state", "mask", float32=False)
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

    Unlike mamba-ssm's `mamba_chunk_scan_combined`, it takes the step sizes after their softplus, has no chunk
    size to choose, and keeps the state as [N, P].

    Args:
        x: [..., L, H, P].
        a: [H], each head's rate; negative for a state that decays.
        b, c: [..., L, N], or [..., L, G, N], where head h uses group h // (H/G).
        dt: [..., L, H], the step sizes.
        state: [..., H, N, P]; zero by default.
        mask: [..., L]. A step where it is false leaves the state as it was.

    Returns:
        y, shaped and typed as x, and the final state in float32.

    With a rate of zero, the state is a running sum:

    >>> one = mx.ones((3, 1))
    >>> y, state = ssm_scan([[[1.0]], [[2.0]], [[3.0]]], [0.0], one, one, one)
    >>> y.flatten().tolist()
    [1.0, 3.0, 6.0]
    """
    x = sequence(x, "x", "L", "H", "P")
    steps, heads = x.shape[:-2], x.shape[-2]
    a, dt = shaped(a, "a", (heads,)), shaped(dt, "dt", (*steps, heads))
    b, c = as_float(b, "b"), as_float(c, "c")
    require_groups(b.shape, c.shape, steps, heads)
    state = shaped_or_zeros(state, "state", (*steps[:-1], heads, b.shape[-1], x.shape[-1]))
    if steps[-1] == 1 and len(steps) > 1 and mask is None:
        y, state = STEP(x, a, b, c, dt, state)
        return y, state
    return run_scan(x, a, b, c, dt, None, state, step_mask(mask, steps), keys_first=True, dtype=x.dtype)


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
    keys_first: bool,
    dtype: mx.Dtype,
) -> tuple[mx.array, mx.array]:
    """The scan of checked arguments, plus d·x, in `dtype`.

    The state is [..., H, N, P] with `keys_first`, and otherwise [..., H, P, N].
    """
    if mask is not None:
        x_kept, b, dt = (masked(mask, v) for v in (x, b, dt))
        y, state = run_scan(x_kept, a, b, c, dt, d, state, None, keys_first=keys_first, dtype=dtype)
        return (y if d is None else y + skipped(mask, d[:, None], x).astype(dtype)), state
    d = mx.zeros_like(a) if d is None else d
    if not x.size or not b.size:
        return (d[:, None] * x).astype(dtype), state
    if b.ndim < x.ndim:
        b, c = b[..., None, :], c[..., None, :]
    operands = *one_batch_axis(x.shape[:-3], x, b, c, dt, state), a, d
    scan = _in_spans if _is_long_and_narrow(*operands[0].shape) else SCAN
    y, last = scan(*operands, keys_first=keys_first, dtype=dtype)
    return y.reshape(x.shape), last.reshape(state.shape)


def _is_long_and_narrow(batch: int, length: int, heads: int, width: int) -> bool:
    """Whether a few rows of state would walk through time while most of a GPU waits."""
    if length < 8 * _SPAN or batch * heads * width > _FEW_ROWS:
        return False
    return current_backend() != "portable" and choose_target() != "cpu"


def _in_spans(*operands: mx.array, keys_first: bool, dtype: mx.Dtype) -> Arrays:
    """Scan spans of time side by side: first to find what each adds to the state, then from their starts."""
    *sequences, state, a, d = operands
    batch, length, heads = sequences[3].shape
    spans = ceil_div(length, _SPAN)

    def side_by_side(v: mx.array) -> mx.array:
        padded = mx.pad(v, [(0, 0), (0, -length % _SPAN), *[(0, 0)] * (v.ndim - 2)])
        return padded.reshape(batch * spans, _SPAN, *v.shape[2:])

    x, b, c, dt = map(side_by_side, sequences)
    scan = partial(SCAN, keys_first=keys_first, dtype=dtype)
    _, added = scan(x, b, c, dt, mx.zeros((batch * spans, *state.shape[1:])), a, d)
    kept = mx.exp(a * dt.astype(mx.float32).sum(1)).reshape(batch, spans, heads, 1, 1)
    ends = linear_scan(kept, mx.unflatten(added, 0, (batch, spans)), state, axis=1)
    starts = mx.concatenate([state[:, None], ends[:, :-1]], axis=1)
    y, _ = scan(x, b, c, dt, starts.flatten(0, 1), a, d)
    return y.reshape(batch, -1, *y.shape[2:])[:, :length], ends[:, -1]


def _portable(
    x: mx.array,
    b: mx.array,
    c: mx.array,
    dt: mx.array,
    state: mx.array,
    a: mx.array,
    d: mx.array,
    *,
    keys_first: bool,
    dtype: mx.Dtype,
) -> Arrays:
    """Within a chunk the scan is a masked matrix product; a log-depth scan joins the chunks."""
    b, c, dt, a, d = (v.astype(mx.float32) for v in (b, c, dt, a, d))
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
    first = (state if keys_first else state.swapaxes(-1, -2)).reshape(batch, heads, -1)
    ends = scan_in_pairs(kept, added, first)
    starts = mx.concatenate([first[:, None], ends[:, :-1]], axis=1) if chunks > 1 else first

    # Zero times NaN is NaN, so what is not finite goes round the product, to later tokens only.
    finite = mx.where(mx.abs(inputs) <= mx.finfo(mx.float32).max, inputs, 0)
    y = exact_matmul(mx.where(times[:, None] >= times, exact_matmul(queries, keys) * between, 0), finite)
    y += mx.cumsum(mx.stop_gradient(inputs - finite), axis=-2)
    y += since_start * exact_matmul(queries, starts.reshape(batch * chunks, groups, -1, size, width))
    y = y.transpose(0, 3, 1, 2, 4).reshape(batch, -1, heads, width)[:, :length] + d[:, None] * wide
    last = ends[:, -1].reshape(batch, heads, size, width)
    return y.astype(dtype), last if keys_first else last.swapaxes(-1, -2)


def _recurrence(target: Target, operands: Arrays, keys_first: bool) -> Recurrence:
    x, b, c, dt, _, a, d = map(mx.contiguous, operands)
    return Recurrence(
        target, Kind.MAMBA2, c, b, x, a, dt, probes=b, feedback_keys=b, skips=d, keys_first=keys_first
    )


def _forward(target: Target, *operands: mx.array, keys_first: bool, dtype: mx.Dtype) -> Arrays:
    return _recurrence(target, operands, keys_first).by_chunks(operands[4], dtype)


def _backward(
    target: Target,
    operands: Arrays,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    keys_first: bool,
    dtype: mx.Dtype,
) -> Arrays:
    *_, dt, state, a, _ = operands
    d = _recurrence(target, operands, keys_first).gradients(state, *cotangents)
    da, dd = (long_sum(shares.flatten(0, 1), 0) for shares in (dt * d.gates, d.skips))
    return d.values, d.keys, d.queries, a * d.gates + d.strengths, d.state, da, dd


SCAN = Op("ssm_scan", _portable, _forward, _backward, batched=range(5), float32=True, replay=True)
