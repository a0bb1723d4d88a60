"""How array arguments are taken, divided up, evaluated and read from the host."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

ArrayLike: TypeAlias = mx.array | np.ndarray | Sequence[Any] | complex

HALVES = (mx.float16, mx.bfloat16)
FLOATS = (mx.float32, *HALVES)


def as_float(x: ArrayLike, name: str, *, allow_complex: bool = False) -> mx.array:
    """Return `x` as float32, float16 or bfloat16 (or complex64); other numbers become float32."""
    x = stacked(x, name)
    if not isinstance(x, mx.array):
        host = np.asarray(x)
        if host.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, not {host.dtype}")
        narrow = np.complex64 if host.dtype.kind == "c" else np.float32
        # In C order, because MLX takes no negative strides.
        dense: Any = np.asarray(host, np.float16 if host.dtype == np.float16 else narrow, order="C")
        x = mx.array(dense)
    dtype = x.dtype
    if dtype in FLOATS:
        return x
    if dtype == mx.complex64:
        if not allow_complex:
            raise TypeError(f"{name} must be real, not complex")
        return x
    # Only the CPU can read float64.
    return x.astype(mx.float32, stream=mx.cpu if dtype == mx.float64 else None)


def holds_arrays(value: Any) -> bool:
    """Whether a list or another sequence has an MLX array in it, at any depth."""
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return False
    if set(map(type, value)) <= {float, int}:
        return False
    return any(isinstance(part, mx.array) or holds_arrays(part) for part in value)


def stacked(value: Any, name: str) -> Any:
    """A sequence that holds MLX arrays as one of them, since NumPy would drop their gradients."""
    if isinstance(value, mx.array) or not holds_arrays(value):
        return value
    parts = [as_float(part, name, allow_complex=True) for part in value]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"{name} is ragged: its parts have shapes {[part.shape for part in parts]}")
    return mx.stack(parts)


def as_list(results: Any) -> list[Any]:
    """A function's one result, or its several."""
    return list(results) if isinstance(results, list | tuple) else [results]


def alias(array: mx.array) -> mx.array:
    """Another handle on the same array, which `array += 1` leaves as it was."""
    return array.astype(array.dtype)


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def dtype_named(name: str) -> mx.Dtype:
    dtype = getattr(mx, "bool_" if name == "bool" else name, None)
    if not isinstance(dtype, mx.Dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def evaluate(tree: Any) -> None:
    """`mx.eval` for any dtype. MLX waits on its first array's stream, and a GPU's refuses float64."""
    mx.eval(mx.zeros(1, stream=mx.cpu), tree)


def host_view(x: mx.array) -> np.ndarray:
    """`x` without a copy. NumPy has no bfloat16, so that comes as its bits."""
    return np.asarray(x.view(mx.uint16, stream=mx.cpu) if x.dtype == mx.bfloat16 else x)
