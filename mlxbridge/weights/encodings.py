"""Weights in compressed forms, which a runtime expands as it loads or runs them. The ops are MIL's."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.packed import Grouped, Packed, Palettized
from mlxbridge.weights.blobs import Blob, converted

# As in coremltools: a smaller weight saves little, and is often a sensitive one.
SMALLEST_COMPRESSED = 2048
AFFINE = "constexpr_blockwise_shift_scale"
PALETTE = "constexpr_lut_to_dense"

# The most values that are widened to float32 at once.
_PIECE = 1 << 20
# What the codes of MLX's floating-point formats stand for.
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Encoding:
    """An op that makes a constant, and what it is made from. `error` is relative, and root mean square."""

    op: str
    parts: dict[str, "Blob | Encoding"]
    error: float = 0.0


def encoding_of(x: Var, compression: str | None, channel_axis: int) -> Encoding | None:
    """None for a constant that is to be stored as `dense` gives it.

    That includes MLX's quantised weights unless they are to be kept, since the Neural Engine cannot run a
    scale for each group.
    """
    if isinstance(x.data, Palettized):
        codes = Blob.of_codes(np.asarray(x.data.codes), x.data.bits)
        return _palette(codes, np.asarray(x.data.table), x.dtype, x.data.error)
    if compression == "keep" and isinstance(x.data, Grouped):
        return _kept(x.data, x.dtype)
    if compression == "int8" and x.is_weight and x.size >= SMALLEST_COMPRESSED:
        return _per_channel(dense(x), channel_axis)
    return None


def dense(x: Var) -> Blob:
    assert x.data is not None
    return converted(x.data.dense() if isinstance(x.data, Packed) else x.data, x.dtype)


def _palette(codes: Blob, table: np.ndarray, dtype: str, error: float = 0.0) -> Encoding:
    lut = Blob.of(table.reshape(*(1,) * len(codes.shape), -1, 1), dtype)
    return Encoding(PALETTE, {"indices": codes, "lut": lut}, error)


def _per_channel(weight: Blob, channel_axis: int) -> Encoding | None:
    """Symmetric, in eight bits. None for a table that holds infinities or NaNs, which no scale survives."""
    others = tuple(axis for axis in range(len(weight.shape)) if axis != channel_axis)
    pieces = min(weight.shape[channel_axis], ceil_div(weight.data.size, _PIECE))
    codes, scales, squares = [], [], np.zeros(2)
    for piece in np.array_split(weight.data, pieces, channel_axis):
        values = piece.astype(np.float32)
        scales.append((np.abs(values).max(others, keepdims=True) / 127).astype(piece.dtype))
        if not np.isfinite(scales[-1]).all():
            return None
        scale = scales[-1].astype(np.float32)
        levels = np.rint(values / np.where(scale > 0, scale, 1)).clip(-127, 127)
        codes.append(levels.astype(np.int8))
        squares += np.square([np.linalg.norm(levels * scale - values), np.linalg.norm(values)])
    parts: dict[str, Blob | Encoding] = {
        "data": Blob.of(np.concatenate(codes, channel_axis), "int8"),
        "scale": Blob.of(np.concatenate(scales, channel_axis), weight.dtype),
    }
    return Encoding(AFFINE, parts, math.sqrt(squares[0] / (squares[1] or 1)))


def _kept(weight: Grouped, dtype: str) -> Encoding | None:
    """MLX's own codes and scales, or None where `dtype` cannot hold the scales."""
    if weight.biases is None:
        return _kept_floats(weight, dtype)
    scales, biases = (converted(x, "fp32").data for x in (weight.scales, weight.biases))
    # MLX computes scale * code + bias, and Core ML scale * (code - offset). Dividing by the scale as it is
    # stored keeps the bias right when a tiny scale rounds badly.
    scale = Blob.of(scales, dtype)
    with np.errstate(all="ignore"):
        offset = Blob.of(np.where(biases == 0, 0, -biases / scale.data), dtype)
    if not np.isfinite([scale.data, offset.data]).all():
        return None
    return Encoding(AFFINE, {"data": _codes(weight), "scale": scale, "offset": offset})


def _kept_floats(weight: Grouped, dtype: str) -> Encoding | None:
    """A palette of what the codes stand for, and then a scale for each group."""
    if weight.mode == "nvfp4":
        scale = converted(mx.from_fp8(weight.scales, mx.float32), dtype)
    else:
        scale = Blob.of(np.exp2(np.asarray(weight.scales) - 127.0), dtype)
    if not np.isfinite(scale.data).all():
        return None
    meanings = (
        _FP4 if weight.bits == 4 else np.asarray(mx.from_fp8(mx.arange(256, dtype=mx.uint8), mx.float32))
    )
    return Encoding(
        AFFINE, {"data": _palette(_codes(weight), np.nan_to_num(meanings), dtype), "scale": scale}
    )


def _codes(weight: Grouped) -> Blob:
    """Both pack from the lowest bit, but Core ML scales only codes of four or eight bits."""
    data = np.ascontiguousarray(weight.words).reshape(-1).view(np.uint8)
    if weight.bits in (4, 8):
        return Blob(f"uint{weight.bits}", weight.shape, data)
    fields = np.unpackbits(data, bitorder="little").reshape(*weight.shape, weight.bits)
    return Blob.of_codes(np.packbits(fields, axis=-1, bitorder="little")[..., 0], 4 if weight.bits < 4 else 8)
