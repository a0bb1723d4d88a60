"""Installs the stand-ins while any thread traces. They act only in the threads that do."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import CellType
from typing import Any

from mlxbridge.graph.custom import CustomFunctions, Function
from mlxbridge.graph.stand_ins import STAND_INS, Trace
from mlxbridge.msl import tracing_kernels

_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _dispatching(real: Function, stand_in: Function) -> Function:
    # In a tuple, where `reaching_everywhere` leaves it alone.
    held = (real,)

    @wraps(real)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        trace = _trace.get()
        return held[0](*args, **kwargs) if trace is None else stand_in(trace, *held, *args, **kwargs)

    return dispatch


class _Installation:
    """Counts the traces under way: the first installs the stand-ins, and the last removes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._traces = 0
        self.replaced: list[tuple[Any, str, Function]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._traces += 1
            if self._traces == 1:
                for owner, name, stand_in in STAND_INS:
                    self.replaced.append((owner, name, real := getattr(owner, name)))
                    setattr(owner, name, _dispatching(real, stand_in))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._traces -= 1
            while self.replaced and not self._traces:
                setattr(*self.replaced.pop())


_installation = _Installation()


@contextmanager
def intercepting(custom: CustomFunctions) -> Iterator[None]:
    token = _trace.set(Trace(custom.recorder, custom))
    try:
        with _installation, tracing_kernels():
            yield
    finally:
        _trace.reset(token)


def stand_in_for(fn: Function) -> Function:
    """While tracing, what stands in for `fn` if it is one of MLX's functions or a partial of one."""
    if type(fn) is partial:
        return partial(stand_in_for(fn.func), *fn.args, **fn.keywords)
    return next((getattr(owner, name) for owner, name, real in _installation.replaced if real is fn), fn)


@contextmanager
def reaching_everywhere() -> Iterator[None]:
    """Scan the heap to replace earlier references too, as from `from mlx.core.linalg import solve`."""
    with _installation, ExitStack() as undo:
        stand_ins = {id(real): getattr(owner, name) for owner, name, real in _installation.replaced}
        for holder in gc.get_referrers(*(real for _, _, real in _installation.replaced)):
            if isinstance(holder, CellType):
                undo.callback(setattr, holder, "cell_contents", holder.cell_contents)
                holder.cell_contents = stand_ins[id(holder.cell_contents)]
            elif type(holder) is dict and "__wrapped__" not in holder:
                found = {key: x for key, x in list(holder.items()) if id(x) in stand_ins}
                undo.callback(holder.update, found)
                holder.update({key: stand_ins[id(x)] for key, x in found.items()})
        yield
