"""Stages that filter and resample."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import constant, entry_point
from mlxbridge.common.limits import check_length
from mlxbridge.common.tables import cached
from mlxbridge.op import Arrays
from mlxbridge.signal.coefficients import Frozen, Values, holds_complex, padded, unrounded
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.fir.resampling import lowest_terms, resampling_filter
from mlxbridge.signal.iir.basis import product, with_residue
from mlxbridge.signal.iir.cascade import Cascade
from mlxbridge.signal.iir.design import design
from mlxbridge.signal.iir.statespace import Powers
from mlxbridge.signal.iir.transfer import Transfer, biquads
from mlxbridge.signal.windows import WindowLike
from mlxbridge.streaming.stage import Stage
from mlxbridge.streaming.step import Step

# A filter whose slowest mode fades by less than this in a sample remembers too many roundings of its state.
_SLOW_DECAY = 0.01


@entry_point(float32=False)
def sosfilt(sos: ArrayLike, *, zi: ArrayLike | None = None) -> Stage:
    """A stage that filters by second-order sections.

    Unlike chunks through the `zi` of `signal.sosfilt`, it stays within 2e-5 of one float64 call however
    narrow the filter is and however short the chunks are.

    Args:
        sos: Real, `[sections, 6]`. It is fixed: to train a filter, use `signal.sosfilt`.
        zi: SciPy's state to start from, `[sections, ..., 2]`, broadcast over the batch. By default, rest.

    Returns:
        A stage from samples to samples, for chunks of any length and with no delay.

    >>> stage = streaming.sosfilt([[1, 0, 0, 1, -0.5, 0]])
    >>> stage([[4, 0], [8, 0]], stage.init(2))[0].tolist()
    [[4.0, 2.0], [8.0, 4.0]]
    """
    rows = _real(sos, "sos")
    if rows.shape[-1:] == (6,) and rows[..., 3].all():
        # Training moves a0.
        rows = rows / rows[..., 3:4]
    factors = biquads(rows)
    if zi is None:
        return Stage(_recursions(factors, None))
    state = _real(zi, "zi")
    if state.ndim < 2 or (len(state), state.shape[-1]) != (len(factors), 2):
        raise ValueError(f"zi must have shape [{len(factors)}, ..., 2], got {state.shape}")
    return Stage(_recursions(factors, np.concatenate(list(state), axis=-1)))


@entry_point("b", float32=False)
def lfilter(b: ArrayLike, a: ArrayLike, *, zi: ArrayLike | None = None) -> Stage:
    """A stage that filters by the transfer function b/a.

    Unlike chunks through the `zi` of `signal.lfilter`, it takes filters whose poles lie close together.

    Args:
        b, a: The real numerator and denominator. If `a` has one value, an MLX `b` gets gradients.
        zi: SciPy's state to start from, `[..., order]`, broadcast over the batch. By default, rest.

    Returns:
        A stage from samples to samples, for chunks of any length and with no delay.

    >>> stage = streaming.lfilter([1, -1], [1])
    >>> y, state = stage([1, 4], stage.init())
    >>> stage([9, 16], state)[0].tolist()
    [5.0, 7.0]
    """
    denominator = _real(a, "a")
    transfer = Transfer(_real(b if denominator.size == 1 else constant(b, "b"), "b"), denominator)
    state = None if zi is None else _real(zi, "zi")
    if state is not None and state.shape[-1:] != (transfer.order,):
        raise ValueError(f"zi must have shape [..., {transfer.order}], got {state.shape}")
    if (factors := transfer.factors) is not None:
        # A first-order filter runs as a biquad.
        return Stage(
            _recursions(factors, None if state is None else padded(state, 0, max(2 - transfer.order, 0)))
        )
    poles = Transfer(denominator.flat[0], denominator).factors
    if transfer.order and (state is not None or (poles is None and not transfer.is_fir)):
        return Stage([_DirectForm(transfer=transfer, zi=state)])
    return Stage(
        [_Polyphase(taps=_frozen(transfer.taps)), *([] if poles is None else _recursions(poles, None))]
    )


@entry_point("window", float32=False)
def resample_poly(up: int, down: int, *, window: WindowLike = ("kaiser", 5.0)) -> Stage:
    """A stage that changes the sample rate by `up / down`.

    Unlike `signal.resample_poly`, it always takes the signal to be zero past its ends.

    Args:
        up, down: In lowest terms, each is at most 2^20.
        window: The window that the filter is designed with, or the real taps. An MLX array gets gradients.

    Returns:
        A stage from samples to samples. Its `block` is `down` in lowest terms.

    >>> stage = streaming.resample_poly(16000, 48000)
    >>> y, state = stage(mx.ones(480), stage.init())
    >>> y.shape, stage.flush(state).shape
    ((160,), (11,))
    """
    up, down = lowest_terms(up, down)
    if up == down:
        return lfilter([1], [1])
    taps, offset = resampling_filter(up, down, window)
    if not isinstance(taps, Frozen):
        taps = _frozen(_real(taps, "window"))
    return Stage([_Polyphase(taps=taps, up=up, down=down, offset=offset)])


def _real(values: ArrayLike, name: str) -> Values:
    array = unrounded(values, name)
    if holds_complex(array):
        raise TypeError(f"{name} must be real, not complex")
    return array


def _frozen(taps: Values) -> Frozen | mx.array:
    return taps if isinstance(taps, mx.array) else Frozen.of(taps)


def _recursions(factors: np.ndarray, zi: np.ndarray | None) -> list[Step]:
    if not np.isfinite(factors).all():
        raise ValueError("a filter's coefficients must be finite")
    plan = design(Frozen.of(factors), zi is not None)
    if zi is None:
        return [_Recursion(cascade=cascade) for cascade in plan.cascades]
    assert plan.basis is not None
    ends = np.cumsum([len(cascade.system.b) for cascade in plan.cascades])
    firsts = np.split(zi @ plan.basis.enter, ends[:-1], axis=-1)
    return [
        _Recursion(cascade=cascade, zi=first) for cascade, first in zip(plan.cascades, firsts, strict=True)
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Causal(Step):
    """A filter that starts from `zi`, in its own terms, or from rest."""

    zi: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.zi is not None and self.lead:
            raise ValueError("a filter with zi cannot follow a stage that has a delay")

    @property
    def keeps_silence(self) -> bool:
        return True

    def start(self) -> Arrays:
        return super().start() if self.zi is None else tuple(with_residue(self.zi))[: len(self.sizes)]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Recursion(_Causal):
    """Its state is the well-conditioned one that the kernel runs in.

    A slow filter's barely moves in a short chunk, and rounding it each time would stall it or move its poles.
    So the state has a second array, which holds all that rounding has taken from the first.
    """

    cascade: Cascade

    @cached_property
    def decay(self) -> float:
        return float(1 - np.abs(np.linalg.eigvals(self.cascade.system.a)).max())

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.cascade.system.b),) * (2 if self.decay < _SLOW_DECAY else 1)

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        if len(state) == 1:
            return self.cascade(x, state[0], None, False)
        rounded, residue = state
        y, final = self.cascade(x, rounded + residue, None, False)
        if x.shape[1] * self.decay >= 1:
            return y, final, mx.zeros_like(residue)
        _, driven = self.cascade(x, None, None, False)
        moves = product(mx.concatenate([rounded, residue], axis=1), _moves(self.cascade, x.shape[1]))
        free, carried = mx.split(moves, 2, axis=1)
        change = free + driven
        moved = rounded + change
        return y, moved, carried + ((rounded - moved) + change)


@cached
def _moves(cascade: Cascade, length: int) -> mx.array:
    """From [rounded, residue] to [the change in the first, the second], over `length` samples of silence."""
    across = Powers(cascade.system.a)[length].T
    change = across - np.eye(len(across))
    rounded = change.astype(np.float32)
    return as_float(np.block([[rounded, change - rounded], [np.zeros_like(across), across]]), "filter")


@dataclass(frozen=True, eq=False, kw_only=True)
class _DirectForm(_Causal):
    """A filter too long to factor, such as a comb. Its state is SciPy's."""

    transfer: Transfer

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.transfer.order,)

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        return self.transfer.in_two_steps(x, state[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Polyphase(Step):
    """y[o] = Σ taps[o·down + offset − i·up] x[i]. Its state is the samples that later outputs still read."""

    taps: Frozen | mx.array
    up: int = 1
    down: int = 1
    offset: int = 0

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.up, self.down)

    @property
    def delay(self) -> int:
        """The fewest outputs to hold back, for none to read a sample that has not come."""
        return (self.offset + self.lead * self.up) // self.down

    @property
    def sizes(self) -> tuple[int, ...]:
        oldest = (self.taps.shape[0] - 1 + self.delay * self.down - self.offset) // self.up
        return (max(oldest - self.lead, 1),)

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        samples = mx.concatenate([state[0], x], axis=1)
        return self._outputs(samples, x.shape[1] * self.up // self.down), samples[:, x.shape[1] :]

    def finish(self, x: mx.array, state: Arrays) -> mx.array:
        count = self.delay + ceil_div((x.shape[1] - self.lead) * self.up, self.down)
        return self._outputs(mx.concatenate([state[0], x], axis=1), max(count, 0))

    def _outputs(self, samples: mx.array, count: int) -> mx.array:
        check_length("up", count, samples.shape)
        offset = self.offset - self.delay * self.down + (self.lead + self.sizes[0]) * self.up
        return polyphase(samples, self.taps, Rate(self.up, self.down, offset, count))
