"""Checks a filter's coefficients, and decides how a transfer function b/a is run."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.tables import cached
from mlxbridge.signal.coefficients import Frozen, Values, known, library, padded, unrounded, vector
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.fir.convolution import oaconvolve
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.iir.recursion import recur
from mlxbridge.signal.rows import without_faults

# Past this order a polynomial is not factored: a cascade that long magnifies its rounding in any order.
_MAX_FACTORED = 64


def biquads(sos: ArrayLike) -> Values:
    """Second-order sections as `[count, 2, 3]`. In an MLX array they need not be monic."""
    rows = unrounded(sos, "sos")
    if rows.ndim > 2:
        raise ValueError("sos array must be 2D")
    if rows.shape[-1:] != (6,) or rows.size == 0:
        raise ValueError("sos array must be shape (n_sections, 6)")
    if isinstance(rows, np.ndarray) and (rows[..., 3] != 1).any():
        raise ValueError("sos[:, 3] should be all ones")
    if (values := known(rows)) is not None and not values[..., 3].all():
        raise ValueError("sos[:, 3] must not be zero")
    return rows.reshape(-1, 2, 3)


class Transfer:
    """A numerator and a denominator, each a NumPy or an MLX array."""

    def __init__(self, b: ArrayLike, a: ArrayLike) -> None:
        self.b, self.a = vector(b, "b"), vector(a, "a")
        if (values := known(self.a)) is not None and values[0] == 0:
            raise ValueError("the first coefficient of a must not be zero")
        self.order = max(self.b.size, self.a.size) - 1
        self.is_fir = self.a.size == 1

    @property
    def factors(self) -> Values | None:
        """What `recur` takes, unless the filter must run in two steps."""
        # Next to an MLX numerator a NumPy denominator would be rounded, which moves the poles.
        if self.is_fir or self.order > _MAX_FACTORED or library(self.b, self.a) is not library(self.a):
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
        y = self._feed_back(driven[:, :length])
        zf = driven[:, length:]
        if self.is_fir:
            return y, zf
        recent = excerpt(y, length - self.order, length)
        return y, zf - polyphase(recent, _over(self.a, self.a[:1]), Rate(1, 1, self.order, self.order))

    def _feed_back(self, x: mx.array) -> mx.array:
        """Filter by a[0]/a."""
        if self.is_fir or x.size == 0:
            return x
        if self.a.size - 1 <= _MAX_FACTORED:
            return recur(_stacked(self.a[:1], self.a), x)
        if isinstance(self.a, mx.array):
            raise ValueError(f"as an MLX array, a has a limit of order {_MAX_FACTORED}: pass it as NumPy")
        length = x.shape[1]
        response = _impulse_response(Frozen.of(self.a), 1 << (length - 1).bit_length())[:length]
        finite, spoiled = without_faults(x)
        return oaconvolve(finite, response[None], axes=1)[:, :length] + spoiled


@cached
def _impulse_response(a: Frozen, length: int) -> np.ndarray:
    """That of a[0]/a, up to where the rest adds up to too little for float32."""
    from scipy.signal import lfilter

    response = lfilter(a.thaw()[:1], a.thaw(), np.eye(1, length)[0])
    return response[: np.count_nonzero(~(np.cumsum(np.abs(response[::-1])) < 1e-8))].copy()


def alike(*arrays: Values) -> list[Values]:
    """The arrays in one library: MLX, if any of them is there."""
    if library(*arrays) is np:
        return list(arrays)
    return [x if isinstance(x, mx.array) else as_float(x, "coefficients", allow_complex=True) for x in arrays]


def _over(above: Values, below: Values) -> Values:
    above, below = alike(above, below)
    return above / below


def _stacked(b: Values, a: Values) -> Values:
    size = max(b.size, a.size, 3)
    return library(b, a).stack([padded(x, 0, size - x.size) for x in alike(b, a)])[None]
