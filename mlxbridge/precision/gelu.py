"""Makes one node of each float16 GELU.

Written out, it takes 1 + erf(x / √2), which cancels for the negative operands that most layers give it.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import isclose, sqrt

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.precision.ranges import Range
from mlxbridge.precision.scaling import fits_unscaled

# Between a constant and its exact value, in a half-precision model.
_ROUNDING = 2.0**-8


def with_gelus(graph: Graph, ranges: Mapping[Value, Range]) -> Graph:
    """One whose operand needs scaling stays written out, since only its gate then needs the true size."""
    halves = {node.output: node for node in graph.nodes if not node.float32}

    def multiple_of(y: Value) -> tuple[Value, float]:
        """The value that `y` is a constant multiple of, and that multiple."""
        node = halves.get(y)
        for op, power in (("Multiply", 1), ("Divide", -1)):
            if node and node.op == op and (found := _with_number(node)) and found[1]:
                x, factor = multiple_of(found[0])
                return x, factor * found[1] ** power
        return y, 1.0

    def operand(y: Value) -> Value | None:
        """x, if `y` is x (1 + erf(x / √2)) / 2."""
        product, outer = multiple_of(y)
        node = halves.get(product)
        for side, gate in [node.inputs, node.inputs[::-1]] if node and node.op == "Multiply" else []:
            (x, first), (total, second) = multiple_of(side), multiple_of(gate)
            adding = halves.get(total)
            term, one = (adding and adding.op == "Add" and _with_number(adding)) or (total, 0)
            erf = halves.get(term)
            if one == 1 and erf and erf.op == "Erf" and outer * first * second == 0.5 and x.shape == y.shape:
                source, factor = multiple_of(erf.inputs[0])
                if source is x and isclose(factor, sqrt(0.5), rel_tol=_ROUNDING):
                    return x
        return None

    nodes = []
    for node in graph.nodes:
        x = operand(node.output) if node.op in ("Divide", "Multiply") else None
        if x and fits_unscaled(ranges.get(x, Range())):
            node = replace(node, op="Gelu", inputs=(x,))
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def _with_number(node: Node) -> tuple[Value, float] | None:
    """The operands of a binary node, if the second is one number or the node commutes and the first is."""
    for x, number in [node.inputs, node.inputs[::-1]][: 1 if node.op == "Divide" else 2]:
        if number.data is not None and number.size == 1 and number.is_float:
            return x, float(number.data.reshape(()))
    return None
