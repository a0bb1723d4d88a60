"""Tells whether a call draws from MLX's global random state, and from which line."""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_MACHINERY = {Path(__file__).parents[1] / name for name in ("capture", "internals")}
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
    return innermost_place(traceback.extract_stack())


def innermost_place(stack: Sequence[traceback.FrameSummary]) -> str:
    """The last file and line outside capture's own machinery, or else nothing."""
    frames = [frame for frame in stack if Path(frame.filename).parent not in _MACHINERY]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
