"""The Neural Engine's limits: which ops Core ML will keep off it, and which values overflow there.

Apple publishes no list. These limits come from public measurements, mostly on an M1; only Core ML's own
compute plan, on the device, is the truth.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mlxbridge.coreml.reader import MilFunction, MilOp, MilValue
from mlxbridge.files import megabytes
from mlxbridge.formats import Workload, overflow_limit, overflow_reason

# It works on rows of this many float16 values.
ALIGNMENT = 32
# The largest model that an iPhone's takes.
IPHONE_BYTES = 10**9
_MAX_EXTENT = 16384
_MAX_CHANNELS = 65536
_MAX_KERNEL_WIDTH = 13
_MAX_ARGMAX = 2048
_FEWEST_PRODUCTS = 3
# Past this many values, the conversion or the padding of inputs takes a noticeable share of a call.
_LARGE_INPUTS = 1 << 20
_VIEWS = ("cast", "mul", "reshape", "slice_by_index", "tile", "transpose")

_ELSEWHERE = {
    **dict.fromkeys(("gather", "gather_along_axis", "gather_nd"), "look-ups usually run on the CPU"),
    **dict.fromkeys(("scatter", "scatter_along_axis", "scatter_nd"), "it has no scatter"),
    **dict.fromkeys(("lstm", "gru", "rnn"), "it has no recurrent layers"),
    **dict.fromkeys(("cond", "while_loop"), "it has no control flow"),
    **dict.fromkeys(("sin", "cos"), "older chips have no sine or cosine"),
    "reduce_prod": "it has no product reduction",
}


@dataclass(frozen=True)
class Estimate:
    """Attributes:

    share_of_ops: Of the ops that compute, those expected on the Neural Engine.
    share_of_work: The same for the multiplications in matrix products and convolutions; None without any.
    leaving: For each reason to leave, the number of ops of each type.
    """

    share_of_ops: float
    share_of_work: float | None
    leaving: dict[str, dict[str, int]]
    notes: list[str]


def estimate(function: MilFunction, size: int) -> Estimate:
    """`size` is the package's, in bytes."""
    everything = list(function.block.walk())
    unfit = _unfit_operands(function)
    ops = [op for op in everything if not op.type.startswith("constexpr_") and not _converts_floats(op)]
    leaving: dict[str, Counter[str]] = defaultdict(Counter)
    staying = []
    for op in ops:
        if reason := _why_leaves(op, unfit):
            leaving[reason][op.type] += 1
        else:
            staying.append(op)
    work, notes = sum(map(_work, ops)), list(_slow_forms(function))
    if sum(_work(op) > 0 for op in staying) < _FEWEST_PRODUCTS:
        notes.append("Core ML keeps a graph with so few layers on the CPU")
    if size > IPHONE_BYTES:
        notes.append("an iPhone's Neural Engine takes at most 1 GB a model")
    return Estimate(
        len(staying) / max(1, len(ops)),
        sum(map(_work, staying)) / work if work else None,
        {reason: dict(types) for reason, types in leaving.items()},
        notes,
    )


def workload(function: MilFunction) -> Workload:
    ops = list(function.block.walk())
    unfit = _unfit_operands(function)
    products = [op for op in ops if _work(op)]
    crossings: dict[MilValue, int] = {}
    for op in ops:
        before = max((crossings.get(value, 0) for value in op.operands()), default=0)
        crossings.update(dict.fromkeys(op.outputs, before + _converts_floats(op)))
    return Workload(
        sum(map(_work, products)),
        sum(_work(op) for op in products if op.outputs[0].dtype == "fp16"),
        sum(_work(op) for op in products if not _why_leaves(op, unfit)),
        max(crossings.values(), default=0),
    )


def overflow(op: MilOp, result: np.ndarray) -> str | None:
    """Why `result`, which float16 holds, would be infinite on a Neural Engine."""
    limit = overflow_limit(op.type, op.constant("begin", [0])[-1] if op.type == "slice_by_index" else 0)
    if limit is None:
        return None
    if op.outputs[0].dtype != "fp16" or (-limit <= result.min(initial=0) and result.max(initial=0) <= limit):
        return None
    largest = np.abs(result[np.isfinite(result)]).max(initial=0)
    return overflow_reason(op.type, largest) if largest > limit else None


def _converts_floats(op: MilOp) -> bool:
    """Such a cast is the handover between devices, not work on either."""
    return op.type == "cast" and {op.input("x").dtype, op.outputs[0].dtype} == {"fp16", "fp32"}


def _is_blockwise(op: MilOp) -> bool:
    scale = op.input("scale").shape if op.type == "constexpr_blockwise_shift_scale" else None
    sizes = zip(scale or (), op.outputs[0].shape or (), strict=False)
    return any(count not in (1, size) for count, size in sizes)


def _unfit_operands(function: MilFunction) -> dict[MilValue, str]:
    """The values that take an op which reads them off the Neural Engine, each with the reason."""
    unfit: dict[MilValue, str] = {}
    given, joined = set(function.block.inputs), set[MilValue]()
    for op in function.block.walk():
        if _is_blockwise(op):
            unfit[op.outputs[0]] = "it cannot read weights that are quantised in groups"
        elif op.type in _VIEWS or op.type == "read_state":
            for views in (given, joined):
                views.update(op.outputs if not views.isdisjoint(op.operands()) else ())
        elif op.type == "concat" and not given.isdisjoint(op.operands()):
            given.update(op.outputs)
            is_cache = len(_sizes(op.outputs[0])) > 3
            joined.update(
                op.outputs if is_cache and _sizes(op.outputs[0])[op.constant("axis")] % ALIGNMENT else ()
            )
        elif op.type == "matmul":
            reason = f"attention over a cache must be a multiple of {ALIGNMENT} wide"
            unfit.update(dict.fromkeys(joined.intersection(op.operands()), reason))
    return unfit


