"""A row of the tables, and the inputs and plain forms that several of them share."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

BFLOAT = 2e-2  # the tolerance for kernels that round to bfloat16 along the way


@dataclass
class Row:
    """`run(module)` launches kernels when the module believes that it is on a Mac.

    `plain(module)` is the reference. By default it is the same call on a machine without Metal.
    `fault` is the emulator's report, for a kernel that does what Metal leaves undefined.
    """

    module: str
    run: Callable
    plain: Callable | None = None
    tolerance: float = 2e-5
    fault: str | None = None
    right_on_a_gpu: bool = False  # in spite of the fault


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def unit(*shape, seed=1):
    return mx.sigmoid(normal(*shape, seed=seed))


def brain(*shape, seed=0, scale=1.0):
    return mx.array(np.array(normal(*shape, seed=seed)) * scale).astype(mx.bfloat16)


def integers(high, *shape, dtype=np.int32, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).integers(0, high, shape).astype(dtype))


def single(x):
    return x.astype(mx.float32)


def rms(x, weight=None, eps=1e-5):
    return mx.fast.rms_norm(single(x), None if weight is None else single(weight), eps)


def with_gradients(function, *inputs):
    (out,), grads = mx.vjp(function, list(inputs), [normal(*function(*inputs).shape, seed=9)])
    return out, grads


def attention(q, k, v, scale, mask=None):
    return mx.fast.scaled_dot_product_attention(single(q), single(k), single(v), scale=scale, mask=mask)
