"""Installs stand-ins for functions while any thread needs them. They act only in the threads that do."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Generic, TypeVar

from mlxbridge.internals.patching import Replacement, attribute, patch
from mlxbridge.internals.wrappers import Callee

State = TypeVar("State")


class Interception(Generic[State]):
    """A stand-in is called with the thread's state, the real function and its arguments.

    Args:
        stand_ins: Each with the owner and the name of the function that it replaces.

    Attributes:
        pairs: While they are installed, each real function with what is in its place.
    """

    def __init__(self, stand_ins: Sequence[tuple[Any, str, Callee]]) -> None:
        self.pairs: list[tuple[Callee, Callee]] = []
        self._stand_ins = stand_ins
        self._state: ContextVar[State | None] = ContextVar("state", default=None)
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def acting(self, state: State | None) -> Iterator[None]:
        """With None they are installed, but this thread gets the real functions."""
        with self._lock:
            if not self._users:
                self._install()
            self._users += 1
        token = self._state.set(state)
        try:
            yield
        finally:
            self._state.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()
                    self.pairs = []

    def _install(self) -> None:
        replacements, pairs = [], []
        for owner, name, stand_in in self._stand_ins:
            real = attribute(owner, name)
            dispatch = self._dispatching(real, stand_in)
            replacements.append(Replacement(owner, name, dispatch))
            pairs.append((real, dispatch))
        self._undo = patch(replacements)
        self.pairs = pairs

    def _dispatching(self, real: Callee, stand_in: Callee) -> Callee:
        # In a tuple, where a scan of the heap for references to it leaves it alone.
        held = (real,)

        @wraps(real)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            state = self._state.get()
            return held[0](*args, **kwargs) if state is None else stand_in(state, *held, *args, **kwargs)

        return dispatch
