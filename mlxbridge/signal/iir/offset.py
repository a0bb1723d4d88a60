"""The gradient of an offset that is taken off a signal before a filter, and put back after it.

Differentiated as written, that is the difference of two sums over the whole row, whose rounding grows with
its length. So the offset is held constant, and its effect on the output is added as a term of value zero.
"""

from collections.abc import Callable, Hashable

import mlx.core as mx

from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import excerpt


def following(y: mx.array, offset: mx.array, response: mx.array, reverse: bool = False) -> mx.array:
    """`y`, whose first samples (or last, in `reverse`) change by `response` for a unit change of `offset`."""
    change = excerpt((offset - mx.stop_gradient(offset)) * response[: y.shape[1]], 0, y.shape[1])
    return y + (change[:, ::-1] if reverse else change)


def following_fixed(
    y: mx.array, offset: mx.array, build: Callable[..., mx.array], *arguments: Hashable, reverse: bool = False
) -> mx.array:
    """The same for the response `build(*arguments)`. Beside a kernel, only a gradient pays for it."""
    return _OP(y, offset, build=build, arguments=arguments, reverse=reverse)[0]


def _portable(
    y: mx.array,
    offset: mx.array,
    *,
    build: Callable[..., mx.array],
    arguments: tuple[Hashable, ...],
    reverse: bool,
) -> Arrays:
    return (following(y, offset, build(*arguments), reverse),)


_OP = Op("offset", _portable, lambda _, y, offset, **static: (y,), batched=(0, 1), float32=True)