def _slow_forms(function: MilFunction) -> Iterator[str]:
    """What runs there, but is against Apple's advice."""
    ops = list(function.block.walk())
    makers = {value: op for op in ops for value in op.outputs}
    scores = [op.input("x") for op in ops if op.type == "softmax" and op.input("x").dtype == "fp16"]
    if widths := sorted({_sizes(x)[-1] for x in scores if _sizes(x)[-1] % ALIGNMENT}):
        yield f"a softmax over {', '.join(map(str, widths))} values is padded to a multiple of {ALIGNMENT}"
    if any(_source(x, makers) == "select" for x in scores):
        yield "attention is masked by a select, where an added mask is faster"
    casts = [op for op in ops if _converts_floats(op) and op.outputs[0].dtype == "fp16"]
    narrowed = {op.input("x") for op in casts}.intersection(function.block.inputs)
    if (count := sum(math.prod(_sizes(x)) for x in narrowed)) > _LARGE_INPUTS:
        yield f"each call converts {megabytes(4 * count)} of float32 inputs, which could cross as float16"
    for x in function.block.inputs:
        if x.dtype != "int32" and _sizes(x)[-1] == 1 and math.prod(_sizes(x)) * ALIGNMENT > _LARGE_INPUTS:
            yield f"{x.name} has a last axis of 1, which takes {ALIGNMENT} times the memory"


def _source(value: MilValue, makers: Mapping[MilValue, MilOp]) -> str | None:
    """The type of the op that computes `value`, apart from reshapes."""
    while (op := makers.get(value)) and op.type in ("reshape", "transpose"):
        value = op.input("x")
    return op.type if op else None


def _why_leaves(op: MilOp, unfit: Mapping[MilValue, str]) -> str | None:
    if op.type in _ELSEWHERE:
        return _ELSEWHERE[op.type]
    tensors = [*op.outputs, *(value for value in op.operands() if not value.is_constant)]
    if any(value.dtype == "fp32" for value in tensors):
        return "it computes in float16 only"
    if any(value.shape is None or None in value.shape for value in tensors):
        return "it needs fixed shapes"
    if op.type.startswith("reduce_arg"):
        too_long = _sizes(op.input("x"))[op.constant("axis", -1)] > _MAX_ARGMAX
        return f"it searches at most {_MAX_ARGMAX} values" if too_long else None
    if any(value.dtype == "int32" for value in tensors):
        return "it has no 32-bit integers"
    if reason := next((unfit[value] for value in op.operands() if value in unfit), None):
        return reason
    if op.type == "linear" and _sizes(op.outputs[0])[-1] > _MAX_EXTENT:
        return f"a layer has at most {_MAX_EXTENT} outputs, so a wider head must be split"
    if op.type in ("conv", "conv_transpose"):
        kernel = _sizes(op.input("weight"))[2:]
        if len(kernel) == 3 or kernel[-1] > _MAX_KERNEL_WIDTH:
            return f"its convolutions have at most two dimensions and a width of {_MAX_KERNEL_WIDTH}"
    if any(value.is_state and _sizes(value)[-1] % ALIGNMENT for value in tensors):
        return f"a state's last axis must be a multiple of {ALIGNMENT}"
    if any(_too_large(_sizes(value), op.type) for value in tensors):
        return f"its tensors are at most {_MAX_EXTENT} high or wide, with {_MAX_CHANNELS} channels"
    return None


def _too_large(sizes: list[int], op_type: str) -> bool:
    # A linear layer's features are channels, as is the second axis of a convolution.
    extents = sizes[:-1] if op_type == "linear" else sizes[2:] if op_type.startswith("conv") else sizes[-2:]
    return max(sizes, default=0) > _MAX_CHANNELS or max(extents, default=0) > _MAX_EXTENT


def _sizes(value: MilValue) -> list[int]:
    return [size or 1 for size in value.shape or (1,)]


def _work(op: MilOp) -> int:
    if op.type in ("linear", "conv", "conv_transpose"):
        swept = op.input("x") if op.type == "conv_transpose" else op.outputs[0]
        return math.prod(_sizes(swept)) * math.prod(_sizes(op.input("weight"))[1:])
    if op.type in ("gru", "lstm", "rnn"):
        weights = [values[0] for name, values in op.inputs.items() if name.startswith("weight")]
        return math.prod(_sizes(op.input("x"))[:2]) * sum(math.prod(_sizes(weight)) for weight in weights)
    if op.type == "while_loop":
        # Taken to fill a row of its first value at each turn. The first turn is counted with its own ops.
        return (_sizes(op.outputs[0])[0] - 1) * sum(map(_work, op.blocks[1].ops))
    if op.type == "matmul":
        inner = _sizes(op.input("x"))[-2:][0 if op.constant("transpose_x") else -1]
        return math.prod(_sizes(op.outputs[0])) * inner
    return 0
