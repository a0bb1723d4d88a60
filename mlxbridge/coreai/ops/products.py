"""Matrix products, convolutions and pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mlxbridge.coreai.ops.table import (
    Value,
    add,
    ai,
    fenced,
    moved,
    number,
    type_of,
    unsigned,
    writes,
)
from mlxbridge.errors import ConversionError
from mlxbridge.lowering.expr import Var

# The ops whose results the compiler never takes for a reshape or a broadcast.
_SOLID = frozenset(
    {"add", "concat", "const", "input", "layer_norm", "mul", "real_div", "softmax", "transpose"}
)


def _factor(operand: Var, x: Value, is_transposed: bool = False) -> Value:
    """The compiler drops a reshape before a product if sizes still fit, and then aborts or is wrong."""
    if is_transposed:
        return moved(x, -1, -2)
    return x if operand.op in _SOLID else fenced(x)


@writes("matmul")
def _matmul(result: Var, x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    left, right = result.operands()
    return ai.broadcasting_batch_matmul(_factor(left, x, transpose_x), _factor(right, y, transpose_y))


@writes("linear")
def _linear(result: Var, x: Value, weight: Value, bias: Value = None, is_transposed: bool = False) -> Value:
    """A 1 × 1 convolution, as Apple advises for the Neural Engine.

    On a CPU too, the runtime's float16 convolution is far faster than its product, and sums in float32.
    """
    if is_transposed:
        y = ai.broadcasting_batch_matmul(_factor(result.x, x), weight)
    else:
        added = [2] if result.rank == 3 else [0, 2]
        image = ai.expand_dims(moved(x, -1, -2), added)
        y = ai.conv2d(image, ai.expand_dims(weight, [2, 3]), [1, 1], [1, 1], 1)
        y = moved(ai.shrink_dims(y, added), -1, -2)
    return y if bias is None else add(y, bias)


def _padded(result: Var, x: Value, pad: Sequence[int], fill: float = 0) -> Value:
    return ai.pad(x, unsigned([0, 0, 0, 0, *pad]), number(fill, result)) if any(pad) else x


def _planar_type(result: Var) -> Any:
    """A signal is an image that is one pixel high."""
    return type_of(result.shape if result.rank > 3 else (*result.shape[:2], 1, result.shape[2]), result.dtype)


def _windowed(
    result: Var, ops: Sequence[Callable[..., Value]], tensors: Sequence[Value], *sizes: Sequence[int]
) -> Value:
    """The first of `ops` for one or two dimensions, else the second. `sizes` have an entry for each."""
    if result.rank > 3:
        return ops[result.rank - 4](*tensors, *map(unsigned, sizes))
    planes = [ai.expand_dims(x, [2]) for x in tensors]
    y = ops[0](*planes, *(unsigned([1, *entries]) for entries in sizes))
    return ai.shrink_dims(ai.cast(y, _planar_type(result)), [2])


@writes("conv")
def _conv(
    result: Var,
    x: Value,
    weight: Value,
    strides: Sequence[int],
    pad: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    bias: Value = None,
    **defaults: Any,
) -> Value:
    ops = [lambda *given, op=op: op(*given, unsigned(groups)) for op in (ai.conv2d, ai.conv3d)]
    y = _windowed(result, ops, [_padded(result, x, pad), weight], strides, dilations)
    return y if bias is None else add(y, ai.expand_dims(bias, list(range(1, result.rank - 1))))


@writes("conv_transpose")
def _conv_transpose(
    result: Var,
    x: Value,
    weight: Value,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    **no_padding: Any,
) -> Value:
    def unpadded(op: Callable[..., Value]) -> Callable[..., Value]:
        return lambda x, weight, strides, dilations: op(
            x, weight, strides, 0 * strides, dilations, 0 * strides, unsigned(groups)
        )

    ops = [unpadded(ai.conv_transpose2d), unpadded(ai.conv_transpose3d)]
    return _windowed(result, ops, [x, weight], strides, dilations)


@writes("avg_pool")
def _avg_pool(result: Var, x: Value, kernel_sizes: Sequence[int], **placement: Any) -> Value:
    """A convolution, since the sum over a window could overflow float16."""
    channels = result.shape[1]
    if channels is None:
        raise ConversionError("Core AI cannot average windows over a number of channels that varies")
    weight = ai.broadcast_to(
        number(1 / math.prod(kernel_sizes), result), unsigned([channels, 1, *kernel_sizes])
    )
    return _conv(result, x, weight, dilations=[1] * len(kernel_sizes), groups=channels, **placement)


@writes("max_pool")
def _max_pool(
    result: Var,
    x: Value,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    pad: Sequence[int],
    **defaults: Any,
) -> Value:
    pooled = _planar_type(result)
    ops = [lambda *given, op=op: op(pooled, *given, False) for op in (ai.maxpool2d, ai.maxpool3d)]
    return _windowed(
        result, ops, [_padded(result, x, pad, -math.inf)], kernel_sizes, strides, [1] * len(strides)
    )
