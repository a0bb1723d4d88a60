"""Brings a captured graph to canonical form in one sweep: folded, shared, and without needless ops."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES, evaluate
from mlxbridge.errors import ConversionError
from mlxbridge.graph.interpreter import run_checked
from mlxbridge.graph.ir import Graph, Node, Shape, Value
from mlxbridge.graph.primitives import BROADCASTING, RESHAPES, UNARY
from mlxbridge.graph.slices import INDEX_OPERANDS, as_slices

# Up to this many elements, a constant is computed at once, and a broadcast of one is written out.
_SMALL = 1024
_GEOMETRY = ("input_dilation", "kernel_dilation", "padding_lo", "padding_hi")
_IDENTITIES = frozenset({"Copy", "Depends", "StopGradient"})
_UPDATES = frozenset({"DynamicSliceUpdate", "MaskedScatter", "Scatter", "ScatterAxis", "SliceUpdate"})


def simplify(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """The ops named in `keep` are not folded."""
    builder = _Builder(keep)
    graph = Graph(graph.inputs, builder.nodes, builder.inline(graph, graph.inputs)).pruned()
    constants = {v for node in graph.nodes for v in node.inputs if v.is_constant and v.size <= _SMALL}
    evaluate([value.data for value in constants])
    return graph


class _Builder:
    """Takes nodes in order, and keeps the simplest ones that give the same values."""

    def __init__(self, unfolded: Collection[str]) -> None:
        self._unfolded = unfolded
        self.nodes: list[Node] = []
        self._producer: dict[Value, Node] = {}
        self._seen: dict[Hashable, Sequence[Value]] = {}
        # Large broadcasts of constants stay nodes, but what reads them can still be folded.
        self._known: dict[Value, mx.array] = {}

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Add `graph`, applied to `inputs`, and return its outputs."""
        new = {old: _empty(old) if not old.size else x for old, x in zip(graph.inputs, inputs, strict=True)}
        for node in graph.nodes:
            operands = tuple(new.get(value, value) for value in node.inputs)
            added = self._add(replace(node, inputs=operands))
            new.update(zip(node.outputs, added, strict=True))
        return [new.get(value, value) for value in graph.outputs]

    def _add(self, node: Node) -> Sequence[Value]:
        if not any(value.size for value in node.outputs):
            return [_empty(value) for value in node.outputs]
        rewritten = self._rewrite(node)
        if rewritten is not None:
            return [rewritten] if isinstance(rewritten, Value) else rewritten
        types = tuple((value.shape, value.dtype) for value in node.outputs)
        key = node.op, node.inputs, tuple(node.attrs.items()), types, node.float32
        if key not in self._seen:
            self._seen[key] = self._keep(node)
        return self._seen[key]

    def _keep(self, node: Node) -> Sequence[Value]:
        if _keeps_weight_narrow(node):
            return [_narrow(node)]
        operands: list[Any] = list(map(self._constant, node.inputs))
        if node.op not in self._unfolded and all(x is not None for x in operands):
            results = _folded(node, operands)
            if node.op != "Broadcast" or node.output.size <= _SMALL:
                folded = tuple(map(Value.constant, results))
                if node.op == "Broadcast":
                    self._producer[folded[0]] = node
                return folded
            self._known[node.output] = results[0]
        self.nodes.append(node)
        self._producer.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _constant(self, x: Value) -> mx.array | None:
        return x.array() if x.is_constant else self._known.get(x)

    def _emit(self, origin: Node, op: str, inputs: Sequence[Value], shape: Shape, **attrs: Any) -> Value:
        """Add one step of what `origin` did. It has the dtype of its first operand."""
        result = Value(shape, inputs[0].dtype)
        return self._add(Node(op, tuple(inputs), (result,), attrs, origin.path, origin.float32))[0]

    def _source(self, value: Value, op: str) -> Value:
        """What `op` made `value` from, or else `value` itself."""
        node = self._producer.get(value)
        return node.inputs[0] if node and node.op == op else value

    def _rewrite(self, node: Node) -> Value | Sequence[Value] | None:
        op = node.op
        if op in _IDENTITIES:
            return node.inputs[: len(node.outputs)]
        if op in RESHAPES:
            return self._reshape(node)
        if op in ("Broadcast", "BroadcastAxes", "Full"):
            return self._broadcast(node)
        if op == "AsType" and node.inputs[0].dtype == node.output.dtype:
            return node.inputs[0]
        if op in UNARY or op in BROADCASTING or op == "Matmul":
            return self._before_broadcast(node)
        if op in _UPDATES and not all(value.size for value in node.inputs):
            return node.inputs[0]
        if op in INDEX_OPERANDS:
            return self._indexing(node)
        rule = _SPECIAL.get(op)
        return rule(self, node) if rule else None

    def _reshape(self, node: Node) -> Value | None:
        x, shape = self._source(node.inputs[0], "Reshape"), node.output.shape
        if x.shape == shape:
            return x
        small = self._source(x, "Broadcast")
        if small is not x and (reshaped := _reshaped_source(small.shape, x.shape, shape)) is not None:
            return self._emit(node, "Broadcast", [self._emit(node, "Reshape", [small], reshaped)], shape)
        node.op, node.inputs = "Reshape", (x,)
        return None

    def _broadcast(self, node: Node) -> Value | None:
        x = self._source(node.inputs[0], "Broadcast")
        if x.size == node.output.size:
            return self._emit(node, "Reshape", [x], node.output.shape)
        node.op, node.inputs = "Broadcast", (x,)
        return None

    def _before_broadcast(self, node: Node) -> Sequence[Value] | None:
        """Use the operands as they were before MLX broadcast them, and broadcast the result if need be."""
        sources = tuple(self._source(value, "Broadcast") for value in node.inputs)
        if node.op == "Matmul":
            sources = tuple(
                small if small.shape[-2:] == x.shape[-2:] else x
                for small, x in zip(sources, node.inputs, strict=True)
            )
        if sources == node.inputs:
            return None
        if node.op == "Matmul":
            shape = (*mx.broadcast_shapes(*(x.shape[:-2] for x in sources)), *node.output.shape[-2:])
        else:
            shape = tuple(mx.broadcast_shapes(*(x.shape for x in sources)))
        results = self._add(
            replace(node, inputs=sources, outputs=tuple(Value(shape, y.dtype) for y in node.outputs))
        )
        return [self._emit(node, "Broadcast", [y], node.output.shape) for y in results]

    def _indexing(self, node: Node) -> Value | None:
        indices = list(map(self._constant, node.inputs[INDEX_OPERANDS[node.op]]))
        if any(x is None for x in indices) or all(x.is_constant for x in node.inputs):
            return None
        return as_slices(node, list(map(np.asarray, indices)), partial(self._emit, node))

    def _transpose(self, node: Node) -> Value | None:
        x, axes = node.inputs[0], node.attrs["axes"]
        if (inner := self._source(x, "Transpose")) is not x:
            x, axes = inner, tuple(self._producer[x].attrs["axes"][axis] for axis in axes)
        if axes == tuple(range(x.ndim)):
            return x
        node.inputs, node.attrs = (x,), {"axes": axes}
        return None

    def _convolution(self, node: Node) -> None:
        """MLX accepts an input that is less than a stride too short, and reads past its end."""
        x, weight = (value.shape[1:-1] for value in node.inputs)
        for i, (size, taps) in enumerate(zip(x, weight, strict=True)):
            at = {name: node.attrs[name][i] for name in _GEOMETRY}
            reach = (size - 1) * at["input_dilation"] + at["padding_lo"] + at["padding_hi"]
            if reach < (taps - 1) * at["kernel_dilation"]:
                raise ConversionError(f"{node} has an input of size {x}, which is smaller than its kernel")

    def _add_mm(self, node: Node) -> Value:
        def scaled(x: Value, factor: float) -> Value:
            if factor == 1:
                return x
            return self._emit(node, "Multiply", [x, Value.constant(mx.array(factor, x.dtype))], x.shape)

        (a, b, c), shape = node.inputs, node.output.shape
        product = scaled(self._emit(node, "Matmul", [a, b], shape), node.attrs["alpha"])
        beta = node.attrs["beta"]
        return self._emit(node, "Add", [product, scaled(c, beta)], shape) if beta else product

    def _concatenate(self, node: Node) -> Value | None:
        node.inputs = tuple(value for value in node.inputs if value.size)
        return node.inputs[0] if len(node.inputs) == 1 else None

    def _slice(self, node: Node) -> Value | None:
        """What lies within one part of a concatenation is cut from that part."""
        joined = self._producer.get(node.inputs[0])
        if not joined or joined.op != "Concatenate":
            return None
        axis = joined.attrs["axis"] % node.output.ndim
        start, stop = list(node.attrs["start"]), list(node.attrs["stop"])
        span = (node.output.shape[axis] - 1) * node.attrs["strides"][axis]
        for part in joined.inputs:
            if 0 <= start[axis] < part.shape[axis] and 0 <= start[axis] + span < part.shape[axis]:
                region = {**node.attrs, "start": tuple(start), "stop": tuple(stop)}
                return self._emit(node, "Slice", [part], node.output.shape, **region)
            start[axis] -= part.shape[axis]
            stop[axis] -= part.shape[axis]
        return None

    def _split(self, node: Node) -> Sequence[Value] | None:
        if all(value.size for value in node.outputs):
            return None
        x, axis, parts = node.inputs[0], node.attrs["axis"] % node.output.ndim, []
        for offset, y in zip((0, *node.attrs["indices"]), node.outputs, strict=True):
            start = tuple(offset if i == axis else 0 for i in range(x.ndim))
            stop = tuple(first + size for first, size in zip(start, y.shape, strict=True))
            parts.append(
                self._emit(node, "Slice", [x], y.shape, start=start, stop=stop, strides=(1,) * x.ndim)
            )
        return parts

    def _number_of_elements(self, node: Node) -> Value:
        count = math.prod(node.inputs[0].shape[axis] for axis in node.attrs["axes"])
        return Value.constant(mx.array(1 / count if node.attrs["inverted"] else count, node.output.dtype))

    def _quantize(self, node: Node) -> None:
        node.attrs = dict(node.attrs)
        node.op = "Dequantize" if node.attrs.pop("dequantize", False) else "Quantize"

    def _norm(self, node: Node) -> None:
        """A GPU's fused norm takes a scalar where there is no weight or bias."""
        x, *parameters = node.inputs
        node.inputs = (
            x,
            *(p if p.ndim else self._emit(node, "Broadcast", [p], x.shape[-1:]) for p in parameters),
        )


