"""Splits an output head into blocks that the Neural Engine can run."""

from collections.abc import Container, Iterable

import mlx.core as mx

from mlxbridge.graph import Graph, Value
from mlxbridge.graph.ir import Shape
from mlxbridge.lowering.packed import Grouped
from mlxbridge.weights.layers import Layer, Weight, layers_of
from mlxbridge.weights.rewriting import Steps, rewritten


def head_shapes(graphs: Iterable[Graph]) -> frozenset[Shape]:
    """Those of the weights to split. An embedding of such a shape may be the head's, so it is too."""
    layers = (layer for graph in graphs for layer in layers_of(graph).values())
    return frozenset(layer.weight.shape for layer in layers if layer.can_be_head)


def is_split(layer: Layer, shapes: Container[Shape]) -> bool:
    is_embedding = layer.is_lookup and layer.weight.is_wide and layer.node.inputs[0].ndim == 2
    return (layer.can_be_head or is_embedding) and layer.weight.shape in shapes


def with_split_heads(graph: Graph, shapes: Container[Shape], skipped: Container[Value]) -> Graph:
    def split(layer: Layer, steps: Steps) -> None:
        if is_split(layer, shapes):
            (_split_lookup if layer.is_lookup else _split_product)(layer, steps)

    return rewritten(graph, split, skipped)


def _split_product(layer: Layer, steps: Steps) -> None:
    node = layer.node
    results = []
    for rows, block in layer.weight.blocks():
        inputs = [layer.input, *_constants(block, steps)]
        if layer.bias and layer.bias.data is not None:
            inputs.append(steps.constant(layer.bias.data[rows]))
        results.append(steps.add(node.op, inputs, (*node.output.shape[:-1], block.shape[0]), **node.attrs))
    steps.add("Concatenate", results, node.output.shape, axis=node.output.ndim - 1)


def _split_lookup(layer: Layer, steps: Steps) -> None:
    """Every block is read, and the right one's row is kept. An id outside the table is still out of range."""
    shape = layer.node.output.shape
    count = layer.weight.shape[0]

    def on_ids(op: str, ids: Value, number: int) -> Value:
        dtype = mx.bool_ if op == "Less" else mx.int32
        return steps.add(op, [ids, Value.constant(mx.array(number))], ids.shape, dtype)

    ids = steps.add("AsType", [layer.input], layer.input.shape, mx.int32)
    ids = steps.add("Select", [on_ids("Less", ids, 0), on_ids("Add", ids, count), ids], ids.shape, mx.int32)
    found = None
    for rows, block in layer.weight.blocks():
        local = on_ids("Minimum", ids, rows.stop - 1) if rows.stop < count else ids
        if found is None:
            from_end = on_ids("Subtract", local, rows.stop)
            found = steps.rows(_table(block, steps), from_end)
            continue
        own = steps.rows(_table(block, steps), on_ids("Maximum", on_ids("Subtract", local, rows.start), 0))
        is_earlier = steps.add("Reshape", [on_ids("Less", ids, rows.start)], (*ids.shape, 1, 1), mx.bool_)
        found = steps.add("Select", [is_earlier, found, own], shape)


def _constants(weight: Weight, steps: Steps) -> list[Value]:
    return list(map(Value.constant if isinstance(weight.data, Grouped) else steps.constant, weight.arrays))


def _table(weight: Weight, steps: Steps) -> Value:
    data, constants = weight.data, _constants(weight, steps)
    if not isinstance(data, Grouped):
        return constants[0]
    layout = {"group_size": data.group_size, "bits": data.bits, "mode": data.mode}
    return steps.add("Dequantize", constants, weight.shape, None, **layout)
