"""Makes attention masks additive, and fit for float16, in which their usual values are minus infinity."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.interpreter import run_node
from mlxbridge.graph.primitives import MOVEMENT

# Low enough to vanish in a softmax, with room for several masks to add up.
MASKED = -1e4
# Added to this, ordinary scores are lost even in float32, so a row with nothing higher becomes uniform.
_ABSORBING = -(2.0**27)
_LOWEST = -3e38
_SUMS = ("Add", "Subtract")
# After these, adding one number to a whole row still changes nothing in its softmax.
_KEEPS_SHIFTS = frozenset({*_SUMS, "AsType", "Divide", "Maximum", "Multiply", "Reshape", "Select"})
_CARRIERS = _KEEPS_SHIFTS | MOVEMENT | {"Minimum"}


def scores(graph: Graph) -> dict[Value, bool]:
    """The values whose only use is to reach a softmax, each with whether its rows may be shifted."""
    found: dict[Value, bool | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        may_shift = _may_shift(node, [found.get(y) for y in node.outputs])
        for x in node.inputs:
            so_far = found.get(x, True)
            found[x] = None if may_shift is None or so_far is None else so_far and may_shift
    return {value: may_shift for value, may_shift in found.items() if may_shift is not None}


def _may_shift(node: Node, results: list[bool | None]) -> bool | None:
    """None if the node's operands have other uses than a softmax."""
    if node.op == "Softmax":
        return True
    if node.op not in _CARRIERS or None in results:
        return None
    if node.op in ("Divide", "Multiply") and not _is_temperature(node):
        return None
    regroups_rows = node.op == "Reshape" and node.inputs[0].shape[-1:] != node.output.shape[-1:]
    return all(results) and node.op in _KEEPS_SHIFTS and not regroups_rows


def _is_temperature(node: Node) -> bool:
    """A constant factor after which a mask is still low enough, and still finite."""
    number = node.inputs[1].data
    if number is None or number.size != 1 or not number > 0:
        return False
    return 1 / 64 <= float(number.reshape(())) ** (1 if node.op == "Multiply" else -1) <= 2


def constant_masks(graph: Graph) -> set[tuple[Node, Value]]:
    """Hugely negative constants that only silence entries of a softmax, with their readers."""
    on_the_way = scores(graph)
    return {
        (node, x)
        for node in graph.nodes
        if node.output in on_the_way and node.op in _CARRIERS - {"Subtract"}
        for x in node.inputs
        if x.data is not None and x.is_float and looks_like_mask(x.data)
    }


def looks_like_mask(x: mx.array) -> bool:
    silenced = x <= MASKED / 2
    return bool(silenced.any() & (silenced | (mx.abs(x) < -MASKED / 2)).all())


def with_finite_masks(graph: Graph) -> Graph:
    """Each mask that a float16 node reads is brought into range in float32, with the same softmax."""
    on_the_way, constants = scores(graph), constant_masks(graph)
    in_float16 = {y for node in graph.nodes if not node.float32 for y in node.outputs}
    producers = graph.producers()
    rewriter = _Rewriter()
    for node in graph.nodes:
        masks = [x for x in node.inputs if (node, x) in constants]
        if node.op in _SUMS and node.output in on_the_way:
            operands = node.inputs[1:] if node.op == "Subtract" else node.inputs
            masks += [x for x in operands if not x.is_constant and x not in in_float16]
        if node.float32 or not masks:
            rewriter.nodes.append(node)
        elif node.op in _SUMS:
            rewriter.add_mask(node, masks[0], may_shift=on_the_way[node.output])
        elif on_the_way[node.output] and _hides_attention_scores(node, masks, producers):
            rewriter.add_boolean_mask(node, _fills_every_row(node.inputs[0], producers))
        else:
            inputs = tuple(rewriter.clamped(node, x) if x in masks else x for x in node.inputs)
            rewriter.nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=rewriter.nodes)


