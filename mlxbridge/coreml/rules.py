"""Checks on a finished program, for what Core ML refuses to load or is known to compute wrongly.

Most of these faults build without complaint on Linux and only show on a device.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np

from mlxbridge.coreml.reader import MilFunction, MilOp, MilValue, Package, read_package
from mlxbridge.errors import ConversionError

_MAX_RANK = 5
_RESERVED = re.compile(
    r"any|bool|program|func|tensor|list|dict|tuple|true|false|string|state|bf16|fp(16|32|64)|u?int(8|16|32|64)"
)
_BOUNDARY_TYPES = ("fp16", "fp32", "int32")

# coremltools fills these in before it saves, so Core ML's own defaults for them are untried, and
# some of the documented ones are harmful: `inverse` adds 1e-4.
_ALWAYS_WRITTEN = {
    "argsort": "axis ascending",
    "avg_pool": "strides pad ceil_mode exclude_padding_from_average",
    "concat": "interleave",
    "conv conv_transpose": "strides pad_type pad dilations groups",
    "cumsum": "axis exclusive reverse",
    "gather": "axis batch_dims validate_indices",
    "gather_along_axis": "axis validate_indices",
    "gather_nd": "batch_dims validate_indices",
    "gelu": "mode",
    "inverse log rsqrt batch_norm instance_norm l2_norm": "epsilon",
    "layer_norm": "axes epsilon",
    "linear": "bias",
    "lstm": "direction output_sequence recurrent_activation cell_activation activation",
    "matmul": "transpose_x transpose_y",
    "max_pool": "strides pad ceil_mode",
    "pad": "mode constant_val",
    "reduce_argmax reduce_argmin": "axis keep_dims output_dtype",
    "reduce_max reduce_mean reduce_min reduce_prod reduce_sum": "keep_dims",
    "rnn": "direction output_sequence activation",
    "scatter scatter_along_axis": "axis mode validate_indices",
    "scatter_nd": "mode validate_indices",
    "sliding_windows": "stride",
    "softmax": "axis",
}
REQUIRED_PARAMETERS = {op: names.split() for ops, names in _ALWAYS_WRITTEN.items() for op in ops.split()}

_AVOIDED = {
    "softplus": "the Neural Engine returns 0 above about 10.4",
    "reduce_log_sum_exp": "the Neural Engine does not subtract the maximum, and overflows",
    "scaled_dot_product_attention": "the fused op crashes or is wrong on some systems",
}


@dataclass(frozen=True)
class Violation:
    op: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}"


Producers = dict[MilValue, MilOp]
Rule = Callable[[MilOp, Producers], Iterator[str]]
_RULES: dict[str, list[Rule]] = defaultdict(list)


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            _RULES[op_type].append(rule)
        return rule

    return register


def _shape(op: MilOp, parameter: str) -> tuple[int | None, ...]:
    return op.input(parameter).shape or ()


@_rule("pad")
def _padding(op: MilOp, _: Producers) -> Iterator[str]:
    mode, widths = op.constant("mode", "constant"), op.constant("pad")
    if mode == "constant" or widths is None:
        return
    widest = widths.reshape(-1, 2).max(1)
    if widest[:-2].any():
        yield f"{mode} padding works on the last two axes only"
    sizes = _shape(op, "x")[-len(widest) :]
    if any(size and width > size - (mode == "reflect") for width, size in zip(widest, sizes, strict=True)):
        yield f"{mode} padding is wider than its axis allows"


@_rule("linear")
def _linear(op: MilOp, _: Producers) -> Iterator[str]:
    if op.outputs[0].dtype == "int32":
        yield "an integer linear fails to load"
    if not op.input("weight").is_constant:
        yield "its weight must be constant"


@_rule("conv")
def _convolution(op: MilOp, _: Producers) -> Iterator[str]:
    if not op.input("weight").is_constant:
        yield "a weight that is not constant fails except on the CPU"
    is_depthwise = _shape(op, "weight")[1:2] == (1,)
    if op.constant("groups", 1) > 1 and not is_depthwise and np.max(op.constant("dilations", 1)) > 1:
        yield "a convolution that is both grouped and dilated can crash"


@_rule("avg_pool")
def _average_pool(op: MilOp, _: Producers) -> Iterator[str]:
    if np.max(op.constant("pad", 0)) > 1 and np.max(op.constant("strides", 1)) > 1:
        yield "with a stride, wide padding can give wrong averages"


@_rule("conv_transpose")
def _transposed_convolution(op: MilOp, _: Producers) -> Iterator[str]:
    before, after = op.constant("pad", np.zeros(2)).reshape(-1, 2).T
    if "output_shape" in op.inputs and (before != after).any():
        yield "uneven padding with an output shape gives results that differ between compute units"


@_rule("matmul")
def _matrix_product(op: MilOp, _: Producers) -> Iterator[str]:
    if min(len(_shape(op, "x")), len(_shape(op, "y"))) < 2:
        yield "coremltools infers the wrong shape for a one-dimensional operand"


@_rule("slice_update")
def _slice_update(op: MilOp, _: Producers) -> Iterator[str]:
    if op.input("update").shape == ():
        yield "the update cannot be a scalar"


@_rule("squeeze")
def _squeeze(op: MilOp, _: Producers) -> Iterator[str]:
    if any(_shape(op, "x")[axis] not in (1, None) for axis in op.constant("axes", ())):
        yield "squeezing an axis longer than 1 fails on the CPU"


@_rule("pow")
def _power(op: MilOp, _: Producers) -> Iterator[str]:
    if np.all(op.constant("x", 0) == 2):
        yield "a constant base of 2 returns the exponent squared"


@_rule("floor_div")
def _floor_division(op: MilOp, _: Producers) -> Iterator[str]:
    if op.outputs[0].dtype != "int32" and np.all(op.constant("y", 0) == 1):
        yield "coremltools deletes a float division by 1, floor included, when it next saves the model"


@_rule("log")
def _log_softmax(op: MilOp, producers: Producers) -> Iterator[str]:
    source = producers.get(op.input("x"))
    if source and source.type == "softmax" and op.input("x").dtype == "fp16" and not op.constant("epsilon"):
        yield "small float16 probabilities are 0, and their logarithm is infinite"


@_rule("softmax")
def _finite_mask(op: MilOp, producers: Producers) -> Iterator[str]:
    source = producers.get(op.input("x"))
    while source and source.type in ("cast", "reshape", "transpose"):
        source = producers.get(source.input("x"))
    if source and source.type in ("add", "select") and op.input("x").dtype == "fp16":
        masks = [value.stored.array() for value in source.operands() if value.stored]
        if not all(np.isfinite(mask).all() for mask in masks):
            yield "its mask is infinite, so a fully masked row gives NaN"


@_rule("gather", "gather_along_axis", "gather_nd", "scatter", "scatter_along_axis", "scatter_nd")
def _indices(op: MilOp, producers: Producers) -> Iterator[str]:
    if np.any(op.constant("indices", 0) < 0):
        yield "negative indices are out of bounds"
    source = producers.get(op.input("x" if "x" in op.inputs else "data"))
    if source and source.type == "cast" and source.outputs[0].dtype == "int16":
        yield "its data is narrowed to int16, which overflows past 32767"


@_rule("write_state")
def _state_write(op: MilOp, _: Producers) -> Iterator[str]:
    if op.input("data").is_constant:
        yield "writing a constant into a state crashes on load"


def legal_name(name: str) -> str:
    """`name`, or the nearest that Core ML allows."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return f"{name}_" if _RESERVED.fullmatch(name) else name if re.match(r"[A-Za-z_]", name) else f"x{name}"


