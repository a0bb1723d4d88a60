"""A function's graphs at many sizes, and the one lowering that stands for them all."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.errors import ConversionError
from mlxbridge.flexible import Inexpressible, Staircase, form_of, share_constants, unified, variables
from mlxbridge.graph import Graph, Value
from mlxbridge.lowering import Lowered, expr, integers
from mlxbridge.precision import Precisions
from mlxbridge.runtime import trees
from mlxbridge.runtime.draft import Draft, LoweredPiece
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.signature import Call, Signature
from mlxbridge.runtime.sizes.span import Point, Span
from mlxbridge.weights.packing import Packing

# Every size is traced if that makes no more nodes than this. A trace costs as much as some nodes by itself.
_NODE_BUDGET, _TRACE_COST = 20_000, 60
# A range with fewer sizes borrows some from past its end, to see how things change.
_FEWEST = 6
# A graph that is this many times the example's has a loop over the size in it.
_GROWTH = 3
# Of the greatest size.
_TINY = 1 / 16
_MOST_ROUNDS, _MOST_FORMS = 64, 4


class SizeDependent(ConversionError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"One package cannot serve this range of sizes: {reason}. Convert fixed sizes instead, with "
            "convert_functions or several --inputs, or narrow the range."
        )


class Survey:
    """Attributes:

    drafts: At every size that was traced.
    notable: The sizes that were picked for a reason.
    members: The sizes at which the graph has the form that the package takes.
    base: The member at which precisions are chosen: the example's size, if that is one.
    """

    def __init__(self, call: Call, make_draft: Callable[[Call], Draft]) -> None:
        self.span = span = Span(call)
        self._make_draft = make_draft
        self.drafts: dict[Point, Draft] = {}
        self._forms: dict[Point, Hashable] = {}
        self._firsts: dict[Hashable, Any] = {}
        self._exact: dict[Point, Lowered | None] = {}
        self.members: list[Point] = []
        self.base = span.usual
        self._add(span.usual)
        if self._exact[span.usual] is None:
            why = "; ".join(why for piece in self.draft.pieces for why in piece.why)
            raise SizeDependent(f"part of the function stays in MLX ({why})")
        call.signature = self.draft.call.signature
        if any(len(x.shape) + (x.dtype == mx.complex64) > expr.MAX_RANK for x in self._ends(self.draft)):
            raise SizeDependent(f"an input or a result has more than {expr.MAX_RANK} axes")
        span.narrow()
        self.notable = span.notable()
        self._add_all(self.notable)
        self.notable += span.turning(self.notable)
        is_small = span.count * (len(self.draft.graph.nodes) + _TRACE_COST) <= _NODE_BUDGET
        self._add_all([*self.notable, *(span.everything() if is_small else ())])
        for i, extent in enumerate(span.extents):
            for k in range(1, _FEWEST - len(extent.sizes) + 1):
                self._add(span.along(i, extent.most + k * extent.step))

    @property
    def draft(self) -> Draft:
        return self.drafts[self.base]

    @property
    def others(self) -> list[Point]:
        """The sizes at which the graph has another form, so that only a run can check the package."""
        return sorted((p for p in self.drafts.keys() - set(self.members) if p in self.span), key=_size)

    @staticmethod
    def _ends(draft: Draft) -> list[Value]:
        return [*draft.graph.inputs, *draft.graph.outputs]

    def at(self, point: Point) -> Draft:
        self._add(point)
        return self.drafts[point]

    def _add_all(self, points: Iterable[Point]) -> None:
        """The smallest first, so that a graph that grows is refused early."""
        for point in sorted(points, key=_size):
            self._add(point)

    def _add(self, point: Point) -> None:
        span = self.span
        if point in self.drafts:
            return
        try:
            draft = self._make_draft(span.call_at(point))
        except Exception as error:
            if point not in span:
                return
            if point == span.usual:
                raise
            raise span.error(point, str(error) or type(error).__name__) from error
        self.drafts[point] = draft
        usual = self.drafts[span.usual]
        if len(draft.graph.nodes) > _GROWTH * (len(usual.graph.nodes) + _TRACE_COST):
            counts = Counter(map(str, draft.graph.nodes)) - Counter(map(str, usual.graph.nodes))
            raise SizeDependent(
                f"its graph grows with the size, as a Python loop makes it: at {span.name(point)} it has "
                f"{counts.most_common(1)[0][1]} more of {counts.most_common(1)[0][0]}"
            )
        if _skeleton(draft.call.signature) != _skeleton(usual.call.signature):
            raise SizeDependent(f"at {span.name(point)} the function returns other Python values")
        form = _form(draft.graph)
        share_constants(_values(draft.graph), _values(self._firsts.setdefault(form, draft.graph)))
        lowered = self._exact[point] = _whole(draft, Precisions(), Packing())
        self._forms[point] = lowered and (form, _form(draft.flow.graph), form_of(lowered))
        if lowered:
            first = self._firsts.setdefault(self._forms[point], lowered)
            share_constants(variables(lowered), variables(first))

    def forms(self) -> list[Hashable]:
        """Those that a package might take: the commonest ones, and the one that the largest sizes have."""
        groups: dict[Hashable, list[Point]] = {}
        for point, form in self._forms.items():
            groups.setdefault(form, []).append(point)
        varying = [form for form, points in groups.items() if form and np.ptp(points, axis=0).all()]
        if not varying:
            other = next(point for point, form in self._forms.items() if form != self._forms[self.base])
            raise SizeDependent(self.difference(other))
        commonest = sorted(varying, key=lambda form: -len(groups[form]))[:_MOST_FORMS]
        largest = max(varying, key=lambda form: max(map(_size, groups[form])))
        return list(dict.fromkeys([commonest[0], largest, *commonest]))

    def choose(self, form: Hashable) -> None:
        """Take this form, and trace more sizes until its strides are known exactly."""
        usual = np.prod(self.span.usual)
        for _ in range(_MOST_ROUNDS):
            self.members = [point for point, found in self._forms.items() if found == form]
            self.base = min(
                self.members,
                key=lambda p: (
                    p not in self.span,
                    p != self.span.usual,
                    np.prod(p) < usual,
                    abs(np.prod(p) - usual),
                ),
            )
            doubtful = [steps for steps in self._unified(self._exact)[1] if not steps.is_certain]
            # Strides nest, so the longest one settles the others.
            doubtful.sort(key=lambda steps: (-steps.period, steps.extent, steps.offset))
            fresh = next(filter(None, map(self._untried_edges, doubtful)), [])
            if not fresh:
                break
            self.notable += fresh
            self._add_all(fresh)
        for x, *rest in zip(*(self.drafts[p].graph.inputs for p in (self.base, *self.members)), strict=True):
            for point, other in zip(self.members, rest, strict=True):
                if x in self.draft.bounds:
                    self.draft.bounds[x] = integers.overlap(
                        self.draft.bounds[x], self.drafts[point].bounds[other]
                    )

    def start_above(self, point: Point) -> bool:
        """Leave out a size at which the package cannot run, and those below it, if it is a tiny one."""
        span = self.span
        given = [span.point_of(inputs) for inputs in span.call.examples.values()]
        i = int(np.argmin([n / extent.most for n, extent in zip(point, span.extents, strict=True)]))
        if point[i] > _TINY * span.extents[i].most or any(p[i] <= point[i] for p in (*given, self.base)):
            return False
        least = min(p[i] for p in self.drafts if p[i] > point[i])
        span.start_at(i, least, "below that the function has another graph, which no package could share")
        return True

    def _untried_edges(self, steps: Staircase) -> list[Point]:
        extent, i = self.span.extents[steps.extent], steps.extent
        edges = (
            n // extent.step * extent.step for n in steps.edges(min(p[i] for p in self.members), extent.most)
        )
        points = ((*self.base[:i], n, *self.base[i + 1 :]) for n in edges)
        return [point for point in dict.fromkeys(points) if point in self.span and point not in self.drafts]

    def lowered(self, precisions: Precisions, packing: Packing) -> list[LoweredPiece]:
        """As that of a draft, for the base's precisions."""
        (piece,) = self.draft.lowered(precisions, packing)
        assert piece.lowered
        samples: dict[Point, Lowered | None] = {self.base: piece.lowered}
        form, largest = form_of(piece.lowered), self.span.corners[-1]
        is_exact = not precisions.float16 and packing == Packing()
        for point in {*self.members, largest} - {self.base}:
            sample = self._exact[point]
            if not is_exact and (pairs := counterparts(self.draft, self.drafts[point])):
                sample = _whole(self.drafts[point], carried(precisions, pairs), packing)
            if sample and form_of(sample) == form:
                share_constants(variables(sample), variables(piece.lowered))
            elif point != largest:
                sample = None
            samples[point] = sample
        lowered = self._unified(samples)[0]
        extents = {
            extent.name: (extent.least, n, extent.most)
            for extent, n in zip(self.span.extents, self.span.usual, strict=True)
        }
        ranges = {}
        for x, spec in zip(lowered.inputs, self.span.call.specs, strict=True):
            axes = {axis + (x in lowered.images): extents[extent.name] for axis, extent in spec.extents}
            ranges[x] = tuple(axes.get(axis, (n, n, n)) for axis, n in enumerate(x.shape)) if axes else ()
        return [replace(piece, lowered=replace(lowered, ranges=ranges))]

    def _unified(self, lowerings: Mapping[Point, Lowered | None]) -> tuple[Lowered, set[Staircase]]:
        found = {point: lowered for point in (self.base, *self.members) if (lowered := lowerings[point])}
        form = form_of(found[self.base])
        samples = {p: y for p, y in found.items() if lowerings is self._exact or form_of(y) == form}
        try:
            return unified(list(samples.values()), np.array(list(samples)), lowerings[self.span.corners[-1]])
        except Inexpressible as error:
            place = "its result" if error.node is None else self.draft.graph.nodes[error.node]
            raise SizeDependent(
                f"{error} at {place} changes with the size in a way that cannot be expressed"
            ) from None

    def loosen(self, function: Function, piece: LoweredPiece) -> None:
        """Put None for the sizes that vary in a function that was made from `lowered`."""
        assert piece.lowered
        outputs = iter(piece.lowered.outputs)

        def loosened(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, trees.Spec) or leaf.is_empty:
                return leaf
            return replace(leaf, shape=next(outputs).shape[: len(leaf.shape or ())])

        result = trees.map_leaves(loosened, function.signature.result)
        function.signature = replace(self.span.signature, result=result)
        (segment,) = function.package_segments
        for specs, loose in ((segment.inputs, function.inputs), (segment.outputs, function.outputs)):
            specs[:] = (replace(spec, shape=other.shape) for spec, other in zip(specs, loose, strict=True))

    def difference(self, point: Point) -> str:
        """Where the graph at a size parts from that of the base."""
        here, there = (self.drafts[p].graph.nodes for p in (point, self.base))
        at, base = self.span.name(point), self.span.name(self.base)
        for a, b in zip_longest(here, there):
            if not (a and b and a.label == b.label):
                return f"at {at} its graph has {a or 'ended'} where at {base} it has {b or 'ended'}"
        changed = (a for a, b in zip(here, there, strict=True) if a.attrs != b.attrs and a.op not in _SLICES)
        return f"at {at} {next(changed, 'its graph')} is not as it is at {base}"


