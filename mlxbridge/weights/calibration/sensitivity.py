"""How much an error in each layer's result moves a function's outputs.

The gradient of a random mix of the outputs, squared, is an unbiased estimate of that. It is taken node by
node, so that the products can go to NumPy, whose BLAS on Linux is many times faster than MLX's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.interpreter import run_node, steps
from mlxbridge.graph.precise import run_precisely
from mlxbridge.weights.calibration.inputs import is_plain_convolution, patches
from mlxbridge.weights.layers import Layer, layers_of

# Their gradients do not depend on their operands' values, which therefore need not be kept.
_LINEAR = frozenset({"Add", "AsType", "Broadcast", "Concatenate", "Negative", "Pad", "Reshape", "Slice"})
_LINEAR |= {"Linear", "QuantizedMatmul", "Split", "Subtract", "Transpose"}
_WITHOUT_GRADIENT = frozenset({"CustomKernel", "Host", "Quantize", "View"})
# The share of the mean that every row and channel is given, as one draw may have missed its worth.
_SMOOTHING = 0.03


@dataclass
class Sensitivity:
    """Sums of a layer's squared gradients.

    Attributes:
        rows: For each row of the weight.
        calls: For each call, and each row of the layer's result in it. Nothing for a lookup.
        energies: For each column of the weight, times the squares of what that column multiplies.
    """

    rows: np.ndarray
    energies: np.ndarray
    calls: list[np.ndarray] = field(default_factory=list)


def sensitivities(
    graph: Graph, layers: Sequence[Layer], calls: Sequence[Sequence[mx.array]]
) -> dict[Layer, Sensitivity]:
    """`layers` may be those of a fused form of `graph`, with the same values."""
    by_result = {layer.node.output: layer for layer in layers}
    found = {
        layer: Sensitivity(np.zeros(math.prod(layer.weight.shape[:-1])), np.zeros(layer.weight.shape[-1]))
        for layer in layers
    }
    backward, random = _Backward(graph, layers), np.random.default_rng(0)
    for inputs in calls:
        summaries, saved, gradients = backward.forward(inputs, random)
        for result, gradient in backward.gradients(saved, gradients):
            layer = by_result[result]
            squares = np.nan_to_num(np.square(np.asarray(gradient)), nan=0, posinf=0)
            _add(found[layer], layer, summaries[layer.input], squares)
        saved.clear()  # before the next call makes as many
    for sensitivity in found.values():
        sensitivity.rows += _SMOOTHING * sensitivity.rows.mean() or 1
        mean = np.mean([weights.mean() for weights in sensitivity.calls or [np.zeros(1)]])
        sensitivity.calls = [weights + np.float32(_SMOOTHING * mean or 1) for weights in sensitivity.calls]
    return found


def _add(sensitivity: Sensitivity, layer: Layer, summary: np.ndarray, squares: np.ndarray) -> None:
    """`summary` has a lookup's ids, or the mean square in each row of any other layer's input."""
    if layer.is_lookup:
        squares = squares.reshape(summary.size, -1)
        np.add.at(sensitivity.rows, summary.reshape(-1), squares.sum(1))
        sensitivity.energies += squares.sum(0)
        return
    squares = squares.reshape(-1, squares.shape[-1])
    weights = squares.sum(1)
    sensitivity.rows += np.resize(squares.sum(0), sensitivity.rows.shape)
    sensitivity.calls.append(weights)
    is_paired = summary.size == weights.size
    sensitivity.energies += weights @ summary.reshape(-1) if is_paired else weights.sum() * summary.mean()


def _summary(x: mx.array) -> np.ndarray:
    if not mx.issubdtype(x.dtype, mx.floating):
        return np.asarray(x)
    host = np.asarray(x.astype(mx.float32))
    return np.nan_to_num(np.einsum("...i,...i", host, host, dtype=np.float64) / host.shape[-1], posinf=0)


class _Backward:
    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self._graph = graph
        self._own_layers = layers_of(graph)
        self._inputs = {layer.input for layer in layers}
        self._results = {layer.node.output for layer in layers}
        self._varying = set(self._results)
        self._nodes = []
        for node in graph.nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
                self._nodes.append(node)
        self._needed = {
            x for node in self._nodes for x in node.inputs if node.op not in _LINEAR or not x.is_inexact
        }
        self._ends = self._last_floats()

    def _last_floats(self) -> list[Value]:
        """The outputs or, for labels and other results without a gradient, the scores behind them."""
        ends = set(self._graph.outputs)
        found = []
        for node in reversed(self._graph.nodes):
            for y in (y for y in node.outputs if y in ends and y in self._varying):
                if y.is_float and node.op not in _WITHOUT_GRADIENT:
                    found.append(y)
                else:
                    ends.update(node.inputs)
        return found

    def forward(
        self, inputs: Sequence[mx.array], random: np.random.Generator
    ) -> tuple[dict[Value, np.ndarray], dict[Value, mx.array], dict[Value, mx.array]]:
        """A summary of each layer's input, the values that gradients need, and the first gradients."""
        summaries, saved, seeds = {}, {}, {}
        for value, x in values_of(self._graph, inputs):
            if value in self._inputs:
                summaries[value] = _summary(x)
            if value in self._needed:
                saved[value] = x
            if value in self._ends:
                # Errors count as a share of each output's size.
                size = np.linalg.norm(np.nan_to_num(np.asarray(x.astype(mx.float32)), posinf=0, neginf=0))
                seeds[value] = mx.array(
                    random.standard_normal(value.shape, np.float32) / np.float32(size or 1)
                )
        return summaries, saved, seeds

    def gradients(
        self, saved: Mapping[Value, mx.array], gradients: dict[Value, mx.array]
    ) -> Iterator[tuple[Value, mx.array]]:
        """That of each layer's result, last first."""
        nodes = set(self._nodes)
        for node in reversed(self._graph.nodes):
            is_reached = node in nodes and not gradients.keys().isdisjoint(node.outputs)
            if not is_reached and node.output not in self._results:
                continue
            cotangents = [gradients.pop(y) if y in gradients else _zeros(y) for y in node.outputs]
            if node.output in self._results:
                yield node.output, cotangents[0]
            places = [i for i, x in enumerate(node.inputs) if x in self._varying and x.is_inexact]
            if not is_reached or not places or node.op in _WITHOUT_GRADIENT:
                continue
            operands = [
                x.array() if x.is_constant else saved[x] if x in saved else _zeros(x) for x in node.inputs
            ]
            for i, gradient in zip(places, self._vjp(node, operands, places, cotangents), strict=True):
                x = node.inputs[i]
                gradients[x] = gradients[x] + gradient if x in gradients else gradient
                mx.eval(gradients[x])

    def _vjp(
        self, node: Node, operands: list[mx.array], places: list[int], cotangents: list[mx.array]
    ) -> list[mx.array]:
        operands = [x.astype(_wide(x.dtype)) for x in operands]
        layer = self._own_layers.get(node)
        if layer and (node.op in ("Linear", "QuantizedMatmul") or is_plain_convolution(node)):
            rows = _product(
                cotangents[0],
                layer.weight.values(),
                node.inputs[0].shape if node.op != "Convolution" else None,
            )
            if node.op != "Convolution":
                return [rows]
            return mx.vjp(lambda x: patches(node, x), operands[:1], [rows])[1]
        if node.op == "Matmul":
            a, b = operands
            factors = (cotangents[0], b.swapaxes(-1, -2)), (a.swapaxes(-1, -2), cotangents[0])
            return [_product(*factors[i], operands[i].shape) for i in places]
        wide = replace(node, outputs=tuple(Value(y.shape, _wide(y.dtype)) for y in node.outputs))

        def run(*chosen: mx.array) -> list[mx.array]:
            given = dict(zip(places, chosen, strict=True))
            return run_node(wide, [given.get(i, x) for i, x in enumerate(operands)])

        try:
            return mx.vjp(run, [operands[i] for i in places], cotangents)[1]
        except (RuntimeError, ValueError):  # MLX has no gradient for it, as for most decompositions
            return [_zeros(node.inputs[i]) for i in places]


def values_of(graph: Graph, inputs: Sequence[mx.array]) -> Iterator[tuple[Value, mx.array]]:
    """The inputs and every result, in float32, as they are computed."""
    yield from zip(graph.inputs, inputs, strict=True)
    for node, results in steps(graph, inputs, run_precisely):
        yield from zip(node.outputs, results, strict=True)


def _product(a: mx.array, b: mx.array | np.ndarray, shape: tuple[int, ...] | None) -> mx.array:
    """a @ b, summed over the axes along which an array of `shape` would be repeated to match it."""
    left, right = np.ascontiguousarray(a), np.asarray(b)
    if right.ndim == 2:
        y = (left.reshape(-1, left.shape[-1]) @ right).reshape(*left.shape[:-1], -1)
    else:
        y = left @ np.ascontiguousarray(right)
    if shape is None or y.shape == shape:
        return mx.array(y)
    aligned = (1,) * (y.ndim - len(shape)) + shape
    return mx.array(y.sum(tuple(axis for axis, size in enumerate(aligned) if size == 1)).reshape(shape))


def _wide(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float32 if mx.issubdtype(dtype, mx.floating) else dtype


def _zeros(value: Value) -> mx.array:
    return mx.zeros(value.shape, _wide(value.dtype))
