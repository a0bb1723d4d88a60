"""Indexing under every pair of transforms. MLX cannot push a tangent through a gather's gradient."""

from collections.abc import Callable

import mlx.core as mx

from mlxbridge.op import Op


def _composable(
    name: str, gather: Callable[[mx.array, mx.array], mx.array]
) -> Callable[[mx.array, mx.array], mx.array]:
    def form(values: mx.array, indices: mx.array) -> tuple[mx.array]:
        return (gather(values, mx.stop_gradient(indices)),)

    op = Op(name, form, lambda _, *arrays: form(*arrays))
    return lambda values, indices: op(values, indices)[0]


take_rows = _composable("take_rows", lambda values, indices: mx.take(values, indices, axis=0))
take_along_rows = _composable(
    "take_along_rows", lambda values, indices: mx.take_along_axis(values, indices, axis=1)
)
