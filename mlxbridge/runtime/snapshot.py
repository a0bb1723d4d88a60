"""Records all that a function can reach, and notices quickly when any of it changes."""

import ctypes
import site
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, call, is_, methodcaller
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import alias
from mlxbridge.internals.instances import instance_offset
from mlxbridge.internals.wrappers import WRAPPERS, held_by

_PLAIN = (type(None), bool, int, float, complex, str, bytes, mx.Dtype)
_MISSING = object()
# The globals of installed code are followed only where it uses MLX.
_INSTALLED = tuple(site.getsitepackages())


class Snapshot:
    """Of the objects behind `fn`'s closure, globals, attributes and classes, down to arrays and numbers.

    Each holder is kept as a live view of its contents, so that a check is a few loops in C.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.arrays: list[mx.array] = []
        self._views: list[Collection[Any]] = []
        # For what has no live view: each reads one cell, slot or global as it is now.
        self._readers: list[Callable[[], Any]] = []
        self._objects: list[Any] = []
        self._buffers: list[np.ndarray] = []
        seen = {id(fn): fn}
        pending = [fn]
        while pending:
            for child in self._watch(pending.pop()):
                if not isinstance(child, _PLAIN) and id(child) not in seen:
                    seen[id(child)] = child
                    pending.append(child)
        # `x += 1` leaves the Python object, and changes its pointer to MLX's node. An alias keeps the old
        # node alive, so that no new one gets its address.
        self._aliases = list(map(alias, self.arrays))
        self._pointers = [ctypes.c_size_t.from_address(id(x) + instance_offset()) for x in self.arrays]
        self._contents = self._current_contents()
        self._numbers = self._current_numbers()

    @property
    def has_host_arrays(self) -> bool:
        return bool(self._buffers)

    def is_stale(self) -> bool:
        return self._current_numbers() != self._numbers or not all(
            map(is_, self._current_contents(), self._contents)
        )

    def _current_contents(self) -> list[Any]:
        objects = self._objects
        return [
            *chain.from_iterable(self._views),
            *map(call, self._readers),
            *map(type, objects),
            *map(vars, objects),
        ]

    def _current_numbers(self) -> list[Any]:
        return [
            *map(len, self._views),
            *map(attrgetter("value"), self._pointers),
            *map(methodcaller("tobytes"), self._buffers),
        ]

    def _watch(self, holder: Any) -> Iterator[Any]:
        """Start to watch one object, and give what it holds."""
        if isinstance(holder, mx.array):
            self.arrays.append(holder)
        elif isinstance(holder, np.ndarray):
            self._buffers.append(holder)
        elif isinstance(holder, FunctionType):
            yield from self._read(_variables(holder))
        elif isinstance(holder, WRAPPERS):
            yield from held_by(holder)
        elif isinstance(holder, type):
            if not _is_library(holder.__module__) or holder.__module__.startswith("mlx.nn"):
                yield from self._view(vars(holder))
                yield from holder.__bases__
        elif not isinstance(holder, ModuleType):
            yield from self._watch_instance(holder)

    def _watch_instance(self, holder: Any) -> Iterator[Any]:
        kind = type(holder)
        if isinstance(holder, dict):
            yield from self._view(holder)
        elif isinstance(holder, list | set | deque | bytearray):
            self._views.append(holder)
            yield from holder
        elif isinstance(holder, tuple | frozenset):
            yield from holder
        for wrapper, names in _WRAPPED.items():
            if isinstance(holder, wrapper):
                yield from (getattr(holder, name) for name in names)
        if _is_library(kind.__module__) and not kind.__module__.startswith("mlx.nn"):
            return
        yield kind
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        yield from self._read(partial(getattr, holder, name, _MISSING) for name in slots)
        if isinstance(getattr(holder, "__dict__", None), dict):
            self._objects.append(holder)
            yield vars(holder)

    def _view(self, mapping: Mapping[Any, Any]) -> Iterator[Any]:
        keys, values = (
            (dict.keys(mapping), dict.values(mapping))
            if isinstance(mapping, dict)
            else (mapping.keys(), mapping.values())
        )
        self._views += [keys, values] if mapping else [keys]
        return iter(list(values))

    def _read(self, readers: Iterator[Callable[[], Any]]) -> Iterator[Any]:
        for reader in readers:
            self._readers.append(reader)
            yield reader()


_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(lru_cache(abs)): ("__wrapped__",),
}


def _variables(fn: FunctionType) -> Iterator[Callable[[], Any]]:
    yield from (partial(_contents, cell) for cell in fn.__closure__ or ())
    is_installed = fn.__code__.co_filename.startswith(_INSTALLED)
    if _is_library(fn.__module__) or (is_installed and "mx" not in fn.__globals__):
        return
    yield from (
        partial(getattr, fn, name) for name in ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
    )
    names = set(_names(fn.__code__))
    # Those of imported modules too, as in `settings.weight`.
    scopes = [fn.__globals__]
    visited: set[ModuleType] = set()
    for scope in scopes:
        yield from (partial(scope.get, name, _MISSING) for name in names & scope.keys())
        modules = {x for name in names if isinstance(x := scope.get(name), ModuleType)} - visited
        visited |= modules
        scopes += [vars(module) for module in modules if not _is_library(module.__name__)]


def _is_library(module: str | None) -> bool:
    """Whether a module is known to keep none of a user's state in its globals or its objects."""
    package = (module or "").partition(".")[0]
    return package in ("mlx", "mlxbridge", "numpy", "scipy", "torch") or (
        package in sys.stdlib_module_names and package not in ("types", "argparse", "collections")
    )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
