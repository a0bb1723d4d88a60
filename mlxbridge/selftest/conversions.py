"""Small programs, among them the ones that Core ML has been reported to get wrong."""

import warnings
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import scipy.signal
import scipy.special

from mlxbridge import signal, ssm
from mlxbridge.coreml.runner import SimulatorWarning, why_absent
from mlxbridge.reference import ssm as ssm_oracles
from mlxbridge.runtime import convert
from mlxbridge.selftest.case import Case, largest_error, narrow, normal, wide

_DEPTH = 8  # Core ML keeps a program of a layer or two off the Neural Engine
_WEIGHTS = normal(_DEPTH, 3, 64, 64) / 8
_FILTERS = normal(_DEPTH, 16, 3, 3, 16) / 9


def _attention_stack(x: mx.array) -> mx.array:
    for query, key, value in narrow(_WEIGHTS):
        normed = mx.fast.rms_norm(x, None, 1e-5)
        heads = normed @ query, normed @ key, normed @ value
        x = x + mx.fast.scaled_dot_product_attention(*heads, scale=1 / 8, mask="causal")
    return x


def _attention_stack_oracle(x: np.ndarray) -> np.ndarray:
    future = np.triu(np.full((x.shape[-2],) * 2, -np.inf), 1)
    for query, key, value in _WEIGHTS:
        normed = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)
        scores = normed @ query @ (normed @ key).swapaxes(-1, -2) / 8
        x = x + scipy.special.softmax(scores + future, axis=-1) @ normed @ value
    return x


def _convolution_stack(x: mx.array) -> mx.array:
    for filters in narrow(_FILTERS):
        x = mx.maximum(mx.conv2d(x, filters), 0)
    return x


def _convolution_stack_oracle(x: np.ndarray) -> np.ndarray:
    for filters in _FILTERS:
        patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
        x = np.maximum(np.einsum("nhwcij,oijc->nhwo", patches, filters, optimize=True), 0)
    return x


def _traps(xp: Any, logsumexp: Any, x: Any) -> list[Any]:
    return [xp.logaddexp(x, 0), logsumexp(x, axis=-1), 2 ** (x / 4), x // 1]


def _solved(xp: Any, a: Any, **options: Any) -> Any:
    return xp.linalg.solve(a @ a.T / 32 + xp.eye(32), a, **options) @ a


def cases() -> list[Case]:
    sos = scipy.signal.butter(4, 0.2, output="sos")
    step = normal(1, 4, 32), -np.ones(4), *normal(2, 1, 16), np.full((1, 4), 0.1), normal(1, 4, 16, 32)
    spike = np.eye(1, 1024) * 100 + np.array([[0], [3000]])
    return [
        Case("attention", _attention_stack, _attention_stack_oracle, [normal(1, 1, 32, 64)]),
        Case("convolutions", _convolution_stack, _convolution_stack_oracle, [normal(1, 32, 32, 16)]),
        Case(
            "softplus, logsumexp, powers",
            partial(_traps, mx, mx.logsumexp),
            partial(_traps, np, scipy.special.logsumexp),
            [np.arange(96).reshape(3, 32) / 4],
        ),
        Case(
            "RMSNorm of large values",
            lambda x: mx.fast.rms_norm(x, None, 1e-5),
            lambda x: x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True)),
            [spike],
        ),
        Case("ssm_step", ssm.ssm_step, ssm_oracles.ssm_step, step),
        Case(
            "filter and spectrum",
            lambda x: signal.welch(signal.sosfilt(sos, x))[1],
            lambda x: scipy.signal.welch(scipy.signal.sosfilt(sos, x))[1],
            [normal(2, 2000)],
        ),
        Case(
            "hybrid plan",
            partial(_solved, mx, stream=mx.cpu),
            partial(_solved, np),
            [normal(32, 32)],
        ),
    ]


def check(case: Case, precision: Any) -> tuple[float, str]:
    """Verification is off, since its repairs would hide what the hardware does."""
    inputs = [narrow(x) for x in case.inputs]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = convert(case.function, *inputs, precision=precision, verify=False)(*inputs)
    notes = [str(warning.message) for warning in caught if warning.category is not SimulatorWarning]
    where = "simulator" if why_absent() else "Core ML"
    return largest_error(outputs, case.oracle(*map(wide, inputs))), "; ".join([where, *notes])
