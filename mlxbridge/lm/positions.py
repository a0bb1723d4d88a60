"""Dynamic RoPE for a position that is an array. mlx-lm's own chooses its base in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def _rotated(rope: Any, x: mx.array, offset: int | mx.array) -> mx.array:
    """Each token gets the base that mlx-lm gives it when it comes alone, whatever chunk it is in."""
    # InternLM's form names its settings otherwise, and also scales the positions.
    is_internlm = hasattr(rope, "original_base")
    base, factor = (rope.original_base, rope.scale) if is_internlm else (rope.base, rope.factor)
    dims = rope.dims
    positions = (offset + mx.arange(x.shape[-2])).astype(mx.float32)[:, None]
    stretch = factor * mx.maximum((positions + 1) / rope.max_position_embeddings - 1, 0) + 1
    steps = mx.arange(0, dims, 2, dtype=mx.float32)
    rates = base ** (-steps / dims) * mx.exp(mx.log(stretch) * (-steps / (dims - 2)))
    angles = positions * rates * factor if is_internlm else positions * rates
    a, b = (x[..., 0:dims:2], x[..., 1:dims:2]) if rope.traditional else mx.split(x[..., :dims], 2, axis=-1)
    pair = [a * mx.cos(angles) - b * mx.sin(angles), a * mx.sin(angles) + b * mx.cos(angles)]
    turned = mx.stack(pair, axis=-1).flatten(-2) if rope.traditional else mx.concatenate(pair, axis=-1)
    return mx.concatenate([turned, x[..., dims:]], axis=-1) if dims < x.shape[-1] else turned


@cache
def _by_token(original: Any) -> type:
    class ByToken(original):
        def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
            if isinstance(offset, int) and offset + x.shape[-2] <= self.max_position_embeddings:
                return super().__call__(x, offset)
            return _rotated(self, x, offset)

    return ByToken


@contextmanager
def positions_by_token(model: nn.Module) -> Iterator[None]:
    ropes = [(m, type(m)) for m in model.modules() if type(m).__name__ == "DynamicNTKScalingRoPE"]
    for rope, original in ropes:
        rope.__class__ = _by_token(original)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for rope, original in ropes:
            rope.__class__ = original
