"""Lowers a whole graph to a function, between the features that a package can pass in and out."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxbridge.arrays import dtype_name
from mlxbridge.graph import Graph, Value
from mlxbridge.lowering import expr, integers
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.nodes import IntegerBounds, Tensor, lower_node, lowered_dtype, tensor_for
from mlxbridge.lowering.pairs import Complex
from mlxbridge.lowering.table import Unsupported, Vocabulary


class Origin(NamedTuple):
    """A variable holds the result of the node with this number, divided by 2^exponent."""

    node: int
    exponent: int = 0


@dataclass(frozen=True)
class Lowered:
    """Each input and output is one feature, with its elements in C order.

    Integers and booleans are int32, float16 stays as it is, other floats are float32, and complex values have
    a last axis of two. A variable that has an origin may hold its elements in another order.

    Attributes:
        images: The inputs that are pixels, of [1, channels, height, width].
        ranges: For each input whose sizes vary, the least, the usual and the most along each axis.
    """

    inputs: list[Var]
    outputs: list[Var]
    origins: dict[Var, Origin]
    images: frozenset[Var] = frozenset()
    ranges: Mapping[Var, tuple[tuple[int, int, int], ...]] = field(default_factory=dict)


def lower(
    graph: Graph,
    vocabulary: Vocabulary,
    bounds: IntegerBounds,
    *,
    origins: Mapping[Value, Origin],
    in_order: Container[Value] = (),
    uncompressed: Container[Value] = (),
    images: Container[Value] = (),
) -> Lowered:
    """Each node runs in float16 unless it is marked `float32`. Raises Unsupported if one cannot run.

    Args:
        origins: For the values that verification may look for.
        in_order: Those of them that it must find with their elements in C order.
        uncompressed: The results of the nodes whose weights must be stored as they are.
        images: The inputs that are pixels, of [1, height, width, channels].
    """
    inputs = {value: _image(value) if value in images else _input(value, bounds) for value in graph.inputs}
    known = {v: expr.move_axis(x, 1, -1) if v in images else _from_feature(x, v) for v, x in inputs.items()}
    traced: dict[Var, Origin] = {}
    for node in graph.nodes:
        results = lower_node(node, known, bounds, vocabulary, is_layer=node.output not in uncompressed)
        if isinstance(y := results[0], Var) and node.output in origins:
            if node.output in in_order:
                flat = expr.reshape(y, (-1,))
                y = Var("identity", flat.shape, y.dtype, {"x": flat}, bounds=y.bounds)
                results[0] = expr.reshape(y, node.output.shape)
            while y.op in ("reshape", "transpose"):
                y = y.x
            traced.setdefault(y, origins[node.output])
        known.update(zip(node.outputs, results, strict=True))
    outputs = [_to_feature(tensor_for(value, known, _feature_dtype(value)), value) for value in graph.outputs]
    return Lowered(
        list(inputs.values()), outputs, traced, frozenset(x for v, x in inputs.items() if v in images)
    )


def _feature_dtype(value: Value) -> str:
    """A package passes only float32, float16 and int32."""
    dtype = lowered_dtype(value.dtype, "fp16" if value.dtype == mx.float16 else "fp32")
    return "int32" if dtype == "bool" else dtype


def _feature_shape(value: Value) -> expr.Shape:
    """The same elements in the same order, at a rank from one to five."""
    shape = (*value.shape, 2) if value.dtype == mx.complex64 else value.shape
    return (
        (math.prod(shape[: 1 - expr.MAX_RANK]), *shape[1 - expr.MAX_RANK :])
        if len(shape) > expr.MAX_RANK
        else shape or (1,)
    )


def _input(value: Value, bounds: IntegerBounds) -> Var:
    x = Var("input", _feature_shape(value), _feature_dtype(value))
    if mx.issubdtype(value.dtype, mx.integer):
        x.bounds = bounds.get(value) or integers.carried(value.dtype)
    return x


def _image(value: Value) -> Var:
    _, height, width, channels = value.shape
    return Var("input", (1, channels, height, width), "fp32")


def _from_feature(x: Var, value: Value) -> Tensor:
    if value.dtype == mx.complex64:
        return Complex.unstacked(x, value.shape)
    return expr.reshape(expr.cast(x, "bool") if value.dtype == mx.bool_ else x, value.shape)


def _to_feature(y: Tensor, value: Value) -> Var:
    if value.dtype == mx.float64:
        raise Unsupported("FORMAT has no float64 outputs; cast them to float32")
    y = y.stacked() if isinstance(y, Complex) else expr.cast(y, _feature_dtype(value))
    if value.dtype in integers.WIDE and not integers.within(y.bounds, expr.INT32):
        raise Unsupported(
            f"{integers.RANGE_REASON}, which this {dtype_name(value.dtype)} output does not fit"
        )
    return expr.reshape(y, _feature_shape(value))
