"""The largest value in each row, with derivatives of every order, which `mx.max` lacks."""

import mlx.core as mx

from mlxbridge.op import Arrays, Op


def peak(rows: mx.array) -> mx.array:
    return _OP(rows)[0]


def _portable(rows: mx.array) -> Arrays:
    settled = mx.stop_gradient(rows)
    largest = settled.max(axis=1)
    at_peak = (settled == largest[:, None]) & mx.isfinite(settled)
    # Its value is zero, and it moves as the peak does.
    change = mx.where(at_peak, rows - settled, 0).sum(axis=1) / mx.maximum(at_peak.sum(axis=1), 1)
    return (largest + change,)


_OP = Op("peak", _portable, lambda _, rows: (rows.max(axis=1),), batched=(0,))