_SPECIAL: dict[str, Any] = {
    "AddMM": _Builder._add_mm,
    "Concatenate": _Builder._concatenate,
    "Convolution": _Builder._convolution,
    "LayerNorm": _Builder._norm,
    "NumberOfElements": _Builder._number_of_elements,
    "Quantize": _Builder._quantize,
    "RMSNorm": _Builder._norm,
    "Slice": _Builder._slice,
    "Split": _Builder._split,
    "Transpose": _Builder._transpose,
}


def _folded(node: Node, operands: Sequence[mx.array]) -> list[mx.array]:
    try:
        return run_checked(node, operands)
    except IndexError as error:
        raise ConversionError(f"{node} would read or write outside its array: {error}") from None


def _keeps_weight_narrow(node: Node) -> bool:
    if node.op not in ("AsType", "Reshape", "Transpose") or node.output.dtype != mx.float32:
        return False
    data = node.inputs[0].data
    return data is not None and data.dtype in HALVES and data.size > _SMALL


def _narrow(node: Node) -> Value:
    """The node's float32 result, held as the half-precision weight that it came from."""
    data, y = node.inputs[0].data, node.output
    assert data is not None
    return Value(
        y.shape, y.dtype, data.transpose(node.attrs["axes"]) if node.attrs else data.reshape(y.shape)
    )


def _empty(like: Value) -> Value:
    return Value.constant(mx.zeros(like.shape, like.dtype))


def _reshaped_source(source: Shape, broadcast: Shape, target: Shape) -> Shape | None:
    """The shape in which `source` broadcasts to the reshaped `broadcast`, if the reshape allows one."""
    source = (1,) * (len(broadcast) - len(source)) + source
    # Runs of axes that are all repeated, or all not, as [is repeated, elements].
    runs: list[list[int]] = []
    for small, size in zip(source, broadcast, strict=True):
        if size > 1 and runs and runs[-1][0] == (small == 1):
            runs[-1][1] *= size
        elif size > 1:
            runs.append([small == 1, size])
    shape = []
    for size in target:
        if size > 1 and runs[0][1] % size:
            return None
        shape.append(1 if size == 1 or runs[0][0] else size)
        if size > 1:
            runs[0][1] //= size
            runs = runs[1:] if runs[0][1] == 1 else runs
    return tuple(shape)
