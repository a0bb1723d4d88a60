"""Decides from the graph alone what a float16 program must keep in float32, and makes its masks finite.

Verification finds what goes wrong on the example inputs. These rules cover what an example may not show:
silence that meets an epsilon, a late position, a state after thousands of steps.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.graph.primitives import BROADCASTING, MOVEMENT, PRODUCTS, UNARY

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14

# Low enough to vanish in a softmax, with room for several masks to add up.
MASKED = -1e4
_CARRIES_MASK = MOVEMENT | {"Add", "AsType", "Maximum", "Minimum", "Select"}
# Whatever they are given, their results fit float16.
_BOUNDED = frozenset({"Cos", "Erf", "Log", "Log1p", "Sigmoid", "Sin", "Tanh"})
# Scores that round to the same float16 would change which expert or token is chosen.
_CHOICES = frozenset({"ArgPartition", "ArgReduce", "ArgSort"})
_STATISTICS = frozenset({"Abs", "Divide", "Multiply", "Power", "Reduce", "Reshape", "Sqrt", "Square"})
_POINTWISE = UNARY | BROADCASTING | MOVEMENT
# The most arithmetic steps over which a value is taken to be out of float16's range.
_REACH = 4


def mark_float32(graph: Graph) -> None:
    """Set `float32` on the nodes that need it whatever the inputs are."""
    flow, masks = _Flow(graph), _masks(graph)
    for node in graph.nodes:
        if any(_out_of_range(x) and (node, x) not in masks for x in node.inputs):
            _mark([node, *flow.after(node), *flow.statistic_before(node)])
        elif _reads_wide_integers(node):
            _mark([node, *flow.after(node)])
        elif node.op in _CHOICES or (node.op == "Log" and flow.is_fed_float32(node)):
            _mark([node, *flow.before(node)])
    _mark(_upcast_regions(graph))
    for output in graph.outputs:
        _mark(flow.state_update(output))
    _mark_carriers(graph)


def with_finite_masks(graph: Graph) -> Graph:
    """In float16 the usual mask values are minus infinity, which turns a fully masked row into NaN."""
    masks, nodes = _masks(graph), []
    finite = {x: Value.constant(mx.maximum(x.array(), MASKED)) for _, x in masks}
    for node in graph.nodes:
        inputs = tuple(finite[x] if (node, x) in masks and not node.float32 else x for x in node.inputs)
        nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
    return Graph(graph.inputs, nodes, graph.outputs)


def masked_values(graph: Graph) -> set[Value]:
    """The values between a mask and its softmax, which look out of range but need not be."""
    masked = {y for node, _ in _masks(graph) for y in node.outputs}
    for node in graph.nodes:
        if node.op in _CARRIES_MASK and not masked.isdisjoint(node.inputs):
            masked.update(node.outputs)
    return masked


def peak(x: mx.array) -> float:
    """The largest finite magnitude in a floating-point or complex array."""
    if x.dtype == mx.bfloat16:
        # Magnitudes are ordered as their bits are, and this reads a model's weights without copying them.
        bits = np.asarray(x.view(mx.uint16) if _rows_are_contiguous(x) else x.T.view(mx.uint16))
        top = max(int(bits.view(np.int16).max()), int(bits.max()) - 0x8000)
        largest = float(np.uint32(top << 16).view(np.float32))
    else:
        host = np.abs(np.asarray(x)) if x.dtype == mx.complex64 else np.asarray(x)
        largest = max(float(host.max()), -float(host.min()))
    return largest if np.isfinite(largest) else peak(mx.where(mx.isfinite(x), x, 0))


def _rows_are_contiguous(x: mx.array) -> bool:
    return x.ndim < 2 or memoryview(x).strides[-1] == x.itemsize  # type: ignore[arg-type,index]


def _mark(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.float32 = True


def _out_of_range(x: Value) -> bool:
    if x.data is None or not x.is_inexact or x.data.dtype == mx.float16 or not x.size:
        return False
    largest = peak(x.data)
    return largest > LARGEST or 0 < largest < SMALLEST_NORMAL


def _reads_wide_integers(node: Node) -> bool:
    """Float16 counts exactly only to 2048."""
    if node.op != "AsType" or not node.output.is_inexact or node.output.dtype in HALVES:
        return False
    return mx.issubdtype(node.inputs[0].dtype, mx.integer) and node.inputs[0].dtype.size > 1


def _masks(graph: Graph) -> set[tuple[Node, Value]]:
    """Hugely negative constants whose only use is to silence entries of a softmax, with their readers."""
    softmax_only: dict[Value, bool] = dict.fromkeys(graph.outputs, False)
    masks = set()
    for node in reversed(graph.nodes):
        carries = node.op in _CARRIES_MASK and all(softmax_only.get(y, True) for y in node.outputs)
        for x in node.inputs:
            softmax_only[x] = softmax_only.get(x, True) and (carries or node.op == "Softmax")
            if carries and x.data is not None and _looks_like_mask(x.data):
                masks.add((node, x))
    return masks


def _looks_like_mask(x: mx.array) -> bool:
    if not mx.issubdtype(x.dtype, mx.floating):
        return False
    silenced = x <= 3 * MASKED
    return bool(silenced.any() & (silenced | (mx.abs(x) < -MASKED / 2)).all())


def _upcast_regions(graph: Graph) -> Iterator[Node]:
    """What a half-precision function itself computes in float32, between a cast up and a cast back down."""
    raised: set[Value] = set()
    for node in graph.nodes:
        is_upcast = node.op == "AsType" and node.inputs[0].dtype in HALVES
        if is_upcast or not raised.isdisjoint(node.inputs):
            raised.update(y for y in node.outputs if y.dtype == mx.float32)
    lowered: set[Value] = set()
    region = []
    for node in reversed(graph.nodes):
        inside = not lowered.isdisjoint(node.outputs)
        if inside or (node.op == "AsType" and node.output.dtype in HALVES):
            lowered.update(raised.intersection(node.inputs))
        if inside:
            region.append(node)
    # Sums, and products with constants, gain nothing from float32 unless something else needs it.
    needed = {node for node in region if not _is_linear(node)}
    for ordered, before, after in ((region, "outputs", "inputs"), (region[::-1], "inputs", "outputs")):
        reached: set[Value] = set()
        for node in ordered:
            if node in needed or not reached.isdisjoint(getattr(node, before)):
                needed.add(node)
                reached.update(getattr(node, after))
    # Norms and softmax have forms that are safe in float16, and weights are not worth doubling.
    yield from (node for node in needed if node.op not in PRODUCTS | {"LayerNorm", "RMSNorm", "Softmax"})


def _is_linear(node: Node) -> bool:
    if node.op == "Multiply":
        return node.inputs[0].is_constant or node.inputs[1].is_constant
    return node.op in MOVEMENT or node.op in ("Add", "AsType", "Negative", "Subtract")


def _mark_carriers(graph: Graph) -> None:
    """Moving a float32 value, or one on its way to float32 arithmetic, must not round it."""

    def carries(node: Node) -> bool:
        return node.op in MOVEMENT or (node.op == "AsType" and node.output.dtype not in HALVES)

    precise: set[Value] = set()
    for node in graph.nodes:
        node.float32 |= carries(node) and not precise.isdisjoint(node.inputs)
        if node.float32:
            precise.update(y for y in node.outputs if y.is_inexact)
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        holds_table = node.op == "Gather" and node.inputs[0].is_constant
        node.float32 |= carries(node) and not holds_table and not wanted.isdisjoint(node.outputs)
        if node.float32:
            wanted.update(x for x in node.inputs if x.is_inexact)


class _Flow:
    """Short walks along the graph from one node."""

    def __init__(self, graph: Graph) -> None:
        self._producers, self._consumers = graph.producers(), graph.consumers()
        self._inputs = set(graph.inputs)
        self._reach: dict[Node, int] = {}

    def after(self, start: Node) -> Iterator[Node]:
        """The pointwise nodes that follow, until one brings the values back into range."""
        pending = [(start, _REACH)]
        while pending:
            node, reach = pending.pop()
            if node.op in _BOUNDED or self._reach.get(node, 0) >= reach:
                continue
            self._reach[node] = reach
            for reader in (r for y in node.outputs if y.is_inexact for r in self._consumers.get(y, ())):
                if reader.op in _POINTWISE or reader.op == "Softmax":
                    yield reader
                    pending.append((reader, reach - (reader.op not in MOVEMENT)))

    def before(self, start: Node) -> list[Node]:
        """The last few pointwise ops and reductions that lead to a node."""
        found: dict[Node, None] = {}
        nodes = [start]
        for _ in range(2 * _REACH):
            earlier = dict.fromkeys(n for node in nodes for n in self._makers(node) if n not in found)
            nodes = [n for n in earlier if n.op in _POINTWISE or n.op in ("Partition", "Reduce", "Softmax")]
            found.update(dict.fromkeys(nodes))
        return list(found)

    def is_fed_float32(self, start: Node) -> bool:
        return any(maker.float32 for node in (start, *self.before(start)) for maker in self._makers(node))

    def _makers(self, node: Node) -> list[Node]:
        return [self._producers[x] for x in node.inputs if x.is_inexact and x in self._producers]

    def statistic_before(self, start: Node) -> Iterator[Node]:
        """The mean of squares, or the like, to which an epsilon is added: squares leave the range first."""
        node: Node | None = start
        for _ in range(2 * _REACH):
            variables = {x for x in node.inputs if not x.is_constant} if node else set()
            node = self._producers.get(variables.pop()) if len(variables) == 1 else None
            if not node or node.op not in _STATISTICS:
                return
            yield node

    def state_update(self, output: Value) -> list[Node]:
        """The nodes of `decay * state + input`, for a float32 input state, when the sum is returned."""

        def is_state(x: Value) -> bool:
            return x in self._inputs and (x.shape, x.dtype) == (output.shape, output.dtype)

        def is_decay(x: Value) -> bool:
            return x in self._producers if x.data is None else 0.9 <= peak(x.data) <= 1

        def decays_state(node: Node) -> bool:
            a, b = node.inputs
            return (is_state(a) and is_decay(b)) or (is_state(b) and is_decay(a))

        if output.dtype != mx.float32:
            return []
        for total in self._made_by(output, "Add"):
            products = [node for x in total.inputs for node in self._made_by(x, "Multiply")]
            if any(map(decays_state, products)):
                decays = [
                    node for p in products for x in p.inputs for node in self._made_by(x, "Exp", "Sigmoid")
                ]
                return [total, *products, *decays]
        return []

    def _made_by(self, value: Value, *ops: str) -> list[Node]:
        node = self._producers.get(value)
        if node and node.op == "Reshape":
            node = self._producers.get(node.inputs[0])
        return [node] if node and node.op in ops else []
