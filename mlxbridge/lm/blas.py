"""Lets a reference run on a Linux CPU multiply with NumPy's BLAS.

MLX's Linux wheel bundles one that is about a hundred times slower, and would take most of a verified
conversion. Tracing never comes this way, so a fault here could only make verification fail.
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxbridge.internals.tracers import under_transform


def _worth_it(x: mx.array, weight: mx.array) -> bool:
    several_rows = x.size > x.shape[-1]
    return several_rows and x.dtype == weight.dtype == mx.float32 and not under_transform([x])


def _product(x: mx.array, weight: mx.array) -> mx.array:
    rows = np.asarray(x).reshape(-1, x.shape[-1])
    return mx.array(rows @ np.asarray(weight).T).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        if not _worth_it(x, self.weight):
            return super().__call__(x)
        return _product(x, self.weight) + self.get("bias", 0)


class Embedding(nn.Embedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return _product(x, self.weight) if _worth_it(x, self.weight) else super().as_linear(x)


_SUBSTITUTES: dict[type, type] = {nn.Linear: Linear, nn.Embedding: Embedding}


def use_numpy_blas(model: nn.Module) -> None:
    if sys.platform == "linux" and mx.default_device().type == mx.cpu:
        for module in model.modules():
            module.__class__ = _SUBSTITUTES.get(type(module), type(module))
