"""Replacements for the short convolutions of mlx-lm's models. Each keeps its namesake's parameters."""

from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn

from mlxbridge import ssm
from mlxbridge.ssm.arguments import Pair, masked


def convolve(
    conv: nn.Module,
    x: mx.array,
    state: mx.array | None,
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
    activation: Literal["silu"] | None = "silu",
) -> Pair:
    """The output of a depthwise `conv`, and the next state."""
    x = x if mask is None else masked(mask, x)
    x = x.astype(mx.result_type(x, conv.weight, x if state is None else state))
    y, last = ssm.causal_conv1d(x, conv.weight, conv.get("bias"), state, activation)
    if lengths is None:
        return y, last
    # Each sequence's state ends at its own last token, not at the padding.
    inputs = mx.concatenate([mx.zeros_like(last) if state is None else state, x], axis=1)
    kept = mx.clip(lengths, 0, x.shape[1])[:, None] + mx.arange(last.shape[1])
    return y, mx.take_along_axis(inputs, kept[..., None], axis=1)


def convolve_cached(
    conv: nn.Module,
    x: mx.array,
    cache: Any,
    slot: int,
    mask: mx.array | None,
    activation: Literal["silu"] | None = "silu",
) -> mx.array:
    if cache is None:
        return convolve(conv, x, None, mask, None, activation)[0]
    y, cache[slot] = convolve(conv, x, cache[slot], mask, cache.lengths, activation)
    return y


def mamba2(self: Any, conv_input: mx.array, cache: Any, mask: mx.array | None) -> mx.array:
    return convolve_cached(self.conv1d, conv_input, cache, 0, mask)


def olmo(
    self: Any, x: mx.array, conv: nn.Conv1d, conv_state: mx.array | None, cache_slot: Any, slot_idx: int
) -> mx.array:
    y, state = convolve(conv, x, conv_state)
    if cache_slot is not None:
        cache_slot[slot_idx] = state
    return y


def kimi(
    self: Any, x: mx.array, state: mx.array | None, mask: mx.array | None, lengths: mx.array | None
) -> Pair:
    return convolve(self.conv, x, state, mask, lengths)


def bailing(
    self: Any, x: mx.array, conv: nn.Conv1d, cache: Any, cache_index: int, mask: mx.array | None
) -> mx.array:
    return convolve_cached(conv, x, cache, cache_index, mask)


def gear(self: Any, x: mx.array, conv: nn.Conv1d, cache: Any, cache_idx: int) -> mx.array:
    return convolve_cached(conv, x, cache, cache_idx, None, activation=None)


def lfm2(self: Any, x: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
    input_gate, output_gate, x = mx.split(self.in_proj(x), 3, axis=-1)
    y = convolve_cached(self.conv, input_gate * x, cache, 0, mask, activation=None)
    if cache is not None:
        cache.advance(x.shape[1])
    return self.out_proj(output_gate * y)


def recurrent_gemma(self: Any, x: mx.array, cache: mx.array | None = None) -> Pair:
    return convolve(self, x, cache, activation=None)
