"""Finds the arrays that a function holds, and notices when any of them changes."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxbridge.arrays import alias
from mlxbridge.internals.export import same_arrays
from mlxbridge.internals.wrappers import WRAPPERS, held_by

# Reads one attribute, item, closure cell or global as it is now.
Link = Callable[[], Any]

_SETTINGS = (type(None), bool, int, float, str)
_MISSING = object()


class Weights:
    """A snapshot of the arrays that `fn` can reach through its closure, globals and attributes.

    It includes the settings of modules, such as their training mode.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._links: list[tuple[Link, Any]] = []
        self.arrays: list[mx.array] = []
        self._host: list[tuple[np.ndarray, np.ndarray]] = []
        # For each object, the links to it and their holders. Only those that lead to weights are kept.
        reached: dict[int, list[tuple[Link, Any]]] = {id(fn): []}
        pending, relevant = deque([fn]), deque[Any]()
        while pending:
            holder: Any = pending.popleft()
            if isinstance(holder, mx.array | np.ndarray | nn.Module):
                relevant.append(holder)
            for link in _links(holder):
                child = link()
                if not isinstance(child, _SETTINGS):
                    if id(child) not in reached:
                        pending.append(child)
                    reached.setdefault(id(child), []).append((link, holder))
                elif isinstance(holder, nn.Module):
                    self._links.append((link, child))
        while relevant:
            self._keep(relevant.popleft(), reached, relevant)
        self._aliases = list(map(alias, self.arrays))

    def _keep(self, found: Any, reached: dict[int, list[tuple[Link, Any]]], relevant: deque[Any]) -> None:
        if id(found) not in reached:
            return
        if isinstance(found, mx.array):
            self.arrays.append(found)
        elif isinstance(found, np.ndarray):
            self._host.append((found, found.copy()))
        elif isinstance(found, dict | list):
            self._links.append((found.__len__, len(found)))
        for link, holder in reached.pop(id(found)):
            self._links.append((link, found))
            relevant.append(holder)

    def changed(self) -> bool:
        return (
            not all(_same(link(), before) for link, before in self._links)
            or any(now.tobytes() != before.tobytes() for now, before in self._host)
            or not all(same_arrays(self._aliases, self.arrays))
        )


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(before, _SETTINGS) and type(now) is type(before) and now == before)


def _links(holder: Any) -> Iterator[Link]:
    if isinstance(holder, type | ModuleType | mx.array):
        return
    if isinstance(holder, dict):
        yield from (partial(holder.get, key, _MISSING) for key in holder)
    elif isinstance(holder, list | tuple):
        yield from (partial(_item, holder, i) for i in range(len(holder)))
    elif isinstance(holder, FunctionType):
        yield from _function_links(holder)
    elif isinstance(holder, MethodType | partial):
        names = ("__self__", "__func__") if isinstance(holder, MethodType) else ("func", "args", "keywords")
        yield from (partial(getattr, holder, name) for name in names)
    elif isinstance(holder, WRAPPERS):
        yield from _links(held_by(holder))
        return
    elif not _is_library(type(holder).__module__):
        yield from (partial(getattr, holder, name, _MISSING) for name in getattr(holder, "__slots__", ()))
    if isinstance(holder, nn.Module) or not _is_library(type(holder).__module__):
        attributes = getattr(holder, "__dict__", {})
        yield from (partial(attributes.get, name, _MISSING) for name in attributes)
        # Its methods may read globals.
        for methods in map(vars, type(holder).__mro__):
            yield from (
                partial(methods.get, name) for name in methods if isinstance(methods[name], FunctionType)
            )


def _function_links(fn: FunctionType) -> Iterator[Link]:
    yield from (partial(_contents, cell) for cell in fn.__closure__ or ())
    yield from (partial(getattr, fn, name) for name in ("__defaults__", "__kwdefaults__"))
    if _is_library(fn.__module__):
        return
    names = set(_names(fn.__code__))
    # Those of imported modules too, as in `settings.weight`.
    imported = [x for name in names if isinstance(x := fn.__globals__.get(name), ModuleType)]
    for scope in (fn.__globals__, *(vars(x) for x in imported if not _is_library(x.__name__))):
        yield from (partial(scope.get, name, _MISSING) for name in names & scope.keys())


def _is_library(module: str | None) -> bool:
    """Whether a module is known to keep none of a user's weights in its globals or its objects."""
    package = (module or "").partition(".")[0]
    return package in ("mlx", "mlxbridge", "numpy", "scipy") or (
        package in sys.stdlib_module_names and package not in ("types", "argparse")
    )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _item(items: list[Any] | tuple[Any, ...], i: int) -> Any:
    return items[i] if i < len(items) else _MISSING


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
