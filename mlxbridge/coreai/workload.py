"""Counts the work in a lowered function."""

import math

from mlxbridge.formats import Workload
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var


def multiplications(x: Var) -> int:
    if x.op == "matmul":
        return x.size * x.x.shape[-2 if x.params["transpose_x"] else -1]
    weight = x.inputs.get("weight")
    if not isinstance(weight, Var):
        return 0
    swept = x.x if x.op == "conv_transpose" else x
    return swept.size * math.prod(weight.shape[1:])


def workload(lowered: Lowered) -> Workload:
    ops = expr.reached(lowered.outputs)
    crossings: dict[Var, int] = {}
    for x in ops:
        is_crossing = x.op == "cast" and x.is_float and x.x.is_float
        crossings[x] = max((crossings[operand] for operand in x.operands()), default=0) + is_crossing
    return Workload(
        multiplications=sum(map(multiplications, ops)),
        in_float16=sum(multiplications(x) for x in ops if x.dtype == "fp16"),
        crossings=max(crossings.values()),
    )
