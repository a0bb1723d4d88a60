"""From MLX's primitives to a small set of tensor ops, which every format writes.

The ops have the names and parameters of MIL's. Importing a family of rules enters it in the table.
"""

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
    recurrent,
    reductions,
    sorting,
)
from mlxbridge.lowering.graph import Lowered, Origin, lower
from mlxbridge.lowering.support import IntegerBounds, assumed_bounds, refusals
from mlxbridge.lowering.table import Unsupported, Vocabulary

__all__ = [
    "IntegerBounds",
    "Lowered",
    "Origin",
    "Unsupported",
    "Vocabulary",
    "assumed_bounds",
    "lower",
    "refusals",
]
