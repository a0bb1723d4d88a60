"""Families of ops that passes treat alike."""

from typing import Any

import mlx.core as mx

UNARY = frozenset(
    """Abs ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTanh AsType Ceil Conjugate Cos Cosh Erf ErfInv Exp Expm1
    Floor Imag Log Log1p LogicalNot Negative Real Round Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh""".split()  # noqa: SIM905
)
# Their operands broadcast as NumPy's do.
BROADCASTING = frozenset(
    """Add ArcTan2 BitwiseBinary DivMod Divide Equal FloorDivide Greater GreaterEqual Less LessEqual LogAddExp
    LogicalAnd LogicalOr Maximum Minimum Multiply NotEqual Power Remainder Select Subtract""".split()  # noqa: SIM905
)
# All become "Reshape": with fixed shapes, the result's shape says everything.
RESHAPES = frozenset({"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"})
# They move or pick values, and do no arithmetic.
MOVEMENT = frozenset(
    """AsStrided Broadcast Concatenate DynamicSlice DynamicSliceUpdate Gather GatherAxis Pad Reshape Slice
    Split Transpose""".split()  # noqa: SIM905
)
# Sums of products: the work that accelerators are built for.
PRODUCTS = frozenset(
    {"BlockMaskedMM", "Convolution", "GatherMM", "GatherQMM", "Linear", "Matmul", "QuantizedMatmul"}
)


# Functions that use a primitive which MLX does not export. Each is captured whole, and runs in MLX.
HOST_FUNCTIONS: dict[str, Any] = {
    **dict.fromkeys(("det", "lu", "lu_factor", "slogdet", "solve"), mx.linalg),
    **dict.fromkeys(("from_fp8", "gather_qqmm", "qqmm", "quantize", "segmented_mm", "to_fp8"), mx),
}
COMPARISONS = frozenset({"Greater", "GreaterEqual", "Less", "LessEqual"})
# Whole layers of mlx.nn, each over all its steps.
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
NORMS = frozenset({"LayerNorm", "Normalize", "RMSNorm"})
RANKINGS = frozenset({"ArgPartition", "ArgReduce", "ArgSort"})
