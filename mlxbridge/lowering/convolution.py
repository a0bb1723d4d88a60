"""Convolution and pooling. MLX keeps channels last and Core ML first; the transposes between cancel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.table import Unsupported, lowers

# The most elements that the patches of a convolution with a variable weight may hold.
_PATCH_LIMIT = 1 << 28


@dataclass(frozen=True)
class _Geometry:
    """`low` and `high` pad the input after it is dilated, and crop it where negative."""

    strides: Sequence[int]
    low: Sequence[int]
    high: Sequence[int]
    dilations: Sequence[int]
    input_dilations: Sequence[int]
    groups: int

    def reaches(self, kernel: Sequence[int]) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)]

    def params(self, strides: Sequence[int], low: Sequence[int], high: Sequence[int]) -> dict[str, Any]:
        return {**_placement(strides, low, high), "dilations": tuple(self.dilations), "groups": self.groups}


def _placement(strides: Sequence[int], low: Sequence[int], high: Sequence[int]) -> dict[str, Any]:
    pad = tuple(width for widths in zip(low, high, strict=True) for width in widths)
    return {"strides": tuple(strides), "pad_type": "custom" if any(pad) else "valid", "pad": pad}


@lowers("Convolution")
def convolution(
    node: Node,
    x: Var,
    weight: Var,
    bias: Var | None = None,
    *,
    strides: Sequence[int],
    padding_lo: Sequence[int],
    padding_hi: Sequence[int],
    kernel_dilation: Sequence[int],
    input_dilation: Sequence[int],
    groups: int,
    flip: bool,
) -> Var:
    geometry = _Geometry(strides, padding_lo, padding_hi, kernel_dilation, input_dilation, groups)
    weight, shape = _flipped(weight) if flip else weight, node.output.shape
    if weight.is_constant and max(input_dilation) == 1:
        return _direct(x, weight, bias, geometry, shape)
    y = (_transposed if weight.is_constant else _as_matmul)(x, weight, geometry, shape)
    return y if bias is None else y + bias


def _flipped(weight: Var) -> Var:
    for axis in range(1, weight.rank - 1):
        weight = expr.reverse(weight, axis)
    return weight


def _channels_first(x: Var) -> Var:
    return expr.move_axis(x, -1, 1)


def _channels_last(op: str, shape: expr.Shape, inputs: dict[str, Any], params: dict[str, Any]) -> Var:
    """The result, of `shape` as MLX has it, of an op that keeps channels first."""
    y = Var(op, (shape[0], shape[-1], *shape[1:-1]), inputs["x"].dtype, inputs, params)
    return expr.move_axis(y, 1, -1)


def _direct(x: Var, weight: Var, bias: Var | None, geometry: _Geometry, shape: expr.Shape) -> Var:
    if geometry.groups > 1 and weight.shape[-1] > 1 and max(geometry.dilations) > 1:
        return _group_by_group(x, weight, bias, geometry, shape)
    low, high = list(geometry.low), list(geometry.high)
    for i in range(len(low)):
        if min(low[i], high[i]) < 0:
            x, low[i], high[i] = expr.pad(x, i + 1, low[i], high[i]), 0, 0
    inputs = {"x": _channels_first(x), "weight": _channels_first(weight), **({"bias": bias} if bias else {})}
    return _channels_last("conv", shape, inputs, geometry.params(geometry.strides, low, high))


def _group_by_group(x: Var, weight: Var, bias: Var | None, geometry: _Geometry, shape: expr.Shape) -> Var:
    """Core ML has crashed on a convolution that is both grouped and dilated."""
    inputs, outputs = weight.shape[-1], shape[-1] // geometry.groups
    parts = [
        _direct(
            expr.take_range(x, -1, group * inputs, inputs),
            expr.take_range(weight, 0, group * outputs, outputs),
            bias and expr.take_range(bias, 0, group * outputs, outputs),
            replace(geometry, groups=1),
            (*shape[:-1], outputs),
        )
        for group in range(geometry.groups)
    ]
    return expr.concat(parts, -1)


def pointwise_convolution(x: Var, weight: Var, bias: Var | None) -> Var | None:
    """A linear layer on an image that still has its channels first, without transposing it."""
    if x.rank != 4 or x.op != "transpose" or _channels_first(x).op == "transpose":
        return None
    kernel = expr.reshape(weight, (weight.shape[0], 1, 1, -1))
    geometry = _Geometry((1, 1), (0, 0), (0, 0), (1, 1), (1, 1), 1)
    return _direct(x, kernel, bias, geometry, (*x.shape[:-1], weight.shape[0]))


def _transposed(x: Var, weight: Var, geometry: _Geometry, shape: expr.Shape) -> Var:
    """Run unpadded and then cut, since devices disagree on a padded `conv_transpose`."""
    kernel, groups = weight.shape[1:-1], geometry.groups
    grouped = expr.reshape(_flipped(weight), (groups, -1, *weight.shape[1:]))
    weight = expr.reshape(expr.move_axis(grouped, -1, 1), (x.shape[-1], -1, *kernel))
    reaches, none = geometry.reaches(kernel), [0] * len(kernel)
    sizes = [
        (n - 1) * d + r for n, d, r in zip(x.shape[1:-1], geometry.input_dilations, reaches, strict=True)
    ]
    params = geometry.params(geometry.input_dilations, none, none)
    inputs = {"x": _channels_first(x), "weight": weight}
    y = _channels_last("conv_transpose", (shape[0], *sizes, shape[-1]), inputs, params)
    for i, reach in enumerate(reaches):
        y = expr.pad(y, i + 1, geometry.low[i] - reach + 1, geometry.high[i] - reach + 1)
        y = expr.take_range(y, i + 1, 0, shape[i + 1], geometry.strides[i])
    return y


def _as_matmul(x: Var, weight: Var, geometry: _Geometry, shape: expr.Shape) -> Var:
    """Core ML's convolutions fail on most devices unless the weight is constant."""
    kernel, groups = weight.shape[1:-1], geometry.groups
    if len(kernel) > 2:
        raise Unsupported("FORMAT needs a constant weight for a 3-D convolution")
    if math.prod((*shape[:-1], *kernel, x.shape[-1])) > _PATCH_LIMIT:
        raise Unsupported("FORMAT needs a constant weight for a convolution this large")
    for i, reach in reversed(list(enumerate(geometry.reaches(kernel)))):
        x = expr.pad(
            _dilated(x, i + 1, geometry.input_dilations[i]), i + 1, geometry.low[i], geometry.high[i]
        )
        x = expr.windows(x, i + 1, shape[i + 1], reach, geometry.strides[i])
        x = expr.take_range(x, i + 2, 0, kernel[i], geometry.dilations[i])
    # From [batch, (place, tap) for each axis, group, channel] to [group, batch and places, taps and channel].
    x = expr.reshape(x, (*x.shape[:-1], groups, -1))
    group = x.rank - 2
    x = expr.transpose(x, [group, 0, *range(1, group, 2), *range(2, group, 2), group + 1])
    filters = expr.reshape(weight, (groups, shape[-1] // groups, -1))
    y = expr.matmul(expr.reshape(x, (groups, -1, filters.shape[-1])), expr.move_axis(filters, 1, 2))
    return expr.reshape(expr.move_axis(y, 0, 1), shape)


def _dilated(x: Var, axis: int, dilation: int) -> Var:
    """`x` with zeros between its elements."""
    size = x.shape[axis]
    spread = expr.pad(expr.reshape(x, expr.resized(x.shape, axis, size, 1)), axis + 1, 0, dilation - 1)
    return expr.pad(expr.reshape(spread, expr.resized(x.shape, axis, size * dilation)), axis, 0, 1 - dilation)


@lowers("Pool")
def pool(node: Node, x: Var, kind: str, kernel: expr.Shape, factor: float, **placement: Sequence[int]) -> Var:
    if kind == "avg" and max(placement["strides"]) > 1:
        # Core ML has given wrong averages when it pads a strided pool itself.
        for axis, (low, high) in enumerate(zip(placement["low"], placement["high"], strict=True), 1):
            x = expr.pad(x, axis, low, high)
        placement["low"] = placement["high"] = (0,) * len(kernel)
    params = {"kernel_sizes": kernel, **_placement(**placement), "ceil_mode": False}
    if kind == "avg":
        params["exclude_padding_from_average"] = False
    sizes = zip(x.shape[1:-1], kernel, placement["strides"], placement["low"], placement["high"], strict=True)
    shape = (x.shape[0], *((n + low + high - k) // step + 1 for n, k, step, low, high in sizes), x.shape[-1])
    y = _channels_last(f"{kind}_pool", shape, {"x": _channels_first(x)}, params)
    return expr.reshape(y * factor, node.output.shape)
