"""The first-order recurrence h[t] = a[t]·h[t−1] + b[t]."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx
from numpy.lib.array_utils import normalize_axis_index

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.scans import Along, scan
from mlxbridge.ssm.arguments import Pair
from mlxbridge.ssm.geometry import ENOUGH_GROUPS, Output

_KERNEL = Kernel(
    "ssm/linear_scan", inputs=("a", "b", "initial", "ends", "states", "span"), outputs=("h", "extra")
)

_THREADS = 256
# Tiles that a group gets through in the time that two more launches take.
_LONG_WALK = 32
_LARGEST = 3e38


@entry_point("a", "b", "initial", float32=False)
def linear_scan(
    a: ArrayLike, b: ArrayLike, initial: ArrayLike | None = None, axis: int = -1, reverse: bool = False
) -> mx.array:
    """Every h[t] = a[t]·h[t−1] + b[t] along `axis`, real or complex.

    Args:
        a, b: Broadcast against each other, so a constant factor may be a scalar.
        initial: The state before the first step; broadcasts to the shape without `axis`. Default zero.
        axis: That of time.
        reverse: Run from the last step to the first: h[t] = a[t]·h[t+1] + b[t].

    Returns:
        h, in b's dtype, or complex64 if any argument is complex. The state is float32 throughout.

    >>> linear_scan(0.5, [4.0, 0.0, 1.0]).tolist()
    [4.0, 2.0, 2.0]
    """
    a, b = as_float(a, "a", allow_complex=True), as_float(b, "b", allow_complex=True)
    shape = b.shape if a.shape == b.shape else tuple(mx.broadcast_shapes(a.shape, b.shape))
    axis = normalize_axis_index(axis, len(shape))
    before, after = shape[:axis], shape[axis + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    if initial is not None:
        initial = _broadcast_initial(initial, before + after).reshape(outer, inner)
    if any(x is not None and x.dtype == mx.complex64 for x in (a, b, initial)):
        a, b = a.astype(mx.complex64), b.astype(mx.complex64)
    if b.shape != shape:
        b = mx.broadcast_to(b, shape)
    if not b.size:
        return b
    if a.shape != shape:
        # A factor that is the same for the whole batch, or at every step, is not copied out.
        a = a.reshape((1,) * (len(shape) - a.ndim) + a.shape)
        a_before = before if math.prod(a.shape[:axis]) > 1 else a.shape[:axis]
        a = mx.broadcast_to(a, (*a_before, a.shape[axis], *after))
    (h,) = LINEAR_SCAN(
        a.reshape(-1, a.shape[axis], inner),
        b.reshape(outer, -1, inner),
        None if initial is None else initial.astype(_state_dtype(b)),
        reverse=bool(reverse),
    )
    return h.reshape(shape)


def _broadcast_initial(initial: ArrayLike, shape: tuple[int, ...]) -> mx.array:
    initial = as_float(initial, "initial", allow_complex=True)
    try:
        return mx.broadcast_to(initial, shape)
    except ValueError:
        raise ValueError(f"initial must broadcast to shape {shape}; got {initial.shape}") from None


def _state_dtype(b: mx.array) -> mx.Dtype:
    return mx.complex64 if b.dtype == mx.complex64 else mx.float32


def scan_in_pairs(a: mx.array, b: mx.array, initial: mx.array) -> mx.array:
    """The recurrence along axis 1, in plain MLX ops: linear work, and depth that grows as log L."""

    def compose(earlier: Pair, later: Pair, _: int) -> Pair:
        return _bounded(later[0] * earlier[0]), later[0] * earlier[1] + later[1]

    first = a[:, :1] * initial[:, None] + b[:, :1]
    if b.shape[1] == 1:
        return first
    return scan(compose, (a, mx.concatenate([first, b[:, 1:]], axis=1)), Along(1), in_pairs_above=1)[1]


def _bounded(product: mx.array) -> mx.array:
    """A product of many factors above 1 may overflow while the state that it multiplies is still zero."""
    return product if product.dtype == mx.complex64 else mx.clip(product, -_LARGEST, _LARGEST)


def _portable(a: mx.array, b: mx.array, initial: mx.array | None, *, reverse: bool) -> Arrays:
    order = slice(None, None, -1 if reverse else 1)
    if initial is None:
        initial = mx.zeros((1, 1), _state_dtype(b))
    factors = mx.broadcast_to(a.astype(initial.dtype), (a.shape[0], *b.shape[1:]))
    h = scan_in_pairs(factors[:, order], b.astype(initial.dtype)[:, order], initial)
    return (h[:, order].astype(b.dtype),)


def run_kernel(
    target: Target,
    a: mx.array,
    b: mx.array,
    initial: mx.array | None = None,
    *,
    reverse: bool,
    states: mx.array | None = None,
) -> Arrays:
    """The scan of b [outer, L, inner]. Given the forward `states`, the adjoint scan and a's gradient."""
    is_complex, adjoint = b.dtype == mx.complex64, states is not None
    flags = {"COMPLEX": is_complex, "REVERSE": reverse, "ADJOINT": adjoint, "INITIAL": initial is not None}
    # b stands in for whatever the kernel will not read.
    operands = [b if x is None else x for x in (a, b, initial, states)]
    a, b, initial, states = (x.view(mx.float32) if is_complex else x for x in operands)
    outer, length, inner = b.shape
    width, across, run = _layout(target, outer, length, inner, parts=2 if is_complex else 1)
    blocks = ceil_div(outer * ceil_div(inner, width), across)
    span = length if target == "cpu" else _span(length, _THREADS // across * run, blocks)
    spans = ceil_div(length, span)

    def launch(ends: mx.array, outputs: Sequence[Output], summary: bool) -> Arrays:
        found = _KERNEL(
            target,
            [a, b, initial, ends, states, span],
            outputs,
            groups=(blocks, spans, 1),
            threads=_THREADS,
            template={"WIDTH": width, "ACROSS": across, "RUN": run, "SUMMARY": summary, **flags},
        )
        return tuple(x.view(mx.complex64) if is_complex else x for x in found)

    ends = b
    if spans > 1:
        added, kept = launch(b, [((outer, spans, inner), mx.float32)] * 2, summary=True)
        ends = run_kernel(target, kept, added, reverse=False)[0].view(mx.float32)
    extra = (b.shape, a.dtype) if adjoint else ((2,), mx.float32)
    return launch(ends, [(b.shape, b.dtype), extra], summary=False)[: 1 + adjoint]


def _layout(target: Target, outer: int, length: int, inner: int, parts: int) -> tuple[int, int, int]:
    """Floats per thread, threads across the columns, and steps per thread."""
    if target == "cpu":
        return (parts if inner == parts else 8 if inner < 32 else 32), 1, 1
    columns = outer * inner // parts
    # Where memory runs along time, long runs would scatter the writes of neighbouring threads.
    if inner < 8 or columns < 8:
        return parts, 1 if length > 256 or columns < 8 else 8 if length > 16 else 32, 2
    return parts, 32 if length <= 128 or columns >= 32 * ENOUGH_GROUPS else 8, 8


def _span(length: int, tile: int, blocks: int) -> int:
    """Steps per group. Cutting time up costs a second pass, so it is kept for long walks by few groups."""
    if length <= _LONG_WALK * tile or 2 * blocks > ENOUGH_GROUPS:
        return length
    return tile * ceil_div(length, tile * (4 * ENOUGH_GROUPS // blocks))


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, reverse: bool
) -> Arrays:
    a, _, initial = operands
    db, da = run_kernel(target, a, cotangents[0], initial, reverse=not reverse, states=outputs[0])
    shared = [axis for axis in (0, 1) if a.shape[axis] < da.shape[axis]]
    for axis in shared:
        da = mx.expand_dims(long_sum(da.astype(_state_dtype(db)), axis), axis)
    first = -1 if reverse else 0
    return da, db, mx.conj(a[:, first].astype(_state_dtype(db))) * db[:, first]


LINEAR_SCAN = Op("linear_scan", _portable, run_kernel, _backward, float32=True, replay=True)
