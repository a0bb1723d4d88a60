"""Constants as Core ML stores them: in the program when they are small, and else in the weight file."""

import math
import struct
from functools import lru_cache
from typing import Any, BinaryIO

from mlxbridge.coreml.tools import schema
from mlxbridge.weights.blobs import Blob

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
_LIST_FIELDS = {"bool": "bools", "string": "strings", "fp32": "floats", "int32": "ints"}

WEIGHT_FILE = "weights/weight.bin"
# coremltools puts a tensor in the weight file from this many elements.
_FILE_FROM = 10
_ALIGNMENT = 64
_FILE_HEADER = struct.Struct("<II56x")
_FILE_VERSION = 2
_BLOB_HEADER = struct.Struct("<IIQQQ32x")
_SENTINEL = 0xDEADBEEF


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
