"""The table from the lowering's tensor ops to Core AI's.

A rule gets the variable that it is to compute, and then its operands and its parameters by name. Many do more
than name an op, because the runtime crashes on some values or the compiler changes some results.
"""

from mlxbridge.coreai.ops import elementwise, indexing, products, reductions  # noqa: F401
from mlxbridge.coreai.ops.table import OPS, Value, ai, type_of

__all__ = ["OPS", "Value", "ai", "type_of"]
