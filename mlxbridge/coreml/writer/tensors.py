"""Constants as Core ML stores them: in the program when they are small, and else in the weight file."""

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import host_view
from mlxbridge.coreml.tools import schema

# The name in MIL's schema, and the code in a weight file.
_TYPES = {
    "bool": ("BOOL", 0),
    "string": ("STRING", 0),
    "fp16": ("FLOAT16", 1),
    "fp32": ("FLOAT32", 2),
    "uint8": ("UINT8", 3),
    "int8": ("INT8", 4),
    "uint4": ("UINT4", 11),
    "uint6": ("UINT6", 13),
    "int32": ("INT32", 14),
}
NUMPY_TYPES = {"bool": np.bool_, "fp16": np.float16, "fp32": np.float32, "int32": np.int32}
_LIST_FIELDS = {"bool": "bools", "string": "strings", "fp32": "floats", "int32": "ints"}

WEIGHT_FILE = "weights/weight.bin"
# coremltools puts a tensor in the weight file from this many elements.
_FILE_FROM = 10
_ALIGNMENT = 64
_FILE_HEADER = struct.Struct("<II56x")
_FILE_VERSION = 2
_BLOB_HEADER = struct.Struct("<IIQQQ32x")
_SENTINEL = 0xDEADBEEF
# Elements converted at a time, so that temporaries stay in the cache.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Blob:
    """`data` is in C order. Values narrower than a byte are packed, from each byte's lowest bit."""

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, values: Any, dtype: str) -> "Blob":
        with np.errstate(over="ignore"):
            data = np.asarray(values, NUMPY_TYPES.get(dtype), order="C")
        return cls(dtype, data.shape, data)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data.data).digest()


def converted(x: mx.array, dtype: str) -> Blob:
    source = host_view(x)
    if x.dtype != mx.bfloat16:
        return Blob.of(source, dtype)
    bits, table = source.reshape(-1), _bfloat16_table(dtype)
    values = np.empty(bits.size, table.dtype)
    for start in range(0, bits.size, _CHUNK):
        table.take(bits[start : start + _CHUNK], out=values[start : start + _CHUNK], mode="wrap")
    return Blob(dtype, source.shape, values.reshape(source.shape))


@cache
def _bfloat16_table(dtype: str) -> np.ndarray:
    """Looking values up is several times faster than NumPy's or MLX's conversion to float16 on a CPU."""
    with np.errstate(invalid="ignore"):
        return Blob.of((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32), dtype).data


@lru_cache(maxsize=4096)
def type_message(dtype: str, shape: tuple[int, ...]) -> Any:
    spec = schema().MIL_pb2
    dimensions = [{"unknown": {}} if size is None else {"constant": {"size": size}} for size in shape]
    return spec.ValueType(
        tensorType={"dataType": _TYPES[dtype][0], "rank": len(shape), "dimensions": dimensions}
    )


def inline_message(tensor: Blob) -> Any:
    value = schema().MIL_pb2.Value(type=type_message(tensor.dtype, tensor.shape))
    if field := _LIST_FIELDS.get(tensor.dtype):
        getattr(value.immediateValue.tensor, field).values.extend(tensor.data.reshape(-1).tolist())
    else:
        value.immediateValue.tensor.bytes.values = tensor.data.tobytes()
    return value


class WeightFile:
    """Takes tensors one at a time, and stores equal ones once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[tuple[str, int, bytes], int] = {}
        self.stored_bytes = 0
        file.write(_FILE_HEADER.pack(0, _FILE_VERSION))

    def message(self, tensor: Blob) -> Any:
        """The value by which a program refers to `tensor`."""
        count = math.prod(tensor.shape)
        if count < _FILE_FROM or tensor.dtype == "bool":
            return inline_message(tensor)
        key = tensor.dtype, count, tensor.digest
        if key not in self._offsets:
            self._offsets[key] = self._append(tensor, count)
        place = {"fileName": f"@model_path/{WEIGHT_FILE}", "offset": self._offsets[key]}
        return schema().MIL_pb2.Value(type=type_message(tensor.dtype, tensor.shape), blobFileValue=place)

    def finish(self) -> None:
        self._file.seek(0)
        self._file.write(_FILE_HEADER.pack(len(self._offsets), _FILE_VERSION))

    def _append(self, tensor: Blob, count: int) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, size = self._file.tell(), tensor.data.nbytes
        spare_bits = 8 * size % count
        self._file.write(
            _BLOB_HEADER.pack(_SENTINEL, _TYPES[tensor.dtype][1], size, offset + _ALIGNMENT, spare_bits)
        )
        self._file.write(tensor.data.data)
        self.stored_bytes += size
        return offset
