"""The lowering table: a rule for each primitive that Core ML runs, and a reason for each that it does not."""

from collections.abc import Callable
from typing import Any, TypeVar

# Called with a node and its operands, already in the dtype of the node's arithmetic, and the node's
# attributes as keywords. It returns a result for each output, or raises Unsupported.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
# For nodes with a complex operand or result.
COMPLEX_RULES: dict[str, Rule] = {}


class Unsupported(Exception):
    """Core ML cannot run this node. The message says why."""


def lowers(*primitives: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    def register(rule: R) -> R:
        table.update(dict.fromkeys(primitives, rule))
        return rule

    return register


IN_MLX: dict[str, str] = {
    **dict.fromkeys(
        ("Cholesky", "Eig", "Eigh", "Inverse", "LUF", "QRF", "SVD"), "Core ML has no matrix decompositions"
    ),
    "CustomKernel": "Core ML cannot run a custom kernel",
    "Host": "Core ML has no op for this function",
    "Quantize": "Core ML cannot pack values into MLX's quantised formats",
    "RandomBits": "Core ML's random numbers would not be MLX's",
}
