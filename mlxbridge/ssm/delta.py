"""Recurrences that read their own state before they write to it: the gated delta rule, and RWKV-7."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.msl import Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ssm.arguments import (
    Shape,
    masked,
    one_batch_axis,
    require_axes,
    require_shape,
    shaped_or_zeros,
    step_mask,
)
from mlxbridge.ssm.chunked import Gradients, Kind, Recurrence
from mlxbridge.ssm.delta_portable import delta_form, rwkv7_form

# Up to this many tokens, one launch that takes them in turn beats the three that take chunks.
_FEW_TOKENS = 4

# What MLX's Metal library has kernels for: the size of keys and values, and the counts of their heads.
_MLX_SIZE = 128
_MLX_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


@entry_point("q", "k", "v", "gamma", "beta", "state", "mask", float32=False)
def gated_delta_scan(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """The gated delta rule of Qwen3.5 and Kimi: S ← S·diag(gamma), S ← S + beta·(v − S·k)·kᵀ, then y = S·q.

    It has the arguments, layout and results of `mx.fast.gated_delta_update`. Unlike that, it has kernels for
    any sizes and masks and for the gradient, takes any batch axes, and calls its `initial_state` `state`.

    Args:
        q, k: [..., L, Hk, Dk]. They are used as given: neither is normalised or scaled.
        v: [..., L, Hv, Dv], where head h uses key head h // (Hv/Hk).
        gamma: [..., L, Hv], or [..., L, Hv, Dk] for a gate per key channel. It is the decay itself, not its
            logarithm, and may be 0.
        beta: [..., L, Hv]. With keys of length 1, values from 0 to 2 keep the state bounded.
        state: [..., Hv, Dv, Dk]; zero by default.
        mask: [..., L]. A step where it is false leaves the state as it was, and its output is zero.

    Returns:
        y, shaped as v and in q's dtype, and the final state in float32.

    A second value under the same key replaces the first:

    >>> key = mx.ones((2, 1, 1))
    >>> y, state = gated_delta_scan(key, key, [[[3.0]], [[5.0]]], mx.ones((2, 1)), mx.ones((2, 1)))
    >>> y.flatten().tolist()
    [3.0, 5.0]
    """
    q, k, v, gamma, beta = map(as_float, (q, k, v, gamma, beta), ("q", "k", "v", "gamma", "beta"))
    state_shape = _delta_state_shape(q.shape, k.shape, v.shape, gamma.shape, beta.shape)
    mask = step_mask(mask, v.shape[:-2])
    if mask is not None:
        q, k, v, beta = (masked(mask, x) for x in (q, k, v, beta))
        gamma = masked(mask, gamma, filling=1)
    return _run(GATED_DELTA, (q, k, v, gamma, beta), v.shape, state, state_shape)


@entry_point("r", "w", "k", "v", "a", "b", "state", "mask", float32=False)
def rwkv7_scan(
    r: ArrayLike,
    w: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[mx.array, mx.array]:
    """RWKV-7's time mixing: S ← S·diag(w) + (S·a)·bᵀ + v·kᵀ, then y = S·r.

    It has the arguments of mlx-lm's `wkv7_kernel`, which keeps the state in r's dtype and has no gradient.

    Args:
        r, k, a, b: [..., L, H, D].
        w: [..., L, H, D]. It is the decay itself, not its logarithm, and may be 0.
        v: [..., L, H, Dv]; in RWKV-7, Dv is D.
        state: [..., H, Dv, D]; zero by default.
        mask: [..., L]. A step where it is false leaves the state as it was, and its output is zero.

    Returns:
        y, shaped as v and in r's dtype, and the final state in float32.

    >>> one = mx.ones((3, 1, 1))
    >>> y, state = rwkv7_scan(one, 0.75 * one, one, one, -0.25 * one, one)
    >>> y.flatten().tolist()
    [1.0, 1.5, 1.75]
    """
    r, w, k, v, a, b = map(as_float, (r, w, k, v, a, b), "rwkvab")
    state_shape = _rwkv7_state_shape(r.shape, w.shape, k.shape, v.shape, a.shape, b.shape)
    mask = step_mask(mask, v.shape[:-2])
    if mask is not None:
        r, k, v, a, b = (masked(mask, x) for x in (r, k, v, a, b))
        w = masked(mask, w, filling=1)
    return _run(RWKV7, (r, w, k, v, a, b), v.shape, state, state_shape)


def _delta_state_shape(q: Shape, k: Shape, v: Shape, gamma: Shape, beta: Shape) -> Shape:
    require_axes("q", q, "L", "Hk", "Dk")
    require_shape("k", k, q)
    steps, (key_heads, size) = q[:-2], q[-2:]
    if v[:-2] != steps:
        raise ValueError(f"v must have shape {steps} followed by (Hv, Dv); got {v}")
    heads, width = v[-2:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"the {key_heads} heads of q and k must divide the {heads} heads of v")
    if gamma not in (v[:-1], (*v[:-1], size)):
        raise ValueError(f"gamma must have shape {v[:-1]} or {(*v[:-1], size)}; got {gamma}")
    require_shape("beta", beta, v[:-1])
    return (*steps[:-1], heads, width, size)


def _rwkv7_state_shape(r: Shape, w: Shape, k: Shape, v: Shape, a: Shape, b: Shape) -> Shape:
    require_axes("r", r, "L", "H", "D")
    for name, shape in zip("wkab", (w, k, a, b), strict=True):
        require_shape(name, shape, r)
    if v[:-1] != r[:-1]:
        raise ValueError(f"v must have shape {r[:-1]} followed by (Dv,); got {v}")
    return (*r[:-3], *v[-2:], r[-1])


def _run(
    op: Op, sequences: Arrays, y_shape: Shape, state: ArrayLike | None, state_shape: Shape
) -> tuple[mx.array, mx.array]:
    state = shaped_or_zeros(state, "state", state_shape)
    batch = state_shape[:-3]
    y, last = op(*one_batch_axis(batch, *sequences, state))
    return (y, last) if len(batch) == 1 else (y.reshape(y_shape), last.reshape(state_shape))


def _forward(recurrence: Recurrence, state: mx.array) -> Arrays:
    walk = recurrence.by_tokens if recurrence.length <= _FEW_TOKENS else recurrence.by_chunks
    return walk(state, recurrence.queries.dtype)


def _gradients(recurrence_of: Callable[..., Recurrence], operands: Arrays, cotangents: Arrays) -> Gradients:
    *sequences, state = operands
    dy, dstate = cotangents
    length = dy.shape[1]
    if length > _FEW_TOKENS:
        return recurrence_of(*sequences).gradients(state, dy, dstate)
    tokens = [recurrence_of(*(x[:, t : t + 1] for x in sequences)) for t in range(length)]
    states = [state]
    for token in tokens[:-1]:
        states.append(token.by_tokens(states[-1], token.queries.dtype)[1])
    found: list[Arrays] = []
    for t in reversed(range(length)):
        gradients = tokens[t].token_gradients(states[t], dy[:, t : t + 1], dstate)
        found.insert(0, gradients[:-1])
        dstate = gradients.state
    return Gradients._make(
        [*(mx.concatenate(list(parts), axis=1) for parts in zip(*found, strict=True)), dstate]
    )


def _delta(target: Target, *sequences: mx.array) -> Recurrence:
    q, k, v, gamma, beta = map(mx.contiguous, sequences)
    return Recurrence(target, Kind.DELTA, q, k, v, gamma, beta, probes=k, feedback_keys=k, skips=k)


def _delta_forward(target: Target, *operands: mx.array) -> Arrays:
    q, k, v, gamma, beta, state = operands
    in_mlx = (k.shape[2], v.shape[2]) in _MLX_HEADS and k.shape[3] == v.shape[3] == _MLX_SIZE
    if target == "metal" and in_mlx and q.dtype == k.dtype == v.dtype:
        # Only forwards: on an M5, MLX's gradient divides by the gate.
        return tuple(mx.fast.gated_delta_update(q, k, v, gamma, beta, state))
    return _forward(_delta(target, q, k, v, gamma, beta), state)


def _delta_backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    d = _gradients(partial(_delta, target), operands, cotangents)
    return d.queries, d.keys, d.values, d.gates, d.strengths, d.state


def _rwkv7(target: Target, *sequences: mx.array) -> Recurrence:
    r, w, k, v, a, b = map(mx.contiguous, sequences)
    return Recurrence(target, Kind.RWKV7, r, k, v, w, strengths=k, probes=a, feedback_keys=b, skips=k)


def _rwkv7_forward(target: Target, *operands: mx.array) -> Arrays:
    return _forward(_rwkv7(target, *operands[:-1]), operands[-1])


def _rwkv7_backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    d = _gradients(partial(_rwkv7, target), operands, cotangents)
    return d.queries, d.gates, d.keys, d.values, d.probes, d.feedback_keys, d.state


GATED_DELTA = Op(
    "gated_delta_scan",
    delta_form,
    _delta_forward,
    _delta_backward,
    batched=range(6),
    float32=True,
    replay=True,
)
RWKV7 = Op(
    "rwkv7_scan", rwkv7_form, _rwkv7_forward, _rwkv7_backward, batched=range(7), float32=True, replay=True
)
