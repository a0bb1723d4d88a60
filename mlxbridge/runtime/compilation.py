"""`compile`: conversion on demand, for each shape that a function meets."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, NamedTuple

import mlx.core as mx

from mlxbridge.coreml.runner import probe
from mlxbridge.errors import ConversionError
from mlxbridge.internals.tracers import under_transform
from mlxbridge.runtime import trees
from mlxbridge.runtime.conversion import check_precision, convert_functions
from mlxbridge.runtime.function import OutOfBounds
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.signature import Example
from mlxbridge.runtime.weights import Weights


def compile(
    fn: Callable[..., Any], *, precision: str = "float16", max_programs: int = 8
) -> Callable[..., Any]:
    """Like `mx.compile`, but the parts of `fn` that Core ML can run, run there.

    A call with new shapes, or after the weights change, converts and verifies `fn` again. The
    `max_programs` most recently used programs are kept. `fn` itself runs where there is no Core ML, under
    MLX's transforms and, with a warning, when it cannot be converted.
    """
    check_precision(precision)
    if max_programs < 1:
        raise ValueError(f"max_programs must be at least 1, not {max_programs}")
    programs = _Programs(fn, precision, max_programs)

    @wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if has_core_ml() and (program := programs.find(args, kwargs)):
            with suppress(OutOfBounds):
                return program(*args, **kwargs)
        return fn(*args, **kwargs)

    return compiled


@cache
def has_core_ml() -> bool:
    return probe()["Core ML"][0] == "ready"


class _Entry(NamedTuple):
    program: Program | None
    weights: Weights


class _Programs:
    def __init__(self, fn: Callable[..., Any], precision: str, limit: int) -> None:
        self._fn, self._precision, self._limit = fn, precision, limit
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program | None:
        """The program for this call, or None if MLX should run it."""
        if under_transform([leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, mx.array)]):
            return None
        try:
            key = repr(trees.layout_of((args, kwargs), "argument"))
        except ConversionError as error:
            return _in_mlx(error)
        with self._lock:
            if key not in self._entries or self._entries[key].weights.changed():
                if under_transform(Weights(self._fn).arrays):
                    return None
                self._entries[key] = _Entry(
                    self._converted(Example(self._fn, args, kwargs)), Weights(self._fn)
                )
            self._entries.move_to_end(key)
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)
            return self._entries[key].program

    def _converted(self, example: Example) -> Program | None:
        try:
            return convert_functions({"main": example}, precision=self._precision)
        except ConversionError as error:
            return _in_mlx(error)


def _in_mlx(error: ConversionError) -> Program | None:
    warnings.warn(f"mlxbridge.compile runs this call in MLX. {error}", RuntimeWarning, stacklevel=4)
    return None
