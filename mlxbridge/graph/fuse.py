"""Recognises layers, so that weights reach a back end in the forms that it runs best."""

from dataclasses import replace

import mlx.core as mx

from mlxbridge.graph.ir import Graph, Node, Value


def fuse(graph: Graph) -> Graph:
    """Make Linear nodes, and lookups in dequantised tables. The reshapes left behind need simplifying."""
    producers, consumers, outputs = graph.producers(), graph.consumers(), set(graph.outputs)
    sole_reader = {
        value: nodes[0] for value, nodes in consumers.items() if len(nodes) == 1 and value not in outputs
    }
    nodes: list[Node] = []
    absorbed: set[Node] = set()
    for node in graph.nodes:
        if node in absorbed:
            continue
        if _has_constant_weight(node):
            followers, bias = _linear_tail(node, sole_reader)
            absorbed.update(followers)
            nodes += _linear(node, followers, bias)
        elif node.op == "Dequantize":
            nodes += _lookup(node, producers)
        else:
            nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def _has_constant_weight(node: Node) -> bool:
    if node.op != "Matmul" or not mx.issubdtype(node.output.dtype, mx.floating):
        return False
    weight = node.inputs[1]
    return weight.is_constant and weight.size == weight.shape[-2] * weight.shape[-1]


def _linear_tail(matmul: Node, sole_reader: dict[Value, Node]) -> tuple[list[Node], mx.array | None]:
    """The reshapes of leading axes, and the one bias, that follow a matrix product."""
    y, width, followers, bias = matmul.output, matmul.output.shape[-1], [], None
    while (node := sole_reader.get(y)) and node.output.shape[-1:] == (width,) and node.output.size == y.size:
        other = next((x for x in node.inputs if x is not y), y)
        if node.op == "Add" and bias is None and other.data is not None and other.shape[-1:] == (other.size,):
            bias = mx.broadcast_to(other.data.flatten(), (width,))
        elif node.op != "Reshape":
            break
        followers.append(node)
        y = node.output
    return followers, bias


def _linear(matmul: Node, followers: list[Node], bias: mx.array | None) -> list[Node]:
    (x, weight), y = matmul.inputs, [matmul, *followers][-1].output
    assert weight.data is not None
    rows = Value((*y.shape[:-1], x.shape[-1]), x.dtype)
    parameters = [weight.data.reshape(weight.shape[-2:]).T, *([] if bias is None else [bias])]
    float32 = any(node.float32 for node in (matmul, *followers))
    return [
        replace(matmul, op="Reshape", inputs=(x,), outputs=(rows,)),
        Node(
            "Linear",
            (rows, *(Value(p.shape, y.dtype, p) for p in parameters)),
            (y,),
            {},
            matmul.path,
            float32,
        ),
    ]


def _lookup(dequantize: Node, producers: dict[Value, Node]) -> list[Node]:
    """Dequantising rows picked from packed tables is picking rows of the dequantised table."""
    gathers = [_row_gather(value, producers) for value in dequantize.inputs]
    found = [gather for gather in gathers if gather]
    if len(found) < len(gathers) or len({gather.inputs[1] for gather in found}) > 1:
        return [dequantize]
    (packed, indices), y = found[0].inputs, dequantize.output
    width = packed.shape[1] * 32 // dequantize.attrs["bits"]
    table, rows = Value((packed.shape[0], width), y.dtype), Value((*indices.shape, 1, width), y.dtype)
    return [
        replace(dequantize, inputs=tuple(gather.inputs[0] for gather in found), outputs=(table,)),
        replace(
            found[0],
            inputs=(table, indices),
            outputs=(rows,),
            attrs={"axes": (0,), "slice_sizes": (1, width)},
        ),
        replace(dequantize, op="Reshape", inputs=(rows,), attrs={}),
    ]


def _row_gather(value: Value, producers: dict[Value, Node]) -> Node | None:
    node = producers.get(value)
    if node and node.op == "Reshape":
        node = producers.get(node.inputs[0])
    if not node or node.op != "Gather" or not node.inputs[0].is_constant:
        return None
    whole_rows = node.attrs == {"axes": (0,), "slice_sizes": (1, *value.shape[-1:])}
    return node if whole_rows and node.inputs[0].shape[1:] == value.shape[-1:] else None
