"""Watches the modules that a traced function calls: their paths, and what they do to their own state."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge.arrays import alias, evaluate
from mlxbridge.capture.recorder import Recorder, Scope
from mlxbridge.internals.export import are_casts, same_arrays

# The `__call__` of MLX's activation modules is a lambda.
_METHODS = ("__call__", "<lambda>", "update")


class ModuleWatcher:
    """Sees calls through Python's profiling hook, which belongs to one thread and changes no class.

    Attributes:
        changed: Paths of the arrays that a module overwrote while it ran.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self.changed: list[str] = []
        self._recorder = recorder
        self._frames: list[FrameType] = []
        self._paths: dict[int, str] = {}
        # Held, so that no other module comes to have the id of one of their parts.
        self._models: list[nn.Module] = []
        self._adopted: set[int] = set()
        # The frames that were running before the function was called.
        self._outside: set[FrameType] = set()
        self._saved: list[tuple[nn.Module, dict[str, Any], dict[str, mx.array]]] = []
        self._ran: dict[int, nn.Module] = {}
        # Modules given new weights, and whether that was after their last run, as by an optimiser.
        self._updated: dict[int, bool] = {}

    @property
    def is_training(self) -> bool:
        return any(module.training for module in self._ran.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On exit, no module is left with an array that depends on the trace's placeholders."""
        previous = sys.getprofile()
        self._outside = set(_stack(sys._getframe()))
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            # Before Python 3.12, cProfile's hook is not callable and must reinstall itself.
            previous.enable() if hasattr(previous, "enable") else sys.setprofile(previous)  # type: ignore[union-attr]
            self._outside = set()
            self._restore()

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            if self._recorder and self._frames and frame is self._frames[-1]:
                self._frames.pop()
                self._recorder.leave(result)
        elif event == "call" and self._may_be_method(code := frame.f_code):
            arguments = dict(frame.f_locals)
            module = arguments.pop(code.co_varnames[0], None)
            if isinstance(module, nn.Module):
                self._on_method(module, frame, arguments)

    def _may_be_method(self, code: CodeType) -> bool:
        """Outside any module, a method such as `encode` tells whose layers are about to run."""
        is_outer_method = not self._frames and code.co_varnames[:1] == ("self",)
        return code.co_argcount > 0 and (code.co_name in _METHODS or is_outer_method)

    def _on_method(self, module: nn.Module, frame: FrameType, arguments: dict[str, Any]) -> None:
        name = frame.f_code.co_name
        if id(module) not in self._adopted and (name in _METHODS or _is_users_method(module, name)):
            self._adopt(module, frame)
        if name == "update":
            self._updated.update({id(m): id(m) in self._ran for m in module.modules()})
        elif name == "__call__" or frame.f_code is getattr(type(module).__call__, "__code__", None):
            self._ran[id(module)] = module
            if id(module) in self._updated:
                self._updated[id(module)] = False
            if self._recorder:
                self._frames.append(frame)
                self._recorder.enter(Scope(self._paths[id(module)], self._recorder.scope.float32), arguments)

    def _name(self, module: nn.Module, frame: FrameType) -> None:
        """Paths start at the first model. Any other that stands alone is known by its class."""
        callers = takewhile(lambda caller: caller not in self._outside, _stack(frame))
        model = _largest_owner(module, (x for x in _modules_in(callers) if id(x) not in self._paths))
        prefix = type(model).__name__ if self._paths else ""
        for path, part in model.named_modules():
            self._paths.setdefault(id(part), f"{prefix}.{path}".strip("."))
        self._models.append(model)

    def _adopt(self, root: nn.Module, frame: FrameType) -> None:
        if id(root) not in self._paths:
            self._name(root, frame)
        weights: list[mx.array] = []
        for path, module in root.named_modules():
            if id(module) not in self._adopted:
                self._adopted.add(id(module))
                self._paths.setdefault(id(module), f"{self._paths[id(root)]}.{path}".strip("."))
                arrays = {key: alias(x) for key, x in module.items() if isinstance(x, mx.array)}
                self._saved.append((module, dict(module), arrays))
                weights += arrays.values()
        # A lazy weight would be exported as the graph that makes it. A mere cast is worth leaving lazy.
        _evaluates([x for x, is_cast in zip(weights, are_casts(weights), strict=True) if not is_cast])

    def _restore(self) -> None:
        held_now = [{key: x for key, x in m.items() if isinstance(x, mx.array)} for m, _, _ in self._saved]
        before = [x for _, _, arrays in self._saved for x in arrays.values()]
        now = [x for held in held_now for x in held.values()]
        if len(now) == len(before) and all(same_arrays(before, now)):
            return
        for (module, entries, arrays), held in zip(self._saved, held_now, strict=True):
            if not _evaluates(arrays) and _evaluates(held):
                continue  # It was first seen inside mx.compile, which has since put its weights back.
            was_updated = id(module) in self._updated
            if self._updated.get(id(module), True):
                name = self._paths[id(module)] or type(module).__name__
                self.changed += [f"{name}.{key}" for key, x in arrays.items() if differs(held.get(key), x)]
            for key, x in held.items():
                if was_updated or not _evaluates(x):
                    module[key] = entries.get(key)
            for key, old in arrays.items():
                # As after `self.total += x`, which changes the very array that the module held.
                if not _evaluates(entries[key]) and _evaluates(old):
                    entries[key][...] = old


def _stack(frame: FrameType) -> Iterator[FrameType]:
    return (caller for caller, _ in traceback.walk_stack(frame))


def _modules_in(frames: Iterable[FrameType]) -> Iterator[nn.Module]:
    """Those that their variables hold."""
    for frame in frames:
        held = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        yield from (x for x in held if isinstance(x, nn.Module))


def _largest_owner(module: nn.Module, others: Iterable[nn.Module]) -> nn.Module:
    """The model of which a function calls a part, as in `model.encoder(x)`; or else the module itself."""
    owners = [x for x in others if any(part is module for part in x.modules())]
    return max([module, *owners], key=lambda owner: len(owner.modules()))


def _is_users_method(module: nn.Module, name: str) -> bool:
    return name != "__init__" and not hasattr(nn.Module, name) and hasattr(type(module), name)


def differs(now: mx.array | None, before: mx.array) -> bool:
    if now is None or not _evaluates([now, before]):
        return True
    return not mx.array_equal(now, before, equal_nan=True, stream=mx.cpu)


def _evaluates(tree: Any) -> bool:
    """Evaluate `tree`, unless it depends on the trace's placeholders."""
    with suppress(ValueError, RuntimeError):
        evaluate(tree)
        return True
    return False
