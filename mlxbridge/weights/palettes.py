"""Puts palettes in the place of a graph's weights."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlxbridge.graph import Graph, Value
from mlxbridge.lowering.packed import Palettized
from mlxbridge.weights.layers import Layer
from mlxbridge.weights.rewriting import Steps, rewritten


@dataclass(frozen=True, eq=False)
class Palette:
    """A weight as `values`, [rows, columns], times a scale for each row if it has `scales`."""

    values: Palettized
    scales: mx.array | None


# By the key of a weight.
Palettes = Mapping[bytes, Palette]


def with_palettes(graph: Graph, palettes: Palettes, skipped: Container[Value]) -> Graph:
    """The scales become a multiplication of the layer's result.

    Core ML can also attach them to the table, but that form has crashed on devices.
    """

    def replace_weight(layer: Layer, steps: Steps) -> None:
        if palette := palettes.get(layer.weight.key):
            (_lookup if layer.is_lookup else _product)(layer, palette, steps)

    return rewritten(graph, replace_weight, skipped)


def _lookup(layer: Layer, palette: Palette, steps: Steps) -> None:
    shape = layer.node.inputs[0].shape
    y = steps.rows(steps.constant(palette.values.codes.reshape(shape)), layer.input, palette=palette.values)
    if palette.scales is not None:
        scales = steps.constant(palette.scales.reshape(-1, *(1,) * (len(shape) - 1)))
        steps.add("Multiply", [y, steps.rows(scales, layer.input)], y.shape)


def _product(layer: Layer, palette: Palette, steps: Steps) -> None:
    node, shape = layer.node, layer.node.output.shape
    codes = palette.values.codes.reshape(layer.weight.shape)
    *stack, rows, _ = layer.weight.shape
    has_experts = node.op.startswith("Gather")
    if node.op == "Convolution":
        op, codes, attrs = node.op, codes.reshape(node.inputs[1].shape), node.attrs
    elif has_experts or stack:
        op, codes, attrs = "GatherMM" if has_experts else "Matmul", codes.swapaxes(-1, -2), {}
    else:
        op, attrs = "Linear", {}
    choices = node.inputs[-2:] if has_experts else ()
    y = steps.add(op, [layer.input, steps.constant(codes), *choices], shape, palette=palette.values, **attrs)
    if palette.scales is not None:
        if has_experts:
            scales = steps.rows(steps.constant(palette.scales.reshape(-1, rows)), choices[1])
        else:
            scales = steps.constant(palette.scales.reshape((*stack, 1, rows) if stack else (rows,)))
        y = steps.add("Multiply", [y, scales], shape)
    if layer.bias:
        steps.add("Add", [y, layer.bias], shape)
