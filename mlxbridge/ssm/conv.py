"""Mamba's short depthwise convolution, with its rolling state."""

from __future__ import annotations

from typing import Literal

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import CannotLaunch, Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ssm.arguments import one_batch_axis, sequence, shaped, shaped_or_zeros
from mlxbridge.ssm.geometry import THREADS, Output, channel_blocks, pack_width

_CONV = Kernel("ssm/causal_conv1d", inputs=("x", "state", "weight", "bias"), outputs=("y", "last"))
_GRAD = Kernel(
    "ssm/causal_conv1d_grad",
    inputs=("x", "state", "weight", "bias", "dy", "dlast"),
    outputs=("dx", "dstate", "dfilter"),
)

_STEPS = 16
# A thread keeps the taps and its window of the input in registers.
_MOST_TAPS = 16


@entry_point("x", "weight", "bias", "state", float32=False)
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    activation: Literal["silu"] | None = None,
) -> tuple[mx.array, mx.array]:
    """y[t] = activation(bias + Σₖ weight[k]·x[t − K + 1 + k]), for each channel on its own.

    Unlike the causal-conv1d package's `causal_conv1d_fn`, it has channels last and always returns the state.

    Args:
        x: [..., L, D].
        weight: [D, K], or [D, K, 1] as in a depthwise `nn.Conv1d`.
        bias: [D].
        state: [..., K − 1, D], the inputs that came before x; zero by default.
        activation: None, or "silu".

    Returns:
        y, and the last K − 1 inputs as the next state, both in x's dtype.

    >>> y, state = causal_conv1d([[1.0], [2.0], [3.0]], [[10.0, 1.0]])
    >>> y.flatten().tolist(), state.tolist()
    ([1.0, 12.0, 23.0], [[3.0]])
    """
    if activation not in (None, "silu"):
        raise ValueError(f'activation must be None or "silu"; got {activation!r}')
    x, weight = sequence(x, "x", "L", "D"), as_float(weight, "weight")
    shape, taps = x.shape, weight.shape[1] if weight.ndim > 1 else 0
    batch, channels = shape[:-2], shape[-1]
    if not taps or weight.shape not in ((channels, taps), (channels, taps, 1)):
        raise ValueError(
            f"weight must have shape ({channels}, K) or ({channels}, K, 1), K ≥ 1; got {weight.shape}"
        )
    bias = mx.zeros(channels, x.dtype) if bias is None else shaped(bias, "bias", (channels,))
    state = shaped_or_zeros(state, "state", (*batch, taps - 1, channels), x.dtype)
    y, last = CAUSAL_CONV1D(*one_batch_axis(batch, x, state), weight, bias, silu=activation == "silu")
    return (y, last) if len(batch) == 1 else (y.reshape(shape), last.reshape(state.shape))


def _portable(x: mx.array, state: mx.array, weight: mx.array, bias: mx.array, *, silu: bool) -> Arrays:
    length = x.shape[1]
    inputs = mx.concatenate([state, x], axis=1) if state.shape[1] else x
    wide, taps = inputs.astype(mx.float32), weight.astype(mx.float32).flatten(1)
    y = bias.astype(mx.float32)
    for k in range(taps.shape[1]):
        y = y + taps[:, k] * wide[:, k : k + length]
    return (y * mx.sigmoid(y) if silu else y).astype(x.dtype), inputs[:, length:]


def _launch(
    kernel: Kernel,
    target: Target,
    inputs: Arrays,
    runs: int,
    silu: bool,
    *more_outputs: Output,
) -> Arrays:
    x, state, weight = inputs[:3]
    if weight.shape[1] > _MOST_TAPS:
        raise CannotLaunch(f"the kernel takes at most {_MOST_TAPS} taps")
    return tuple(
        kernel(
            target,
            inputs,
            [(x.shape, x.dtype), (state.shape, x.dtype), *more_outputs],
            groups=(channel_blocks(target, x.shape[2]), runs, x.shape[0]),
            threads=THREADS,
            template={"WIDTH": pack_width(target), "STEPS": _STEPS, "TAPS": weight.shape[1], "SILU": silu},
            sizes={"D": x.shape[2]},
        )
    )


def _forward(target: Target, *operands: mx.array, silu: bool) -> Arrays:
    return _launch(_CONV, target, operands, ceil_div(operands[0].shape[1], _STEPS), silu)


def _backward(target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, silu: bool) -> Arrays:
    (batch, length, channels), weight = operands[0].shape, operands[2]
    taps = weight.shape[1]
    runs = ceil_div(length + taps - 1, _STEPS)
    parts = ((batch * runs, taps + 1, channels), mx.float32)
    dx, dstate, dfilter = _launch(_GRAD, target, (*operands, *cotangents), runs, silu, parts)
    dfilter = long_sum(dfilter, 0)
    return dx, dstate, dfilter[:taps].T.reshape(weight.shape), dfilter[taps]


CAUSAL_CONV1D = Op("causal_conv1d", _portable, _forward, _backward, batched=(0, 1), replay=True)
