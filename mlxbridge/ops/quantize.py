"""Rounding to a symmetric integer grid, with a straight-through gradient."""

from __future__ import annotations

from functools import partial
from math import prod
from operator import index
from typing import Literal

import mlx.core as mx
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands

_KERNEL = Kernel("ops/fake_quantize", inputs=("x", "scale", "cotangent"), outputs=("out", "shares"))
_SMALLEST_SCALE = 1e-12


@entry_point("x", "scale", float32=False)
def fake_quantize(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bits: int = 8,
    axis: int | None = None,
    ste: Literal["identity", "clipped"] = "identity",
) -> mx.array:
    """Round to a symmetric grid: s·clamp(round(x/s), ±q), with q = 2^(bits−1) − 1 and ties away from zero.

    Args:
        x: Of any shape.
        scale: s: one positive value, or one for each channel. Without it, s = max(max|x|/q, 1e-12).
            A scale given as an MLX array can be learned.
        bits: 2 to 24.
        axis: The channel axis. Without it the whole array shares one scale.
        ste: The gradient passes all finite x ("identity"), or only where |x| ≤ q·s ("clipped").

    Returns:
        An array in the shape and dtype of `x`.

    >>> ops.fake_quantize([0.3, -0.75, 9.0], scale=0.5, bits=4).tolist()
    [0.5, -1.0, 3.5]
    """
    x = as_float(x, "x")
    if not 2 <= index(bits) <= 24:
        raise ValueError(f"bits must be from 2 to 24, got {bits}")
    if ste not in ("identity", "clipped"):
        raise ValueError(f"ste must be 'identity' or 'clipped', got {ste!r}")
    if axis is None:
        channels = x.reshape(prod(x.shape[:-1]), 1, prod(x.shape[-1:]))
    else:
        axis = normalize_axis_index(axis, x.ndim)
        channels = x.reshape(prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
    steps = None if scale is None else _checked_scale(scale, channels.shape[1])
    if x.size == 0:
        return x
    # An automatic scale covers every value, and rounding in q·s must not clip the largest.
    clipped = ste == "clipped" and steps is not None
    op = _LEARNT if isinstance(scale, mx.array) else _FIXED
    return op(channels, steps, bits=index(bits), clipped=clipped)[0].reshape(x.shape)


def _checked_scale(scale: ArrayLike, channels: int) -> mx.array:
    steps = _one_scale(scale) if isinstance(scale, int | float) else _as_scales(scale)
    if steps.size not in (1, channels):
        raise ValueError(f"scale has {steps.size} values, but `axis` gives {channels} channel(s)")
    return steps


def _as_scales(scale: ArrayLike) -> mx.array:
    steps = as_float(scale, "scale").astype(mx.float32)
    if not isinstance(scale, mx.array) and not np.all((np.asarray(scale) > 0) & np.isfinite(scale)):
        raise ValueError("scale must be positive and finite")
    return steps.reshape(-1, 1)


@cached
def _one_scale(scale: float) -> mx.array:
    # Part of a larger array, for the reason that `integers` gives.
    mx.eval(steps := _as_scales([scale] * 4)[:1])
    return steps


def _top_level(bits: int) -> float:
    return 2.0 ** (bits - 1) - 1


def _covering_scale(x: mx.array, bits: int) -> mx.array:
    peak = mx.maximum(x.max((0, 2)), -x.min((0, 2))).astype(mx.float32)
    return mx.stop_gradient(mx.maximum(peak / _top_level(bits), _SMALLEST_SCALE))[:, None]


def _portable(x: mx.array, scale: mx.array | None, *, bits: int, clipped: bool) -> Arrays:
    scale = _covering_scale(x, bits) if scale is None else scale
    wide = x.astype(mx.float32)
    limit = _top_level(bits)
    ratio = mx.minimum(mx.abs(wide) / scale, limit)
    whole = mx.floor(ratio)
    # floor(ratio + 0.5) would round 0.49999997 up.
    level = mx.stop_gradient(mx.sign(wide) * (whole + (ratio - whole >= 0.5)))
    passes = mx.abs(wide) <= limit * scale if clipped else mx.isfinite(wide)
    passed = mx.where(passes, wide, 0)
    # Its value is zero, and its gradient is what rounding would have if it were the identity.
    slope = passed - mx.stop_gradient(passed) - (scale - mx.stop_gradient(scale)) * _ratio(passed, scale)
    return ((scale * level + slope).astype(x.dtype),)


def _ratio(x: mx.array, scale: mx.array) -> mx.array:
    largest = mx.finfo(mx.float32).max
    return mx.stop_gradient(mx.clip(x / scale, -largest, largest))


def _run(
    target: Target, x: mx.array, scale: mx.array | None, cotangent: mx.array | None, bits: int, **flags: bool
) -> list[mx.array]:
    scale = _covering_scale(x, bits) if scale is None else scale
    flags |= {"PER_CHANNEL": scale.size > 1, "GRADIENT": cotangent is not None}
    return _KERNEL(
        target,
        [x, scale, x if cotangent is None else cotangent],
        [(x.shape, x.dtype), (x.shape if flags["LEARNT"] else (4,), mx.float32)],
        groups=groups_for(x.size),
        threads=THREADS,
        template={"T": x.dtype, "TILE": TILE, "BITS": bits, **flags},
    )


def _launch(target: Target, x: mx.array, scale: mx.array | None, *, bits: int, clipped: bool) -> Arrays:
    return (_run(target, x, scale, None, bits, CLIPPED=False, LEARNT=False)[0],)


def _backward(
    learnt: bool, target: Target, operands: Arrays, cotangents: Arrays, _: Arrays, *, bits: int, clipped: bool
) -> Operands:
    x, scale = operands
    dx, shares = _run(target, x, scale, cotangents[0], bits, CLIPPED=clipped, LEARNT=learnt)
    return dx, long_sum(long_sum(shares).reshape(-1, scale.size), 0)[:, None] if learnt else None


_FIXED, _LEARNT = (
    Op("fake_quantize", _portable, _launch, partial(_backward, learnt), float32=True, replay=True)
    for learnt in (False, True)
)
