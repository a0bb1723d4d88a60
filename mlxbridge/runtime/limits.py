"""The range of inputs outside which float16 was found to spoil a function's results."""

import math
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.precision.ranges import peak


class Level:
    """Of an array's finite values. `offset` is the size of their mean, and `spread` their deviation.

    Every call is checked, so those two are worked out only if they are asked for.
    """

    def __init__(self, x: mx.array) -> None:
        self._x = x
        self.peak = peak(x)

    @cached_property
    def _finite(self) -> np.ndarray:
        host = on_host(self._x)
        host = host[np.isfinite(host)]
        return host.astype(np.result_type(host, np.float64)) if host.size else np.zeros(1)

    @cached_property
    def offset(self) -> float:
        return float(abs(self._finite.mean()))

    @cached_property
    def spread(self) -> float:
        return float(self._finite.std())


@dataclass(frozen=True)
class Limits:
    """For one input. None is no limit.

    Attributes:
        loudest, quietest: For its peak. Silence is always accepted.
        offset, offset_ratio: Its mean may pass `offset`, or this many times its deviation, but not both.
    """

    loudest: float | None = None
    quietest: float | None = None
    offset: float | None = None
    offset_ratio: float = 0.0

    def breach(self, level: Level) -> str | None:
        """What is wrong with an array, if anything is."""
        if level.peak > (self.loudest or math.inf) or 0 < level.peak < (self.quietest or 0):
            return f"its peak is {level.peak:.3g}"
        is_offset = self.offset is not None and level.peak > self.offset and level.offset > self.offset
        if is_offset and level.offset > self.offset_ratio * level.spread:
            return f"its mean is {level.offset:.3g} from zero"
        return None

    def __str__(self) -> str:
        sides = (("at least", self.quietest), ("at most", self.loudest))
        peaks = " and ".join(f"{side} {value:.3g}" for side, value in sides if value)
        parts = [f"a peak of {peaks}"] if peaks else []
        if self.offset is not None:
            parts.append(f"a mean within {self.offset:.3g}, or {self.offset_ratio:.3g} deviations, of zero")
        return ", and ".join(parts)
