"""Quantised, palettised and sparse tensors."""

import math
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, along, op
from mlxbridge.coreml.stored import unpack_bits

_PIECE = 1 << 16


@op()
def dequantize(input: Array, scale: Array, zero_point: Any = 0, axis: Any = 0) -> Array:
    shifted = input.astype(np.float32) - _per_channel(zero_point, axis, input)
    return shifted * _per_channel(scale, axis, input)


@op()
def quantize(input: Array, scale: Array, output_dtype: str, zero_point: Any = 0, axis: Any = 0) -> Array:
    limits = np.iinfo(output_dtype)
    levels = np.rint(input / _per_channel(scale, axis, input)) + _per_channel(zero_point, axis, input)
    return levels.clip(limits.min, limits.max)


def _per_channel(values: Any, axis: Any, x: Array) -> Any:
    return along(values, axis, x.ndim) if np.ndim(values) else values


@op()
def constexpr_affine_dequantize(quantized_data: Array, **scaling: Any) -> Array:
    return dequantize(quantized_data, **scaling)


@op()
def constexpr_cast(source_val: Array, output_dtype: str) -> Array:
    return source_val


def _in_blocks(data: Array, counts: tuple[int, ...]) -> tuple[Array, list[int]]:
    """`data` with each axis split into (block, place in block), and the shape of one value per block."""
    split = [n for size, count in zip(data.shape, counts, strict=True) for n in (count, size // count)]
    return data.reshape(split), [n for count in counts for n in (count, 1)]


@op()
def constexpr_blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Array:
    blocks, per_block = _in_blocks(data.astype(np.float32), scale.shape)
    if offset is not None:
        blocks -= offset.reshape(per_block)
    blocks *= scale.reshape(per_block)
    return blocks.reshape(data.shape)


@op(exact=True)
def constexpr_lut_to_dense(
    indices: Array, lut: Array, vector_axis: Any = 0, shape: Array | None = None
) -> Array:
    if shape is not None:  # before iOS 18: one table, and indices packed into bytes
        return lut[unpack_bits(indices, lut.size.bit_length() - 1, int(shape.prod()))].reshape(shape)
    *counts, entries, width = lut.shape
    if lut.size == entries:
        return _looked_up(lut.reshape(-1), indices)
    blocks, per_block = _in_blocks(indices, tuple(counts))
    first_entries = entries * np.arange(math.prod(counts), dtype=np.int32).reshape(per_block)
    vectors = lut.reshape(-1, width).take((blocks + first_entries).reshape(indices.shape), 0)
    axis = int(vector_axis) % indices.ndim
    return np.moveaxis(vectors, -1, axis + 1).reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])


def _looked_up(table: Array, indices: Array) -> Array:
    """A piece at a time, since NumPy first widens the indices to 64 bits."""
    flat, values = indices.reshape(-1), np.empty(indices.size, table.dtype)
    for start in range(0, flat.size, _PIECE):
        table.take(flat[start : start + _PIECE], out=values[start : start + _PIECE], mode="clip")
    return values.reshape(indices.shape)


@op(exact=True)
def constexpr_sparse_to_dense(nonzero_data: Array, mask: Array, shape: Array | None = None) -> Array:
    if shape is not None:
        mask = unpack_bits(mask, 1, int(shape.prod())).reshape(shape)
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


@op(exact=True)
def constexpr_lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: Any = 0
) -> tuple[Array, Array]:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    mask = indices_mask.repeat(lut.shape[-1], int(vector_axis))
    return mask, constexpr_lut_to_dense(indices, lut, vector_axis)[mask != 0]


@op()
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, **scaling: Any
) -> tuple[Array, Array]:
    data = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return data_mask, constexpr_blockwise_shift_scale(data, **scaling)[data_mask != 0]
