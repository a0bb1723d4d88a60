"""MLX arrays as addresses that a kernel built for the CPU can read and write."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import host_view
from mlxbridge.internals.tracers import has_values
from mlxbridge.msl.toolchain import CannotLaunch

# Below this many elements, copying an array in is quicker than waking MLX's stream to make one.
_SMALL = 1 << 16
_MARGIN = 1 << 16


@dataclass(slots=True)
class HostArray:
    """The memory from `start` on. With negative strides, element 0 is `offset` bytes into it."""

    array: Any  # keeps the memory alive
    start: int
    bytes: int
    element_bytes: int
    offset: int = 0

    @property
    def address(self) -> int:
        return self.start + self.offset

    def argument(self, role: str) -> "HostArray":
        """What a parameter receives: this array, or its shape, strides or ndim."""
        if role == "shape":
            return _integers(ctypes.c_int32, self.array.shape)
        if role == "strides":
            view = memoryview(self.array)
            return _integers(ctypes.c_int64, [stride // view.itemsize for stride in view.strides or ()])
        return _integers(ctypes.c_int32, [self.array.ndim]) if role == "ndim" else self

    def isolated(self) -> "HostArray":
        """A copy with unused memory on both sides, so that a near miss cannot land in another array."""
        margin = max(_MARGIN, self.bytes)
        block = np.empty(self.bytes + 2 * margin, np.uint8)
        start = block.ctypes.data + margin
        ctypes.memmove(start, self.start, self.bytes)
        return replace(self, array=block, start=start)


def _integers(kind: Any, values: Sequence[int]) -> HostArray:
    array = (kind * len(values))(*values)
    return HostArray(array, ctypes.addressof(array), ctypes.sizeof(array), ctypes.sizeof(kind))


def _dense(x: Any) -> HostArray:
    start = ctypes.addressof(ctypes.c_char.from_buffer(x)) if x.size else 0
    return HostArray(x, start, x.nbytes, x.itemsize)


def _strided(x: mx.array) -> HostArray:
    view = host_view(x)
    low, high = np.lib.array_utils.byte_bounds(view)
    return HostArray(x, low, high - low, x.itemsize, view.ctypes.data - low)


def evaluate(inputs: Sequence[mx.array], row_contiguous: bool) -> list[HostArray]:
    if not has_values(*inputs):
        raise CannotLaunch(
            "a kernel on the CPU or in the emulator needs its inputs' values, so it cannot run under "
            "mx.vmap or mx.compile; mx.disable_compile() lifts the second limit"
        )
    arrays = []
    for x in inputs:
        if not x.size or memoryview(cast(Any, x)).c_contiguous:
            arrays.append(_dense(x))
        else:
            arrays.append(_dense(mx.contiguous(x, stream=mx.cpu)) if row_contiguous else _strided(x))
    return arrays


def allocate(
    shapes: Sequence[Sequence[int]], dtypes: Sequence[mx.Dtype], value: float | None, *, poison: bool
) -> list[HostArray]:
    """Fresh arrays, filled with `value`. Without one, `poison` makes floats NaN and integers all ones."""
    arrays = [_fresh(tuple(shape), dtype, value) for shape, dtype in zip(shapes, dtypes, strict=True)]
    mx.eval(*arrays)
    outputs = [_dense(array) for array in arrays]
    if poison and value is None:
        for output in outputs:
            ctypes.memset(output.start, 1 if output.array.dtype == mx.bool_ else 0xFF, output.bytes)
    return outputs


def _fresh(shape: tuple[int, ...], dtype: mx.Dtype, value: float | None) -> mx.array:
    if math.prod(shape) < _SMALL:
        return mx.array(
            np.full(shape, value, np.float32) if value else np.zeros(shape, np.float32), dtype=dtype
        )
    return mx.full(shape, float(value or 0), dtype, stream=mx.cpu)
