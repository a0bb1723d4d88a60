"""A traced call on its way to a package: its graph, its trunk, and the pieces that it runs in."""

import difflib
from collections.abc import Collection, Set
from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx

from mlxbridge.capture import unrolled
from mlxbridge.errors import ConversionError
from mlxbridge.formats import Format
from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.partition import Piece, partition
from mlxbridge.graph.patterns import with_layers
from mlxbridge.lowering import Lowered, Origin, Unsupported, assumed_bounds, integers, lower, refusals
from mlxbridge.precision import Precisions, prepared
from mlxbridge.precision.choices import choices
from mlxbridge.precision.flow import Flow
from mlxbridge.precision.trunk import in_float16, needs_float32
from mlxbridge.runtime.signature import Call
from mlxbridge.weights.packing import Packing


@dataclass(frozen=True)
class LoweredPiece:
    """`lowered` is None for a piece that stays in MLX. `in_float32` are its layers that are not float16."""

    piece: Piece
    lowered: Lowered | None
    in_float32: list[Node]


class Draft:
    """Attributes:

    graph: MLX's primitives.
    flow: The same with layers recognised, which is what precisions are chosen for.
    excluded: The nodes of `flow` that rules, or the user, keep in float32.
    float16: The results of the nodes that rules put in float16.
    choices: The nodes at which float16 can change a choice, by their number in `graph`.
    bounds: What its integers are assumed, or proven, to keep to.
    """

    def __init__(
        self, call: Call, format: Format, is_float16: bool, keep_float32: Collection[str] = ()
    ) -> None:
        self.call = call
        self.format = format
        traced = unrolled(call.trace(), lambda node: node.op.lower() in format.vocabulary.missing)
        self.graph = _keeping_float32(_with_wide_outputs_copied(traced), keep_float32)
        self.flow = Flow(with_layers(self.graph))
        self.numbers = {node.output: i for i, node in enumerate(self.graph.nodes)}
        marked = {node for node in self.flow.graph.nodes if node.float32}
        self.excluded = needs_float32(self.flow) if is_float16 else marked
        self.float16 = in_float16(self.flow, self.excluded) if is_float16 else frozenset[Value]()
        self.choices = {self.numbers[node.output]: node for node in choices(self.flow, self.float16)}
        self.bounds = assumed_bounds(self.graph, list(call.examples.values()))
        self._is_whole = bool(self.graph.inputs and self.graph.outputs)

    def without(self, nodes: Set[Node]) -> frozenset[Value]:
        """What is left in float16 once `nodes` are float32 too."""
        return in_float16(self.flow, self.excluded | nodes) & self.float16

    @cached_property
    def pieces(self) -> list[Piece]:
        """Finding these takes a lowering of its own, which `lowered` spares a graph that converts whole."""
        refused = refusals(self.graph, self.format.vocabulary, self.bounds)
        self.bounds = refused.bounds
        return partition(self.graph, refused.reasons)

    def lowered(self, precisions: Precisions, packing: Packing) -> list[LoweredPiece]:
        if self._is_whole:
            try:
                return [self._lowered(part, precisions, packing) for part in packing.parts(Piece(self.graph))]
            except Unsupported:
                self._is_whole = False
        try:
            parts = [part for piece in self.pieces for part in packing.parts(piece)]
            return [self._lowered(part, precisions, packing) for part in parts]
        except Unsupported as refusal:
            raise ConversionError(self.format.vocabulary.explain(refusal)) from None

    def _lowered(self, piece: Piece, precisions: Precisions, packing: Packing) -> LoweredPiece:
        if piece.why:
            return LoweredPiece(piece, None, [])
        layers = self.flow.graph if piece.graph is self.graph else with_layers(piece.graph)
        graph, exponents = prepared(layers, precisions)
        uncompressed = {node.output for node in self.excluded}
        lowered = lower(
            packing.applied(graph, uncompressed),
            self.format.vocabulary,
            self.bounds,
            origins={y: Origin(number, exponents.get(y, 0)) for y, number in self.numbers.items()},
            in_order={node.output for node in self.choices.values()},
            images={x for x, spec in zip(self.graph.inputs, self.call.specs, strict=True) if spec.is_image},
            uncompressed=uncompressed,
        )
        return LoweredPiece(piece, lowered, [n for n in layers.nodes if n.output not in precisions.float16])


def _with_wide_outputs_copied(graph: Graph) -> Graph:
    """Give a node to each input or constant that is returned and may not fit a package, for planning."""
    made = graph.producers()
    nodes, outputs = list(graph.nodes), []
    for value in graph.outputs:
        if value not in made and value.dtype in (*integers.WIDE, mx.float64):
            nodes.append(Node("Reshape", (value,), (Value(value.shape, value.dtype),)))
            value = nodes[-1].output
        outputs.append(value)
    return Graph(graph.inputs, nodes, outputs)


def _keeping_float32(graph: Graph, paths: Collection[str]) -> Graph:
    nodes = [replace(n, float32=True) if any(is_within(n.path, p) for p in paths) else n for n in graph.nodes]
    return replace(graph, nodes=nodes)


def is_within(path: str, module: str) -> bool:
    return f"{path}.".startswith(f"{module}.")


def check_paths(drafts: Collection[Draft], paths: Collection[str]) -> None:
    """Raise for a path of `keep_float32` that names no module of any function."""
    known = {node.path for draft in drafts for node in draft.graph.nodes if node.path}
    for path in paths:
        if not any(is_within(inner, path) for inner in known):
            nearest = difflib.get_close_matches(path, sorted(known), cutoff=0)
            hint = f"the nearest are {', '.join(nearest)}" if nearest else "the function calls no module"
            raise ValueError(f"keep_float32 names {path!r}, in which no op runs: {hint}")
