"""From MLX's primitives to MIL. Importing a family of rules enters it in the table."""

from mlxbridge.lowering import (  # noqa: F401
    arithmetic,
    complex_math,
    convolution,
    fourier,
    indexing,
    integers,
    layout,
    norms,
    products,
    reductions,
    sorting,
)
from mlxbridge.lowering.graph import Lowered, lower
from mlxbridge.lowering.support import refusals

__all__ = ["Lowered", "lower", "refusals"]
