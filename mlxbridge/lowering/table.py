"""The lowering table: a rule for each primitive that converts, and a reason for each that does not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlxbridge.lowering.expr import Var

# Called with a node and its operands, already in the dtype of the node's arithmetic, and the node's
# attributes as keywords. It returns a result for each output, or raises Unsupported.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
# For nodes with a complex operand or result.
COMPLEX_RULES: dict[str, Rule] = {}


class Unsupported(Exception):
    """A format cannot run this node. The message says why, with FORMAT in place of the format's name."""


@dataclass(frozen=True)
class Vocabulary:
    """A format's name, and the tensor ops that it lacks, each with the reason.

    `objection` gives the reason, if there is one, for which it cannot run one use of an op that it has.
    """

    title: str
    missing: Mapping[str, str] = field(default_factory=dict)
    objection: Callable[[Var], str | None] | None = None

    def explain(self, refusal: Unsupported) -> str:
        return str(refusal).replace("FORMAT", self.title)


def lowers(*primitives: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    def register(rule: R) -> R:
        table.update(dict.fromkeys(primitives, rule))
        return rule

    return register


IN_MLX: dict[str, str] = {
    **dict.fromkeys(
        ("Cholesky", "Eig", "Eigh", "Inverse", "LUF", "QRF", "SVD"), "FORMAT has no matrix decompositions"
    ),
    "CustomKernel": "FORMAT cannot run a custom kernel",
    "Host": "FORMAT has no op for this function",
    "Quantize": "FORMAT cannot pack values into MLX's quantised formats",
    "RandomBits": "FORMAT's random numbers would not be MLX's",
}
