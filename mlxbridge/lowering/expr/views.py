"""Reshapes, transposes and broadcasts, which merge with one another and fold into constants.

A pending view has the order tile(transpose(reshape(x))), and may exceed Core ML's rank. Such a view is
only ever read through `reshape`, which is where it is broken into steps of a legal rank.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import mlx.core as mx

from mlxbridge.lowering.expr.var import MAX_RANK, Bounds, Shape, Var
from mlxbridge.lowering.packed import Packed

_VIEWS = ("reshape", "tile", "transpose")


def reshape(x: Var, shape: Sequence[int]) -> Var:
    """One size may be -1."""
    shape = tuple(x.size // -math.prod(shape) if size < 0 else size for size in shape)
    assert math.prod(shape) == x.size, (x.shape, shape)
    if x.op == "reshape" and x.shape != shape:
        x = x.x
    if x.shape == shape:
        return x
    if isinstance(x.data, mx.array) or (isinstance(x.data, Packed) and shape[-1:] == x.shape[-1:]):
        return replace(x, shape=shape, data=x.data.reshape(shape))
    if x.op == "tile":
        return (
            _reshaped_tile(x, shape)
            or _reshaped_transposed_tile(x, shape)
            or _plain_reshape(_legal_tile(x), shape)
        )
    if x.op == "transpose":
        return _reshaped_transpose(x, shape) or _plain_reshape(_legal_transpose(x), shape)
    return _plain_reshape(x, shape)


def transpose(x: Var, perm: Sequence[int]) -> Var:
    shape = tuple(x.shape[axis] for axis in perm)
    if x.op == "tile":
        return broadcast(transpose(x.x, perm), shape)
    if x.op == "transpose":
        x, perm = x.x, [x.params["perm"][axis] for axis in perm]
    moved = [axis for axis in perm if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if isinstance(x.data, mx.array):
        return replace(x, shape=shape, data=x.data.transpose(*perm))
    return _plain_transpose(x, perm)


def broadcast(x: Var, shape: Sequence[int]) -> Var:
    shape = tuple(shape)
    if x.size == math.prod(shape):
        return reshape(x, shape)
    return _plain_tile(aligned(x.unrepeated, len(shape)), shape)


def aligned(x: Var, rank: int) -> Var:
    """`x` with leading axes of one element, as broadcasting to `rank` adds."""
    return x if x.rank == rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def move_axis(x: Var, source: int, target: int) -> Var:
    perm = list(range(x.rank))
    perm.insert(target % x.rank, perm.pop(source))
    return transpose(x, perm)


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis:][1:])


def around(shape: Shape, axis: int) -> Shape:
    """Three axes: all before `axis`, itself, and all after."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def bounded(x: Var, bounds: Bounds) -> Var:
    """`x` with bounds that its maker knows better than interval arithmetic does."""
    if x.bounds == bounds or x.is_constant:
        return x
    if x.op in _VIEWS:
        return replace(x, bounds=bounds, inputs={"x": bounded(x.x, bounds)})
    if x.op == "input":
        return Var("identity", x.shape, x.dtype, {"x": x}, bounds=bounds)
    return replace(x, bounds=bounds)


def untransposed(operands: Sequence[Var], lead: Var) -> list[Var] | None:
    """The operands in the layout that `lead` had before its transpose, unless that adds a transpose.

    An image is worth one: the next convolution wants its channels first again.
    """
    if lead.op != "transpose" or lead.is_settled:
        return None
    perm = lead.params["perm"]
    plain = [transpose(x, inverse(perm)) if x.rank else x for x in operands]
    is_image = lead.rank > 3 and perm == (0, *range(2, lead.rank), 1)
    if is_image and lead.size == max(x.size for x in operands):
        return [replace(x, is_settled=True) if x.op == "transpose" else x for x in plain]
    return None if any(x.op == "transpose" for x in plain) else plain


