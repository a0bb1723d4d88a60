"""Which path each op took, and the replay of calls, whose Python would outlast the work on a small input."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.msl.node import load_in_background, situation
from mlxbridge.msl.tape import Tape
from mlxbridge.msl.target import current_backend

Path = tuple[str, str]

_MOST_KINDS = 256  # of call that are remembered
# A larger NumPy array, or a longer list, is more likely a signal than a filter.
_MOST_HOST_BYTES = 1 << 16
_MOST_ITEMS = 64
_SCALARS = frozenset({int, float, bool, str, type(None)})

_log: ContextVar[list[Path] | None] = ContextVar("log", default=None)
_taping: ContextVar[bool] = ContextVar("taping", default=False)
_lent: dict[int, mx.array] = {}


@contextmanager
def recording() -> Iterator[list[Path]]:
    """Collect (op name, path) for each op that this thread runs; a path is a target or "portable"."""
    paths: list[Path] = []
    token = _log.set(paths)
    try:
        yield paths
    finally:
        _log.reset(token)


def note(*paths: Path) -> None:
    log = _log.get()
    if log is not None:
        log.extend(paths)


class _CannotReplay(Exception):
    pass


def forbid_replay() -> None:
    """Call this before doing something that a replay would leave out."""
    if _taping.get():
        raise _CannotReplay


class _KindOfCall:
    """Calls that differ only in the values of their arrays."""

    def __init__(self) -> None:
        self.count = 0
        self.tape: Tape | None = None
        self.paths: Sequence[Path] = ()
        self.gives_tuple = False

    def is_second(self) -> bool:
        self.count += 1
        return self.count == 2

    def record(self, function: Callable[..., Any], arrays: Sequence[mx.array]) -> None:
        def flat(*inputs: mx.array) -> Sequence[mx.array]:
            result = function(*inputs)
            self.gives_tuple = type(result) is tuple
            outputs = result if self.gives_tuple else (result,)
            if not all(type(y) is mx.array for y in outputs):
                raise _CannotReplay
            return outputs

        token = _taping.set(True)
        try:
            with recording() as self.paths:
                self.tape = Tape(flat, arrays, list(_lent.values()))
        except Exception:  # it reads values, warns or raises, so it has to run each time
            pass
        finally:
            _taping.reset(token)

    def replay(self, arrays: Sequence[mx.array]) -> Any:
        assert self.tape is not None
        note(*self.paths)
        outputs = self.tape(arrays)
        return outputs if self.gives_tuple else outputs[0]


@lru_cache(maxsize=_MOST_KINDS)
def _kind_of_call(*description: Hashable) -> _KindOfCall:
    return _KindOfCall()


def lend(table: mx.array) -> None:
    """Let tapes hold an array of any size, until `recall`."""
    _lent[id(table)] = table


def recall(table: mx.array) -> None:
    """Forget every tape, since any of them may hold `table`."""
    _lent.pop(id(table), None)
    _kind_of_call.cache_clear()


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function of arrays and plain values, whose Python runs only twice for each kind of call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        arrays = [value for value in values if type(value) is mx.array]
        if not arrays or current_backend() != "auto":
            return function(*args, **kwargs)
        try:
            described = [
                (value.shape, value.dtype) if type(value) is mx.array else _described(value)
                for value in values
            ]
        except _CannotReplay:
            return function(*args, **kwargs)
        # Giving one array twice may mean something, as it does to `csd`.
        handles = list(map(id, arrays))
        firsts = tuple(map(handles.index, handles))
        now = situation()
        kind = _kind_of_call(function, now, firsts, tuple(kwargs), *described)

        def with_arrays(*others: mx.array) -> Any:
            places = iter(firsts)
            given = [others[next(places)] if type(value) is mx.array else value for value in values]
            return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        if kind.tape is None and kind.is_second():
            if now is None:
                load_in_background()
            else:
                kind.record(with_arrays, arrays)
        return function(*args, **kwargs) if kind.tape is None else kind.replay(arrays)

    return call


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.number):
        return kind, value
    if kind is np.ndarray and value.nbytes <= _MOST_HOST_BYTES and not value.dtype.hasobject:
        return value.dtype.str, value.shape, value.tobytes()
    if kind in (tuple, list) and len(value) <= _MOST_ITEMS:
        return kind, *map(_described, value)
    raise _CannotReplay
