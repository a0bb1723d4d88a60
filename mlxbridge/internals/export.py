"""Reads MLX's lazy graph through the experimental callback of `mx.export_function`."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from mlxbridge.errors import ConversionError
from mlxbridge.internals.checks import assumption
from mlxbridge.internals.primitives import attributes

T = TypeVar("T")

_NO_STATE = "Unable to get state for primitive "
_STACK_BYTES = 1 << 29
_stack_lock = threading.Lock()


class NotExportable(ConversionError):
    """The graph holds a primitive that MLX's exporter does not describe."""

    def __init__(self, primitive: str) -> None:
        super().__init__(
            f"MLX cannot export its {primitive} primitive, so the function cannot be captured. If it calls "
            "mx.linalg.solve or the like through functools.partial, call that directly."
        )
        self.primitive = primitive


def with_placeholders(body: Callable[[list[mx.array]], T], like: Sequence[mx.array]) -> T:
    """Call `body` on arrays shaped as `like` that have no data, so that its results stay a graph."""
    results: list[T] = []

    def run(_: mx.array, *placeholders: mx.array) -> mx.array:
        results.append(body(list(placeholders)))
        return mx.array(0)

    mx.export_function(lambda event: None, run, mx.array(0), *like)
    return results[0]


class Primitive(NamedTuple):
    """Arrays go by the names that the exporter gave them."""

    op: str
    attrs: dict[str, Any]
    inputs: list[str]
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]


class Exported(NamedTuple):
    """What the first array needs comes first, then what else the second needs, and so on.

    Every leaf, placeholders included, is among the constants.
    """

    primitives: list[Primitive]
    constants: dict[str, mx.array]
    outputs: list[str]


def describe(arrays: Sequence[mx.array]) -> Exported:
    """The lazy graph behind `arrays`."""
    _check_events()
    return _describe(arrays)


def _describe(arrays: Sequence[mx.array]) -> Exported:
    exported = Exported([], {}, [])

    def on_event(event: dict[str, Any]) -> None:
        if event["type"] == "outputs":
            exported.outputs.extend(name for name, _, _ in event["outputs"])
        elif event["type"] == "constants":
            exported.constants.update(event["constants"])
        elif event["type"] == "primitive":
            attrs = attributes(event["name"], event["arguments"])
            inputs = [name for name, _, _ in event["inputs"]]
            outputs = {name: (tuple(shape), dtype) for name, shape, dtype in event["outputs"]}
            exported.primitives.append(Primitive(event["name"], attrs, inputs, outputs))

    try:
        if arrays:
            export(on_event, arrays)
    except ValueError as error:
        if _NO_STATE not in str(error):
            raise
        raise NotExportable(str(error).partition(_NO_STATE)[2]) from None
    return exported


@assumption("the order in which export_function lists a graph, or how it refuses one")
def _check_events() -> bool:
    def holds(placeholders: list[mx.array]) -> bool:
        (x,) = placeholders
        first = mx.exp(x)
        exported = _describe([first, mx.sin(x) - first, first])
        if [primitive.op for primitive in exported.primitives] != ["Exp", "Sin", "Subtract"]:
            return False
        try:
            _describe([mx.logcumsumexp(x)])
        except NotExportable:
            return exported.primitives[2].inputs[1] == exported.outputs[0] == exported.outputs[2]
        return False

    return with_placeholders(holds, [mx.zeros(2)])


def same_arrays(first: Sequence[mx.array], second: Sequence[mx.array]) -> list[bool]:
    """For each pair, whether it is known to be one array inside MLX. Python's `is` misses `x += 1`."""
    try:
        names = describe([*first, *second]).outputs
    except NotExportable:
        return [False] * len(first)
    return [a == b for a, b in zip(names[: len(first)], names[len(first) :], strict=True)]


def are_casts(arrays: Sequence[mx.array]) -> list[bool]:
    """For each array, whether it is a lazy cast of one that is evaluated."""
    try:
        exported = describe(arrays)
    except NotExportable:
        return [False] * len(arrays)
    casts = [p for p in exported.primitives if p.op == "AsType" and p.inputs[0] in exported.constants]
    results = {name for cast in casts for name in cast.outputs}
    return [name in results for name in exported.outputs]


def export(destination: Any, arrays: Sequence[mx.array]) -> None:
    """MLX rewires the arrays that it exports in place, and evaluating a rewired one can crash.

    So it is given stand-ins, which it drops from the graph, and the caller's arrays stay as they were.
    """
    outputs = [mx.stop_gradient(x, stream=mx.cpu) for x in arrays]
    _on_deep_stack(lambda: mx.export_function(destination, lambda _: outputs, mx.array(0)))


def _on_deep_stack(work: Callable[[], None]) -> None:
    """MLX walks a graph by C++ recursion, which a long chain of ops takes past a normal stack's end."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            previous = threading.stack_size(_STACK_BYTES)
            try:
                done = pool.submit(work)
            finally:
                threading.stack_size(previous)
        done.result()
