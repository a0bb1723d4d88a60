"""Stores each constant once, for all the functions of a package."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxbridge.arrays import host_view
from mlxbridge.coreml.writer.tensors import WeightFile
from mlxbridge.formats import WeightReport
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.packed import Packed
from mlxbridge.weights.blobs import NUMPY_TYPES
from mlxbridge.weights.encodings import Encoding, dense, encoding_of


@dataclass(frozen=True, eq=False)
class ConstantOp:
    """An op that makes a constant, from `Value` messages and other such ops."""

    op: str
    parts: dict[str, Any]


class WeightStore:
    def __init__(self, file: WeightFile, compression: str | None) -> None:
        self._file, self._compression = file, compression
        # An entry keeps its arrays alive, so that no other can come to have their addresses.
        self._seen: dict[Hashable, tuple[ConstantOp, list[np.ndarray]]] = {}
        self._plain: dict[Hashable, ConstantOp] = {}
        self._saved_bytes, self._error = 0, 0.0

    def store(self, x: Var, channel_axis: int) -> ConstantOp:
        data = x.data
        assert data is not None
        sources = data.arrays if isinstance(data, Packed) else [data]
        views = [host_view(source) for source in sources]
        is_weight = x.is_weight and self._compression == "int8"
        key = x.dtype, x.shape, is_weight, *(str(source.dtype) for source in sources), *map(_identity, views)
        if key not in self._seen:
            encoding = encoding_of(x, self._compression, channel_axis)
            self._seen[key] = self._counted(encoding, x) if encoding else self._whole(x), views
        return self._seen[key][0]

    def report(self) -> WeightReport:
        size = self._file.stored_bytes
        return WeightReport(self._compression, size, size + self._saved_bytes, self._error)

    def _whole(self, x: Var) -> ConstantOp:
        tensor = dense(x)
        key = tensor.dtype, tensor.shape, tensor.digest
        if key not in self._plain:
            self._plain[key] = ConstantOp("const", {"val": self._file.message(tensor)})
        return self._plain[key]

    def _counted(self, encoding: Encoding, x: Var) -> ConstantOp:
        before = self._file.stored_bytes
        stored = self._written(encoding)
        if added := self._file.stored_bytes - before:
            self._saved_bytes += math.prod(x.shape) * np.dtype(NUMPY_TYPES[x.dtype]).itemsize - added
        self._error = max(self._error, encoding.error)
        return stored

    def _written(self, encoding: Encoding) -> ConstantOp:
        parts = {
            name: self._written(part) if isinstance(part, Encoding) else self._file.message(part)
            for name, part in encoding.parts.items()
        }
        return ConstantOp(encoding.op, parts)


def _identity(view: np.ndarray) -> Hashable:
    """Equal for equal arrays that are tiny, or that are views of the same memory."""
    return view.tobytes() if view.size < 64 else (view.ctypes.data, view.shape, view.strides)
