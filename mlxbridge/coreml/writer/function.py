"""Turns a lowered function into its protobuf message."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from mlxbridge.coreml.origins import name_of
from mlxbridge.coreml.rules import legal_name
from mlxbridge.coreml.writer.loops import Loop, Subgraph, gru_loop, in_pieces
from mlxbridge.coreml.writer.tensors import inline_message, type_message
from mlxbridge.coreml.writer.weights import ConstantOp, WeightStore
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var
from mlxbridge.weights.blobs import Blob

OPSET = "CoreML8"

_PARAMETER_TYPES = {bool: "bool", str: "string"}
# After its sequence, a recurrent op gives this many last states.
_STATE_COUNTS = {"lstm": 2, "rnn": 1}


class FunctionWriter:
    """Fills a `Function` message. Equal ops and constants are written once."""

    def __init__(self, message: Any, weights: WeightStore, reserved: Iterable[str] = ()) -> None:
        self._message, self._weights = message, weights
        message.opset = OPSET
        self._block = message.block_specializations[OPSET]
        # Where ops go. Constants go to the function's own block even from inside a loop.
        self._open = self._block
        self._last_states: dict[str, str] = {}
        self._taken = set(reserved)
        self._names: dict[Var, str] = {}
        self._written: dict[Hashable, str] = {}

    def write(
        self, lowered: Lowered, inputs: Sequence[str], outputs: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Returns the names of the inputs and the outputs: those asked for, where Core ML allows them."""
        inputs, outputs = ([self._fresh(legal_name(name)) for name in names] for names in (inputs, outputs))
        for x, name in zip(lowered.inputs, inputs, strict=True):
            self._names[x] = name
            self._message.inputs.add(name=name, type=type_message(x.dtype, x.shape))
        # An identity is there to show a value under its origin's name.
        wanted = {y: name for y, name in zip(lowered.outputs, outputs, strict=True) if y.op != "identity"}
        reached = [x for x in expr.reached(lowered.outputs) if x.op not in ("const", "input")]
        for x in reached:
            origin = lowered.origins.get(x)
            self._names[x] = self._operation(x, wanted.get(x), name_of(origin))
        # As coremltools does, give an input that nothing reads a reader.
        read = {y for x in reached for y in x.operands()} | set(lowered.outputs)
        for x in (x for x in lowered.inputs if x not in read):
            self._operation(Var("identity", x.shape, x.dtype, {"x": x}), None, "t")
        # Every output is an op's own result, even one that repeats, is constant or is an input.
        for y, name in zip(lowered.outputs, outputs, strict=True):
            if self._names.get(y) != name:
                self._operation(Var("identity", y.shape, y.dtype, {"x": y}), name, "")
        self._block.outputs.extend(outputs)
        return inputs, outputs

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        return name

    def _operation(self, x: Var, name: str | None, stem: str) -> str:
        if x.op == "gru" and (joined := in_pieces(x)):
            self._computed(list(joined.operands()))
            x = joined
        if x.op == "gru":
            return self._loop(gru_loop(x), name or self._fresh(stem))
        if x.op == "last_cell":
            cell = Var("input", x.shape, x.dtype)
            self._names[cell] = self._last_states[self._names[x.x]]
            x = Var("identity", x.shape, x.dtype, {"x": cell})
        arguments = {
            parameter: tuple(self._operand(y, x) for y in (given if isinstance(given, tuple) else (given,)))
            for parameter, given in x.inputs.items()
        }
        arguments.update(
            {parameter: (self._parameter(value, x.dtype),) for parameter, value in x.params.items()}
        )
        key = x.op, *arguments.items()
        if name is None and x.op != "identity" and key in self._written:
            return self._written[key]
        name = self._written[key] = name or self._fresh(stem)
        operation = self._add(self._open, x.op, name, x.dtype, x.shape)
        for _ in range(_STATE_COUNTS.get(x.op, 0)):
            self._last_states[name] = self._fresh("t")
            operation.outputs.add(name=self._last_states[name], type=type_message(x.dtype, x.shape[1:]))
        for parameter, names in arguments.items():
            for argument in names:
                operation.inputs[parameter].arguments.add(name=argument)
        return name

    def _loop(self, loop: Loop, name: str) -> str:
        initial = self._computed(loop.initial)
        blocks = [self._nested(loop.condition), self._nested(loop.body)]
        result, *others = loop.initial
        operation = self._add(self._block, "while_loop", name, result.dtype, result.shape)
        operation.blocks.extend(blocks)
        for x in others:
            operation.outputs.add(name=self._fresh("t"), type=type_message(x.dtype, x.shape))
        for argument in initial:
            operation.inputs["loop_vars"].arguments.add(name=argument)
        return name

    def _nested(self, block: Subgraph) -> Any:
        message = self._open = type(self._block)()
        for x in block.arguments:
            self._names[x] = self._fresh("t")
            message.inputs.add(name=self._names[x], type=type_message(x.dtype, x.shape))
        message.outputs.extend(self._computed(block.results))
        self._open = self._block
        return message

    def _computed(self, results: Sequence[Var]) -> list[str]:
        """Their names, once all that they need is written."""
        for x in expr.reached(results, through=lambda x: x not in self._names and not x.is_constant):
            self._names[x] = self._operation(x, None, "t")
        return [self._operand(x, x) for x in results]

    def _operand(self, x: Var, reader: Var) -> str:
        if x not in self._names:
            stored = self._weights.store(x, channel_axis=int(reader.op == "conv_transpose"))
            self._names[x] = self._constant(stored, x.dtype, x.shape)
        return self._names[x]

    def _parameter(self, value: Any, floats: str) -> str:
        first = value[0] if isinstance(value, tuple) and value else value
        dtype = floats if isinstance(value, float) else _PARAMETER_TYPES.get(type(first), "int32")
        key = dtype, repr(value)
        if key not in self._written:
            tensor = Blob.of(value, dtype)
            self._written[key] = self._constant(
                ConstantOp("const", {"val": inline_message(tensor)}), dtype, tensor.shape
            )
        return self._written[key]

    def _constant(self, stored: ConstantOp, dtype: str, shape: tuple[int, ...]) -> str:
        if stored not in self._written:
            inner = {
                k: self._constant(part, dtype, shape)
                for k, part in stored.parts.items()
                if isinstance(part, ConstantOp)
            }
            self._written[stored] = self._fresh("c")
            operation = self._add(self._block, stored.op, self._written[stored], dtype, shape)
            for parameter, part in stored.parts.items():
                if stored.op == "const":
                    operation.attributes[parameter].CopyFrom(part)
                elif parameter in inner:
                    operation.inputs[parameter].arguments.add(name=inner[parameter])
                else:
                    operation.inputs[parameter].arguments.add(value=part)
        return self._written[stored]

    def _add(self, block: Any, op: str, name: str, dtype: str, shape: tuple[int, ...]) -> Any:
        operation = block.operations.add(type=op)
        operation.outputs.add(name=name, type=type_message(dtype, shape))
        label = operation.attributes["name"]
        label.type.CopyFrom(type_message("string", ()))
        label.immediateValue.tensor.strings.values.append(name)
        return operation
