"""Finds the layers of a graph, and sees the weight of each as a matrix."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx
import numpy as np
import xxhash

from mlxbridge.arrays import host_view
from mlxbridge.graph import Graph, Node, Value
from mlxbridge.lowering.packed import Grouped

# The Neural Engine takes no wider a tensor, so a head with more outputs is stored and run in blocks.
WIDEST_LAYER = 16384

_QUANTISED = ("GatherQMM", "QuantizedMatmul")


@dataclass(frozen=True, eq=False)
class Weight:
    """A row for each output channel or, in a lookup, for each id. Experts add axes in front.

    `data` has the last two axes swapped if it `is_swapped`, since quantised data cannot be transposed.
    """

    data: mx.array | Grouped
    is_swapped: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.data.shape
        return (*stack, columns, rows) if self.is_swapped else (*stack, rows, columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def arrays(self) -> list[mx.array]:
        return self.data.arrays if isinstance(self.data, Grouped) else [self.data]

    @cached_property
    def key(self) -> bytes:
        """Equal for equal weights, whichever function or layer reads them."""
        digest = xxhash.xxh3_128(repr((self.shape, self.is_swapped, self.arrays[0].dtype)).encode())
        for array in self.arrays:
            digest.update(np.ascontiguousarray(host_view(array)).data)
        return digest.digest()

    def values(self) -> np.ndarray:
        """In float32, at `shape`."""
        wide = self.data.dense() if isinstance(self.data, Grouped) else self.data.astype(mx.float32)
        return np.asarray(wide).mT if self.is_swapped else np.asarray(wide)

    @property
    def is_wide(self) -> bool:
        return len(self.shape) == 2 and self.shape[0] > WIDEST_LAYER and not self.is_swapped

    def blocks(self) -> Iterator[tuple[slice, "Weight"]]:
        """Runs of a wide weight's rows."""
        for start in range(0, self.shape[0], WIDEST_LAYER):
            rows = slice(start, min(start + WIDEST_LAYER, self.shape[0]))
            yield rows, replace(self, data=self.data[rows])


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with a constant weight, or a lookup of whole rows in a constant table."""

    node: Node
    weight: Weight

    @property
    def is_lookup(self) -> bool:
        return self.node.op == "Gather"

    @property
    def input(self) -> Value:
        """For a lookup, the ids."""
        return self.node.inputs[self.is_lookup]

    @property
    def bias(self) -> Value | None:
        has_bias = self.node.op in ("Convolution", "Linear") and len(self.node.inputs) > 2
        return self.node.inputs[2] if has_bias else None

    @property
    def can_be_head(self) -> bool:
        return self.node.op in ("Linear", "QuantizedMatmul") and self.weight.is_wide


def layers_of(graph: Graph) -> dict[Node, Layer]:
    producers = graph.producers()
    weights = ((node, _weight(node, producers)) for node in graph.nodes if node.output.is_float)
    return {node: Layer(node, weight) for node, weight in weights if weight and weight.size}


def _weight(node: Node, producers: Mapping[Value, Node]) -> Weight | None:
    if node.op == "Gather":
        return _table(node, producers)
    if node.op in _QUANTISED:
        tables = node.inputs[1:-2] if node.op == "GatherQMM" else node.inputs[1:]
        grouped = _grouped(node, tables, producers)
        return Weight(grouped, is_swapped=not node.attrs["transpose"]) if grouped else None
    if node.op not in ("Convolution", "GatherMM", "Linear") or (data := node.inputs[1].data) is None:
        return None
    return Weight(data.swapaxes(-1, -2) if node.op == "GatherMM" else data.flatten(1))


def _table(node: Node, producers: Mapping[Value, Node]) -> Weight | None:
    table = node.inputs[0]
    if table.ndim < 2 or node.attrs != {"axes": (0,), "slice_sizes": (1, *table.shape[1:])}:
        return None
    if table.data is not None:
        return Weight(table.data.flatten(1))
    maker = producers.get(table)
    if maker is None or maker.op != "Dequantize" or table.ndim > 2:
        return None
    grouped = _grouped(maker, maker.inputs, producers)
    return Weight(grouped) if grouped else None


def _grouped(node: Node, tables: tuple[Value, ...], producers: Mapping[Value, Node]) -> Grouped | None:
    """From words, scales and, if the mode is affine, biases; each perhaps repeated over a batch."""
    sources = [
        producers[x].inputs[0] if x in producers and producers[x].op == "Broadcast" else x for x in tables
    ]
    arrays = [x.data for x in sources if x.data is not None]
    is_affine = node.attrs["mode"] == "affine"
    if len(arrays) != len(tables) or len(arrays) != 2 + is_affine or len({x.shape[:-1] for x in arrays}) > 1:
        return None
    layout = {name: node.attrs[name] for name in ("group_size", "bits", "mode")}
    return Grouped(arrays[0], arrays[1], arrays[2] if is_affine else None, **layout)
