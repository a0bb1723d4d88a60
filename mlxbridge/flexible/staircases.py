"""Sizes that rise in steps as an input grows, as strides and padding to a multiple make them."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mlxbridge.lowering.expr import INT32

# A resampler's ratio is looked for among fractions with denominators up to these.
_DENOMINATORS = (4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class Staircase:
    """(times * n + offset) // period, of the size n along one extent. It is certain if no other one fits."""

    extent: int
    times: int
    offset: int
    period: int
    is_certain: bool

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        return (self.times * sizes + self.offset) // self.period

    def edges(self, least: int, most: int) -> list[int]:
        """The sizes on both sides of its first and its last step, which show whether it is the right one."""
        inverse = pow(self.times, -1, self.period)
        sides = [(rest - self.offset) * inverse for rest in (0, -1)]
        found = [least + (n - least) % self.period for n in sides] + [
            most - (most - n) % self.period for n in sides
        ]
        return [n for n in found if least <= n <= most]


def staircase(extent: int, sizes: np.ndarray, values: np.ndarray, is_late: bool = False) -> Staircase | None:
    """One that `values` are a linear function of. Of those that fit, it is in the middle.

    Where two are, it takes its steps at the smaller sizes unless it `is_late`.
    """
    order = np.argsort(sizes)
    sizes, rises = sizes[order], values[order] - values[order[0]]
    if not rises[-1] or sizes[0] == sizes[-1]:
        return None
    steps = rises // (np.gcd.reduce(rises) * np.sign(rises[-1]))
    if (np.diff(steps) < 0).any():
        return None
    span, count = int(sizes[-1] - sizes[0]), int(steps[-1])
    periods = np.arange(max(2, span // (count + 1)), span // max(count - 1, 1) + 2)
    ratios = dict.fromkeys(Fraction(count, span).limit_denominator(most) for most in _DENOMINATORS)
    others = [
        (ratio.numerator, np.array([ratio.denominator]))
        for ratio in ratios
        if ratio.numerator > 1 < ratio.denominator and ratio.numerator * int(sizes[-1]) < INT32[1] // 2
    ]
    # Only the first and the last size of each step say anything.
    firsts, lasts = (np.diff(steps, prepend=-1) > 0), (np.diff(steps, append=count + 1) > 0)
    for times, candidates in [(1, periods), *others]:
        lows = (candidates[:, None] * steps[firsts] - times * sizes[firsts]).max(1)
        highs = (candidates[:, None] * (steps[lasts] + 1) - 1 - times * sizes[lasts]).min(1)
        room = np.maximum(highs - lows + 1, 0)
        if room.any():
            best = room.argmax()
            period, offset = int(candidates[best]), int(lows[best] + highs[best] + (not is_late)) // 2
            return Staircase(extent, times, offset % period, period, room.sum() == 1)
    return None
