"""Watches what a function's Python code asks about the sizes of its arrays.

No choice of sizes to try would come upon `if x.shape[1] == 137`. So sizes are handed out as numbers that note
how each comparison fell, and a size at which one falls otherwise can be searched for.
"""

import builtins
import operator
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlxbridge.capture.tracing import FlatFunction, rehearse
from mlxbridge.internals.patching import Replacement, patch

# By the place of a comparison and its turn there, the sign of the left side less the right.
Answers = dict[Hashable, int]

_noting: ContextVar[tuple[Answers, Counter[Hashable]] | None] = ContextVar("noting", default=None)


def answers(fn: FlatFunction, inputs: Sequence[mx.array]) -> Answers:
    """As far as `fn` gets: it may well fail at these sizes."""

    def noted(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: _watched(read(x)) if _noting.get() and isinstance(x, mx.array) else read(x)

    def watched(*arrays: mx.array) -> Any:
        token = _noting.set((found, Counter()))
        try:
            return fn(*arrays)
        finally:
            _noting.reset(token)

    found: Answers = {}
    replacements = [Replacement(builtins, "len", noted(len))]
    for name in ("shape", "size"):
        replacements.append(Replacement(mx.array, name, property(noted(getattr(mx.array, name).fget))))
    with patch(replacements), suppress(Exception):
        rehearse(watched, inputs)
    return found


class _Int(int):
    __hash__ = int.__hash__


class _Float(float):
    __hash__ = float.__hash__


def _watched(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_watched, x))
    return _Int(x) if type(x) is int else _Float(x) if type(x) is float else x


def _plain(x: Any) -> Any:
    return int(x) if type(x) is _Int else float(x) if type(x) is _Float else x


def _note(left: float, right: float) -> None:
    if noting := _noting.get():
        found, turns = noting
        frame = sys._getframe(2)
        place = frame.f_code, frame.f_lasti
        turns[place] += 1
        found[place, turns[place]] = (left > right) - (left < right)


def _method(op: Callable[..., Any], is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(own: Any, other: Any) -> Any:
        a, b = map(_plain, (other, own) if is_reflected else (own, other))
        if type(a) not in (int, float) or type(b) not in (int, float):
            return NotImplemented
        result = op(a, b)
        if type(result) is bool or op in (operator.mod, divmod):
            _note(a, b)  # a remainder is first zero where they are equal
        return _watched(result)

    return method


def _truth(own: Any) -> bool:
    _note(_plain(own), 0)
    return bool(_plain(own))


for _kind in (_Int, _Float):
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(_kind, f"__{_name}__", _method(getattr(operator, _name)))
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
        setattr(_kind, f"__{_name}__", _method(getattr(operator, _name, divmod)))
        setattr(_kind, f"__r{_name}__", _method(getattr(operator, _name, divmod), is_reflected=True))
    setattr(_kind, "__neg__", lambda own: _watched(-_plain(own)))  # noqa: B010
    setattr(_kind, "__bool__", _truth)  # noqa: B010
