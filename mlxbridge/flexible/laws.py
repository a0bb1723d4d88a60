"""Finds how a number follows the sizes of tensors, and computes it from them at run time.

A number is given as an array of its values, one for each sample. At run time it is a tensor of one element.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from mlxbridge.flexible.staircases import Staircase, staircase
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var


class Inexpressible(Exception):
    """Something changes with the size by no rule that we know. `node` is the number of its place."""

    def __init__(self, what: str, node: int | None = None) -> None:
        super().__init__(what)
        self.node = node


class _Term(NamedTuple):
    values: np.ndarray
    make: Callable[[], Var]


def varies(values: np.ndarray) -> bool:
    return bool((values != values[0]).any())


# A float is linear in a size after the first of a pair. The second undoes that: for means, for deviations,
# and for logarithms.
_CURVES: list[tuple[Callable[[np.ndarray], np.ndarray], Callable[[Var], Var]]] = [
    (lambda y: y, lambda x: x),
    (lambda y: 1 / y, lambda x: 1 / x),
    (lambda y: y * y, lambda x: expr.apply("sqrt", x)),
    (lambda y: 1 / (y * y), lambda x: expr.apply("rsqrt", x)),
]


class Laws:
    """Knows the sizes of the tensors that it has been shown. `points` has the extents' sizes, by sample."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self._sizes: dict[bytes, _Term] = {}
        self._found: dict[bytes, Var] = {}
        self.staircases: set[Staircase] = set()

    def show(self, x: Var, shapes: np.ndarray) -> None:
        for axis, sizes in enumerate(shapes.T):
            if varies(sizes) and sizes.tobytes() not in self._sizes:
                size = expr.take_range(Var("shape", (x.rank,), "int32", {"x": x}), 0, axis, 1)
                self._sizes[sizes.tobytes()] = _Term(sizes, lambda size=size: size)  # type: ignore[misc]
                # Two sizes that are taken for one may differ just at the edge of a stride.
                self.staircases.update(self._staircases(sizes))
            elif varies(sizes):  # the latest is tried first
                self._sizes[sizes.tobytes()] = self._sizes.pop(sizes.tobytes())

    def integer(self, values: np.ndarray) -> Var:
        if not varies(values):
            return expr.constant(values[:1], "int32")
        key = values.astype(np.int64).tobytes()
        if key not in self._found:
            self._found[key] = self._integer(values)
        return self._found[key]

    def integers(self, rows: np.ndarray) -> Var:
        return expr.concat([self.integer(column) for column in rows.T], 0)

    def real(self, values: np.ndarray, resolution: float) -> Var:
        """In float32. The values are known to within `resolution` of their size."""
        sign = np.sign(values[0])
        for term in (*self._sizes.values(), *self._products()):
            logged = _Term(np.log(term.values), lambda: expr.apply("log", size()))

            def size(term: _Term = term) -> Var:
                return expr.cast(term.make(), "fp32")

            for base in (_Term(term.values, size), logged):
                for curve, undo in _CURVES:
                    with np.errstate(all="ignore"):
                        line = _line(base.values, curve(values * sign), resolution)
                    if line and (curve is _CURVES[0][0] or (values * sign > 0).all()):
                        return undo(base.make() * line[0] + line[1]) * float(sign)
        raise Inexpressible("a number")

    def _integer(self, values: np.ndarray) -> Var:
        for terms in self._combinations():
            if (found := _linear(terms, values)) is not None:
                return found
        for size in self._sizes.values():
            divisor = int(np.ptp(size.values) // np.ptp(values))
            rest = size.values - divisor * values
            if not varies(rest):
                return (size.make() - int(rest[0])) // divisor
        # A trim or a pad of nothing is no op, so the size at which it would be one is not among the samples.
        # There a trim has taken its step, and a pad has not.
        for size in reversed(self._sizes.values()):
            for sign in (0, 1, -1):
                rest = values + sign * size.values
                steps = staircase(0, size.values, rest, is_late=sign > 0)
                terms = [_climbed(steps, size), *([size] if sign else [])] if steps else []
                if terms and (found := _linear(terms, values)) is not None:
                    self.staircases.update(self._staircases(rest))
                    return found
        raise Inexpressible("a size")

    def _combinations(self) -> Iterator[Sequence[_Term]]:
        """The simplest first."""
        yield from ([term] for term in (*self._sizes.values(), *self._products()))
        yield from combinations(self._sizes.values(), 2)

    def _products(self) -> Iterator[_Term]:
        for a, b in combinations_with_replacement(self._sizes.values(), 2):
            yield _Term(a.values * b.values, lambda a=a, b=b: a.make() * b.make())  # type: ignore[misc]

    def _staircases(self, values: np.ndarray) -> Iterator[Staircase]:
        return filter(None, (staircase(i, sizes, values) for i, sizes in enumerate(self._points.T)))


def _climbed(steps: Staircase, size: _Term) -> _Term:
    return _Term(steps(size.values), lambda: (size.make() * steps.times + steps.offset) // steps.period)


def _linear(terms: Sequence[_Term], values: np.ndarray) -> Var | None:
    """A sum of whole multiples of the terms, and a constant, if one is exact."""
    columns = np.stack([term.values for term in terms], 1)
    factors = np.linalg.lstsq(columns - columns[0], values - values[0])[0].round().astype(np.int64)
    rest = values - columns @ factors
    if varies(rest):
        return None
    parts = [term.make() * int(factor) for term, factor in zip(terms, factors, strict=True) if factor]
    return sum(parts[1:], parts[0]) - int(-rest[0])


def _line(xs: np.ndarray, ys: np.ndarray, resolution: float) -> tuple[float, float] | None:
    """The slope and the offset of a line that every y is on."""
    if not np.isfinite(ys).all():
        return None
    scales = np.where(ys, np.abs(ys), np.abs(ys).max())
    line = np.linalg.lstsq(np.stack([xs, np.ones(len(xs))], 1) / scales[:, None], ys / scales)[0]
    is_close = (np.abs(xs * line[0] + line[1] - ys) <= 4 * resolution * scales).all()
    return (float(line[0]), float(line[1])) if is_close else None
