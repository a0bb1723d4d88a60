"""Lowers a whole graph to a MIL function, between the features that Core ML can pass in and out."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlxbridge.arrays import dtype_name
from mlxbridge.errors import ConversionError
from mlxbridge.graph import Graph, Value
from mlxbridge.lowering import expr, integers
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.nodes import Tensor, lower_node, lowered_dtype, tensor_for
from mlxbridge.lowering.pairs import Complex
from mlxbridge.lowering.patterns import fused
from mlxbridge.lowering.table import Unsupported


@dataclass(frozen=True)
class Lowered:
    """`origins` gives the index of the node whose result a variable holds, in some layout."""

    inputs: list[Var]
    outputs: list[Var]
    origins: dict[Var, int]


def lower(graph: Graph, precision: str) -> Lowered:
    inputs = [_input(value) for value in graph.inputs]
    known = {value: _from_feature(x, value) for value, x in zip(graph.inputs, inputs, strict=True)}
    origins: dict[Var, int] = {}
    for index, node in enumerate(fused(graph)):
        try:
            results = lower_node(node, known, "fp32" if precision == "float32" or node.float32 else "fp16")
        except Unsupported as reason:
            raise ConversionError(f"{node}: {reason}") from None
        known.update(zip(node.outputs, results, strict=True))
        if isinstance(y := results[0], Var):
            while y.op in ("reshape", "transpose"):
                y = y.x
            origins.setdefault(y, index)
    outputs = [_to_feature(tensor_for(value, known, _feature_dtype(value)), value) for value in graph.outputs]
    return Lowered(inputs, outputs, origins)


def _feature_dtype(value: Value) -> str:
    """Core ML passes only float32, float16 and int32."""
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


def _input(value: Value) -> Var:
    x = Var("input", _feature_shape(value), _feature_dtype(value))
    if mx.issubdtype(value.dtype, mx.integer):
        x.bounds = value.bounds or integers.carried(value.dtype)
    return x


def _from_feature(x: Var, value: Value) -> Tensor:
    if value.dtype == mx.complex64:
        return Complex.unstacked(x, value.shape)
    return expr.reshape(expr.cast(x, "bool") if value.dtype == mx.bool_ else x, value.shape)


def _to_feature(y: Tensor, value: Value) -> Var:
    if value.dtype == mx.float64:
        raise ConversionError("Core ML has no float64 outputs; cast them to float32")
    y = y.stacked() if isinstance(y, Complex) else expr.cast(y, _feature_dtype(value))
    if value.dtype in integers.WIDE and not integers.within(y.bounds, expr.INT32):
        raise ConversionError(
            f"{integers.RANGE_REASON}, which this {dtype_name(value.dtype)} output does not fit"
        )
    return expr.reshape(y, _feature_shape(value))
