"""Runs of primitives that are one op: means, norms, pools, and convolutions with a bias or a batch norm."""

import math
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxbridge.graph.ir import Graph, Node, Shape, Value


def with_layers(graph: Graph) -> Graph:
    """The graph with a node for each run, which makes the same value as the run's last node did.

    The new ops, "Mean", "Normalize" and "Pool", and a convolution's bias, are for lowering alone.
    """
    finder = _Finder(graph)
    nodes = []
    for node in graph.nodes:
        if node.output.is_float:
            node = finder.mean(node) or finder.affine_convolution(node) or finder.norm(node) or node
            node = finder.pool(node) or node
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def variable_and_number(node: Node) -> tuple[Value, float] | None:
    """The operands of a sum, product or quotient, if one of them is a single number, and not the dividend."""
    for x, number in [node.inputs, node.inputs[::-1]][: 1 if node.op == "Divide" else 2]:
        if number.data is not None and number.size == 1 and number.is_float:
            return x, float(number.data.reshape(()))
    return None


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers()
        self._consumers = graph.consumers()
        self._outputs = set(graph.outputs)

    def _maker(self, value: Value, op: str) -> Node | None:
        node = self._producers.get(value)
        return node if node and node.op == op else None

    def _before(self, value: Value, op: str) -> Value:
        node = self._maker(value, op)
        return node.inputs[0] if node else value

    def mean(self, node: Node) -> Node | None:
        """MLX multiplies a sum by 1/n. In float16 the sum overflows, and 1/n underflows."""
        if node.op != "Multiply" or node.inputs[1].data is None or node.inputs[1].size > 1:
            return None
        total = self._maker(self._before(node.inputs[0], "Reshape"), "Reduce")
        if not total or total.attrs["kind"] != "sum":
            return None
        share: Any = node.inputs[1].data.item()
        factor = share * total.inputs[0].size / node.output.size
        if abs(factor - 1) > 0.01:
            return None
        attrs = {"axes": total.attrs["axes"], "factor": 1 if abs(factor - 1) < 1e-6 else factor}
        return replace(
            node, op="Mean", inputs=total.inputs, attrs=attrs, float32=node.float32 or total.float32
        )

    def norm(self, node: Node) -> Node | None:
        """A tensor over the root of its summed squares, perhaps averaged and with an epsilon."""
        if node.op not in ("Divide", "Multiply"):
            return None
        orders = [node.inputs, node.inputs[::-1]] if node.op == "Multiply" else [node.inputs]
        for x, divisor in orders:
            root = self._maker(self._before(divisor, "Reshape"), "Sqrt")
            if (
                not root
                or root.attrs["reciprocal"] != (node.op == "Multiply")
                or x.shape != node.output.shape
            ):
                continue
            spread, eps = self._with_scalar(root.inputs[0], "Add", 0.0)
            summed, share = self._with_scalar(spread, "Multiply", 1.0)
            summed, count = self._with_scalar(summed, "Divide", 1.0)
            share = share / count if count else 0
            total = self._maker(summed, "Reduce")
            if not total or total.attrs["kind"] != "sum" or not self._is_square(total.inputs[0], x):
                continue
            kept = tuple(1 if axis in total.attrs["axes"] else n for axis, n in enumerate(x.shape))
            if (1,) * (x.ndim - divisor.ndim) + divisor.shape != kept or share <= 0 or eps < 0:
                continue
            # What the mean of squares is multiplied by under the root.
            weight = share * x.size / divisor.size
            weight = 1 if abs(weight - 1) < 1e-6 else weight
            attrs = {"axes": total.attrs["axes"], "eps": eps / weight, "factor": weight**-0.5}
            return replace(node, op="Normalize", inputs=(x,), attrs=attrs)
        return None

    def _with_scalar(self, value: Value, op: str, neutral: float) -> tuple[Value, float]:
        """`value` as a variable and the number that `op` combined it with, apart from reshapes."""
        value = self._before(value, "Reshape")
        node = self._maker(value, op)
        if found := node and variable_and_number(node):
            return self._before(found[0], "Reshape"), found[1]
        return value, neutral

    def _is_square(self, value: Value, x: Value) -> bool:
        node = self._producers.get(value)
        if node is None:
            return False
        operands = [self._before(operand, "Abs") for operand in node.inputs]
        if node.op == "Power":
            exponent = operands[1].data
            return operands[0] is x and exponent is not None and bool((exponent == 2).all())
        return operands == [x] if node.op == "Square" else node.op == "Multiply" and node.inputs == (x, x)

    def affine_convolution(self, node: Node) -> Node | None:
        """A bias, or a step of a batch norm, goes into the constants of the convolution before it."""
        if node.op not in ("Add", "Subtract", "Multiply"):
            return None
        y, term = node.inputs[::-1] if node.op != "Subtract" and node.inputs[0].is_constant else node.inputs
        convolution = self._maker(y, "Convolution")
        if not convolution or convolution.float32 != node.float32 or y.shape != node.output.shape:
            return None
        x, weight, *bias = convolution.inputs
        if weight.data is None or term.data is None or term.size != math.prod(term.shape[-1:]):
            return None
        if len(self._consumers[y]) > 1 or y in self._outputs or not mx.isfinite(term.data).all():
            return None
        values = mx.broadcast_to(term.data.flatten().astype(mx.float32), y.shape[-1:])
        shift = bias[0].data if bias else mx.zeros_like(values)
        if node.op == "Multiply":
            weight = Value.constant(weight.data * values.reshape(-1, *(1,) * (weight.ndim - 1)))
        shift = getattr(mx, node.op.lower())(shift, values)
        self._producers[node.output] = replace(
            convolution, inputs=(x, weight, Value.constant(shift)), outputs=node.outputs
        )
        return self._producers[node.output]

    def pool(self, node: Node) -> Node | None:
        """A maximum or mean over the taps of a view that is [batch, *places, *taps, channel]."""
        kind = "avg" if node.op == "Mean" else node.attrs["kind"] if node.op == "Reduce" else None
        if kind not in ("avg", "max"):
            return None
        windows, count = node.inputs[0], len(node.attrs["axes"])
        if (
            count > 3
            or windows.ndim != 2 * count + 2
            or node.attrs["axes"] != tuple(range(count + 1, 2 * count + 1))
        ):
            return None
        x, strides = self._strided_source(windows)
        steps = _window_steps(x.shape, windows.shape, strides)
        if steps is None:
            return None
        kernel, none = windows.shape[count + 1 : -1], (0,) * count
        attrs = {"kind": kind, "kernel": kernel, "strides": steps, "factor": node.attrs.get("factor", 1)}
        x, low, high = self._unpadded(x, -math.inf if kind == "max" else 0, kernel) or (x, none, none)
        return replace(node, op="Pool", inputs=(x,), attrs={**attrs, "low": low, "high": high})

    def _strided_source(self, view: Value) -> tuple[Value, Shape]:
        """The value that `view` looks into, and its strides there."""
        if (node := self._maker(view, "AsStrided")) and not node.attrs["offset"]:
            return self._before(node.inputs[0], "Reshape"), node.attrs["strides"]
        if node := self._maker(view, "Transpose"):
            strides = _contiguous(node.inputs[0].shape)
            return self._before(node.inputs[0], "Reshape"), tuple(
                strides[axis] for axis in node.attrs["axes"]
            )
        return view, ()

    def _unpadded(self, x: Value, fill: float, kernel: Shape) -> tuple[Value, Shape, Shape] | None:
        node = self._maker(x, "Pad")
        if not node or node.inputs[1].data is None or node.inputs[1].data.item() != fill:
            return None
        axes = [axis % x.ndim for axis in node.attrs["axes"]]
        low, high = (
            [dict(zip(axes, node.attrs[side], strict=True)).get(i, 0) for i in range(x.ndim)]
            for side in ("low", "high")
        )
        if any(max(a, b) > size // 2 for a, b, size in zip(low, high, (1, *kernel, 1), strict=True)):
            return None
        return node.inputs[0], tuple(low[1:-1]), tuple(high[1:-1])


def _contiguous(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _window_steps(image: Shape, windows: Shape, strides: Shape) -> Shape | None:
    """How far apart the windows are, if they are all those of a pool over `image`."""
    count = len(windows) // 2 - 1
    if not strides or len(image) != count + 2 or (image[0], image[-1]) != (windows[0], windows[-1]):
        return None
    batch, *rows, channel = _contiguous(image)
    steps = tuple(stride // row for stride, row in zip(strides[1:], rows, strict=False))
    if min(steps) < 1 or strides != (batch, *map(math.prod, zip(steps, rows, strict=True)), *rows, channel):
        return None
    places = tuple(
        (n - k) // step + 1 for n, k, step in zip(image[1:-1], windows[count + 1 :], steps, strict=False)
    )
    return steps if places == windows[1 : count + 1] else None
