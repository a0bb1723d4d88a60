"""A constant's bytes, in the dtype that a package stores."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div, host_view

NUMPY_TYPES = {"bool": np.bool_, "fp16": np.float16, "fp32": np.float32, "int32": np.int32}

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

    @classmethod
    def of_codes(cls, codes: np.ndarray, bits: int) -> "Blob":
        """From a byte for each code."""
        if bits == 8:
            return cls.of(codes, "uint8")
        # Eight codes fill `bits` bytes, which are made as one word.
        octets = np.pad(codes.reshape(-1), (0, -codes.size % 8)).reshape(-1, 8)
        words = np.zeros(len(octets), "<u8")
        for place in range(8):
            words |= octets[:, place].astype("<u8") << place * bits
        packed = words.view(np.uint8).reshape(-1, 8)[:, :bits].flatten()
        return cls(f"uint{bits}", codes.shape, packed[: ceil_div(codes.size * bits, 8)])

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
