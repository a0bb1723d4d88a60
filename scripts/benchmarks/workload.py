"""How one public function is called in the benchmark, by mlxbridge and by its peers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

# "clips" is a size that nothing was tuned to.
SIZES = ("small", "large", "clips")

# form(library, *arrays) returns an array, or a tuple whose first array is checked and differentiated.
Form = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """
    Attributes:
        name: The function, then after a comma what it is given.
        inputs: The arrays for a size. Each of them gets a gradient.
        call: The form for mlxbridge, and for the float64 oracle unless that has its own.
        peers: Each form under the name of its library. A suffix after a comma allows several.
        batched: Positions of the inputs whose rows are the result's rows.
        slope: What the gradient is that of, where it is not the oracle's.
        inexact: Peers that do the same job by other maths, so that their results differ.
        targets: Speed-ups over named peers, on large inputs on a GPU. Any other aim is twice the best peer.
    """

    name: str
    inputs: Callable[[str], Sequence[np.ndarray]]
    call: Form
    peers: Mapping[str, Form]
    batched: Sequence[int] = (0,)
    oracle: Form | None = None
    slope: Form | None = None
    inexact: Sequence[str] = ()
    targets: Mapping[str, int] = field(default_factory=dict)

    @property
    def function(self) -> str:
        return self.name.partition(",")[0]


@lru_cache(maxsize=8)
def noise(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
