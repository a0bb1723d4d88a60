"""Reads MLX's lazy graph through the experimental callback of `mx.export_function`."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import mlx.core as mx

from mlxbridge.errors import ConversionError
from mlxbridge.graph.ir import Node, Value
from mlxbridge.graph.primitives import attributes

T = TypeVar("T")

_NO_STATE = "Unable to get state for primitive "
_STACK_BYTES = 1 << 29
_stack_lock = threading.Lock()


class NotExportable(ConversionError):
    """The graph holds a primitive that MLX's exporter does not describe."""

    def __init__(self, primitive: str) -> None:
        super().__init__(f"MLX cannot export its {primitive} primitive, so the function cannot be captured")
        self.primitive = primitive


def with_placeholders(body: Callable[[list[mx.array]], T], like: Sequence[mx.array]) -> T:
    """Call `body` on arrays shaped as `like` that have no data, so that its results stay a graph."""
    results: list[T] = []

    def run(_: mx.array, *placeholders: mx.array) -> mx.array:
        results.append(body(list(placeholders)))
        return mx.array(0)

    mx.export_function(lambda event: None, run, mx.array(0), *like)
    return results[0]


def read_graph(arrays: Sequence[mx.array]) -> tuple[list[Node], list[Value]]:
    """The nodes behind `arrays`, and each array's value.

    What the first array needs comes first, then what else the second needs, and so on. Every leaf,
    placeholders included, is given as a constant.
    """
    values: dict[str, Value] = {}
    nodes: list[Node] = []
    wanted: list[str] = []

    def on_event(event: dict[str, Any]) -> None:
        if event["type"] == "outputs":
            wanted.extend(name for name, _, _ in event["outputs"])
        elif event["type"] == "constants":
            values.update((name, Value.constant(data)) for name, data in event["constants"])
        elif event["type"] == "primitive":
            made = {name: Value(tuple(shape), dtype) for name, shape, dtype in event["outputs"]}
            inputs = tuple(values[name] for name, _, _ in event["inputs"])
            attrs = attributes(event["name"], event["arguments"])
            nodes.append(Node(event["name"], inputs, tuple(made.values()), attrs))
            values.update(made)

    try:
        _on_deep_stack(lambda: mx.export_function(on_event, lambda _: list(arrays), mx.array(0)))
    except ValueError as error:
        if _NO_STATE not in str(error):
            raise
        raise NotExportable(str(error).partition(_NO_STATE)[2]) from None
    return nodes, [values[name] for name in wanted]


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
