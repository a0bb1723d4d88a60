"""What every public function does with its arguments before it starts."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.arrays import holds_arrays, stacked
from mlxbridge.internals.tracers import under_transform
from mlxbridge.msl.replay import replayed
from mlxbridge.op import Op, tracer

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = frozenset({int, float, bool, str, type(None), np.ndarray})


def entry_point(*differentiable: str, float32: bool = True) -> Callable[[F], F]:
    """See to it that no MLX array among a function's arguments silently loses its gradient.

    The function must be pure, since a call like an earlier one may be replayed.

    Args:
        differentiable: The parameters that gradients reach. A list that holds MLX arrays is stacked for
            them. Any other parameter gets `constant` values.
        float32: Conversion leaves the whole function in float32.
    """

    def decorate(function: F) -> F:
        names = list(signature(function).parameters)

        def taken(name: str, value: Any) -> Any:
            if type(value) in _PLAIN:
                return value
            if name in differentiable and not _is_named(value):
                return stacked(value, name)
            return constant(value, name)

        def checked(*args: Any, **kwargs: Any) -> Any:
            args = (*map(taken, names, args), *args[len(names) :])
            kwargs = {name: taken(name, value) for name, value in kwargs.items()}
            if not float32 or tracer.get() is None:
                return function(*args, **kwargs)
            arrays = [value for value in (*args, *kwargs.values()) if isinstance(value, mx.array)]
            return in_float32(function.__name__, lambda: function(*args, **kwargs), *arrays)

        repeatable = replayed(checked)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (repeatable if tracer.get() is None else checked)(*args, **kwargs)

        return cast(F, call)

    return decorate


def in_float32(name: str, compute: Callable[[], Any], *read: mx.array) -> Any:
    """`compute()`, which reads `read` and gives an array or a tuple. Conversion keeps it in float32."""
    if tracer.get() is None:
        return compute()
    result: Any = None

    def form(*_: mx.array) -> tuple[mx.array, ...]:
        nonlocal result
        result = compute()
        return result if isinstance(result, tuple) else (result,)

    arrays = Op(name, form, float32=True)(*read)
    return arrays if isinstance(result, tuple) else arrays[0]


def constant(value: Any, name: str) -> Any:
    """`value` with numbers or NumPy arrays in place of MLX arrays, none of which may be traced."""
    if isinstance(value, mx.array):
        if under_transform([value]):
            raise TypeError(
                f"{name} is read on the host, so it cannot be differentiated, mapped or traced: "
                "give it as a Python number or a NumPy array"
            )
        return on_host(value) if value.ndim else value.item()
    if holds_arrays(value):
        parts = [constant(part, name) for part in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    return value


def _is_named(value: Any) -> bool:
    """A window such as ("kaiser", 5.0), which SciPy builds."""
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], str)
