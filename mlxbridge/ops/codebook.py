"""Nearest-neighbour search in a codebook."""

from __future__ import annotations

from typing import Literal

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.gather import take_rows
from mlxbridge.common.matmul import exact_matmul
from mlxbridge.msl import CORES, Kernel, Target
from mlxbridge.op import Arrays, Op

_KERNEL = Kernel("ops/nearest_code", inputs=("x", "codes"), outputs=("indices", "distances"))
_BEST = Kernel("ops/nearest_share", inputs=("indices", "distances"), outputs=("out",))
_ROWS = 8
_NARROW_TILE, _WIDE_TILE = 32, 256
_ENOUGH_GROUPS = 2048
_DISTANCES_AT_ONCE = 1 << 20


@entry_point("x", "codebook", float32=False)
def vector_quantize(
    x: ArrayLike, codebook: ArrayLike, metric: Literal["l2", "cosine"] = "l2"
) -> tuple[mx.array, mx.array]:
    """Find the nearest code to each vector. Memory does not grow as vectors × codes.

    Args:
        x: `[..., D]`.
        codebook: `[K, D]`.
        metric: A tie goes to the lowest index, and a NaN distance counts as infinite.

    Returns:
        The int32 indices `[...]`, and those codes `[..., D]`. Gradients reach the codebook. The codes do
        not change with `x`; for a straight-through gradient, use `x + mx.stop_gradient(codes - x)`.

    >>> indices, codes = ops.vector_quantize([[0.9, 0.1], [0.2, 1.5]], [[0, 1], [1, 0]])
    >>> indices.tolist()
    [1, 0]
    """
    x, codebook = as_float(x, "x"), as_float(codebook, "codebook")
    if metric not in ("l2", "cosine"):
        raise ValueError(f"metric must be 'l2' or 'cosine', got {metric!r}")
    if codebook.ndim != 2 or codebook.size == 0:
        raise ValueError(f"codebook must be a non-empty [codes, width] array, got shape {codebook.shape}")
    if x.shape[-1:] != codebook.shape[1:]:
        raise ValueError(f"x of shape {x.shape} does not end in the codebook's width, {codebook.shape[1]}")
    rows = mx.stop_gradient(x).reshape(-1, x.shape[-1])
    (indices,) = _OP(rows, mx.stop_gradient(codebook), cosine=metric == "cosine")
    indices = mx.stop_gradient(indices).reshape(x.shape[:-1])
    return indices, take_rows(codebook, indices)


def _columns(codebook: mx.array, cosine: bool) -> mx.array:
    """The codes as float32 columns, of unit length for the cosine."""
    codes = codebook.astype(mx.float32).T
    if not cosine:
        return codes
    # Dividing by the peak first keeps squares in range, and makes multiples of a code tie exactly.
    codes = codes / mx.maximum(mx.abs(codes).max(0), 1e-30)
    return codes / mx.maximum(mx.sqrt(mx.square(codes).sum(0)), 1)


def _portable(x: mx.array, codebook: mx.array, *, cosine: bool) -> Arrays:
    x = x.astype(mx.float32)
    codes = _columns(codebook, cosine)
    lengths = mx.array(0.0)
    if not cosine:
        # |c|² − 2x·c cancels badly far from the origin, so move the origin into the codes' bounding box.
        origin = mx.clip(mx.array(0.0), _nan_last(codes).min(1), -_nan_last(-codes).min(1))
        x, codes = x - origin, codes - origin[:, None]
        lengths = mx.square(codes).sum(0) / 2
    step = max(_DISTANCES_AT_ONCE // codes.shape[1], 1)
    indices = [mx.zeros(0, mx.int32)]
    for start in range(0, x.shape[0], step):
        rows = x[start : start + step]
        if start:
            # Reading the previous result stops MLX from holding every chunk's distances at once.
            rows = rows + mx.minimum(indices[-1][0], 0)
        nearest = mx.argmin(_nan_last(lengths - exact_matmul(rows, codes)), axis=1)
        indices.append(nearest.astype(mx.int32))
    return (mx.concatenate(indices),)


def _nan_last(x: mx.array) -> mx.array:
    return mx.where(mx.isnan(x), mx.inf, x)


def _launch(target: Target, x: mx.array, codebook: mx.array, *, cosine: bool) -> Arrays:
    codes = _columns(codebook, cosine)
    row_groups = ceil_div(x.shape[0], _ROWS)
    # On a GPU, a few rows are sooner done by many groups with few codes each.
    is_idle = target != "cpu" and row_groups * codes.shape[1] <= _NARROW_TILE * _ENOUGH_GROUPS
    tile = _NARROW_TILE if is_idle or codes.shape[1] <= _WIDE_TILE // 2 else _WIDE_TILE
    if spare := -codes.shape[1] % tile:
        codes = mx.pad(codes, [(0, 0), (0, spare)], constant_values=mx.nan)
    tiles = codes.shape[1] // tile
    # Few rows cannot fill the device, so then several groups share the codebook between them.
    shares = min(tiles, max((CORES if target == "cpu" else _ENOUGH_GROUPS) // row_groups, 1))
    shape = (x.shape[0], shares)
    indices, distances = _KERNEL(
        target,
        [x, codes.reshape(-1, tiles, tile).swapaxes(0, 1)],
        [(shape, mx.int32), (shape, mx.float32)],
        groups=(row_groups, shares, 1),
        threads=32,
        template={"ROWS": _ROWS, "TILE": tile, "COSINE": cosine},
        sizes={"WIDTH": x.shape[1]},
    )
    if shares == 1:
        return (indices.squeeze(1),)
    return tuple(
        _BEST(target, [indices, distances], [(shape[:1], mx.int32)], groups=(len(x), 1, 1), threads=32)
    )


_OP = Op("nearest_code", _portable, _launch, batched=(0,), float32=True, replay=True)
