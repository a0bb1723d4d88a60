"""Indexing at constant positions as slices, which unlike gathers and scatters run on the Neural Engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mlxbridge.graph.ir import Node, Shape, Value

# Adds a node, given its op, operands, shape and attributes, and returns its result.
Emit = Callable[..., Value]

# Where each primitive has its indices among its operands.
INDEX_OPERANDS = {
    "DynamicSlice": slice(1, 2),
    "DynamicSliceUpdate": slice(2, 3),
    "Gather": slice(1, None),
    "GatherAxis": slice(1, 2),
    "Scatter": slice(1, -1),
    "ScatterAxis": slice(1, 2),
}
# Enough for reflected padding, or for any order of a few channels.
_MOST_RANGES = 4


@dataclass(frozen=True)
class _Selection:
    """The positions taken along one axis, and the axes of the result that they fill, in C order."""

    ranges: list[range]
    result_axes: list[int]


def as_slices(node: Node, indices: Sequence[np.ndarray], emit: Emit) -> Value | None:
    """The result of an indexing node with constant `indices`, if slices can give it."""
    x = node.inputs[0]
    reads = node.op.startswith("Gather") or node.op == "DynamicSlice"
    part = node.output if reads else node.inputs[1 if node.op == "DynamicSliceUpdate" else -1]
    selections = _selections(x.shape, part.shape, *_starts_and_window(node, indices, part.shape))
    if selections is None:
        return None
    if reads:
        return _read(x, selections, part.shape, emit)
    return _write(x, selections, part, node.attrs.get("kind", "set"), emit)


def _starts_and_window(
    node: Node, indices: Sequence[np.ndarray], part: Shape
) -> tuple[dict[int, np.ndarray], Shape]:
    """The first positions along each indexed axis, with the rank of `part`; and how much each axis gives."""
    rank = node.inputs[0].ndim
    if node.op.endswith("Axis"):
        axis = node.attrs["axis"] % rank
        return {axis: indices[0]}, (*part[:axis], 1, *part[axis + 1 :])
    arrays = indices[0].reshape(-1) if node.op.startswith("Dynamic") else indices
    pairs = zip(node.attrs["axes"], arrays, strict=True)
    return {axis % rank: x.reshape(x.shape + (1,) * rank) for axis, x in pairs}, part[len(part) - rank :]


def _selections(
    whole: Shape, part: Shape, starts: dict[int, np.ndarray], window: Shape
) -> list[_Selection] | None:
    found = []
    for axis, (size, width) in enumerate(zip(whole, window, strict=True)):
        index = starts[axis].astype(np.int64) if axis in starts else np.zeros((1,) * len(part), np.int64)
        index = np.where(index < 0, index + size, index)
        varying = [i for i in range(index.ndim) if np.diff(index, axis=i).any()]
        if index.min() < 0 or index.max() + width > size or (varying and width > 1):
            return None
        positions = index[tuple(slice(None) if i in varying else 0 for i in range(index.ndim))].reshape(-1)
        if width > 1:
            found.append(
                _Selection([range(positions[0], positions[0] + width)], [len(part) - len(whole) + axis])
            )
        else:
            found.append(_Selection(_ranges(positions), varying))
    filled = _filled_axes(found)
    is_diagonal = len(set(filled)) < len(filled)
    return None if is_diagonal or any(len(s.ranges) > _MOST_RANGES for s in found) else found


def _ranges(positions: np.ndarray) -> list[range]:
    """Ranges that together are `positions`. It stops once there are too many."""
    found: list[range] = []
    while len(positions) and len(found) <= _MOST_RANGES:
        steps = np.diff(positions)
        step = int(steps[0]) if len(steps) and steps[0] else 1
        count = 1 + int(np.argmax(np.append(steps != step, True)))
        found.append(range(positions[0], positions[0] + count * step, step))
        positions = positions[count:]
    return found


def _filled_axes(selections: Sequence[_Selection]) -> list[int]:
    return list(chain.from_iterable(selection.result_axes for selection in selections))


def _region(ranges: Sequence[range]) -> dict[str, Shape]:
    start, stop, strides = zip(*((r.start, r.stop, r.step) for r in ranges), strict=True)
    return {"start": start, "stop": stop, "strides": strides}


def _read(x: Value, selections: Sequence[_Selection], shape: Shape, emit: Emit) -> Value:
    for axis, selection in enumerate(selections):
        if selection.ranges == [range(x.shape[axis])]:
            continue
        regions = [[r if i == axis else range(n) for i, n in enumerate(x.shape)] for r in selection.ranges]
        pieces = [emit("Slice", [x], tuple(map(len, region)), **_region(region)) for region in regions]
        joined = (*x.shape[:axis], sum(map(len, selection.ranges)), *x.shape[axis + 1 :])
        x = emit("Concatenate", pieces, joined, axis=axis)
    filled = _filled_axes(selections)
    x = emit("Reshape", [x], tuple(shape[axis] for axis in filled))
    x = _transposed(x, [filled.index(axis) for axis in sorted(filled)], emit)
    x = emit("Reshape", [x], tuple(size if axis in filled else 1 for axis, size in enumerate(shape)))
    return emit("Broadcast", [x], shape)


def _write(x: Value, selections: Sequence[_Selection], update: Value, kind: str, emit: Emit) -> Value | None:
    """Only one region, with each place written once, is a slice."""
    region = [selection.ranges[0] for selection in selections]
    shape = tuple(map(len, region))
    if not x.ndim or np.prod(shape) != update.size:
        return None
    filled = _filled_axes(selections)
    update = emit("Reshape", [update], tuple(update.shape[axis] for axis in sorted(filled)))
    update = _transposed(update, [sorted(filled).index(axis) for axis in filled], emit)
    return emit("SliceUpdate", [x, emit("Reshape", [update], shape)], x.shape, kind=kind, **_region(region))


def _transposed(x: Value, axes: Sequence[int], emit: Emit) -> Value:
    return emit("Transpose", [x], tuple(x.shape[axis] for axis in axes), axes=tuple(axes))