def _hides_attention_scores(node: Node, masks: list[Value], producers: Mapping[Value, Node]) -> bool:
    """`where(visible, queries @ keys, huge negative)`. Other choices may be there to hide a NaN."""
    if node.op != "Select" or masks != [node.inputs[2]] or masks[0].size > 1:
        return False
    maker = producers.get(node.inputs[1])
    while maker and maker.op in _KEEPS_SHIFTS:
        variables = [x for x in maker.inputs if not x.is_constant]
        maker = producers.get(variables[0]) if len(variables) == 1 else None
    return maker is not None and maker.op == "Matmul"


def _fills_every_row(visible: Value, producers: Mapping[Value, Node]) -> bool:
    """Whether each row of a boolean is sure to hold a true entry."""
    if visible.data is not None:
        return bool(visible.data.reshape(-1, *visible.shape[-1:] or [1]).any(-1).all())
    node = producers.get(visible)
    if node is None:
        return False
    if node.op == "Concatenate" and node.attrs["axis"] % visible.ndim == visible.ndim - 1:
        return any(_fills_every_row(part, producers) for part in node.inputs)
    keeps_rows = node.op in ("Broadcast", "Reshape") and node.inputs[0].shape[-1:] == visible.shape[-1:]
    return keeps_rows and _fills_every_row(node.inputs[0], producers)


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[Any, Value] = {}

    def add_mask(self, node: Node, mask: Value, may_shift: bool) -> None:
        """With its highest entry moved to zero, a row that is masked throughout keeps its scores' digits."""
        logits = next(x for x in node.inputs if x is not mask)
        if node.op == "Subtract":
            mask = self._float32(node, "Negative", mask)
        if may_shift and mask.ndim:
            # A NaN, which a later choice may hide, must not spread along its row.
            floored = self._float32(
                node, "Select", self._float32(node, "Greater", mask, _LOWEST), mask, _LOWEST
            )
            top = self._float32(node, "Reduce", floored, kind="max", axes=(mask.ndim - 1,))
            mask = self._float32(node, "Subtract", mask, top)
            is_heard = self._float32(node, "Greater", top, _ABSORBING)
            if is_heard.data is None or not is_heard.data.all():
                heard = Value(_broadcast(logits, is_heard), logits.dtype)
                factor = self._float32(node, "AsType", is_heard)
                self.nodes.append(replace(node, op="Multiply", inputs=(logits, factor), outputs=(heard,)))
                logits = heard
        self.nodes.append(replace(node, op="Add", inputs=(logits, self.clamped(node, mask))))

    def add_boolean_mask(self, node: Node, fills_every_row: bool) -> None:
        """The Neural Engine does better with a sum than with a choice."""
        visible, logits, _ = node.inputs
        mask = self._float32(node, "Select", visible, 0.0, MASKED if fills_every_row else _LOWEST)
        node = replace(node, op="Add", inputs=(logits, mask))
        if fills_every_row:
            self.nodes.append(node)
        else:
            self.add_mask(node, mask, may_shift=True)

    def clamped(self, origin: Node, mask: Value) -> Value:
        return self._float32(origin, "Maximum", mask, MASKED)

    def _float32(self, origin: Node, op: str, *operands: Value | float, **attrs: Any) -> Value:
        """One step, which layers with the same mask share. On constants it is taken at once."""
        if (op, operands) not in self._made:
            inputs = tuple(x if isinstance(x, Value) else Value.constant(mx.array(x)) for x in operands)
            shape = (*inputs[0].shape[:-1], 1) if op == "Reduce" else _broadcast(*inputs)
            result = Value(shape, mx.bool_ if op == "Greater" else mx.float32)
            node = Node(op, inputs, (result,), attrs, origin.path, float32=True)
            if all(x.is_constant for x in inputs):
                result = Value.constant(run_node(node, [x.array().astype(mx.float32) for x in inputs])[0])
            else:
                self.nodes.append(node)
            self._made[op, operands] = result
        return self._made[op, operands]


def _broadcast(*values: Value) -> tuple[int, ...]:
    return tuple(mx.broadcast_shapes(*(x.shape for x in values)))
