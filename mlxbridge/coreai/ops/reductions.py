"""Reductions, scans and norms."""

import math
from collections.abc import Sequence

from mlxbridge.coreai.ops.table import (
    OPS,
    Value,
    add,
    ai,
    divide,
    mul,
    number,
    signed,
    sub,
    summed,
    unsigned,
    writes,
)
from mlxbridge.lowering.expr import Var

_REDUCTIONS = {
    "reduce_max": ai.reduce_max,
    "reduce_mean": ai.reduce_mean,
    "reduce_min": ai.reduce_min,
    "reduce_prod": ai.reduce_product,
    "reduce_sum": ai.reduce_sum,
}
OPS.update(
    dict.fromkeys(_REDUCTIONS, lambda result, x, axes, keep_dims: _REDUCTIONS[result.op](x, signed(axes))),
    argsort=lambda result, x, axis, ascending: ai.argsort(x, axis, not ascending, True),
    softmax=lambda result, x, axis: ai.softmax(x, axis),
)


@writes("cumsum")
def _cumsum(result: Var, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    return summed(result, lambda terms: ai.scan(terms, unsigned(axis), reverse), [x], result.shape[axis])


@writes("layer_norm")
def _layer_norm(
    result: Var, x: Value, axes: Sequence[int], epsilon: float, gamma: Value = None, beta: Value = None
) -> Value:
    def mean(values: Value) -> Value:
        return ai.reduce_mean(values, signed(axes))

    # The second pass takes out the rounding of the first mean.
    x = sub(x, mean(x))
    x = sub(x, mean(x))
    floor = number(epsilon, result)
    if result.dtype == "fp16":
        # Its squares overflow from 256, so each row is scaled by its peak, and the epsilon with it.
        root = number(math.sqrt(epsilon), result)
        peak = ai.reduce_max(ai.abs_(x), signed(axes))
        scale = ai.broadcasting_maximum(mul(peak, number(0.25, result)), root)
        x, root = divide(x, scale), divide(root, scale)
        floor = mul(root, root)
    y = mul(x, ai.rsqrt(add(mean(mul(x, x)), floor)))
    if gamma is None:
        return y
    others = [other for other in range(result.rank) if other not in axes]
    if others:
        gamma, beta = ai.expand_dims(gamma, others), ai.expand_dims(beta, others)
    return add(mul(y, gamma), beta)
