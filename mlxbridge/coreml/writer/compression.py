"""Weights in Core ML's compressed forms, which it expands as it loads or runs them."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.coreml.packed import Packed
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.coreml.writer.tensors import Tensor, converted

# "keep" leaves MLX's quantised weights at their size. Without it they are expanded, since the Neural
# Engine cannot run a scale for each group. The others are forms that it runs.
COMPRESSIONS = ("keep", "int8", "palette8", "palette6", "palette4")

# As in coremltools: a smaller weight saves little, and is often a sensitive one.
SMALLEST_COMPRESSED = 2048
# coremltools clusters exactly, without scikit-learn, when it has this many float16 values.
_EXACT_CLUSTERING = 10_000
_AFFINE = "constexpr_blockwise_shift_scale"
_PALETTE = "constexpr_lut_to_dense"
# What the codes of MLX's floating-point formats stand for.
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Encoding:
    """An op that makes a constant, and what it is made from. `error` is relative, and root mean square."""

    op: str
    parts: dict[str, "Tensor | Encoding"]
    error: float = 0.0


def compressed(weight: Tensor, compression: str, channel_axis: int) -> Encoding | None:
    """None for a table that holds infinities or NaNs, which no scale survives."""
    values = weight.data.astype(np.float32)
    if not np.isfinite(values).all():
        return None
    passes = import_coremltools().optimize.coreml._quantization_passes
    if compression == "int8":
        return _per_channel(passes.linear_quantize_weights, values, weight.dtype, channel_axis)
    return _palette(passes.palettize_weights, values, weight.dtype, int(compression.removeprefix("palette")))


def _per_channel(quantizer: Any, values: np.ndarray, dtype: str, channel_axis: int) -> Encoding:
    blocks = [int(axis == channel_axis) for axis in range(values.ndim)]
    with np.errstate(all="ignore"):
        found = quantizer.blockwise_compress(values, 8, "LINEAR_SYMMETRIC", True, blocks)
    data, scale = (
        Tensor("int8", values.shape, np.ascontiguousarray(found.data)),
        Tensor.of(found.scale, dtype),
    )
    error = _error(values, data.data * scale.data.astype(np.float32))
    return Encoding(_AFFINE, {"data": data, "scale": scale}, error)


def _palette(palettizer: Any, values: np.ndarray, dtype: str, bits: int) -> Encoding:
    # A power of two brings any values into float16's range, exactly.
    unit = 2.0 ** math.frexp(float(np.abs(values).max()))[1]
    sample = np.tile((values / unit).astype(np.float16).reshape(-1), -(-_EXACT_CLUSTERING // values.size))
    found = palettizer.blockwise_compress(sample, "KMEANS", bits, [0])
    codes = np.asarray(found.indices[: values.size], np.uint8).reshape(values.shape)
    table = Tensor.of(found.lut.astype(np.float32).reshape(_table_shape(values.shape)) * unit, dtype)
    error = _error(values, table.data.astype(np.float32).reshape(-1)[codes])
    return Encoding(_PALETTE, {"indices": _packed(codes, bits), "lut": table}, error)


def _table_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*(1,) * len(shape), -1, 1)


def _error(values: np.ndarray, restored: np.ndarray) -> float:
    return float(np.linalg.norm(restored - values) / (np.linalg.norm(values) or 1))


def _packed(codes: np.ndarray, bits: int) -> Tensor:
    fields = np.unpackbits(codes.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return Tensor(f"uint{bits}", codes.shape, np.packbits(fields, bitorder="little"))


def kept(weight: Packed, dtype: str) -> Encoding | None:
    """MLX's own codes and scales, or None where `dtype` cannot hold the scales."""
    if weight.biases is None:
        return _kept_floats(weight, dtype)
    scales, biases = (converted(x, "fp32").data for x in (weight.scales, weight.biases))
    # MLX computes scale * code + bias, and Core ML scale * (code - offset).
    with np.errstate(all="ignore"):
        offset = Tensor.of(np.where(biases == 0, 0, -biases / scales), dtype)
    scale = Tensor.of(scales, dtype)
    if not np.isfinite([scale.data, offset.data]).all():
        return None
    return Encoding(_AFFINE, {"data": _codes(weight), "scale": scale, "offset": offset})


def _kept_floats(weight: Packed, dtype: str) -> Encoding | None:
    """A palette of what the codes stand for, and then a scale for each group."""
    if weight.mode == "nvfp4":
        scale = converted(mx.from_fp8(weight.scales, mx.float32), dtype)
    else:
        scale = Tensor.of(np.exp2(np.asarray(weight.scales) - 127.0), dtype)
    if not np.isfinite(scale.data).all():
        return None
    meanings = (
        _FP4 if weight.bits == 4 else np.asarray(mx.from_fp8(mx.arange(256, dtype=mx.uint8), mx.float32))
    )
    table = Tensor.of(np.nan_to_num(meanings).reshape(_table_shape(weight.shape)), dtype)
    return Encoding(
        _AFFINE, {"data": Encoding(_PALETTE, {"indices": _codes(weight), "lut": table}), "scale": scale}
    )


def _codes(weight: Packed) -> Tensor:
    """Both pack from the lowest bit, but Core ML scales only codes of four or eight bits."""
    data = np.ascontiguousarray(weight.words).reshape(-1).view(np.uint8)
    if weight.bits in (4, 8):
        return Tensor(f"uint{weight.bits}", weight.shape, data)
    fields = np.unpackbits(data, bitorder="little").reshape(*weight.shape, weight.bits)
    return _packed(np.packbits(fields, axis=-1, bitorder="little")[..., 0], 4 if weight.bits < 4 else 8)
