"""Replaces attributes of other people's modules and classes, all or none, and puts them back."""

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from mlxbridge.errors import MLXBridgeError


class Replacement(NamedTuple):
    owner: Any
    name: str
    value: Any


class _Layer:
    """One value that an attribute has been given."""

    def __init__(self, value: Any) -> None:
        # In a tuple, which capture's scan of the heap for MLX's functions leaves alone.
        self.held = (value,)


_INHERITED = object()
_lock = threading.RLock()
# For each patched attribute, its original value and then those in force, the newest last. So patches
# may be undone in any order.
_layers: dict[tuple[int, str], list[_Layer]] = {}


def patch(replacements: Iterable[Replacement]) -> ExitStack:
    """Make the replacements, and return what undoes them. If one fails, the others are undone at once."""
    with _lock, ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(_remove, owner, name, _add(owner, name, value))
        return undo.pop_all()


def attribute(owner: Any, name: str) -> Any:
    """What is about to be replaced, or an error that says that it is gone."""
    if not hasattr(owner, name):
        raise MLXBridgeError(
            f"{getattr(owner, '__name__', owner)} has no {name}, which mlxbridge needs: "
            "install the versions that mlxbridge asks for"
        )
    return getattr(owner, name)


def _add(owner: Any, name: str, value: Any) -> _Layer:
    original = attribute(owner, name)
    if isinstance(owner, type):
        original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    layer = _Layer(value)
    _layers.setdefault((id(owner), name), [_Layer(original)]).append(layer)
    return layer


def _remove(owner: Any, name: str, layer: _Layer) -> None:
    with _lock:
        layers = _layers[id(owner), name]
        layers.remove(layer)
        if layers[-1].held[0] is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, layers[-1].held[0])
        if len(layers) == 1:
            del _layers[id(owner), name]
