"""Matrix products and attention."""

import numpy as np

from mlxbridge.coreml.simulator.half import widened
from mlxbridge.coreml.simulator.reductions import softmax
from mlxbridge.coreml.simulator.table import Array, op

_WEIGHTS_AT_ONCE = 1 << 20


@op(narrow=("weight",))
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    result = np.empty((len(rows), len(weight)), np.result_type(x, weight))
    step = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        np.matmul(rows, widened(weight[start : start + step]).T, out=result[:, start : start + step])
    if bias is not None:
        result += bias
    return result.reshape(*x.shape[:-1], len(weight))


@op()
def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    if y.ndim == 2:  # one large product, not one per batch
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return _dense(x) @ _dense(y)


def _dense(x: Array) -> Array:
    """NumPy leaves BLAS for a slow loop unless one of the last two axes is contiguous."""
    return x if x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0 else np.ascontiguousarray(x)


@op()
def einsum(values: list[Array], equation: str) -> Array:
    return np.einsum(equation, *values, optimize=True)


@op()
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None = None
) -> Array:
    scores = matmul(query, key, transpose_y=True) * query.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    return matmul(softmax(scores), value)
