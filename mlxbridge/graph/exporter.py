"""Reads MLX's lazy graph through the experimental callback of `mx.export_function`."""

import mmap
import re
import struct
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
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


def read_graph(arrays: Sequence[mx.array]) -> tuple[list[Node], list[Value]]:
    """The nodes behind `arrays`, and each array's value.

    What the first array needs comes first, then what else the second needs, and so on. Every leaf,
    placeholders included, is given as a constant.
    """
    if not arrays:
        return [], []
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
        _export(on_event, arrays)
    except ValueError as error:
        if _NO_STATE not in str(error):
            raise
        raise NotExportable(str(error).partition(_NO_STATE)[2]) from None
    return nodes, [values[name] for name in wanted]


def kernel_init_values(kernels: Sequence[Node], arrays: Sequence[mx.array]) -> list[float | None]:
    """The `init_value` of each exported kernel behind `arrays`, whose graph must have no placeholders.

    The callback leaves that value out, so it is read from an exported file, where it follows the
    kernel's source, a hash, the launch, three flags for each input and one more flag.
    """

    def init_value(kernel: Node, exported: bytes | mmap.mmap) -> float | None:
        launch = struct.pack(
            "<6i", *(kernel.attrs[f"{part}{axis}"] for part in ("", "group_") for axis in "xyz")
        )
        start = re.escape(kernel.attrs["source"].encode()) + b".{8}" + re.escape(launch)
        pattern = start + b".{%d}(?:\\x00|\\x01(.{4}))" % (8 + 3 * len(kernel.inputs) + 1)
        found = set(re.findall(pattern, exported, re.DOTALL))
        if len(found) != 1:
            raise ConversionError(f"MLX does not tell which init_value belongs to each call of {kernel}")
        return struct.unpack("<f", *found)[0] if found != {b""} else None

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.mlxfn")
        _export(str(path), arrays)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as exported:
            by_launch = {tuple(kernel.attrs.values()): kernel for kernel in kernels}
            values = {launch: init_value(kernel, exported) for launch, kernel in by_launch.items()}
    return [values[tuple(kernel.attrs.values())] for kernel in kernels]


def same_arrays(first: Sequence[mx.array], second: Sequence[mx.array]) -> list[bool]:
    """For each pair, whether it is known to be one array inside MLX. Python's `is` misses `x += 1`."""
    try:
        values = read_graph([*first, *second])[1]
    except NotExportable:
        return [False] * len(first)
    return [a is b for a, b in zip(values[: len(first)], values[len(first) :], strict=True)]


def are_casts(arrays: Sequence[mx.array]) -> list[bool]:
    """For each array, whether it is a lazy cast of one that is evaluated."""
    try:
        nodes, values = read_graph(arrays)
    except NotExportable:
        return [False] * len(arrays)
    casts = {node.output for node in nodes if node.op == "AsType" and node.inputs[0].is_constant}
    return [value in casts for value in values]


def _export(destination: Any, arrays: Sequence[mx.array]) -> None:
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
