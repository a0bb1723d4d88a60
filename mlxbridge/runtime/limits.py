"""The range of inputs outside which float16 was found to spoil a function's results."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host


@dataclass(frozen=True)
class Level:
    """Of an array's finite values. `offset` is the size of their mean, and `spread` their deviation."""

    peak: float
    offset: float
    spread: float

    @classmethod
    def of(cls, x: mx.array) -> "Level":
        host = on_host(x)
        host = host if np.isfinite(host).all() else host[np.isfinite(host)]
        if not host.size:
            return cls(0, 0, 0)
        wide = np.result_type(host, np.float64)
        return cls(float(np.abs(host).max()), float(abs(host.mean(dtype=wide))), float(host.std(dtype=wide)))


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
        if self.offset is not None and level.offset > max(self.offset, self.offset_ratio * level.spread):
            return f"its mean is {level.offset:.3g} from zero"
        return None

    def __str__(self) -> str:
        sides = (("at least", self.quietest), ("at most", self.loudest))
        peaks = " and ".join(f"{side} {value:.3g}" for side, value in sides if value)
        parts = [f"a peak of {peaks}"] if peaks else []
        if self.offset is not None:
            parts.append(f"a mean within {self.offset:.3g}, or {self.offset_ratio:.3g} deviations, of zero")
        return ", and ".join(parts)
