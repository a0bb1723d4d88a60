"""A function with its oracle, and how the two are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Case:
    """`function` takes `inputs` as MLX arrays, and `oracle` the same values as float64 NumPy ones."""

    name: str
    function: Callable[..., Any]
    oracle: Callable[..., Any]
    inputs: Sequence[np.ndarray]
    differentiable: bool = True


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def narrow(x: np.ndarray, dtype: mx.Dtype = mx.float32) -> mx.array:
    return (
        mx.array(x.astype(np.complex64))
        if np.iscomplexobj(x)
        else mx.array(x.astype(np.float32)).astype(dtype)
    )


def wide(x: mx.array) -> np.ndarray:
    return (
        np.array(x, np.complex128) if x.dtype == mx.complex64 else np.array(x.astype(mx.float32), np.float64)
    )


def as_list(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def largest_error(outputs: Any, expected: Any) -> float:
    """As a share of each output's peak; NaN if any value is."""
    errors = []
    for result, wanted in zip(as_list(outputs), as_list(expected), strict=True):
        if result.shape != wanted.shape:
            raise ValueError(f"a result has shape {result.shape} instead of {wanted.shape}")
        errors.append(np.abs(wide(result) - wanted).max() / (np.abs(wanted).max() or 1))
    return float(np.max(errors))
