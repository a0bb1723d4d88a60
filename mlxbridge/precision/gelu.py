"""Makes one node of each float16 GELU.

Written out, it takes 1 + erf(x / √2), which cancels for the negative operands that most layers give it.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import isclose, sqrt

from mlxbridge.accuracy import RESOLUTION
from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.patterns import variable_and_number
from mlxbridge.precision.ranges import Range
from mlxbridge.precision.scaling import fits_unscaled

# A float32 constant this near to 1 / √2 would be rounded further in float16.
_NEAR = 2.0**-12


def with_gelus(graph: Graph, ranges: Mapping[Value, Range]) -> Graph:
    """One whose operand needs scaling stays written out, since only its gate then needs the true size."""
    finder, nodes = _Finder(), []
    for node in graph.nodes:
        x = None if node.float32 else finder.operand(node)
        if x and fits_unscaled(ranges.get(x, Range())):
            node = replace(node, op="Gelu", inputs=(x,))
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


class _Finder:
    """Takes the float16 nodes in order."""

    def __init__(self) -> None:
        self._makers: dict[Value, Node] = {}
        self._multiples: dict[Value, tuple[Value, float]] = {}

    def operand(self, node: Node) -> Value | None:
        """x, if the node completes x (1 + erf(x / √2)) / 2."""
        y = node.output
        self._makers[y] = node
        if node.op not in ("Divide", "Multiply"):
            return None
        if (found := variable_and_number(node)) and found[1]:
            source, factor = self._as_multiple(found[0])
            self._multiples[y] = source, factor / found[1] if node.op == "Divide" else factor * found[1]
        source, outer = self._as_multiple(y)
        product = self._maker(source, "Multiply")
        for pair in [product.inputs, product.inputs[::-1]] if product else []:
            (x, first), (gate, second) = map(self._as_multiple, pair)
            if outer * first * second == 0.5 and x.shape == y.shape and self._is_gate(gate, x):
                return x
        return None

    def _is_gate(self, gate: Value, x: Value) -> bool:
        """Whether it is 1 + erf(x / √2)."""
        total = self._maker(gate, "Add")
        terms = total and variable_and_number(total)
        erf = self._maker(terms[0], "Erf") if terms and terms[1] == 1 else None
        if erf is None:
            return False
        source, factor = self._as_multiple(erf.inputs[0])
        return source is x and isclose(factor, sqrt(0.5), rel_tol=RESOLUTION.get(x.dtype, _NEAR))

    def _as_multiple(self, y: Value) -> tuple[Value, float]:
        """The value that `y` is a constant multiple of, and that constant."""
        return self._multiples.get(y, (y, 1.0))

    def _maker(self, y: Value, op: str) -> Node | None:
        node = self._makers.get(y)
        return node if node and node.op == op else None
