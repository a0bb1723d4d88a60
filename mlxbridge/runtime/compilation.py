"""`compile`: conversion on demand, for each shape that a function meets."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from mlxbridge.capture.tracing import same_graph
from mlxbridge.errors import ConversionError
from mlxbridge.formats import ComputeUnits
from mlxbridge.graph import Graph
from mlxbridge.internals.tracers import under_transform
from mlxbridge.runtime import trees
from mlxbridge.runtime.conversion.api import convert_functions
from mlxbridge.runtime.formats import DEFAULT
from mlxbridge.runtime.function import OutOfBounds
from mlxbridge.runtime.options import Precision, check_option
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.signature import Call, Example
from mlxbridge.runtime.snapshot import Snapshot

P = ParamSpec("P")
R = TypeVar("R")


def compile(
    fn: Callable[P, R],
    *,
    precision: Precision = "float16",
    max_programs: int = 8,
    compute_units: ComputeUnits = "auto",
) -> Callable[P, R]:
    """Like `mx.compile`, but the parts of `fn` that Core ML can run, run there.

    Unlike `mx.compile`, it needs no list of the state that `fn` uses: after a change to any array, setting or
    function that `fn` can reach, the next call converts and verifies it again.

    Args:
        fn: A function or a module.
        precision, compute_units: As in `convert`.
        max_programs: Each set of shapes has its own program. This many of the most recently used are kept.

    Returns:
        A function with the results of `fn`. It calls `fn` itself where there is no Core ML, under MLX's
        transforms, for inputs outside a program's limits and, with a warning, when `fn` does not convert.

    Example:
        >>> import mlxbridge
        >>> mlxbridge.compile(mx.square)(mx.array([2.0, 3.0])).tolist()
        [4.0, 9.0]
    """
    check_option("precision", precision, Precision)
    check_option("compute_units", compute_units, ComputeUnits)
    if max_programs < 1:
        raise ValueError(f"max_programs must be at least 1, not {max_programs}")
    programs = _Programs(fn, max_programs, precision=precision, compute_units=compute_units)

    @wraps(fn, updated=())
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        if DEFAULT.is_native() and (program := programs.find(args, kwargs)):
            with suppress(OutOfBounds):
                return program(*args, **kwargs)
        return fn(*args, **kwargs)

    return compiled


@dataclass
class _Conversion:
    """A program, or None if there can be none, and what it was made from."""

    program: Program | None
    trace: tuple[Graph, str] | None
    snapshot: Snapshot


class _Programs:
    def __init__(self, fn: Callable[..., Any], limit: int, **options: Any) -> None:
        self._fn, self._limit, self._options = fn, limit, options
        self._conversions: OrderedDict[Hashable, _Conversion] = OrderedDict()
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
            earlier = self._conversions.get(key)
            if earlier is None or earlier.snapshot.is_stale():
                if under_transform(Snapshot(self._fn).arrays):
                    return None
                self._conversions[key] = self._converted(Example(self._fn, args, kwargs), earlier)
            self._conversions.move_to_end(key)
            if len(self._conversions) > self._limit:
                self._conversions.popitem(last=False)
            return self._conversions[key].program

    def _converted(self, example: Example, earlier: _Conversion | None) -> _Conversion:
        """What changed may be nothing that the function uses, such as a count of steps: a trace tells."""
        try:
            call = Call(example)
            graph, layout = call.trace(), repr(call.signature.result)
            is_same = (
                earlier
                and earlier.trace
                and earlier.trace[1] == layout
                and same_graph(earlier.trace[0], graph)
            )
            program = (
                earlier.program
                if earlier and is_same
                else convert_functions({"main": example}, **self._options)
            )
        except ConversionError as error:
            return _Conversion(_in_mlx(error), None, Snapshot(self._fn))
        # A NumPy array can be written to under a graph that shares its memory.
        snapshot = Snapshot(self._fn)
        return _Conversion(program, None if snapshot.has_host_arrays else (graph, layout), snapshot)


def _in_mlx(error: ConversionError) -> Program | None:
    warnings.warn(f"mlxbridge.compile runs this call in MLX. {error}", RuntimeWarning, stacklevel=5)
    return None