def _any_value(value: MilValue) -> Iterator[str]:
    shape = value.shape or ()
    if len(shape) > _MAX_RANK:
        yield f"shape {shape} has a rank above {_MAX_RANK}"
    if 0 in shape:
        yield f"shape {shape} has an empty axis"
    if value.name and legal_name(value.name) != value.name:
        yield f"{value.name!r} is not a name that Core ML allows"


def _any_op(op: MilOp, producers: Producers, multifunction: bool) -> Iterator[str]:
    # Tables of palettes have two more axes than the weight, and an empty `shape` makes a scalar.
    operands = (v for name, values in op.inputs.items() if name not in ("lut", "shape") for v in values)
    for value in (*op.outputs, *(operand for operand in operands if operand.stored)):
        yield from _any_value(value)
    if op.type in _AVOIDED:
        yield _AVOIDED[op.type]
    if missing := [name for name in REQUIRED_PARAMETERS.get(op.type, ()) if name not in op.inputs]:
        yield f"it leaves out {', '.join(missing)}"
    if (
        op.type == "select"
        and multifunction
        and any(v.shape not in ((), op.outputs[0].shape) for v in op.operands())
    ):
        yield "in a package with several functions its operands must be broadcast beforehand"
    for rule in _RULES.get(op.type, ()):
        yield from rule(op, producers)


def _boundary(function: MilFunction) -> Iterator[Violation]:
    block = function.block
    if not function.inputs or not function.outputs:
        yield Violation("interface", "a function needs at least one input and one output")
    for name, count in Counter(value.name for value in (*block.inputs, *block.outputs)).items():
        if count > 1:
            yield Violation(f"output {name!r}", "each output needs a name of its own")
    for value in (*block.inputs, *block.outputs):
        if value.dtype not in _BOUNDARY_TYPES:
            yield Violation(f"feature {value.name!r}", f"{value.dtype} cannot cross the model's boundary")
    used = {value for op in block.walk() for value in op.operands()} if function.states else set()
    for value in block.inputs:
        reasons = list(_any_value(value))
        if value.shape == ():
            reasons.append("an input cannot be a scalar; give it shape (1,)")
        if value.is_state and (value.dtype != "fp16" or None in (value.shape or [None]) or value not in used):
            reasons.append("a state must be float16, of fixed shape, and used")
        yield from (Violation(f"input {value.name!r}", reason) for reason in reasons)


def violations(package: Package, function: MilFunction) -> list[Violation]:
    """Every rule that one function of `package` breaks."""
    ops, several = list(function.block.walk()), len(package.function_names) > 1
    producers = {value: op for op in ops for value in op.outputs}
    found = list(_boundary(function))
    for op in ops:
        found += [Violation(f"{op.type} {op.name!r}", why) for why in _any_op(op, producers, several)]
    return found


def check_package(path: str | PathLike[str]) -> None:
    """Raise `ConversionError`, listing each rule once, if any function of the package breaks one."""
    package, by_reason = read_package(path), defaultdict(list)
    for function in package.functions.values():
        for violation in violations(package, function):
            by_reason[violation.reason].append(violation)
    if by_reason:
        lines = [
            f"{first}" + (f" (and {len(rest)} more)" if rest else "") for first, *rest in by_reason.values()
        ]
        raise ConversionError("the program would fail or be wrong on Apple devices: " + "; ".join(lines))
