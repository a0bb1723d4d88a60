"""Replacements for the recurrences of mlx-lm's models. Each keeps its namesake's parameters."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge import ssm
from mlxbridge.lm.patch.convolutions import convolve, convolve_cached
from mlxbridge.ssm.arguments import Pair


def _mamba1(
    layer: Any,
    x: mx.array,
    conv_state: mx.array | None,
    state: mx.array | None,
    norms: list[Callable[[mx.array], mx.array]],
) -> tuple[mx.array, Pair]:
    """A Mamba-1 mixer. `norms` are applied to dt, b and c, if there are any."""
    from mlx_lm.models.activations import swiglu

    x, gate = mx.split(layer.in_proj(x), 2, axis=-1)
    x, conv_state = convolve(layer.conv1d, x, conv_state)
    rank = layer.time_step_rank
    parts = mx.split(layer.x_proj(x), [rank, rank + layer.ssm_state_size], axis=-1)
    dt, b, c = [norm(part) for norm, part in zip(norms, parts, strict=True)] if norms else parts
    x = x.astype(mx.result_type(x, layer.A_log, layer.D))
    a = -mx.exp(layer.A_log.astype(mx.float32))
    y, state = ssm.selective_scan(x, nn.softplus(layer.dt_proj(dt)), a, b, c, layer.D, state)
    return layer.out_proj(swiglu(gate, y)), (conv_state, state)


def mamba(self: Any, x: mx.array, conv_cache: Any, state_cache: Any) -> tuple[mx.array, Pair]:
    norms = [lambda part: mx.fast.rms_norm(part, None, self.args.mixer_rms_eps)] * 3
    return _mamba1(self, x, conv_cache, state_cache, norms if self.use_bcdt_rms else [])


def jamba(self: Any, x: mx.array, conv_state: Any, ssm_state: Any) -> tuple[mx.array, Pair]:
    return _mamba1(self, x, conv_state, ssm_state, [self.dt_layernorm, self.b_layernorm, self.c_layernorm])


def gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
) -> Pair:
    return ssm.gated_delta_scan(q, k, v, g, beta, state, mask)


def _qwen(
    layer: Any, qkv: mx.array, gate: mx.array, a: mx.array, b: mx.array, mask: mx.array | None, cache: Any
) -> mx.array:
    """A Qwen delta layer after its input projections. mlx-lm gives its convolution no method of its own."""
    from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

    qkv = convolve_cached(layer.conv1d, qkv, cache, 0, mask)
    q, k, v = mx.split(qkv, [layer.key_dim, 2 * layer.key_dim], axis=-1)
    q, k = (mx.unflatten(x, -1, (-1, layer.head_k_dim)) for x in (q, k))
    q, k = normalize_qk(q, k, inv_scale=layer.head_k_dim**-0.5, eps=1e-6)
    v, gate = (x.reshape(*qkv.shape[:2], -1, layer.head_v_dim) for x in (v, gate))
    state = None if cache is None else cache[1]
    y, state = gated_delta_update(
        q, k, v, a, b, layer.A_log, layer.dt_bias, state, mask, use_kernel=not layer.training
    )
    if cache is not None:
        cache[1] = state
        cache.advance(qkv.shape[1])
    return layer.out_proj(layer.norm(y, gate).flatten(2))


def qwen3_5(self: Any, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
    from mlx.nn.layers.distributed import sum_gradients

    group = self.sharding_group
    if group is not None:
        inputs = sum_gradients(group)(inputs)
    qkv, gate = self.in_proj_qkv(inputs), self.in_proj_z(inputs)
    b, a = self.in_proj_b(inputs), self.in_proj_a(inputs)
    y = _qwen(self, qkv, gate, a, b, mask, cache)
    return y if group is None else mx.distributed.all_sum(y, group=group)


def qwen3_next(self: Any, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
    *qkv, gate, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(inputs), self.in_proj_ba(inputs))
    return _qwen(self, mx.concatenate([x.flatten(2) for x in qkv], axis=-1), gate, a, b, mask, cache)


def rwkv7(
    self: Any,
    r: mx.array,
    w: mx.array,
    k: mx.array,
    v: mx.array,
    a: mx.array,
    b: mx.array,
    state: mx.array | None,
) -> Pair:
    return ssm.rwkv7_scan(r, w, k, v, a, b, state)


def lightning_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    scale: float,
    h: mx.array | None = None,
    mask: mx.array | None = None,
    chunk: int | None = None,
) -> Pair:
    """It is Mamba-2 with steps of one, and heads before time."""
    q, k, v = (x.swapaxes(1, 2) for x in (q * scale, k, v))
    y, h = ssm.ssm_scan(v, g, k, q, mx.ones(v.shape[:3]), h, mask)
    y = y if mask is None else mx.where(mask[..., None, None], y, 0)
    return y.swapaxes(1, 2).astype(q.dtype), h


def rg_lru(x: mx.array, a: mx.array, h0: mx.array | None) -> Pair:
    y = ssm.linear_scan(a, x, h0, axis=1)
    return y, y[:, -1]
