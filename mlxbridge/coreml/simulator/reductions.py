"""Reductions, scans, sorting and normalisation. Sums accumulate in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, along, op


def _log_sum_exp(x: Array, axis: Any, keepdims: bool) -> Array:
    peak = np.nan_to_num(x.max(axis, keepdims=True), posinf=0, neginf=0)
    result = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axis)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "l1_norm": lambda x, **how: np.abs(x).sum(**how),
    "l2_norm": lambda x, **how: np.sqrt(np.square(x).sum(**how)),
    "log_sum": lambda x, **how: np.log(x.sum(**how)),
    "log_sum_exp": _log_sum_exp,
    "max": np.max,
    "mean": np.mean,
    "min": np.min,
    "prod": np.prod,
    "sum": np.sum,
    "sum_square": lambda x, **how: np.square(x).sum(**how),
}


def _reduce(reduce: Callable[..., Any], x: Array, axes: Any = None, keep_dims: Any = False) -> Array:
    return reduce(x, axis=None if axes is None else tuple(np.ravel(axes)), keepdims=bool(keep_dims))


def _reduce_arg(
    find: Callable[..., Any], x: Array, axis: Any = -1, keep_dims: Any = False, output_dtype: str = ""
) -> Array:
    return find(x, axis=int(axis), keepdims=bool(keep_dims))


for _name, _run in _REDUCTIONS.items():
    op(f"reduce_{_name}")(partial(_reduce, _run))
op("reduce_argmax")(partial(_reduce_arg, np.argmax))
op("reduce_argmin")(partial(_reduce_arg, np.argmin))


@op()
def softmax(x: Array, axis: Any = -1) -> Array:
    weights = x - x.max(int(axis), keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(int(axis), keepdims=True)
    return weights


@op()
def cumsum(x: Array, axis: Any = 0, exclusive: Any = False, reverse: Any = False) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    sums = np.cumsum(np.moveaxis(x, int(axis), 0)[order], 0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, int(axis))


@op()
def argsort(x: Array, axis: Any = -1, ascending: Any = False) -> Array:
    keys = x if ascending else (-x if x.dtype.kind == "f" else ~x)
    return np.argsort(keys, int(axis), kind="stable")


@op(exact=True)
def topk(
    x: Array,
    k: Any = 1,
    axis: Any = -1,
    ascending: Any = False,
    sort: Any = True,
    return_indices: Any = True,
    output_indices_dtype: str = "",
) -> tuple[Array, ...]:
    indices = argsort(x, axis, ascending).take(np.arange(k), int(axis))
    values = np.take_along_axis(x, indices, int(axis))
    return (values, indices) if return_indices else (values,)


def _standardised(x: Array, axes: tuple[int, ...], epsilon: Any) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)


def _affine(x: Array, gamma: Array | None, beta: Array | None, axes: tuple[int, ...]) -> Array:
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    scaled = x if gamma is None else x * gamma.reshape(shape)
    return scaled if beta is None else scaled + beta.reshape(shape)


@op()
def layer_norm(
    x: Array, axes: Any = None, gamma: Array | None = None, beta: Array | None = None, epsilon: Any = 1e-5
) -> Array:
    axes = tuple(range(x.ndim) if axes is None else axes % x.ndim)
    return _affine(_standardised(x, axes, epsilon), gamma, beta, axes)


@op()
def instance_norm(
    x: Array, gamma: Array | None = None, beta: Array | None = None, epsilon: Any = 1e-5
) -> Array:
    return _affine(_standardised(x, tuple(range(2, x.ndim)), epsilon), gamma, beta, (1,))


@op()
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: Any = 1e-5,
) -> Array:
    spread = np.sqrt(variance + epsilon)
    return _affine((x - along(mean, 1, x.ndim)) / along(spread, 1, x.ndim), gamma, beta, (1,))


@op()
def l2_norm(x: Array, epsilon: Any = 1e-6) -> Array:
    return x / np.sqrt(np.square(x).sum((-3, -2, -1), keepdims=True) + epsilon)


@op()
def local_response_norm(x: Array, size: Any, alpha: Any = 1e-4, beta: Any = 0.75, k: Any = 1.0) -> Array:
    padding = [(0, 0), (size // 2, (size - 1) // 2)] + [(0, 0)] * (x.ndim - 2)
    near = np.lib.stride_tricks.sliding_window_view(np.pad(x * x, padding), int(size), 1)
    return x / (k + alpha * near.mean(-1)) ** beta
