"""Installs the stand-ins while any thread traces. They act only in the threads that do."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import CellType
from typing import Any

from mlxbridge.capture.custom import CustomFunctions
from mlxbridge.capture.stand_ins import STAND_INS, Trace
from mlxbridge.internals.patching import Replacement, attribute, patch
from mlxbridge.internals.wrappers import Callee
from mlxbridge.msl import tracing_kernels

_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _dispatching(real: Callee, stand_in: Callee) -> Callee:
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
        self._undo = ExitStack()
        # Each real function, with what is installed in its place.
        self.pairs: list[tuple[Callee, Callee]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._traces:
                self._install()
            self._traces += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._traces -= 1
            if not self._traces:
                self._undo.close()
                self.pairs = []

    def _install(self) -> None:
        replacements, pairs = [], []
        for owner, name, stand_in in STAND_INS:
            real = attribute(owner, name)
            dispatch = _dispatching(real, stand_in)
            replacements.append(Replacement(owner, name, dispatch))
            pairs.append((real, dispatch))
        self._undo = patch(replacements)
        self.pairs = pairs


_installation = _Installation()


@contextmanager
def intercepting(custom: CustomFunctions) -> Iterator[None]:
    token = _trace.set(Trace(custom.recorder, custom))
    try:
        with _installation, tracing_kernels():
            yield
    finally:
        _trace.reset(token)


def stand_in_for(fn: Callee) -> Callee:
    """While tracing, what stands in for `fn` if it is one of MLX's functions or a partial of one."""
    if type(fn) is partial:
        return partial(stand_in_for(fn.func), *fn.args, **fn.keywords)
    return next((dispatch for real, dispatch in _installation.pairs if real is fn), fn)


@contextmanager
def reaching_everywhere() -> Iterator[None]:
    """Scan the heap to replace earlier references too, as from `from mlx.core.linalg import solve`."""
    with _installation, patch(_earlier_references()):
        yield


def _earlier_references() -> list[Replacement]:
    stand_ins = {id(real): dispatch for real, dispatch in _installation.pairs}
    found = []
    for holder in gc.get_referrers(*(real for real, _ in _installation.pairs)):
        if isinstance(holder, CellType):
            found.append(Replacement(holder, "cell_contents", stand_ins[id(holder.cell_contents)]))
        elif type(holder) is dict and "__wrapped__" not in holder:
            # The namespace shares the dict, so that its items can be patched as attributes.
            namespace = _Namespace()
            namespace.__dict__ = holder
            names = [key for key, x in list(holder.items()) if id(x) in stand_ins and isinstance(key, str)]
            found += [Replacement(namespace, name, stand_ins[id(holder[name])]) for name in names]
    return found


class _Namespace:
    pass
