"""Sums that stay accurate over millions of terms."""

import mlx.core as mx

_BLOCK = 256


def long_sum(x: mx.array, axis: int = -1) -> mx.array:
    """`mx.sum` in blocks: MLX's CPU adds one by one, so that 2^24 values near 100 average 118."""
    axis %= x.ndim
    if x.shape[axis] <= 2 * _BLOCK:
        return x.sum(axis)
    blocks, rest = divmod(x.shape[axis], _BLOCK)
    before = (slice(None),) * axis
    whole = mx.unflatten(x[(*before, slice(blocks * _BLOCK))], axis, (blocks, _BLOCK))
    total = long_sum(whole.sum(axis + 1), axis)
    return total + x[(*before, slice(-rest, None))].sum(axis) if rest else total
