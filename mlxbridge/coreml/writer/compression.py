"""Weights in Core ML's compressed forms, which it expands as it loads or runs them."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.coreml.writer.tensors import Blob, converted
from mlxbridge.lowering.packed import Packed

# As in coremltools: a smaller weight saves little, and is often a sensitive one.
SMALLEST_COMPRESSED = 2048
# coremltools clusters exactly, without scikit-learn, when it has over 10,000 float16 values.
_SUMMARY = 50_000
_EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
# The most values that coremltools is given at once.
_PIECE = 1 << 20
_AFFINE = "constexpr_blockwise_shift_scale"
_PALETTE = "constexpr_lut_to_dense"
# What the codes of MLX's floating-point formats stand for.
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Encoding:
    """An op that makes a constant, and what it is made from. `error` is relative, and root mean square."""

    op: str
    parts: dict[str, "Blob | Encoding"]
    error: float = 0.0


def compressed(weight: Blob, compression: str, channel_axis: int) -> Encoding | None:
    """None for a table that holds infinities or NaNs, which no scale survives."""
    if not np.isfinite(weight.data).all():
        return None
    passes = import_coremltools().optimize.coreml._quantization_passes
    if compression == "int8":
        return _per_channel(passes.linear_quantize_weights, weight, channel_axis)
    return _palette(passes.palettize_weights, weight, int(compression.removeprefix("palette")))


def _per_channel(quantizer: Any, weight: Blob, channel_axis: int) -> Encoding:
    """A few channels at a time, since coremltools holds several float32 copies of what it is given."""
    blocks = [int(axis == channel_axis) for axis in range(len(weight.shape))]
    pieces = min(weight.shape[channel_axis], ceil_div(weight.data.size, _PIECE))
    codes, scales, squares = [], [], np.zeros(2)
    for piece in np.array_split(weight.data, pieces, channel_axis):
        values = piece.astype(np.float32)
        with np.errstate(all="ignore"):
            found = quantizer.blockwise_compress(values, 8, "LINEAR_SYMMETRIC", True, blocks)
        codes.append(found.data)
        scales.append(found.scale.astype(piece.dtype))
        squares += _squares(values, codes[-1] * scales[-1].astype(np.float32))
    data, scale = (
        Blob.of(np.concatenate(codes, channel_axis), "int8"),
        Blob.of(np.concatenate(scales, channel_axis), weight.dtype),
    )
    return Encoding(_AFFINE, {"data": data, "scale": scale}, _relative(squares))


def _palette(palettizer: Any, weight: Blob, bits: int) -> Encoding:
    values = weight.data.astype(np.float32).reshape(-1)
    # A power of two brings any values into float16's range, exactly.
    unit = 2.0 ** math.frexp(float(np.abs(values).max()))[1]
    halves = (values / unit).astype(np.float16).view(np.uint16)
    found = palettizer.blockwise_compress(_summary(halves), "KMEANS", bits, [0])
    entries = np.sort(found.lut.astype(np.float32), axis=None)
    codes = np.searchsorted((entries[1:] + entries[:-1]) / 2, _EVERY_HALF).astype(np.uint8)[halves]
    table = Blob.of(entries.reshape(_table_shape(weight.shape)) * unit, weight.dtype)
    error = _relative(_squares(values, table.data.astype(np.float32).reshape(-1)[codes]))
    return Encoding(_PALETTE, {"indices": _packed(codes.reshape(weight.shape), bits), "lut": table}, error)


def _summary(halves: np.ndarray) -> np.ndarray:
    """A small sample that is distributed as these float16 bits are, and misses none of their outliers.

    Clustering takes time in proportion to the distinct values, so they are rounded to eight bits first.
    """
    counts = np.bincount((halves + 4) & 0xFFF8, minlength=_EVERY_HALF.size)
    return np.repeat(_EVERY_HALF, np.ceil(counts * (_SUMMARY / halves.size)).astype(int))


def _table_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*(1,) * len(shape), -1, 1)


def _squares(values: np.ndarray, restored: np.ndarray) -> np.ndarray:
    """The sums of squares of the error and of the values."""
    return np.square([np.linalg.norm(restored - values), np.linalg.norm(values)])


def _relative(squares: np.ndarray) -> float:
    return math.sqrt(squares[0] / (squares[1] or 1))


def _packed(codes: np.ndarray, bits: int) -> Blob:
    pieces = np.split(codes.reshape(-1, 1), range(_PIECE, codes.size, _PIECE))
    fields = (np.unpackbits(piece, axis=1, count=bits, bitorder="little") for piece in pieces)
    return Blob(
        f"uint{bits}", codes.shape, np.concatenate([np.packbits(x, bitorder="little") for x in fields])
    )


def kept(weight: Packed, dtype: str) -> Encoding | None:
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
    return Encoding(_AFFINE, {"data": _codes(weight), "scale": scale, "offset": offset})


def _kept_floats(weight: Packed, dtype: str) -> Encoding | None:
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
    table = Blob.of(np.nan_to_num(meanings).reshape(_table_shape(weight.shape)), dtype)
    return Encoding(
        _AFFINE, {"data": Encoding(_PALETTE, {"indices": _codes(weight), "lut": table}), "scale": scale}
    )


def _codes(weight: Packed) -> Blob:
    """Both pack from the lowest bit, but Core ML scales only codes of four or eight bits."""
    data = np.ascontiguousarray(weight.words).reshape(-1).view(np.uint8)
    if weight.bits in (4, 8):
        return Blob(f"uint{weight.bits}", weight.shape, data)
    fields = np.unpackbits(data, bitorder="little").reshape(*weight.shape, weight.bits)
    return _packed(np.packbits(fields, axis=-1, bitorder="little")[..., 0], 4 if weight.bits < 4 else 8)
