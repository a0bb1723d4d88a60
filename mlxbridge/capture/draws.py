"""Tells whether a call draws from MLX's global random state, and from which line."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The functions of `mx.random` that draw, each with the position of its key.
SAMPLERS = {
    "bernoulli": 2,
    "categorical": 4,
    "gumbel": 2,
    "laplace": 4,
    "multivariate_normal": 4,
    "normal": 4,
    "permutation": 2,
    "randint": 4,
    "truncated_normal": 4,
    "uniform": 4,
}


def uses_global_state(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    position = SAMPLERS[name]
    return (args[position] if len(args) > position else kwargs.get("key")) is None


def caller() -> str:
    """The file and line that called into capture."""
    ours = Path(__file__).parent
    frames = traceback.walk_stack(sys._getframe())
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next(f"{file}:{line}" for file, line in places if Path(file).parent != ours)
