"""A function with its oracle, and how the two are compared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_list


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
    """Float64 rounded to `dtype`, and complex128 to complex64; other dtypes stay as they are."""
    x = np.asarray(x)
    if x.dtype == np.float64:
        return mx.array(x.astype(np.float32)).astype(dtype)
    return mx.array(x.astype(np.complex64) if x.dtype == np.complex128 else x)


def wide(x: mx.array) -> np.ndarray:
    """An MLX array as float64 or complex128 NumPy; integers and booleans stay as they are."""
    if mx.issubdtype(x.dtype, mx.floating):
        return np.array(x.astype(mx.float32), np.float64)
    return np.array(x, np.complex128 if x.dtype == mx.complex64 else None)


def largest_error(outputs: Any, expected: Any) -> float:
    """As a share of each output's peak; NaN if any value is."""
    errors = []
    for result, wanted in zip(as_list(outputs), as_list(expected), strict=True):
        if result.shape != wanted.shape:
            raise ValueError(f"a result has shape {result.shape} instead of {wanted.shape}")
        errors.append(np.abs(wide(result) - wanted).max() / (np.abs(wanted).max() or 1))
    return float(np.max(errors))


def gradient_misses(
    function: Callable[..., Any],
    oracle: Callable[..., Any],
    inputs: Sequence[mx.array],
    positions: Sequence[int],
    directions: int = 1,
) -> Iterator[tuple[int, mx.array, float]]:
    """(position, its gradient, how far that is from a central difference of the oracle), per direction.

    Along a random direction an error in any element shows, at a cost of two oracle calls.
    """
    random, point = np.random.default_rng(0), list(map(wide, inputs))

    def noise(like: mx.array) -> np.ndarray:
        real = random.standard_normal(like.shape)
        return real + 1j * random.standard_normal(like.shape) if like.dtype == mx.complex64 else real

    def forward(*values: mx.array) -> list[mx.array]:
        given = dict(zip(positions, values, strict=True))
        return as_list(function(*(given.get(i, x) for i, x in enumerate(inputs))))

    primals = [inputs[i] for i in positions]
    cotangents = [narrow(noise(y)).astype(y.dtype) for y in forward(*primals)]

    def loss(i: int, value: np.ndarray) -> float:
        outputs = as_list(oracle(*point[:i], value, *point[i + 1 :]))
        return sum(np.vdot(wide(c), y).real for c, y in zip(cotangents, outputs, strict=True))

    for i, grad in zip(positions, mx.vjp(forward, primals, cotangents)[1], strict=True):
        step = 1e-6 * (np.abs(point[i]).max(initial=0) or 1)
        for _ in range(directions):
            direction = noise(inputs[i])
            rise = loss(i, point[i] + step * direction) - loss(i, point[i] - step * direction)
            yield i, grad, abs(np.vdot(wide(grad), direction).real - rise / (2 * step))
