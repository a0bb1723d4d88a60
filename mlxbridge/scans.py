"""An inclusive scan in logarithmic depth, of MLX arrays or of anything else that can be cut and joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import mlx.core as mx

T = TypeVar("T")


class Layout(Protocol):
    """How a sequence is cut and joined."""

    def length(self, items: Any) -> int: ...

    def take(self, items: Any, places: range) -> Any:
        """The items at ascending places. Only a scan in pairs takes a step other than one."""

    def join(self, parts: Sequence[Any]) -> Any: ...

    def interleave(self, even: Any, odd: Any) -> Any:
        """Items from each in turn; `even` may have one more. Only a scan in pairs calls this."""
        raise NotImplementedError


def scan(
    combine: Callable[[T, T, int], T],
    items: T,
    layout: Layout,
    *,
    reverse: bool = False,
    in_pairs_above: int | None = None,
) -> T:
    """Each item combined with all those before it.

    Args:
        combine: `combine(earlier, later, level)` is associative, and works on whole sequences item by item.
            Each of the later items stands for 2**level of the original ones.
        reverse: Run from the last item to the first, so that "earlier" ones lie further on.
        in_pairs_above: A sequence longer than this is halved by combining neighbours, which takes twice the
            steps but keeps the work linear. By default none is.

    >>> scan(lambda earlier, later, level: earlier + later, mx.arange(5), Along(0)).tolist()
    [0, 1, 3, 6, 10]
    """
    order = _Mirrored(layout) if reverse else layout

    def by_doubling(items: T, level: int) -> T:
        count = order.length(items)
        for extra in range(max(count - 1, 0).bit_length()):
            reach = 1 << extra
            earlier = order.take(items, range(count - reach))
            later = order.take(items, range(reach, count))
            items = order.join([order.take(items, range(reach)), combine(earlier, later, level + extra)])
        return items

    def in_pairs(items: T, level: int) -> T:
        count = order.length(items)
        if in_pairs_above is None or count <= max(in_pairs_above, 2):
            return by_doubling(items, level)
        firsts = order.take(items, range(0, count - 1, 2))
        seconds = order.take(items, range(1, count, 2))
        odd = in_pairs(combine(firsts, seconds, level), level + 1)
        before_even = order.take(odd, range((count - 1) // 2))
        even = combine(before_even, order.take(items, range(2, count, 2)), level)
        return order.interleave(order.join([order.take(items, range(1)), even]), odd)

    return in_pairs(items, 0)


@dataclass(frozen=True)
class Along(Layout):
    """An axis, counted from the front, of an MLX array or of each in a tuple."""

    axis: int

    def length(self, items: Any) -> int:
        return (items[0] if isinstance(items, tuple) else items).shape[self.axis]

    def take(self, items: Any, places: range) -> Any:
        index = (*[slice(None)] * self.axis, slice(places.start, places.stop, places.step))
        return _each(lambda x: x[index], items)

    def join(self, parts: Sequence[Any]) -> Any:
        return _each(lambda *arrays: mx.concatenate(list(arrays), axis=self.axis), *parts)

    def interleave(self, even: Any, odd: Any) -> Any:
        def zipped(first: mx.array, second: mx.array) -> mx.array:
            return mx.stack([first, second], axis=self.axis + 1).flatten(self.axis, self.axis + 1)

        pairs = self.length(odd)
        items = _each(zipped, self.take(even, range(pairs)), odd)
        if self.length(even) == pairs:
            return items
        return self.join([items, self.take(even, range(pairs, pairs + 1))])


def _each(function: Callable[..., mx.array], *items: Any) -> Any:
    return tuple(map(function, *items)) if isinstance(items[0], tuple) else function(*items)


@dataclass(frozen=True)
class _Mirrored(Layout):
    """Another layout's sequences, counted from their ends."""

    layout: Layout

    def length(self, items: Any) -> int:
        return self.layout.length(items)

    def take(self, items: Any, places: range) -> Any:
        last = self.length(items) - 1
        return self.layout.take(items, range(last - places[-1], last - places[0] + 1, places.step))

    def join(self, parts: Sequence[Any]) -> Any:
        return self.layout.join(parts[::-1])

    def interleave(self, even: Any, odd: Any) -> Any:
        if self.length(even) == self.length(odd):
            return self.layout.interleave(odd, even)
        return self.layout.interleave(even, odd)
