"""From drafts to written packages and the functions that run them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxbridge.formats import Compression, Entry, Format, Opening, Source
from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import MOVEMENT
from mlxbridge.lowering import integers
from mlxbridge.precision import Precisions
from mlxbridge.precision.flow import multiplications
from mlxbridge.runtime.draft import Draft, LoweredPiece
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.options import Precision
from mlxbridge.runtime.plan import MLXSegment, PackageSegment, Plan
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.scratch import Scratch
from mlxbridge.runtime.signature import Example
from mlxbridge.runtime.sizes.survey import Survey
from mlxbridge.runtime.trees import Spec
from mlxbridge.weights.packing import Packing
from mlxbridge.weights.palettes import Palettes


@dataclass(frozen=True)
class Settings:
    format: Format
    precision: Precision
    tolerance: float
    compression: Compression | None = None
    opening: Opening = field(default_factory=Opening)
    part_size: int | None = None
    calibration: Example | None = None
    palettes: Palettes = field(default_factory=dict)
    # By name, the functions whose sizes vary.
    surveys: Mapping[str, Survey] = field(default_factory=dict)


def build(drafts: Mapping[str, Draft], precisions: Mapping[str, Precisions], settings: Settings) -> Program:
    """Write the packages. The k-th package segments of all functions share the k-th package."""
    scratch = Scratch()
    functions: dict[str, Function] = {}
    packages: dict[Path, dict[str, Entry]] = {}
    graphs, width = (
        [draft.flow.graph for draft in drafts.values()],
        2 if settings.precision == "float16" else 4,
    )
    packing = Packing.of(graphs, settings.palettes, settings.part_size, width, settings.compression)
    for name, draft in drafts.items():
        survey = settings.surveys.get(name)
        pieces = (survey or draft).lowered(precisions[name], packing)
        function = functions[name] = _function(name, draft, pieces, settings, scratch)
        if survey:
            survey.loosen(function, pieces[0])
            if work := sum(map(multiplications, draft.flow.graph.nodes)):
                function.float16_share = 1 - sum(map(multiplications, pieces[0].in_float32)) / work
        names = {i: spec.name for i, spec in enumerate(function.inputs)}
        names.update(zip(function.plan.outputs, (spec.name for spec in function.outputs), strict=True))
        labels = function.signature.labels if len(pieces) == 1 else ()
        for piece, segment in zip(pieces, function.plan.segments, strict=True):
            if piece.lowered and segment.package:
                inputs = [names.get(number, f"tensor_{number}") for number in segment.reads]
                outputs = [names.get(number, f"tensor_{number}") for number in segment.writes]
                packages.setdefault(segment.package, {})[name] = Entry(piece.lowered, inputs, outputs, labels)
    weights = [
        settings.format.write(path, entries, settings.compression) for path, entries in packages.items()
    ]
    return Program(functions, weights=weights)


def _function(
    name: str, draft: Draft, pieces: list[LoweredPiece], settings: Settings, scratch: Scratch
) -> Function:
    numbers: dict[Value, int] = {value: i for i, value in enumerate(draft.graph.inputs)}
    count = len(numbers)
    segments: list[MLXSegment | PackageSegment] = []
    for lowered in pieces:
        piece = lowered.piece
        reads = [numbers[value] for value in piece.graph.inputs]
        writes = list(range(count, count + len(piece.graph.outputs)))
        count += len(writes)
        numbers.update(zip(piece.graph.outputs, writes, strict=True))
        earlier = sum(isinstance(segment, PackageSegment) for segment in segments)
        package = scratch.path / f"{earlier}{settings.format.suffix}"
        segments.append(_segment(lowered, reads, writes, package, name, settings))
    # A lone segment gives every output its own tensor, even one that repeats.
    is_whole = pieces[0].piece.graph is draft.graph
    plan = Plan(segments, segments[0].writes if is_whole else [numbers[y] for y in draft.graph.outputs])
    kept = [str(node) for piece in pieces for node in piece.in_float32 if _computes_floats(node)]
    has_package = any(piece.lowered for piece in pieces)
    bounds = [
        draft.bounds.get(x) if has_package and x.dtype in integers.WIDE else None for x in draft.graph.inputs
    ]
    return Function(
        draft.call.signature,
        plan,
        settings.precision,
        settings.tolerance,
        kept if settings.precision == "float16" else [],
        bounds,
        scratch=scratch,
    )


def _segment(
    lowered: LoweredPiece, reads: list[int], writes: list[int], package: Path, name: str, settings: Settings
) -> MLXSegment | PackageSegment:
    piece = lowered.piece
    ops = [node.label for node in piece.graph.nodes]
    if lowered.lowered is None:
        return MLXSegment(ops, "; ".join(piece.why), reads, writes, piece.graph)
    inputs, outputs = _specs(reads, piece.graph.inputs), _specs(writes, piece.graph.outputs)
    why = f"{settings.format.vocabulary.title} runs all of its ops"
    opening = settings.opening
    if not settings.format.is_readable:
        opening = replace(opening, source=Source(lowered.lowered, settings.compression))
    return PackageSegment(ops, why, reads, writes, settings.format, package, name, inputs, outputs, opening)


def _specs(numbers: list[int], values: list[Value]) -> list[Spec]:
    return [Spec(f"tensor_{n}", x.shape, x.dtype) for n, x in zip(numbers, values, strict=True)]


def _computes_floats(node: Node) -> bool:
    is_arithmetic = node.op not in MOVEMENT | {"AsType", "Dequantize"}
    return is_arithmetic and any(x.is_inexact for x in node.inputs)
