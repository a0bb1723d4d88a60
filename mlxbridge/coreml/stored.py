"""The tensors that a package stores, in its program or in its weight files."""

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.errors import PackageError


@dataclass(frozen=True)
class DType:
    name: str
    numpy: np.dtype
    bits: int
    blob_code: int = 0


# By their number in the MIL schema. Types narrower than a byte unpack to a byte.
DTYPES = {
    1: DType("bool", np.dtype(bool), 8),
    2: DType("string", np.dtype(str), 8),
    10: DType("fp16", np.dtype("f2"), 16, 1),
    11: DType("fp32", np.dtype("f4"), 32, 2),
    12: DType("fp64", np.dtype("f8"), 64),
    21: DType("int8", np.dtype("i1"), 8, 4),
    22: DType("int16", np.dtype("i2"), 16, 6),
    23: DType("int32", np.dtype("i4"), 32, 14),
    24: DType("int64", np.dtype("i8"), 64),
    25: DType("int4", np.dtype("i1"), 4, 8),
    31: DType("uint8", np.dtype("u1"), 8, 3),
    32: DType("uint16", np.dtype("u2"), 16, 7),
    33: DType("uint32", np.dtype("u4"), 32, 15),
    35: DType("uint4", np.dtype("u1"), 4, 11),
    36: DType("uint2", np.dtype("u1"), 2, 10),
    37: DType("uint1", np.dtype("u1"), 1, 9),
    38: DType("uint6", np.dtype("u1"), 6, 13),
    39: DType("uint3", np.dtype("u1"), 3, 12),
}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}

# What precedes each tensor in a weight file: a sentinel, its type, its size and where it starts.
_BLOB_HEADER = struct.Struct("<IIQQ")
_SENTINEL = 0xDEADBEEF
_LARGE_FILE = 1 << 27


def unpack_bits(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` unsigned fields of `packed`, which fill each byte from its lowest bit."""
    if 8 % bits:
        # Eight fields fill `bits` bytes, which are read as one word.
        words = np.zeros((ceil_div(packed.size, bits), 8), np.uint8)
        words[:, :bits] = np.pad(packed, (0, -packed.size % bits)).reshape(-1, bits)
        packed = words.view("<u8")[:, 0]
    fields = np.empty((packed.size, 8 if 8 % bits else 8 // bits), np.uint8)
    for place in range(fields.shape[1]):
        fields[:, place] = (packed >> place * bits) & (1 << bits) - 1
    return fields.reshape(-1)[:count]


@dataclass(frozen=True, slots=True, eq=False)
class Stored:
    """A constant. `data` is flat, and still packed for types narrower than a byte."""

    dtype: DType
    shape: tuple[int, ...]
    data: np.ndarray
    mapped: tuple[mmap.mmap, int] | None = None  # a large weight file, and where in it the data starts

    def release(self) -> None:
        """Drop its pages from this process's memory. The system still caches them for the next use."""
        if self.mapped:
            file, start = self.mapped
            before = start % mmap.PAGESIZE
            file.madvise(mmap.MADV_DONTNEED, start - before, self.data.nbytes + before)

    def array(self) -> np.ndarray:
        if self.dtype.bits >= 8:
            return self.data.reshape(self.shape)
        values = unpack_bits(self.data, self.dtype.bits, math.prod(self.shape))
        if self.dtype.name == "int4":
            values = (values << 4).view(np.int8) >> 4
        return values.reshape(self.shape)


class Store:
    """Turns a program's `Value` messages into constants. Weight files are mapped, never read whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._files: dict[str, mmap.mmap] = {}

    def read(self, value: Any, dtype: DType, shape: tuple[int, ...]) -> Stored:
        count = math.prod(shape)
        size = ceil_div(count * dtype.bits, 8)
        mapped = None
        if value.HasField("blobFileValue"):
            file, start, length = self._blob(value.blobFileValue.fileName, value.blobFileValue.offset, dtype)
            raw = memoryview(file)[start : start + length]
            mapped = (file, start) if len(file) > _LARGE_FILE and length > mmap.PAGESIZE else None
        else:
            tensor = value.immediateValue.tensor
            field = tensor.WhichOneof("value")
            if field is None:
                raise PackageError("a constant is not a tensor")
            raw = getattr(tensor, field).values
            if field != "bytes":
                if len(raw) != count:
                    raise PackageError(f"a constant of shape {shape} holds {len(raw)} values")
                return Stored(dtype, shape, np.array(raw[:], dtype.numpy))
        if len(raw) != size:
            raise PackageError(f"a {dtype.name} constant of shape {shape} holds {len(raw)} bytes")
        return Stored(dtype, shape, np.frombuffer(raw, dtype.numpy if dtype.bits >= 8 else np.uint8), mapped)

    def _blob(self, name: str, offset: int, dtype: DType) -> tuple[mmap.mmap, int, int]:
        """The file, where the tensor starts in it, and its bytes."""
        if name not in self._files:
            path = inside(self._folder, name.removeprefix("@model_path/"))
            if not path.stat().st_size:
                raise PackageError("its weight file is truncated")
            with path.open("rb") as file:
                self._files[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = self._files[name]
        if offset + _BLOB_HEADER.size > len(mapped):
            raise PackageError("its weight file is truncated")
        sentinel, code, size, start = _BLOB_HEADER.unpack_from(mapped, offset)
        if sentinel != _SENTINEL or code != dtype.blob_code:
            raise PackageError(f"its weight file has no {dtype.name} tensor at byte {offset}")
        if start + size > len(mapped):
            raise PackageError("its weight file is truncated")
        return mapped, start, size


def inside(folder: Path, name: str) -> Path:
    """The file that a package calls `name`, which may not climb out of `folder`.

    Links are followed, since download caches build their folders from them.
    """
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise PackageError(f"it points outside itself, to {name!r}")
    if not os.path.isfile(folder / name):
        raise PackageError(f"its file {name!r} is missing")
    return folder / name
