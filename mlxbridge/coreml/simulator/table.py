"""The table of simulated ops. Each is a NumPy function whose parameters have MIL's names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Array = np.ndarray
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class SimulatedOp:
    run: Callable[..., Any]
    exact: bool = False  # only moves or picks values, so that its result needs no rounding
    narrow: tuple[str, ...] = ()  # parameters that may arrive as float16, to be widened a part at a time


OPS: dict[str, SimulatedOp] = {}


def op(name: str = "", *, exact: bool = False, narrow: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Register a function under `name`, or its own. A parameter `opset` receives the program's version."""

    def register(run: F) -> F:
        OPS[name or run.__name__] = SimulatedOp(run, exact, narrow)
        return run

    return register


def trailing(*slices: Any) -> Any:
    """An index into the last axes."""
    return (..., *slices)


def on_axis(axis: int, index: Any) -> Any:
    """An index into one axis, counted from the front."""
    return (*[slice(None)] * axis, index)


def along(values: Any, axis: int, rank: int) -> Array:
    """A scalar or vector shaped to broadcast along `axis`."""
    shape = [1] * rank
    shape[axis] = -1
    return np.reshape(values, shape)
