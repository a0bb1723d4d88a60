"""Makes a model compute in float32 without holding its large weights twice.

Each of those stays as it was stored, and is widened a few rows at a time while it is used. On a Linux CPU
that product is NumPy's, since the BLAS in MLX's wheel is about a hundred times slower. Tracing never comes
that way, so a fault there could only make verification fail.
"""

import sys
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge.graph.precise import times_weight
from mlxbridge.internals.tracers import under_transform


def _is_slow(x: mx.array) -> bool:
    is_eager_on_cpu = mx.default_device().type == mx.cpu and not under_transform([x])
    return sys.platform == "linux" and x.dtype == mx.float32 and is_eager_on_cpu


def _dense_product(x: mx.array, weight: mx.array) -> mx.array:
    return mx.array(times_weight(x, [weight])).reshape(*x.shape[:-1], -1)


def _quantised_product(x: mx.array, layer: Any) -> mx.array:
    tables = [layer[name] for name in ("weight", "scales", "biases") if name in layer]
    y = times_weight(x, tables, group_size=layer.group_size, bits=layer.bits, mode=layer.mode)
    return mx.array(y).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return _dense_product(x, self.weight) + self.get("bias", 0) if _is_slow(x) else super().__call__(x)


class Embedding(nn.Embedding):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(mx.float32)

    def as_linear(self, x: mx.array) -> mx.array:
        return _dense_product(x, self.weight) if _is_slow(x) else super().as_linear(x)


class QuantizedLinear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return _quantised_product(x, self) + self.get("bias", 0) if _is_slow(x) else super().__call__(x)


class QuantizedEmbedding(nn.QuantizedEmbedding):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(mx.float32)

    def as_linear(self, x: mx.array) -> mx.array:
        return _quantised_product(x, self) if _is_slow(x) else super().as_linear(x)


_SUBSTITUTES = {cls.__base__: cls for cls in (Linear, Embedding, QuantizedLinear, QuantizedEmbedding)}


def compute_in_float32(model: nn.Module) -> None:
    narrow = {id(m): m.weight for m in model.modules() if type(m) in (nn.Linear, nn.Embedding)}
    model.set_dtype(mx.float32)
    for module in model.modules():
        if id(module) in narrow:
            module.weight = narrow[id(module)]
        module.__class__ = _SUBSTITUTES.get(type(module), type(module))
