"""What a row of `mlxbridge.selftest.rows` is timed beside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlxbridge.selftest.rows.row import Form

ARRAY_LIBRARIES = ("SciPy", "CuPy", "PyTorch", "MLX")


@dataclass(frozen=True)
class Peers:
    """
    Attributes:
        forms: Each under the name of its library. A suffix after a comma allows several.
        inexact: Peers that do the same job by other maths, so that their results differ.
        targets: Speed-ups over named peers, on large inputs on a GPU. Any other aim is twice the best peer.
    """

    forms: Mapping[str, Form] = field(default_factory=dict)
    inexact: Sequence[str] = ()
    targets: Mapping[str, int] = field(default_factory=dict)
