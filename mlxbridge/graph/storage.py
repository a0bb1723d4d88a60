"""A graph as JSON and a table of named arrays."""

from typing import Any

import mlx.core as mx

from mlxbridge.arrays import dtype_name, dtype_named
from mlxbridge.graph.interpreter import KNOWN_OPS, run_node
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.internals.primitives import frozen


def shape_from(sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, list) or not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"{sizes!r} is not a shape")
    return tuple(sizes)


def to_json(graph: Graph, arrays: dict[str, mx.array]) -> dict[str, Any]:
    """Describe `graph`, and add its constants to `arrays`."""
    numbers: dict[Value, int] = {}

    def numbered(values: Any) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    def described(value: Value) -> dict[str, Any]:
        entry = {"shape": list(value.shape), "dtype": dtype_name(value.dtype)}
        if value.data is not None and value.size:
            entry["array"] = name = str(len(arrays))
            # As bytes, since safetensors lacks some of MLX's dtypes.
            arrays[name] = value.array().flatten().view(mx.uint8, stream=mx.cpu)
        return entry

    inputs = numbered(graph.inputs)
    nodes = [
        {
            "op": n.op,
            "inputs": numbered(n.inputs),
            "outputs": numbered(n.outputs),
            "attrs": n.attrs,
            "path": n.path,
        }
        for n in graph.nodes
    ]
    outputs = numbered(graph.outputs)
    return {"values": list(map(described, numbers)), "inputs": inputs, "nodes": nodes, "outputs": outputs}


def from_json(entry: Any, arrays: dict[str, mx.array]) -> Graph:
    """The inverse of `to_json`. A malformed entry raises ValueError, TypeError or LookupError."""
    values = {number: _value(described, arrays) for number, described in enumerate(entry["values"])}
    inputs = [values[number] for number in entry["inputs"]]
    defined = {*inputs, *(value for value in values.values() if value.is_constant)}

    def read(numbers: Any) -> tuple[Value, ...]:
        found = tuple(values[number] for number in numbers)
        if not defined.issuperset(found):
            raise ValueError("a value is read before it is made")
        return found

    nodes = []
    for node in entry["nodes"]:
        if node["op"] not in KNOWN_OPS:
            raise ValueError(f"{node['op']!r} is not an op")
        attrs = {name: frozen(value) for name, value in dict(node["attrs"]).items()}
        results = tuple(values[number] for number in node["outputs"])
        nodes.append(Node(node["op"], read(node["inputs"]), results, attrs, str(node["path"])))
        defined.update(results)
        # MLX checks operands and attributes as it builds a lazy result. A kernel would run at once.
        if node["op"] != "CustomKernel":
            run_node(nodes[-1], [mx.zeros(x.shape, x.dtype, stream=mx.cpu) for x in nodes[-1].inputs])
    return Graph(inputs, nodes, list(read(entry["outputs"])))


def _value(entry: Any, arrays: dict[str, mx.array]) -> Value:
    value = Value(shape_from(entry["shape"]), dtype_named(entry["dtype"]))
    if "array" in entry:
        value.data = (
            arrays[entry["array"]].view(value.dtype, stream=mx.cpu).reshape(value.shape, stream=mx.cpu)
        )
    elif not value.size:
        value.data = mx.zeros(value.shape, value.dtype, stream=mx.cpu)
    return value
