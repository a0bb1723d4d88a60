"""Works out what each input of a function is for, so that probes can vary it as real calls would."""

import math
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import COMPARISONS, MOVEMENT
from mlxbridge.precision.flow import Flow
from mlxbridge.precision.masks import looks_like_mask, scores
from mlxbridge.runtime.draft import Draft

Kind = Literal["signal", "image", "cache", "mask", "additive mask", "ids", "position", "fixed"]

# Where the graph does not show how far a position goes.
_LATE = 4095
_NOISE_NAME = re.compile(r"noise_(normal|uniform)_\d+")
_STATE_NAME = re.compile(r"state|cache|carry|hidden|memory|^(h|c|z|zi)\d*$")


@dataclass(frozen=True)
class Role:
    """`last` is the greatest of the ids, or the last position."""

    kind: Kind
    last: int = 0


def roles(draft: Draft) -> list[Role]:
    flow = draft.flow
    additive = scores(flow.graph)
    found = []
    for value, x, spec in zip(flow.graph.inputs, draft.call.inputs, draft.call.specs, strict=True):
        if value not in flow.consumers or _NOISE_NAME.fullmatch(spec.name):
            found.append(Role("fixed"))
        elif spec.is_image:
            found.append(Role("image"))
        elif value.dtype == mx.bool_:
            found.append(Role("mask"))
        elif not value.is_inexact:
            found.append(_of_integers(flow, value, x))
        elif value.is_float and (value in additive or looks_like_mask(x)):
            found.append(Role("additive mask"))
        elif value.is_float and _is_binary(x) and ("mask" in spec.name.lower() or x.min() < x.max()):
            found.append(Role("mask"))
        elif _is_cache(flow, value):
            found.append(Role("cache"))
        else:
            found.append(Role("signal"))
    return found


def state_pairs(draft: Draft) -> dict[int, int]:
    """For each output that is the next value of an input, that input. Both go by their numbers.

    They have one shape, and the input is either named as a state or follows another, as in
    `y, state = step(x, state)`.
    """
    inputs, outputs = draft.graph.inputs, draft.graph.outputs
    names = [spec.name for spec in draft.call.specs]
    free = [
        i
        for i, x in enumerate(inputs)
        if x.is_inexact
        and not _NOISE_NAME.fullmatch(names[i])
        and (_STATE_NAME.search(names[i]) or (i > 0 and len(outputs) > 1))
    ]
    pairs = {}
    for o, y in reversed(list(enumerate(outputs))):
        fitting = [i for i in free if (inputs[i].shape, inputs[i].dtype) == (y.shape, y.dtype)]
        if fitting and (o > 0 or len(outputs) == 1 or len(outputs) <= len(inputs) - 1):
            pairs[o] = fitting[-1]
            free.remove(fitting[-1])
    return pairs if any(outputs[o] in draft.flow.after([inputs[i]]) for o, i in pairs.items()) else {}


def _is_binary(x: mx.array) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _is_cache(flow: Flow, value: Value) -> bool:
    """It is only ever joined with new entries that the function also returns."""
    outputs = set(flow.graph.outputs)
    readers = [node for node, _ in _uses(flow, value)]
    return bool(readers) and all(
        node.op in ("Concatenate", "DynamicSliceUpdate", "SliceUpdate")
        and any(_is_returned(flow, x, outputs) for x in (node.output, *node.inputs) if x is not value)
        for node in readers
    )


def _is_returned(flow: Flow, value: Value, outputs: Set[Value]) -> bool:
    casts = (node.output for node in flow.consumers.get(value, ()) if node.op == "AsType")
    return value in outputs or not outputs.isdisjoint(casts)


def _uses(flow: Flow, value: Value, offset: int = 0) -> Iterator[tuple[Node, int]]:
    """The nodes that read `value`, or a view or cast of it. An integer may have had `offset` added."""
    for node in flow.consumers.get(value, ()):
        is_view = node.op in ("Broadcast", "Reshape", "Slice", "Split", "Transpose")
        is_view |= node.op == "AsType" and node.output.is_inexact == value.is_inexact
        is_view |= node.op == "Gather" and flow.statics.issuperset(node.inputs[1:])
        constant = next((x.data for x in node.inputs if x.data is not None), None)
        if is_view and node.output.dtype != mx.bool_:
            yield from (use for y in node.outputs for use in _uses(flow, y, offset))
        elif node.op == "Add" and constant is not None and not value.is_inexact:
            yield from _uses(flow, node.output, offset + int(on_host(constant).max()))
        else:
            yield node, offset


def _of_integers(flow: Flow, value: Value, example: mx.array) -> Role:
    uses = list(_uses(flow, value))
    tables = [(_rows(node), offset) for node, offset in uses if flow.is_embedding(node)]
    largest = int(np.iinfo(np.asarray(example).dtype).max)
    if tables and not any(offset for _, offset in tables) and min(rows for rows, _ in tables) > 2:
        return Role("ids", min(largest, *(rows - 1 for rows, _ in tables)))
    if value.size > 1 and _is_binary(example):
        return Role("mask")
    ends = [rows - 1 - offset for rows, offset in tables]
    for node, offset in uses:
        constant = next((x.data for x in node.inputs if x.data is not None and x.size > 1), None)
        if node.op in COMPARISONS and constant is not None:
            ends.append(int(on_host(constant).max()) - offset)
    if value.size > 1 and value.dtype.size == 1:
        return Role("ids", largest)  # such as pixels
    is_read_as_number = any(node.op not in MOVEMENT for node, _ in uses)
    last = min(ends, default=_LATE if is_read_as_number else math.inf)
    return Role("position", int(min(last, largest))) if 0 < last < math.inf else Role("fixed")


def _rows(lookup: Node) -> int:
    return lookup.inputs[0].shape[lookup.attrs["axes"][0]]
