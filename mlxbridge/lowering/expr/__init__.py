"""Builds expressions of tensor ops, much as NumPy builds arrays.

Expressions may have any rank. Reshapes, transposes and broadcasts stay pending and move past the ops that
follow, so most cancel, and an op is only ever given operands of the ranks that Core ML accepts.
"""

from mlxbridge.lowering.expr.axes import (
    along,
    argsort,
    concat,
    cumsum,
    gather,
    gather_along_axis,
    pad,
    reduce,
    reverse,
    scatter,
    softmax,
    take_range,
    windows,
)
from mlxbridge.lowering.expr.elementwise import apply, cast, maximum, minimum, select
from mlxbridge.lowering.expr.products import linear, matmul
from mlxbridge.lowering.expr.var import INT32, MAX_RANK, Bounds, Shape, Var, constant, full, iota, reached
from mlxbridge.lowering.expr.views import (
    aligned,
    bounded,
    broadcast,
    inverse,
    move_axis,
    reshape,
    resized,
    stored_axes,
    transpose,
)

__all__ = [
    "INT32",
    "MAX_RANK",
    "Bounds",
    "Shape",
    "Var",
    "aligned",
    "along",
    "apply",
    "argsort",
    "bounded",
    "broadcast",
    "cast",
    "concat",
    "constant",
    "cumsum",
    "full",
    "gather",
    "gather_along_axis",
    "inverse",
    "iota",
    "linear",
    "matmul",
    "maximum",
    "minimum",
    "move_axis",
    "pad",
    "reached",
    "reduce",
    "reshape",
    "resized",
    "reverse",
    "scatter",
    "select",
    "softmax",
    "stored_axes",
    "take_range",
    "transpose",
    "windows",
]
