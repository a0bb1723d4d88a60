"""How the weights of several functions go into packages, so that the functions share them."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from mlxbridge.graph import Graph, Value
from mlxbridge.graph.ir import Shape
from mlxbridge.graph.partition import Piece
from mlxbridge.lowering.packed import Grouped
from mlxbridge.weights.heads import head_shapes, is_split, with_split_heads
from mlxbridge.weights.layers import Layer, Weight, layers_of
from mlxbridge.weights.palettes import Palettes, with_palettes
from mlxbridge.weights.parts import cuts_for, parts_of


@dataclass(frozen=True)
class Packing:
    """Attributes:

    heads: The shapes of the weights that are stored in blocks.
    cuts: The modules before which a new package begins.
    """

    heads: frozenset[Shape] = frozenset()
    palettes: Palettes = field(default_factory=dict)
    cuts: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        graphs: Sequence[Graph],
        palettes: Palettes,
        part_size: int | None,
        width: int,
        compression: str | None,
    ) -> "Packing":
        """`width` is the bytes in a weight that is not compressed."""
        whole = cls(head_shapes(graphs), palettes)
        if part_size is None:
            return whole

        def sizes(layer: Layer) -> dict[bytes, int]:
            return {weight.key: whole._size(weight, width, compression) for weight in whole.stored(layer)}

        counts = [sum(layer.weight.size for layer in layers_of(graph).values()) for graph in graphs]
        if 2 * width * max(counts) <= part_size:
            return whole
        return replace(whole, cuts=cuts_for(graphs[counts.index(max(counts))], part_size, sizes))

    def _size(self, weight: Weight, width: int, compression: str | None) -> int:
        if palette := self.palettes.get(weight.key):
            return weight.size * palette.values.bits // 8 + math.prod(weight.shape[:-1]) * width
        if compression == "keep" and isinstance(weight.data, Grouped):
            codes = weight.size // (2 if weight.data.bits <= 4 else 1)
            return codes + 2 * width * weight.data.scales.size
        return weight.size * (1 if compression == "int8" else width)

    def stored(self, layer: Layer) -> list[Weight]:
        """The layer's weight, or its blocks."""
        return (
            [block for _, block in layer.weight.blocks()] if is_split(layer, self.heads) else [layer.weight]
        )

    def parts(self, piece: Piece) -> list[Piece]:
        return [piece] if piece.why or not self.cuts else list(map(Piece, parts_of(piece.graph, self.cuts)))

    def applied(self, graph: Graph, skipped: Container[Value]) -> Graph:
        """The layers whose results are `skipped` keep their weights whole."""
        if self.heads:
            graph = with_split_heads(graph, self.heads, skipped)
        return with_palettes(graph, self.palettes, skipped) if self.palettes else graph
