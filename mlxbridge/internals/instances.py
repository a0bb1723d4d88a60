"""Where the C++ array lies inside an `mx.array`, which is private to nanobind."""

import ctypes
from functools import cache

import mlx.core as mx

from mlxbridge.arrays import alias
from mlxbridge.internals.checks import assumption

_SHARED_POINTER_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)  # which is all that a C++ array holds


def _stated_offset(x: mx.array) -> int:
    """nanobind writes it right after Python's own header."""
    return ctypes.c_int32.from_address(id(x) + object.__basicsize__).value


def _pointer_at(x: mx.array, offset: int) -> int:
    return ctypes.c_size_t.from_address(id(x) + offset).value


@assumption("where an mx.array keeps its C++ array")
def _check_layout() -> bool:
    x, other = mx.array(1), mx.array(1)
    same, offset = alias(x), _stated_offset(x)
    if not object.__basicsize__ < offset <= mx.array.__basicsize__ - _SHARED_POINTER_BYTES:
        return False
    shared = _pointer_at(x, offset) == _pointer_at(same, offset) != _pointer_at(other, offset)
    x += 1
    replaced = _pointer_at(x, offset) != _pointer_at(same, offset)
    return shared and replaced and _stated_offset(same) == _stated_offset(other) == offset


@cache
def instance_offset() -> int:
    """The C++ array of `x` is at `id(x) + instance_offset()`. It begins with the pointer to its node."""
    _check_layout()
    return _stated_offset(mx.array(1))


def node_address(x: mx.array) -> int:
    """Equal for two handles on one array, and another after `x += 1`. Unique only while that array lives."""
    return _pointer_at(x, instance_offset())
