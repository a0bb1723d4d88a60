"""Counts the work in a lowered function."""

import math
from collections.abc import Iterable

from mlxbridge.formats import Workload
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var


def elements(shape: Iterable[int | None], varying: int = 1) -> int:
    """Each size that varies counts as `varying`."""
    return math.prod(varying if size is None else size for size in shape)


def longest(lowered: Lowered) -> int:
    """The most that any size of an input varies up to."""
    return max(
        (most for axes in lowered.ranges.values() for least, _, most in axes if least < most), default=1
    )


def multiplications(x: Var, varying: int = 1) -> int:
    if x.op == "matmul":
        return elements([*x.shape, x.x.shape[-2 if x.params["transpose_x"] else -1]], varying)
    weight = x.inputs.get("weight")
    if not isinstance(weight, Var):
        return 0
    swept = x.x if x.op == "conv_transpose" else x
    return elements([*swept.shape, *weight.shape[1:]], varying)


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
