"""The Mamba-1 scan, in which every channel and state has its own rate of decay."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ssm import linear
from mlxbridge.ssm.arguments import (
    masked,
    one_batch_axis,
    sequence,
    shaped,
    shaped_or_zeros,
    skipped,
    step_mask,
)
from mlxbridge.ssm.geometry import SIMD_WIDTH, THREADS, Output, channel_blocks, pack_width

_SUMMARY = Kernel(
    "ssm/selective_summary", inputs=("inputs", "dt", "mixers", "initial", "a"), outputs=("kept", "added")
)
_SCAN = Kernel(
    "ssm/selective_scan", inputs=("x", "dt", "b", "c", "initial", "a", "d", "ends"), outputs=("y", "last")
)
_GRAD = Kernel(
    "ssm/selective_scan_grad",
    inputs=("x", "dt", "b", "c", "initial", "a", "d", "dy", "dlast", "ends", "dends"),
    outputs=("dx", "ddt", "dmixers", "dinitial", "da", "dd"),
)

# Tokens per chunk: as many as a thread's registers hold. The gradient's b and c fill a SIMD group.
_STEPS = 32
_GRAD_STEPS = 16


@entry_point("x", "dt", "a", "b", "c", "d", "state", "mask", float32=False)
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    d: ArrayLike | None = None,
    state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """Mamba-1 over a sequence: s ← exp(a·dt)·s + dt·b[n]·x, then y = Σₙ c[n]·s[n] + d·x.

    Unlike mamba-ssm's `selective_scan_fn`, it has channels last, takes the step sizes after their softplus,
    leaves the gate to the caller, and can continue from a state.

    Args:
        x, dt: [..., L, D].
        a: [D, N].
        b, c: [..., L, N].
        d: [D]; zero by default.
        state: [..., D, N]; zero by default.
        mask: [..., L]. A step where it is false leaves the state as it was.

    Returns:
        y, shaped and typed as x, and the final state in float32.

    >>> one = mx.ones((3, 1))
    >>> y, state = selective_scan(one, one, [[0.0]], one, one, d=[10.0])
    >>> y.flatten().tolist()
    [11.0, 12.0, 13.0]
    """
    x, a = sequence(x, "x", "L", "D"), sequence(a, "a", "D", "N")
    steps, channels, size = x.shape[:-1], x.shape[-1], a.shape[-1]
    dt, a = shaped(dt, "dt", x.shape), shaped(a, "a", (channels, size))
    b, c = shaped(b, "b", (*steps, size)), shaped(c, "c", (*steps, size))
    skip = shaped_or_zeros(d, "d", (channels,))
    state = shaped_or_zeros(state, "state", (*steps[:-1], channels, size))
    mask = step_mask(mask, steps)
    if mask is not None:
        y, state = selective_scan(masked(mask, x), masked(mask, dt), a, masked(mask, b), c, skip, state)
        return (y if d is None else y + skipped(mask, skip, x).astype(y.dtype)), state
    if not x.size or not size:
        return (skip * x).astype(x.dtype), state
    a, b, c = (v.astype(mx.float32) for v in (a, b, c))
    y, last = SELECTIVE_SCAN(*one_batch_axis(steps[:-1], x, dt, b, c, state), a, skip)
    return y.reshape(x.shape), last.reshape(state.shape)


def _portable(
    x: mx.array, dt: mx.array, b: mx.array, c: mx.array, state: mx.array, a: mx.array, d: mx.array
) -> Arrays:
    wide, steps = x.astype(mx.float32), dt.astype(mx.float32)[..., None]
    states = linear.scan_in_pairs(mx.exp(a * steps), steps * wide[..., None] * b[:, :, None], state)
    return ((states * c[:, :, None]).sum(-1) + d * wide).astype(x.dtype), states[:, -1]


def _launch(
    kernel: Kernel,
    target: Target,
    inputs: list[mx.array],
    outputs: Sequence[Output],
    size: int,
    steps: int,
    **flags: bool,
) -> Arrays:
    batch, length, channels = inputs[0].shape
    return tuple(
        kernel(
            target,
            inputs,
            outputs,
            groups=(channel_blocks(target, channels), ceil_div(length, steps), batch),
            threads=THREADS,
            template={"WIDTH": pack_width(target), "STEPS": steps, **flags},
            sizes={"D": channels, "N": size},
        )
    )


def _chunk_ends(
    target: Target,
    inputs: mx.array,
    dt: mx.array,
    mixers: mx.array,
    initial: mx.array,
    a: mx.array,
    steps: int,
    reverse: bool = False,
) -> mx.array:
    """The state that leaves each chunk, as [batch, chunk, N·D]. A lone chunk needs none."""
    batch, chunks = dt.shape[0], ceil_div(dt.shape[1], steps)
    if chunks == 1:
        return initial
    outputs = [((batch, chunks, a.size), mx.float32)] * 2
    kept, added = _launch(
        _SUMMARY, target, [inputs, dt, mixers, initial, a], outputs, a.shape[1], steps, REVERSE=reverse
    )
    return linear.run_kernel(target, kept, added, reverse=reverse)[0]


def _forward(target: Target, *operands: mx.array) -> Arrays:
    x, dt, b, _, state, a, _ = operands
    steps = 1 if x.shape[1] == 1 else _STEPS
    ends = _chunk_ends(target, x, dt, b, state, a, steps)
    outputs = [(x.shape, x.dtype), (state.shape, mx.float32)]
    return _launch(_SCAN, target, [*operands, ends], outputs, a.shape[1], steps)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    x, dt, b, c, state, a, _ = operands
    dy, dlast = cotangents
    (batch, length, channels), size = x.shape, a.shape[1]
    chunks = ceil_div(length, _GRAD_STEPS)
    ends = _chunk_ends(target, x, dt, b, state, a, _GRAD_STEPS)
    dends = _chunk_ends(target, dy, dt, c, dlast, a, _GRAD_STEPS, reverse=True)
    parts = [
        (batch, channel_blocks(target, channels, SIMD_WIDTH), chunks, size, 2, _GRAD_STEPS),
        state.shape,
        (batch * chunks, size, channels),
        (batch * chunks, channels),
    ]
    dx, ddt, dmixers, dstate, da, dd = _launch(
        _GRAD,
        target,
        [*operands, dy, dlast, ends, dends],
        [(x.shape, x.dtype), (x.shape, dt.dtype), *((shape, mx.float32) for shape in parts)],
        size,
        _GRAD_STEPS,
    )
    db, dc = dmixers.sum(1).transpose(3, 0, 1, 4, 2).flatten(2, 3)[:, :, :length]
    return dx, ddt, db, dc, dstate, long_sum(da, 0).T, long_sum(dd, 0)


SELECTIVE_SCAN = Op(
    "selective_scan", _portable, _forward, _backward, batched=range(5), float32=True, replay=True
)
