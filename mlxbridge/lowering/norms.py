"""Normalisation, in forms that survive float16."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.functions import rsqrt
from mlxbridge.lowering.table import lowers
from mlxbridge.precision.ranges import SMALLEST_NORMAL

# A row is scaled so that its peak is this. Ordinary values beside a huge one then stay normal numbers.
_PEAK = 4
# Below this, float16 holds an epsilon to worse than 3%.
_SMALLEST_EPSILON = 2.0**-20
# Beside a row with this peak an ordinary epsilon is nothing, and its squares still fit.
_LAYER_NORM_PEAK = 128


@lowers("RMSNorm")
def rms_norm(node: Node, x: Var, weight: Var | None = None, *, eps: float) -> Var:
    y = _unit_rms(x, eps)
    return y if weight is None else y * weight


@lowers("Normalize")
def normalize(node: Node, x: Var, axes: Sequence[int], eps: float, factor: float) -> Var:
    return _unit_rms(x, eps, axes) * factor


def _unit_rms(x: Var, eps: float, axes: Sequence[int] = (-1,)) -> Var:
    """Float16 squares overflow from 256 and vanish below 1e-4, so each row is first scaled by its peak."""
    if x.dtype == "fp32":
        return x * rsqrt(expr.reduce("mean", x * x, axes) + eps)
    least = max(math.sqrt(eps) / _PEAK, SMALLEST_NORMAL)
    scale = expr.maximum(expr.reduce("max", abs(x), axes) / _PEAK, least)
    y = x / scale
    # This is sqrt(eps) / scale. Where that underflows, a row of zeros must still give zeros.
    root = least / scale * (max(math.sqrt(eps) / least, math.sqrt(SMALLEST_NORMAL)) if eps else 0)
    return y * rsqrt(expr.reduce("mean", y * y, axes) + root * root)


@lowers("LayerNorm")
def layer_norm(node: Node, x: Var, weight: Var, bias: Var, eps: float) -> Var:
    if x.dtype == "fp16" and eps < _SMALLEST_EPSILON:
        x, eps = _enlarged(x, eps)
    source, axes, restore = expr.stored_axes(x, [x.rank - 1])
    if source.rank > expr.MAX_RANK:
        source, axes, restore = expr.reshape(x, (-1, x.shape[-1])), [1], partial(expr.reshape, shape=x.shape)
    y = Var("layer_norm", source.shape, x.dtype, {"x": source}, {"axes": tuple(axes), "epsilon": eps})
    if weight.is_all(1) and bias.is_all(0):
        return restore(y)
    if len(axes) > 1 or not (weight.is_constant and bias.is_constant):
        return restore(y) * weight + bias
    return restore(replace(y, inputs={"x": source, "gamma": weight, "beta": bias}))


def _enlarged(x: Var, eps: float) -> tuple[Var, float]:
    """Rows with the same layer norm under an epsilon that float16 holds.

    Rows and epsilon grow alike, by a power of two. A row that this would take past a ceiling stops there,
    where neither epsilon matters.
    """
    doublings = min(math.ceil(math.log(SMALLEST_NORMAL / eps, 4)), 14) if eps else 14
    scale = expr.maximum(expr.reduce("max", abs(x), [-1]) / _LAYER_NORM_PEAK, 2.0**-doublings)
    return x / scale, max(eps * 4**doublings, SMALLEST_NORMAL)
