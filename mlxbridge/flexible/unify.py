"""Walks the lowerings side by side, and makes one op of each row."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlxbridge.flexible import ops
from mlxbridge.flexible.constants import joined
from mlxbridge.flexible.laws import Inexpressible, Laws
from mlxbridge.flexible.staircases import Staircase
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var

# The settings that may be tensors.
_SIZES = {
    "pad": ("pad",),
    "reshape": ("shape",),
    "slice_by_index": ("begin", "end"),
    "slice_update": ("begin", "end"),
    "tile": ("reps",),
}
_WEIGHTS = ("weight", "bias", "gamma", "beta", "peephole")


class Unified(NamedTuple):
    """`staircases` are those that its sizes follow, or are computed by."""

    lowered: Lowered
    staircases: set[Staircase]


def variables(lowered: Lowered) -> list[Var]:
    """The inputs, and then the rest in an order that sizes do not change."""
    found = dict.fromkeys(lowered.inputs)
    for x in expr.reached(lowered.outputs):
        if not x.is_constant:
            found.update(dict.fromkeys([*x.operands(), x]))
    return list(found | dict.fromkeys(lowered.outputs))


def form_of(lowered: Lowered) -> Hashable:
    """Lowerings with the same form can be unified."""
    numbers = {x: i for i, x in enumerate(variables(lowered))}

    def described(x: Var) -> Hashable:
        params = {name: value for name, value in x.params.items() if name not in _SIZES.get(x.op, ())}
        return x.op, x.dtype, x.rank, repr(params), *x.inputs, *map(numbers.get, x.operands())

    return *map(described, numbers), *map(numbers.get, lowered.outputs)


def unified(samples: Sequence[Lowered], points: np.ndarray, largest: Lowered | None) -> Unified:
    """Raises Inexpressible.

    Args:
        samples: Of one form. The result has the origins and the images of the first.
        points: For each, its size along each extent.
        largest: The lowering at the end of the range, of any form, whose constants serve as tables.
    """
    first, laws = samples[0], Laws(points)
    tables = [x for x in variables(largest) if x.is_constant] if largest else []
    rows = list(zip(*map(variables, samples), strict=True))
    new: dict[Var, Var] = {}
    for i, row in enumerate(rows):
        try:
            new[row[0]] = joined(row, tables, laws) if row[0].is_constant else _op(row, new, laws)
        except Inexpressible as error:
            later = (first.origins[x].node for x, *_ in rows[i:] if x in first.origins)
            raise Inexpressible(str(error), next(later, None)) from None
    outputs = [new[y] for y in first.outputs]
    origins = {new[x]: origin for x, origin in first.origins.items() if x in new}
    images = frozenset(map(new.__getitem__, first.images))
    return Unified(Lowered([new[x] for x in first.inputs], outputs, origins, images), laws.staircases)


def _op(row: Sequence[Var], new: Mapping[Var, Var], laws: Laws) -> Var:
    x, shapes = row[0], np.array([y.shape for y in row], int)
    inputs: dict[str, Any] = {
        name: tuple(new[y] for y in given) if isinstance(given, tuple) else new[given]
        for name, given in x.inputs.items()
    }
    if any(name.startswith(_WEIGHTS) and not y.is_constant for name, y in inputs.items()):
        raise Inexpressible("a weight, or the length of a Fourier transform")
    sizes = {name: np.array([y.params[name] for y in row], int) for name in _SIZES.get(x.op, ())}
    if x.op == "reshape":
        tensors, params = ops.reshaping(shapes, laws)
    elif "begin" in sizes:
        tensors, params = ops.slicing(np.array([y.x.shape for y in row]), sizes["begin"], sizes["end"], laws)
    else:
        tensors, params = ops.settings(laws, **sizes)
    params |= {name: value for name, value in x.params.items() if name not in sizes}
    y = replace(x, shape=ops.shape_of(shapes), inputs=inputs | tensors, params=params)
    laws.show(y, shapes)
    return y
