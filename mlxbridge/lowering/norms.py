"""Normalisation, in forms that survive float16."""

import math
from dataclasses import replace
from functools import partial

from mlxbridge.graph import Node
from mlxbridge.graph.float16 import SMALLEST_NORMAL
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.functions import rsqrt
from mlxbridge.lowering.table import lowers

# A row is scaled so that its peak is this. Ordinary values beside a huge one then stay normal numbers.
_PEAK = 4
# Below this, float16 holds an epsilon to worse than 3%.
_SMALLEST_EPSILON = 2.0**-20


@lowers("RMSNorm")
def rms_norm(node: Node, x: Var, weight: Var | None = None, *, eps: float) -> Var:
    y = _unit_rms(x, eps)
    return y if weight is None else y * weight


def _unit_rms(x: Var, eps: float) -> Var:
    """Float16 squares overflow from 256 and vanish below 1e-4, so each row is first scaled by its peak."""
    if x.dtype == "fp32":
        return x * rsqrt(expr.reduce("mean", x * x, [-1]) + eps)
    least = max(math.sqrt(eps) / _PEAK, SMALLEST_NORMAL)
    scale = expr.maximum(expr.reduce("max", abs(x), [-1]) / _PEAK, least)
    y = x / scale
    # This is sqrt(eps) / scale. Where that underflows, a row of zeros must still give zeros.
    root = least / scale * (max(math.sqrt(eps) / least, math.sqrt(SMALLEST_NORMAL)) if eps else 0)
    return y * rsqrt(expr.reduce("mean", y * y, [-1]) + root * root)


@lowers("LayerNorm")
def layer_norm(node: Node, x: Var, weight: Var, bias: Var, eps: float) -> Var:
    if x.dtype == "fp16" and eps < _SMALLEST_EPSILON:
        return _unit_rms(x - expr.reduce("mean", x, [-1]), eps) * weight + bias
    source, axes, restore = expr.stored_axes(x, [x.rank - 1])
    if source.rank > expr.MAX_RANK:
        source, axes, restore = expr.reshape(x, (-1, x.shape[-1])), [1], partial(expr.reshape, shape=x.shape)
    y = Var("layer_norm", source.shape, x.dtype, {"x": source}, {"axes": tuple(axes), "epsilon": eps})
    if weight.is_all(1) and bias.is_all(0):
        return restore(y)
    if len(axes) > 1 or not (weight.is_constant and bias.is_constant):
        return restore(y) * weight + bias
    return restore(replace(y, inputs={"x": source, "gamma": weight, "beta": bias}))
