"""How one public function is called, at any size and in any library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxbridge.common.device import on_gpu
from mlxbridge.selftest.case import Case, doubled

# "check" is awkward, and just large enough to launch every kernel. Nothing was tuned to "clips".
Size = Literal["check", "small", "large", "clips"]

# form(library, *arrays) returns an array or a tuple. The benchmark times the gradient of the first.
Form = Callable[..., Any]


class Library:
    """What a form gets first. An attribute named in `modules` is imported on first use."""

    def __init__(self, **modules: str) -> None:
        self.modules = modules

    def __getattr__(self, name: str) -> Any:
        if name not in self.modules:
            raise AttributeError(name)
        setattr(self, name, import_module(self.modules[name]))
        return getattr(self, name)

    def fixed(self, values: np.ndarray) -> Any:
        """Constant coefficients, as this library takes them best."""
        return values


_PACKAGES = ("features", "ops", "signal", "ssm")
OURS = Library(**{name: f"mlxbridge.{name}" for name in _PACKAGES})
ORACLES = Library(**{name: f"mlxbridge.reference.{name}" for name in _PACKAGES})


@dataclass(frozen=True)
class Row:
    """
    Attributes:
        name: The function with its package, then after a comma what it is given.
        inputs: The float32 or complex64 arrays for a size.
        call: The form for mlxbridge, and for the float64 oracle unless that has its own.
        batched: Positions of the inputs whose first axis is the result's.
        grad, slope, tolerance: As in `Case`.
    """

    name: str
    inputs: Callable[[Size], Sequence[np.ndarray]]
    call: Form
    oracle: Form | None = None
    batched: Sequence[int] = (0,)
    grad: Sequence[int] | None = None
    slope: Form | None = None
    tolerance: float = 1e-5

    @property
    def function(self) -> str:
        return self.name.partition(",")[0]

    def case(self, dtype: mx.Dtype = mx.float32) -> Case:
        return Case(
            self.name,
            partial(self.call, OURS),
            partial(self.oracle or self.call, ORACLES),
            [doubled(x) for x in self.inputs("check")],
            dtype=dtype,
            grad=self.grad,
            tolerance=self.tolerance,
            slope=partial(self.slope, ORACLES) if self.slope else None,
        )


@lru_cache(maxsize=8)
def noise(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def noises(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [noise(shape, seed) for seed, shape in enumerate(shapes)]


def signals_shape(size: Size) -> tuple[int, int]:
    """Rows and samples."""
    return {
        "check": (2, 4100),
        "small": (8, 4000),
        "large": (64, 1 << 20) if on_gpu() else (16, 1 << 17),
        "clips": (1000 if on_gpu() else 40, 44100),
    }[size]


def signals(size: Size) -> list[np.ndarray]:
    return [noise(signals_shape(size))]
