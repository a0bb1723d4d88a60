"""One cache for the windows, twiddles and index tables that are built on the host."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from threading import Lock
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from mlxbridge.msl.replay import lend, recall

P = ParamSpec("P")
T = TypeVar("T")

# A table can be as long as a signal, so a limit on their number would not bound memory.
BUDGET_BYTES = 256 << 20
_OVERHEAD_BYTES = 64 << 10
_LARGE_BYTES = 256 << 10

_tables: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_held_bytes = 0
_lock = Lock()


def cached(build: Callable[P, T]) -> Callable[P, T]:
    """Remember what `build` returns, an array or a tuple of them, for hashable arguments.

    Callers share the result: copy it before handing it to a user, who may assign into it.
    """

    @wraps(build)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (build, args, *kwargs.items())
        with _lock:
            if key in _tables:
                _tables.move_to_end(key)
                return _tables[key][0]
        table = build(*args, **kwargs)
        _remember(key, table)
        return table

    return lookup


@cached
def integers(*values: int) -> mx.array:
    """A kernel's sizes. Padding keeps them out of MLX's pool of scalars, which CUDA reads from the host."""
    return mx.array([*values, 0, 0], mx.uint32)


@cached
def floats(*values: float) -> mx.array:
    """A kernel's factors, padded as its `integers` are."""
    return mx.array([*values, 0, 0], mx.float32)


def _remember(key: Hashable, table: Any) -> None:
    global _held_bytes
    size = _OVERHEAD_BYTES + sum(part.nbytes for part in _parts(table))
    with _lock:
        if key not in _tables and size <= BUDGET_BYTES:
            _tables[key] = table, size
            _held_bytes += size
            for part in filter(_is_large, _parts(table)):
                lend(part)
        while _held_bytes > BUDGET_BYTES:
            _, (oldest, freed) = _tables.popitem(last=False)
            _held_bytes -= freed
            for part in filter(_is_large, _parts(oldest)):
                recall(part)


def _parts(table: Any) -> tuple[Any, ...]:
    return table if isinstance(table, tuple) else (table,)


def _is_large(part: Any) -> bool:
    return isinstance(part, mx.array) and part.nbytes > _LARGE_BYTES
