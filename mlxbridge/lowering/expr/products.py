"""Matrix products."""

import math

import numpy as np

from mlxbridge.lowering.expr.var import MAX_RANK, Var, constant
from mlxbridge.lowering.expr.views import aligned, broadcast, move_axis, reshape


def linear(x: Var, weight: Var, bias: Var | None = None) -> Var:
    """x[..., K] times weight[N, K], as a layer with constant weights where it can be."""
    width, shape = weight.shape[0], (*x.shape[:-1], weight.shape[0])
    if not weight.is_constant:
        y = reshape(matmul(reshape(x, (-1, x.shape[-1])), move_axis(weight, 0, 1)), shape)
        return y if bias is None else y + bias
    bias = bias or constant(np.zeros(width), x.dtype)
    x = x if 2 <= x.rank <= 3 else reshape(x, (-1, x.shape[-1]))
    return reshape(
        Var("linear", (*x.shape[:-1], width), x.dtype, {"x": x, "weight": weight, "bias": bias}), shape
    )


def matmul(a: Var, b: Var) -> Var:
    """Operands have two axes or more, and their leading axes broadcast."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    a, b = aligned(a, len(shape)), aligned(b, len(shape))
    # Matrices that meet the same right operand are more rows of one, as the heads of grouped attention are.
    kept = len(batch)
    while kept and b.shape[kept - 1] == 1:
        kept -= 1
    a, b = reshape(a, (*a.shape[:kept], -1, a.shape[-1])), reshape(b, (*b.shape[:kept], *b.shape[-2:]))
    batch = batch[:kept]
    if kept + 2 > MAX_RANK:
        a, b = (reshape(broadcast(x, (*batch, *x.shape[-2:])), (-1, *x.shape[-2:])) for x in (a, b))
        batch = (math.prod(batch),)
    (x, transpose_x), (y, transpose_y) = _as_stored(a), _as_stored(b)
    params = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    return reshape(
        Var("matmul", (*batch, a.shape[-2], b.shape[-1]), a.dtype, {"x": x, "y": y}, params), shape
    )


def _as_stored(x: Var) -> tuple[Var, bool]:
    """`matmul` can swap the last two axes itself."""
    swapped = move_axis(x, -1, -2) if x.op == "transpose" else x
    return (x, False) if swapped is x or swapped.op == "transpose" else (swapped, True)
