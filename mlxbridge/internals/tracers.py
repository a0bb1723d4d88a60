"""Tells whether a transform is tracing an array, which MLX shows only through its errors."""

from collections.abc import Sequence

import mlx.core as mx


def has_values(*arrays: mx.array) -> bool:
    """Evaluate the arrays, unless `mx.compile`, `mx.vmap` or conversion is tracing them."""
    try:
        mx.eval(*arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def under_transform(arrays: Sequence[mx.array]) -> bool:
    """Whether mx.grad, mx.vmap or mx.compile is tracing any of `arrays`, which only async_eval lets on."""
    try:
        mx.async_eval([mx.stop_gradient(x, stream=mx.cpu) for x in arrays])
    except ValueError:
        return True
    return False
