"""What stages are made of. A step takes [rows, time] or [rows, time, bins], and states [rows, size]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import mlx.core as mx

from mlxbridge.op import Arrays

# As users see them: [..., samples], SciPy's [..., bins, frames], and a model's [..., frames, bins].
Layout = Literal["samples", "spectra", "frames"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(ABC):
    """By default, one that gives a sample for each that it takes, and waits for none.

    Attributes:
        lead: How many zeros come before the signal, because the steps before this one are late.
    """

    lead: int = 0
    takes: Layout = "samples"
    gives: Layout = "samples"

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """Of the state's arrays."""

    @property
    def ratio(self) -> Fraction:
        """Outputs for each input. A chunk must give a whole number of them."""
        return Fraction(1)

    @property
    def delay(self) -> int:
        """How many outputs come before the signal's first."""
        return self.lead

    @property
    def bins(self) -> int | None:
        """Of the input, if it has any."""
        return None

    @property
    def keeps_silence(self) -> bool:
        """Whether the outputs before the signal's are zeros."""
        return False

    def start(self) -> Arrays:
        """The first state, to be broadcast over the batch."""
        return tuple(mx.zeros(size) for size in self.sizes)

    @abstractmethod
    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        """The output for a chunk that is not empty, and then the new state's arrays."""

    def finish(self, x: mx.array, state: Arrays) -> mx.array:
        """All the output that remains, given the end of the signal, of any length."""
        return self.advance(x if x.shape[1] else silence_like(x, 1), state)[0][:, : x.shape[1]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Silence(Step):
    """Makes zeros of what comes before the signal, such as a filter's ringing ahead of it."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return (1,)

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        begun, seen = has_begun(state[0], x.shape[1], self.lead)
        return mx.where(begun if x.ndim == 2 else begun[..., None], x, 0), seen


def has_begun(seen: mx.array, count: int, lead: int) -> tuple[mx.array, mx.array]:
    """Which of the next `count` inputs are past the lead, and the new count of those seen.

    The count stops at the lead, so float32 holds it exactly however long the stream runs.
    """
    return seen + mx.arange(count, dtype=mx.float32) >= lead, mx.minimum(seen + count, lead)


def silence_like(x: mx.array, length: int) -> mx.array:
    return mx.zeros((len(x), length, *x.shape[2:]), x.dtype)
