"""Elementwise ops and activations. A float16 op computes in float32 and rounds once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, along, op


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and most programs never need it

    return erf(x)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


_EXACT: dict[str, Callable[..., Any]] = {
    "abs": lambda x: np.abs(x),
    "ceil": lambda x: np.ceil(x),
    "clip": lambda x, alpha, beta: np.minimum(np.maximum(x, alpha), beta),
    "floor": lambda x: np.floor(x),
    "identity": lambda x: x,
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "round": lambda x: np.rint(x),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sign": lambda x: np.sign(x),
    "threshold": lambda x, alpha: np.maximum(x, alpha),
    "thresholded_relu": lambda x, alpha: np.where(x >= alpha, x, 0),
}

_ROUNDED: dict[str, Callable[..., Any]] = {
    "acos": lambda x: np.arccos(x),
    "add": lambda x, y: x + y,
    "asin": lambda x: np.arcsin(x),
    "atan": lambda x: np.arctan(x),
    "atanh": lambda x: np.arctanh(x),
    "cast": lambda x, dtype: x,  # every result is cast to its declared type
    "clamped_relu": lambda x, alpha, beta: np.minimum(np.where(x >= 0, x, alpha * x), beta),
    "cos": lambda x: np.cos(x),
    "cosh": lambda x: np.cosh(x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "equal": lambda x, y: x == y,
    "erf": _erf,
    "exp": lambda x: np.exp(x),
    "exp2": lambda x: np.exp2(x),
    "floor_div": lambda x, y: np.floor(x / y) if x.dtype.kind == "f" else x // y,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "inverse": lambda x, epsilon=1e-4: 1 / (x + epsilon),
    "leaky_relu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "linear_activation": lambda x, alpha, beta: alpha * x + beta,
    "log": lambda x, epsilon=1e-45: np.log(x + epsilon),
    "logical_and": lambda x, y: x & y,
    "logical_not": lambda x: ~x,
    "logical_or": lambda x, y: x | y,
    "logical_xor": lambda x, y: x ^ y,
    "mod": lambda x, y: x % y,
    "mul": lambda x, y: x * y,
    "not_equal": lambda x, y: x != y,
    "pow": lambda x, y: x**y if x.dtype.kind == "f" else np.float_power(x, y),
    "prelu": lambda x, alpha: np.where(x >= 0, x, along(alpha, 1, x.ndim) * x),
    "real_div": lambda x, y: x / y,
    "rsqrt": lambda x, epsilon=1e-12: 1 / np.sqrt(x + epsilon),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "sigmoid": sigmoid,
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sin": lambda x: np.sin(x),
    "sinh": lambda x: np.sinh(x),
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sqrt": lambda x: np.sqrt(x),
    "square": lambda x: x * x,
    "sub": lambda x, y: x - y,
    "tan": lambda x: np.tan(x),
    "tanh": lambda x: np.tanh(x),
}

for _name, _run in (_EXACT | _ROUNDED).items():
    op(_name, exact=_name in _EXACT)(_run)


@op()
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return along(alpha, 1, x.ndim) * _softplus(along(beta, 1, x.ndim) * x)


@op()
def gelu(x: Array, mode: str = "EXACT") -> Array:
    if mode == "TANH_APPROXIMATION":
        return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    if mode == "SIGMOID_APPROXIMATION":
        return x * sigmoid(1.702 * x)
    return 0.5 * x * (1 + _erf(x * 0.5**0.5))
