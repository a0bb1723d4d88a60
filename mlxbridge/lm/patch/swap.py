"""One of mlx-lm's functions and its replacement, which may be on in every thread or in some."""

import ast
import hashlib
import inspect
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from types import CodeType
from typing import Any

from mlxbridge.internals.patching import Replacement, patch

_lock = threading.Lock()


class Swap:
    """
    Args:
        owner: A module of `mlx_lm.models`, or a class in one.
        ours: The replacement for the first of `expected`.
        expected: The owner's functions whose work `ours` takes over, with their fingerprints.
    """

    def __init__(self, owner: str, ours: Callable[..., Any], /, **expected: str) -> None:
        self.owner = owner
        self.ours = ours
        self.expected = expected
        self.name = next(iter(expected))
        self._users = 0
        self._users_everywhere = 0
        self._here = ContextVar(f"{owner}.{self.name}", default=False)
        self._undo = ExitStack()

    def strangers(self) -> list[str]:
        """The expected functions that are missing, or whose code is not what `ours` was written for."""
        owner = self._find_owner()
        return [
            f"{self.owner}.{name}"
            for name, digest in self.expected.items()
            if fingerprint(getattr(owner, name, None)) != digest
        ]

    def everywhere(self) -> ExitStack:
        """Turn it on in every thread, and return what turns it off."""
        undo = ExitStack()
        self._count(1, everywhere=True)
        undo.callback(self._count, -1, everywhere=True)
        return undo

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        self._count(1, everywhere=False)
        token = self._here.set(True)
        try:
            yield
        finally:
            self._here.reset(token)
            self._count(-1, everywhere=False)

    def _count(self, change: int, *, everywhere: bool) -> None:
        """While it has any users, a switch stands in the function's place."""
        with _lock:
            if not self._users:
                owner = self._find_owner()
                self._undo = patch([Replacement(owner, self.name, self._switch(getattr(owner, self.name)))])
            self._users += change
            if everywhere:
                self._users_everywhere += change
            if not self._users:
                self._undo.close()

    def _switch(self, theirs: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(theirs)
        def switch(*args: Any, **kwargs: Any) -> Any:
            is_on = self._users_everywhere or self._here.get()
            return (self.ours if is_on else theirs)(*args, **kwargs)

        switch.replaced_by_mlxbridge = theirs  # type: ignore[attr-defined]
        return switch

    def _find_owner(self) -> Any:
        module, _, name = self.owner.partition(".")
        try:
            found = import_module(f"mlx_lm.models.{module}")
        except ImportError:
            return None
        return getattr(found, name, None) if name else found


def fingerprint(function: Any) -> str | None:
    """A digest of a function's code that ignores comments and layout; None if it has no source."""
    # A model's module that is imported during a patch takes the switch for the function.
    while hasattr(function, "replaced_by_mlxbridge"):
        function = function.replaced_by_mlxbridge
    code = getattr(function, "__code__", None)
    return _digest(code) if isinstance(code, CodeType) else None


@cache
def _digest(code: CodeType) -> str | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]
