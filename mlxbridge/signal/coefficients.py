"""Filter coefficients: fixed ones stay float64 on the host, and MLX arrays stay differentiable."""

from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.internals.tracers import has_values, under_transform
from mlxbridge.signal.rows import widened

Values: TypeAlias = Any  # a NumPy or an MLX array


def unrounded(values: ArrayLike, name: str) -> Values:
    """A float32 or complex64 MLX array, or else float64 or complex128 NumPy."""
    if isinstance(values, mx.array) and (values.dtype != mx.float64 or under_transform([values])):
        return widened(as_float(values, name, allow_complex=True))
    host = np.asarray(values)
    if host.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {host.dtype}")
    return host.astype(np.complex128 if host.dtype.kind == "c" else np.float64, copy=False)


def vector(values: ArrayLike, name: str) -> Values:
    """`unrounded` taps, of which a scalar is one."""
    taps = unrounded(values, name)
    if taps.ndim > 1 or taps.size == 0:
        raise ValueError(f"Parameter {name} is not a non-empty 1d array, since its shape is {taps.shape}")
    return taps.reshape(-1)


def library(*arrays: Values) -> Any:
    """The module whose functions take all of these arrays."""
    return mx if any(isinstance(array, mx.array) for array in arrays) else np


def padded(values: Values, before: int, after: int) -> Values:
    """`values` with zeros at the ends of the last axis."""
    if not (before or after):
        return values
    xp = library(values)
    batch = values.shape[:-1]
    first, last = (xp.zeros((*batch, count), values.dtype) for count in (before, after))
    return xp.concatenate([first, values, last], axis=-1)


def holds_complex(values: Values) -> bool:
    return values.dtype == mx.complex64 if isinstance(values, mx.array) else values.dtype.kind == "c"


def known(values: Values) -> np.ndarray | None:
    """The numbers in an array, unless `mx.compile`, `mx.vmap` or conversion is tracing it."""
    if not isinstance(values, mx.array):
        return values
    return unrounded(np.array(values), "coefficients") if has_values(values) else None


class Frozen(NamedTuple):
    """A NumPy array as a cache key."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(values: np.ndarray) -> "Frozen":
        return Frozen(values.tobytes(), values.shape, values.dtype)

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def thaw(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)
