"""From traced graphs to written packages and the functions that run them."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxbridge import coreml
from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.float16 import with_finite_masks
from mlxbridge.graph.partition import Part, partition
from mlxbridge.graph.primitives import MOVEMENT
from mlxbridge.lowering import integers
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import CoreMLSegment, MLXSegment, Plan
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.saving import package_metadata
from mlxbridge.runtime.signature import Call
from mlxbridge.runtime.trees import Spec


class Draft:
    """A call that is traced and planned. Until it is written, its nodes' `float32` flags may change."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.graph = call.trace()
        _copy_wide_outputs(self.graph)
        _declare_large_integers(self.graph, call.inputs)
        self.parts = partition(self.graph, coreml.refusals(self.graph))

    @property
    def native_nodes(self) -> list[Node]:
        return [node for part in self.parts if not part.why for node in part.graph.nodes]


def _copy_wide_outputs(graph: Graph) -> None:
    """Give a node to each input or constant that is returned and may not fit Core ML, for planning."""
    made = graph.producers()
    for i, value in enumerate(graph.outputs):
        if value not in made and value.dtype in (*integers.WIDE, mx.float64):
            graph.outputs[i] = Value(value.shape, value.dtype)
            graph.nodes.append(Node("Reshape", (value,), (graph.outputs[i],)))


def _declare_large_integers(graph: Graph, examples: Sequence[mx.array]) -> None:
    """Core ML's integers have 32 bits, so wider inputs are assumed small unless they are seen not to be."""
    draws = any(node.op == "RandomBits" for node in graph.nodes)
    for value, example in zip(graph.inputs, examples, strict=True):
        if value.dtype in integers.WIDE:
            host = np.asarray(example)
            is_key = draws and value.dtype == mx.uint32
            if is_key or not integers.within((int(host.min()), int(host.max())), integers.WITH_HEADROOM):
                value.bounds = integers.limits(value.dtype)


@dataclass(frozen=True)
class Settings:
    precision: str
    tolerance: float
    compression: str | None
    metadata: Mapping[str, str]


class _Home:
    """A temporary folder, which is removed after the last function that runs from it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mlxbridge-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def build(drafts: Mapping[str, Draft], settings: Settings) -> Program:
    """Write the packages. The k-th Core ML segments of all functions share the k-th package."""
    home = _Home()
    functions = {name: _function(name, draft, settings, home) for name, draft in drafts.items()}
    packages: dict[Path, dict[str, coreml.Function]] = {}
    for name, function in functions.items():
        names = {i: spec.name for i, spec in enumerate(function.inputs)}
        names |= {
            number: spec.name for number, spec in zip(function.plan.outputs, function.outputs, strict=True)
        }
        for part, segment in zip(drafts[name].parts, function.plan.segments, strict=True):
            if isinstance(segment, CoreMLSegment):
                graph = with_finite_masks(part.graph) if settings.precision == "float16" else part.graph
                features = (
                    [names.get(n, f"tensor_{n}") for n in side] for side in (segment.reads, segment.writes)
                )
                packages.setdefault(segment.package, {})[name] = coreml.Function(graph, *features)
    metadata = package_metadata(functions, settings.metadata)
    weights = [
        coreml.write_package(
            path, contents, precision=settings.precision, metadata=metadata, compression=settings.compression
        )
        for path, contents in packages.items()
    ]
    return Program(functions, dict(settings.metadata), weights=weights)


def _function(name: str, draft: Draft, settings: Settings, home: _Home) -> Function:
    numbers: dict[Value, int] = {value: i for i, value in enumerate(draft.graph.inputs)}
    count, segments = len(numbers), list[MLXSegment | CoreMLSegment]()
    for part in draft.parts:
        reads = [numbers[value] for value in part.graph.inputs]
        writes = list(range(count, count := count + len(part.graph.outputs)))
        numbers.update(zip(part.graph.outputs, writes, strict=True))
        package = home.path / f"{sum(isinstance(s, CoreMLSegment) for s in segments)}.mlpackage"
        segments.append(_segment(part, reads, writes, package, name))
    # A lone segment gives every output its own tensor, even one that repeats.
    whole = draft.parts[0].graph is draft.graph
    outputs = segments[0].writes if whole else [numbers[value] for value in draft.graph.outputs]
    kept = [str(node) for node in draft.native_nodes if node.float32 and _computes_floats(node)]
    kept = kept if settings.precision == "float16" else []
    plan = Plan(segments, outputs)
    bounds = [x.bounds if len(draft.parts) > 1 or not plan.is_hybrid else None for x in draft.graph.inputs]
    return Function(draft.call.signature, plan, settings.precision, settings.tolerance, kept, bounds, home)


def _segment(
    part: Part, reads: list[int], writes: list[int], package: Path, name: str
) -> MLXSegment | CoreMLSegment:
    ops = [node.label for node in part.graph.nodes]
    if part.why:
        return MLXSegment(ops, "; ".join(part.why), reads, writes, part.graph)
    inputs, outputs = _specs(reads, part.graph.inputs), _specs(writes, part.graph.outputs)
    return CoreMLSegment(ops, "Core ML runs all of its ops", reads, writes, package, name, inputs, outputs)


def _specs(numbers: list[int], values: list[Value]) -> list[Spec]:
    return [Spec(f"tensor_{n}", x.shape, x.dtype) for n, x in zip(numbers, values, strict=True)]


def _computes_floats(node: Node) -> bool:
    return node.op not in MOVEMENT | {"AsType"} and any(x.is_inexact for x in node.inputs)