_SLICES = ("Slice", "SliceUpdate", "Split", "AsStrided", "Pad")


def _size(point: Point) -> tuple[int, Point]:
    return math.prod(point), point


def counterparts(draft: Draft, other: Draft) -> dict[Value, Value]:
    """For each value of one draft, the other's. Empty unless their graphs have one form."""
    graphs = [(draft.graph, other.graph), (draft.flow.graph, other.flow.graph)]
    if any(_form(a) != _form(b) for a, b in graphs):
        return {}
    return {x: y for a, b in graphs for x, y in zip(_values(a), _values(b), strict=True)}


def carried(precisions: Precisions, pairs: Mapping[Value, Value]) -> Precisions:
    ranges = {pairs[x]: found for x, found in precisions.ranges.items() if x in pairs}
    return Precisions(frozenset(pairs[x] for x in precisions.float16), ranges)


def _whole(draft: Draft, precisions: Precisions, packing: Packing) -> Lowered | None:
    """None if part of it stays in MLX."""
    first, *rest = draft.lowered(precisions, packing)
    return None if rest or first.piece.graph is not draft.graph else first.lowered


def _values(graph: Graph) -> Sequence[Value]:
    """One for each use, since equal constants are one value at some sizes and two at others."""
    return [
        *graph.inputs,
        *(x for node in graph.nodes for x in (*node.inputs, *node.outputs)),
        *graph.outputs,
    ]


def _form(graph: Graph) -> Hashable:
    numbers: dict[Value, int] = {}
    wiring = (x.is_constant or numbers.setdefault(x, len(numbers) + 2) for x in _values(graph))
    return *(node.label for node in graph.nodes), *wiring


def _skeleton(signature: Signature) -> Iterable[Any]:
    """The result, with each array reduced to its dtype and its rank."""
    return trees.to_json(
        trees.map_leaves(
            lambda _, x: (
                f"{x.dtype} {len(x.shape)} {x.is_empty}"
                if isinstance(x, trees.Spec) and x.shape is not None
                else x
            ),
            signature.result,
        )
    )
