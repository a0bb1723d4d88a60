"""The sizes at which a call can be made, and the ones that are worth trying."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import mlx.core as mx
import numpy as np

from mlxbridge.capture.branches import Answers, answers
from mlxbridge.errors import ConversionError
from mlxbridge.runtime import trees
from mlxbridge.runtime.signature import Call, Signature
from mlxbridge.runtime.wrappers import Extent

# A size for each extent.
Point = tuple[int, ...]

_MOST_EXTENTS = 6
_DRAWS = 12
# Python code that compares sizes in more places than this is looping over them.
_MOST_SEARCHES = 24


class Span:
    """The ranges that a call asks for, less the sizes at which its function fails or gives an empty array.

    Attributes:
        usual: The example's sizes.
        notes: How the ranges were narrowed.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        found: dict[str, Extent] = {}
        for extent in (extent for spec in call.specs for _, extent in spec.extents):
            if found.setdefault(extent.name, extent) != extent:
                raise ValueError(f"{extent.name!r} has two ranges, {found[extent.name]} and {extent}")
        if len(found) > _MOST_EXTENTS:
            raise ValueError(f"at most {_MOST_EXTENTS} sizes can vary: give those that are equal one name")
        self.extents = list(found.values())
        self._axes = [{axis: list(found).index(e.name) for axis, e in spec.extents} for spec in call.specs]
        self.usual = self.point_of(call.inputs)
        self.notes: list[str] = []
        self._random = np.random.default_rng(0)

    def point_of(self, inputs: Sequence[mx.array]) -> Point:
        sizes = {
            i: x.shape[axis] for x, axes in zip(inputs, self._axes, strict=True) for axis, i in axes.items()
        }
        return tuple(sizes[i] for i in range(len(self.extents)))

    def name(self, point: Point) -> str:
        return ", ".join(f"{extent.name} = {n}" for extent, n in zip(self.extents, point, strict=True))

    def __contains__(self, point: Point) -> bool:
        return all(n in extent for extent, n in zip(self.extents, point, strict=True))

    def resized(self, point: Point) -> list[mx.array]:
        """The example, cut short or repeated. They are lazy, and most are never evaluated."""
        inputs = list(self.call.inputs)
        for place, axes in enumerate(self._axes):
            for axis, i in axes.items():
                inputs[place] = mx.take(inputs[place], mx.arange(point[i]) % self.usual[i], axis)
        return inputs

    def call_at(self, point: Point) -> Call:
        """With the examples that have these sizes, or else with the first one resized."""
        given = {name: x for name, x in self.call.examples.items() if self.point_of(x) == point}
        return self.call.on(given or {f"the example at {self.name(point)}": self.resized(point)})

    def along(self, i: int, size: int) -> Point:
        return (*self.usual[:i], size, *self.usual[i + 1 :])

    def narrow(self) -> None:
        for i, asked in enumerate(self.extents):
            step = self._step(i)
            sizes = range(-(-asked.least // step) * step, self.usual[i] + 1, step)
            self.extents[i] = replace(asked, least=sizes[0], most=asked.most // step * step, step=step)
            if step > 1:
                self.notes.append(f"{asked.name} must be a multiple of {step}, as the function needs.")
            if self._failure(self.along(i, sizes[0])):
                first = bisect_left(sizes, True, key=partial(self._works, i))
                self.start_at(i, sizes[first], "the function has no result below that")

    def start_at(self, i: int, least: int, reason: str) -> None:
        self.extents[i] = replace(self.extents[i], least=least)
        self.notes.append(f"{self.extents[i].name} starts at {least}, as {reason}.")

    @property
    def signature(self) -> Signature:
        """The call's, with the ranges as they now are."""
        narrowed = {extent.name: extent for extent in self.extents}

        def updated(_: str, leaf: object) -> object:
            if not isinstance(leaf, trees.Spec):
                return leaf
            return replace(leaf, extents=tuple((axis, narrowed[e.name]) for axis, e in leaf.extents))

        signature = self.call.signature
        return replace(signature, parameters=trees.map_leaves(updated, signature.parameters))

    def _works(self, i: int, size: int) -> bool:
        return not self._failure(self.along(i, size))

    def _step(self, i: int) -> int:
        extent, usual = self.extents[i], self.usual[i]
        factors = [n for n in range(1, math.isqrt(usual) + 1) if usual % n == 0]
        for step in sorted({*factors, *(usual // n for n in factors)}):
            near = [n for n in range(usual + step, usual + 4 * step, step) if n in extent] or [usual - step]
            if all(n in extent and self._works(i, n) for n in near):
                return step
        point = self.along(i, usual + 1 if usual < extent.most else usual - 1)
        raise self.error(point, self._failure(point) or "it fails at the sizes after that")

    def error(self, point: Point, failure: str) -> ConversionError:
        hint = ", or give sizes that must be equal one name" if len(self.extents) > 1 else ""
        return ConversionError(
            f"The function cannot be traced at {self.name(point)} ({failure}). Narrow the range{hint}."
        )

    def _failure(self, point: Point) -> str | None:
        try:
            outputs = self.call_at(point).trace().outputs
        except Exception as error:  # the user's code may raise anything at a size that it does not take
            return str(error) or type(error).__name__
        return None if len(outputs) >= len(trees.specs(self.call.signature.result)) else "a result is empty"

    @property
    def count(self) -> int:
        return math.prod(len(extent.sizes) for extent in self.extents)

    @property
    def corners(self) -> list[Point]:
        """The least first, and the greatest last."""
        return list(product(*((extent.least, extent.most) for extent in self.extents)))

    def everything(self) -> Iterator[Point]:
        return product(*(extent.sizes for extent in self.extents))

    def notable(self) -> list[Point]:
        """The ends, the sizes around powers of two, and random ones."""
        points = [self.usual, *self.corners]
        for i, extent in enumerate(self.extents):
            marks = (extent.least, extent.most, *(2**k for k in range(extent.most.bit_length())))
            near = {(mark // extent.step + k) * extent.step for mark in marks for k in (-1, 0, 1)}
            points += [self.along(i, n) for n in sorted(near) if n in extent]
        points += [self._drawn(is_small=bool(k % 2)) for k in range(_DRAWS * len(self.extents))]
        return list(dict.fromkeys(points))

    def turning(self, points: Sequence[Point]) -> list[Point]:
        """Sizes between these, at which the function's own comparisons of sizes fall otherwise."""
        lines = [sorted(set(sizes)) for sizes in zip(*points, strict=True)]
        return [self.along(i, n) for i, sizes in enumerate(lines) for n in self._turning(i, sizes)]

    def _drawn(self, is_small: bool) -> Point:
        """Uniform, or else uniform in its logarithm."""
        counts = np.array([len(extent.sizes) for extent in self.extents])
        shares = self._random.uniform(size=len(counts))
        places = (counts + 1) ** shares - 1 if is_small else counts * shares
        return tuple(extent.sizes[int(place)] for extent, place in zip(self.extents, places, strict=True))

    def _turning(self, i: int, sizes: Sequence[int]) -> Iterator[int]:
        """For each change in how a comparison of the function's falls, the sizes on both sides of one."""
        step = self.extents[i].step
        known: dict[int, Answers] = {}
        explained: set[Hashable] = set()

        def changes(low: int, high: int) -> list[tuple[Hashable, int, int]]:
            for n in {low, high} - known.keys():
                call = self.call_at(self.along(i, n))
                known[n] = answers(call.flat, call.inputs)
            pairs = ((key, sign, known[high].get(key, sign)) for key, sign in known[low].items())
            return [pair for pair in pairs if pair[1] != pair[2]]

        gaps, searches = list(pairwise(sizes)), 0
        while gaps and searches < _MOST_SEARCHES:
            start, end = low, high = gaps.pop()
            if not (fresh := [change for change in changes(low, high) if change not in explained]):
                continue
            key, sign, _ = fresh[0]
            while high - low > step:
                middle = (low + high) // 2 // step * step
                changes(low, middle)
                low, high = (middle, high) if known[middle].get(key) == sign else (low, middle)
            explained.update(changes(low, high), fresh[:1])
            gaps += [(start, low), (high, end)]
            searches += 1
            yield from (low, high)
