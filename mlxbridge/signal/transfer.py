"""Checks a filter's coefficients, and decides how a transfer function b/a is run."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.signal.coefficients import Values, known, library, padded, unrounded, vector
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.polyphase import Rate, polyphase
from mlxbridge.signal.recursion import recur

# Up to this order b and a are factored together. Past it the numerator runs first, as an FIR filter.
_JOINT_ORDER = 64
# Finding the roots takes cubic time.
_MAX_POLES = 1024


def biquads(sos: ArrayLike) -> Values:
    """Second-order sections as `[count, 2, 3]`."""
    rows = unrounded(sos, "sos")
    if rows.ndim > 2:
        raise ValueError("sos array must be 2D")
    if rows.shape[-1:] != (6,) or rows.size == 0:
        raise ValueError("sos array must be shape (n_sections, 6)")
    if (values := known(rows)) is not None and (values[..., 3] != 1).any():
        raise ValueError("sos[:, 3] should be all ones")
    return rows.reshape(-1, 2, 3)


class Transfer:
    """A numerator and a denominator, both NumPy or both MLX arrays."""

    def __init__(self, b: ArrayLike, a: ArrayLike) -> None:
        self.b, self.a = vector(b, "b"), vector(a, "a")
        if (values := known(self.a)) is not None and values[0] == 0:
            raise ValueError("the first coefficient of a must not be zero")
        self.order = max(self.b.size, self.a.size) - 1
        self.is_fir = self.a.size == 1

    @property
    def factors(self) -> Values | None:
        """What `recur` takes, if the filter is recursive and of a moderate order."""
        if self.is_fir or self.order > _JOINT_ORDER:
            return None
        return _stacked(self.b, self.a)

    @property
    def taps(self) -> Values:
        """The numerator, for a denominator that starts with one."""
        return _over(self.b, self.a[:1])

    def __call__(self, x: mx.array, levels: mx.array | None = None, reverse: bool = False) -> mx.array:
        """As `recur`."""
        if (factors := self.factors) is not None:
            return recur(factors, x, levels, reverse)
        if reverse:
            return self(x[:, ::-1], levels)[:, ::-1]
        if levels is not None:
            return self(x - levels[:, :1]) + levels[:, 1:]
        return self._feed_back(polyphase(x, self.taps, Rate(1, 1, 0, x.shape[1])))

    def in_two_steps(self, x: mx.array, zi: mx.array) -> tuple[mx.array, mx.array]:
        """The output and final state. As whole convolutions, a∗y + zf = b∗x + zi, with zf after x's end."""
        length = x.shape[1]
        driven = polyphase(x, self.taps, Rate(1, 1, 0, length + self.order))
        driven = mx.concatenate([driven[:, : self.order] + zi, driven[:, self.order :]], axis=1)
        y, zf = self._feed_back(driven[:, :length]), driven[:, length:]
        if self.is_fir:
            return y, zf
        recent = excerpt(y, length - self.order, length)
        return y, zf - polyphase(recent, _over(self.a, self.a[:1]), Rate(1, 1, self.order, self.order))

    def _feed_back(self, x: mx.array) -> mx.array:
        """Filter by a[0]/a."""
        lags = np.flatnonzero(self.a) if isinstance(self.a, np.ndarray) else np.arange(self.a.size)
        if lags[-1] == 0 or x.size == 0:
            return x
        # A comb filter is a short filter on each of `stride` interleaved signals.
        stride = int(np.gcd.reduce(lags))
        a = self.a[: int(lags[-1]) + 1 : stride]
        if a.size - 1 > _MAX_POLES:
            raise ValueError(f"a has order {a.size - 1}, and the limit is {_MAX_POLES}")
        (rows, length), count = x.shape, -(-x.shape[1] // stride)
        strands = excerpt(x, 0, count * stride).reshape(rows, count, stride).swapaxes(1, 2)
        y = recur(_stacked(a[:1], a), strands.flatten(0, 1))
        return y.reshape(rows, stride, count).swapaxes(1, 2).flatten(1)[:, :length]


def _alike(*arrays: Values) -> list[Values]:
    """The arrays in one library, with no rounding."""
    if library(*arrays) is np:
        return list(arrays)
    return [x if isinstance(x, mx.array) else as_float(x, "coefficients", allow_complex=True) for x in arrays]


def _over(above: Values, below: Values) -> Values:
    above, below = _alike(above, below)
    return above / below


def _stacked(b: Values, a: Values) -> Values:
    size = max(b.size, a.size, 3)
    return library(b, a).stack([padded(x, 0, size - x.size) for x in _alike(b, a)])[None]
