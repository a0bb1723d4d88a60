"""The graph that conversion works on: values with fixed shapes, and nodes with named attributes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor: a graph input, a node's result or, when it has `data`, a constant.

    `data` may be a lazy view of a model's weight, so nothing is copied until someone reads it. A weight
    that is only cast up to float32 stays in its half precision.
    """

    shape: tuple[int, ...]
    dtype: mx.Dtype
    data: mx.array | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, data: mx.array) -> "Value":
        return cls(tuple(data.shape), data.dtype, data)

    def array(self) -> mx.array:
        """A constant's data, in the value's own dtype."""
        assert self.data is not None
        return self.data.astype(self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_inexact(self) -> bool:
        return mx.issubdtype(self.dtype, mx.inexact)

    @property
    def is_float(self) -> bool:
        return mx.issubdtype(self.dtype, mx.floating)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Node:
    """One operation.

    Attributes:
        op: The name of an MLX primitive, or of a larger op that capture or a pass recognised.
        attrs: Numbers, strings and tuples of them, by name.
        path: The module or mlxbridge op that it came from, as in "layers.0.mlp".
        float32: Its arithmetic, and the constants that it reads, stay float32 in a float16 program.
    """

    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    path: str = ""
    float32: bool = False

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def label(self) -> str:
        """The op as a user knows it: "Exp", "Reduce(sum)", "solve"."""
        if self.op == "Host":
            return str(self.attrs.get("name"))
        detail = self.attrs.get("kind") or self.attrs.get("name")
        return f"{self.op}({detail})" if detail else self.op

    def __str__(self) -> str:
        return f"{self.label} in {self.path}" if self.path else self.label


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. An output may repeat, be an input, or be a constant."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value; a value that none reads is absent."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers.setdefault(value, []).append(node)
        return readers

    def statics(self) -> set[Value]:
        """The constants, and the results that depend on nothing else, such as dequantised weights."""
        found = {x for node in self.nodes for x in node.inputs if x.is_constant}
        for node in self.nodes:
            if found.issuperset(node.inputs):
                found.update(node.outputs)
        return found

    def pruned(self) -> "Graph":
        """The graph without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, kept[::-1], self.outputs)


def subgraph(nodes: list[Node], outputs: Iterable[Value]) -> Graph:
    """A graph of `nodes`, whose inputs are the variables that they read but do not make."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    return Graph(
        [value for value in read if value not in made and not value.is_constant], nodes, list(outputs)
    )
