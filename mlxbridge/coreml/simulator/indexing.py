"""Gathers and scatters. An index that Core ML leaves undefined is an error here."""

from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, on_axis, op

_LAST_OPSET_WITH_NEGATIVE_INDICES = 6
_COMBINE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


def _checked(indices: Array, size: int, opset: int) -> Array:
    lowest = -size if opset <= _LAST_OPSET_WITH_NEGATIVE_INDICES else 0
    indices = indices.astype(np.intp)
    outside = indices[(indices < lowest) | (indices >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return indices


def _along_axis(x: Array, indices: Array, axis: Any, opset: int) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = _checked(indices, x.shape[axis], opset)
    return tuple(index)


def _nd(x: Array, indices: Array, batch_dims: int, opset: int) -> tuple[Array, ...]:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = range(indices.shape[-1])
    return (*batches, *(_checked(indices[..., i], x.shape[batch_dims + i], opset) for i in columns))


@op(exact=True, narrow=("x",))
def gather(
    x: Array, indices: Array, opset: int, axis: Any = 0, batch_dims: Any = 0, validate_indices: Any = False
) -> Array:
    axis, batch = int(axis) % x.ndim, x.shape[:batch_dims]
    indices = _checked(indices, x.shape[axis], opset)
    if not batch:
        return x[on_axis(axis, indices)]
    rows = np.stack([x[i].take(indices[i], axis - len(batch)) for i in np.ndindex(batch)])
    return rows.reshape(*batch, *rows.shape[1:])


@op(exact=True, narrow=("x",))
def gather_along_axis(
    x: Array, indices: Array, opset: int, axis: Any = 0, validate_indices: Any = False
) -> Array:
    return x[_along_axis(x, indices, axis, opset)]


@op(exact=True, narrow=("x",))
def gather_nd(
    x: Array, indices: Array, opset: int, batch_dims: Any = 0, validate_indices: Any = False
) -> Array:
    return x[_nd(x, indices, int(batch_dims), opset)]


def _scattered(
    data: Array, index: tuple[Any, ...], updates: Array, mode: str = "add", validate_indices: Any = False
) -> Array:
    result = data.copy()
    if result[index].shape != updates.shape:
        raise ValueError(f"updates of shape {updates.shape} do not fit indices of {result[index].shape}")
    if mode == "update":
        result[index] = updates
    else:
        _COMBINE[mode].at(result, index, updates)
    return result


@op()
def scatter(data: Array, indices: Array, opset: int, axis: Any = 0, **rest: Any) -> Array:
    index = on_axis(axis % data.ndim, _checked(indices, data.shape[axis], opset))
    return _scattered(data, index, **rest)


@op()
def scatter_along_axis(data: Array, indices: Array, opset: int, axis: Any = 0, **rest: Any) -> Array:
    return _scattered(data, _along_axis(data, indices, axis, opset), **rest)


@op()
def scatter_nd(data: Array, indices: Array, opset: int, **rest: Any) -> Array:
    return _scattered(data, _nd(data, indices, 0, opset), **rest)