def unmerging(x: Var) -> list[list[int]] | None:
    """If a reshape of `x` joined axes that a transpose had moved, the sizes that each axis splits into.

    Split so, `x` is a transposed view again. Group norms pass through here.
    """
    # Stopping at one such reshape keeps an op from being moved back along a whole chain of them.
    if not _is_merged(x) or _is_merged(x.x.x):
        return None
    ends, before = (list(accumulate(shape, operator.mul, initial=1)) for shape in (x.shape, x.x.shape))
    steps = list(pairwise(sorted({*ends, *before})))
    if any(b % a for a, b in steps):
        return None
    return [[b // a for a, b in steps if start <= a < end] or [1] for start, end in pairwise(ends)]


def _is_merged(x: Var) -> bool:
    return x.op == "reshape" and x.x.op == "transpose"


def unmerged(x: Var, parts: list[list[int]]) -> Var:
    """`x` with its axes split into `parts`. An axis of one element becomes as many of them."""
    return reshape(x, [min(n, size) for size, part in zip(x.shape, parts, strict=True) for n in part])


def stored_axes(x: Var, axes: Sequence[int]) -> tuple[Var, list[int], Callable[[Var], Var]]:
    """`x` before any pending transpose, which of its axes make up `axes`, and the way back for a result."""
    shape, parts = x.shape, unmerging(x) or [[size] for size in x.shape]
    owners = [axis for axis, part in enumerate(parts) for _ in part]
    x = unmerged(x, parts)
    source, perm = (x.x, x.params["perm"]) if x.op == "transpose" else (x, range(x.rank))

    def restore(y: Var) -> Var:
        is_reduced = y.size < x.size
        return reshape(
            transpose(y, perm), [1 if is_reduced and axis in axes else n for axis, n in enumerate(shape)]
        )

    return source, sorted(perm[i] for i, owner in enumerate(owners) if owner in axes), restore


def _plain_reshape(x: Var, shape: Shape) -> Var:
    x = x.x if x.op == "reshape" else x
    return x if x.shape == shape else Var("reshape", shape, x.dtype, {"x": x}, {"shape": shape}, x.bounds)


def _plain_transpose(x: Var, perm: Sequence[int]) -> Var:
    shape = tuple(x.shape[axis] for axis in perm)
    return Var("transpose", shape, x.dtype, {"x": x}, {"perm": tuple(perm)}, x.bounds)


def _plain_tile(x: Var, shape: Shape) -> Var:
    reps = tuple(size // small for size, small in zip(shape, x.shape, strict=True))
    return Var("tile", shape, x.dtype, {"x": x}, {"reps": reps}, x.bounds)


def _regrouping(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest groups of old and new axes that a reshape turns into each other. Ones are left out."""
    olds, news = (iter([axis for axis, size in enumerate(shape) if size > 1]) for shape in (old, new))
    for first in olds:
        before, after = [first], [next(news)]
        while gap := math.prod(old[axis] for axis in before) - math.prod(new[axis] for axis in after):
            if gap < 0:
                before.append(next(olds))
            else:
                after.append(next(news))
        yield before, after


def _reshaped_tile(x: Var, shape: Shape) -> Var | None:
    """Reshape before the broadcast, unless the reshape mixes repeated axes with others."""
    small = list(shape)
    for before, after in _regrouping(x.shape, shape):
        repeated = {x.x.shape[axis] == 1 for axis in before}
        if len(repeated) > 1:
            return None
        for axis in after if True in repeated else ():
            small[axis] = 1
    return broadcast(reshape(x.x, small), shape)


def _reshaped_transposed_tile(x: Var, shape: Shape) -> Var | None:
    """Repeat in the layout before a transpose, as upsampling between convolutions should."""
    if x.x.op != "transpose":
        return None
    perm = x.x.params["perm"]
    repeated = _plain_tile(x.x.x, tuple(x.shape[axis] for axis in inverse(perm)))
    return _reshaped_transpose(_plain_transpose(repeated, perm), shape)


def _reshaped_transpose(x: Var, shape: Shape) -> Var | None:
    """Reshape before the transpose, unless the reshape joins axes that were apart then."""
    perm = x.params["perm"]
    stored = [axis for axis, size in enumerate(x.x.shape) if size > 1]
    # New axes of one element follow their left neighbours, which keeps a batch of one in front.
    places = dict.fromkeys(range(len(shape)), -1)
    for before, after in _regrouping(x.shape, shape):
        sources = [perm[axis] for axis in before]
        first = stored.index(sources[0])
        if sources != stored[first : first + len(sources)]:
            return None
        places.update(dict.fromkeys(range(after[0], len(shape)), first))
    order = sorted(places, key=places.__getitem__)
    return transpose(reshape(x.x, [shape[axis] for axis in order]), inverse(order))


def _legal_tile(x: Var) -> Var:
    """The same elements in the same order, from steps of a legal rank."""
    if x.rank <= MAX_RANK:
        return x
    y, shape = reshape(x.x, (-1,)), x.x.shape
    for axis, size in enumerate(x.shape):
        if size != shape[axis]:
            y, shape = _plain_reshape(y, around(shape, axis)), resized(shape, axis, size)
            y = _plain_tile(y, around(shape, axis))
    return y


def _legal_transpose(x: Var) -> Var:
    """The same elements in the same order, from steps of a legal rank."""
    if x.rank <= MAX_RANK:
        return x
    source = x.x
    order = [axis for axis, size in enumerate(source.shape) if size > 1]
    # Axes that stay neighbours move as one.
    runs: list[list[int]] = []
    for axis in (axis for axis in x.params["perm"] if axis in order):
        if runs and order.index(axis) == order.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    stored = sorted(runs)
    sizes = [math.prod(source.shape[axis] for axis in run) for run in stored]
    if len(runs) <= MAX_RANK:
        return _plain_transpose(reshape(source, sizes), [stored.index(run) for run in runs])
    for place, run in enumerate(runs):
        if (at := stored.index(run)) != place:
            shape = (math.prod(sizes[:place]), *around(tuple(sizes[place:]), at - place))
            source = _plain_transpose(_plain_reshape(source, shape), (0, 2, 1, 3))
            stored.insert(place, stored.pop(at))
            sizes.insert(place, sizes.pop(at))
    return source
