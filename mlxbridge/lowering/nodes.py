"""Lowers one node: its operands in the right dtypes, its rule, and its results as MLX would hold them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxbridge.graph import Node, Value
from mlxbridge.lowering import expr, integers
from mlxbridge.lowering.expr import Bounds, Var
from mlxbridge.lowering.packed import Palettized
from mlxbridge.lowering.pairs import Complex, partwise
from mlxbridge.lowering.table import COMPLEX_RULES, IN_MLX, RULES, Rule, Unsupported, Vocabulary

Tensor = Var | Complex
# The least and the greatest that an integer is proven, or assumed, to hold.
IntegerBounds = Mapping[Value, Bounds]

# Which operand of a node is a layer's weight.
_WEIGHTS = {"Convolution": 1, "Gather": 0, "GatherMM": 1, "Linear": 1}
# Their constant integers are packed bits, not numbers.
_QUANTISED = frozenset({"Dequantize", "GatherQMM", "QuantizedMatmul"})


def lowered_dtype(dtype: mx.Dtype, floats: str) -> str:
    return "bool" if dtype == mx.bool_ else "int32" if mx.issubdtype(dtype, mx.integer) else floats


def tensor_for(value: Value, known: Mapping[Value, Tensor], floats: str) -> Tensor:
    """A constant, or a variable that is `known`, with `floats` as the dtype of any floats."""
    dtype = lowered_dtype(value.dtype, floats)
    if value.data is None:
        return partwise(expr.cast, known[value], dtype)
    if value.dtype != mx.complex64:
        return expr.constant(value.data, dtype)
    re, im = expr.constant(value.data.real, dtype), value.data.imag
    return Complex(re, expr.constant(im, dtype)) if im.any() else Complex.real(re)


def lower_node(
    node: Node, known: Mapping[Value, Tensor], bounds: IntegerBounds, vocabulary: Vocabulary, is_layer: bool
) -> list[Tensor]:
    """Raises Unsupported if the format cannot run the node. Only a layer's weight may be compressed."""
    floats = "fp32" if node.float32 else "fp16"
    rule = _rule(node)
    operands = [tensor_for(value, known, floats) for value in node.inputs]
    if node.op == "Broadcast" and node.inputs[0].is_constant:
        # It may be packed bits, so whether it fits int32 is for its readers to say.
        return [rule(node, *operands)]
    for value, x in zip(node.inputs, operands, strict=True):
        if isinstance(x, Var) and value.dtype in integers.WIDE and not _is_packed(node, x):
            integers.require_fit(x.bounds, value.dtype)
    if "palette" in node.attrs:
        rule = partial(_with_palette, rule)
    elif (at := _WEIGHTS.get(node.op)) is not None and is_layer:
        weight = operands[at]
        if isinstance(weight, Var) and weight.is_constant and weight.is_float:
            operands[at] = replace(weight, is_weight=True)
    results = rule(node, *operands, **node.attrs)
    results = results if isinstance(results, list) else [results]
    pairs = zip(results, node.outputs, strict=True)
    results = [partwise(_settled, y, value, floats, bounds.get(value)) for y, value in pairs]
    if vocabulary.missing or vocabulary.objection:
        _refuse_missing(results, operands, vocabulary)
    return results


def _with_palette(rule: Rule, node: Node, *operands: Var, palette: Palettized, **attrs: Any) -> Var:
    """The node's weight holds codes, which the rule may rearrange as it would the weight itself."""
    at = _WEIGHTS.get(node.op, 1)
    codes = replace(operands[at], is_weight=True)
    y = rule(node, *operands[:at], codes, *operands[at + 1 :], **attrs)
    for x in expr.reached([y], through=lambda x: x.serial >= codes.serial):
        if x.is_weight and isinstance(x.data, mx.array):
            x.data = replace(palette, codes=x.data)
    return y


def _refuse_missing(results: list[Tensor], operands: list[Tensor], vocabulary: Vocabulary) -> None:
    def parts(tensors: list[Tensor]) -> list[Var]:
        return [x for t in tensors for x in ((t.re, t.im) if isinstance(t, Complex) else (t,))]

    newest_operand = max((x.serial for x in parts(operands)), default=-1)
    for x in expr.reached(parts(results), through=lambda x: x.serial > newest_operand):
        if x.op in vocabulary.missing:
            raise Unsupported(vocabulary.missing[x.op])
        if vocabulary.objection and (reason := vocabulary.objection(x)):
            raise Unsupported(reason)


def _is_packed(node: Node, x: Var) -> bool:
    return node.op in _QUANTISED and x.unrepeated.is_constant


def _rule(node: Node) -> Any:
    dtypes = {value.dtype for value in node.inputs + node.outputs}
    if node.op in IN_MLX:
        raise Unsupported(IN_MLX[node.op])
    if mx.float64 in dtypes:
        raise Unsupported("FORMAT has no float64")
    if not all(value.size for value in node.inputs + node.outputs):
        raise Unsupported("FORMAT has no empty tensors")
    if mx.complex64 in dtypes and node.op in COMPLEX_RULES:
        return COMPLEX_RULES[node.op]
    if node.op not in RULES or mx.complex64 in dtypes:
        raise Unsupported(f"FORMAT has no op for it{' on complex values' if node.op in RULES else ''}")
    return RULES[node.op]


def _settled(y: Var, value: Value, floats: str, assumed: Bounds | None) -> Var:
    """A float keeps the dtype that its rule chose, until a reader asks for another."""
    dtype = lowered_dtype(value.dtype, y.dtype if y.is_float else floats)
    y = expr.broadcast(expr.cast(y, dtype), value.shape)
    if dtype != "int32":
        return y
    if value.dtype in integers.WIDE and assumed:
        y = expr.bounded(y, assumed)
    return integers.wrapped(y, value.dtype)
