"""The steps that cut a stream into frames, and that add frames back together."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.limits import check_length, check_values
from mlxbridge.op import Arrays
from mlxbridge.signal.extension import excerpt, extend
from mlxbridge.signal.spectral.frames import frame_count, normaliser, overlap_add
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft
from mlxbridge.signal.spectral.short_time import filling
from mlxbridge.streaming.step import Step, has_begun, silence_like


@dataclass(frozen=True, eq=False, kw_only=True)
class Framing(Step):
    """Frame f is the `length` samples from f·hop − margin on. The state is those that later frames read.

    Attributes:
        analyse: From rows to the results [rows, frames, bins] for all the frames that fit in them.
        mode: How the signal is continued by `margin` at each end, as `extend` takes it.
        padded: Zeros follow that, to complete a last frame.
    """

    analyse: Callable[[mx.array], mx.array]
    length: int
    hop: int
    margin: int
    mode: str
    padded: bool = False

    @property
    def ratio(self) -> Fraction:
        return Fraction(1, self.hop)

    @property
    def delay(self) -> int:
        # The first sample of the first frame may mirror one just past its end.
        reach = max(self.length, 2 * self.margin + 1) if self._mirrors else self.length
        return ceil_div(reach - self.margin + self.lead, self.hop) - 1

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self._history, 1) if self._mirrors else (self._history,)

    @property
    def _mirrors(self) -> bool:
        return self.margin > 0 and self.mode != "constant"

    @property
    def _behind(self) -> int:
        """How far before a chunk its first frame starts."""
        return self.delay * self.hop + self.margin - self.lead

    @property
    def _history(self) -> int:
        return max(self._behind, self.margin + 1 if self._mirrors else 1)

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        samples = mx.concatenate([state[0], x], axis=1)
        frames = self._frames(self._continued_before(samples, state), x.shape[1] // self.hop)
        counts = [mx.minimum(seen + x.shape[1], self._history + self.lead) for seen in state[1:]]
        return frames, samples[:, x.shape[1] :], *counts

    def finish(self, x: mx.array, state: Arrays) -> mx.array:
        samples = self._continued_before(mx.concatenate([state[0], x], axis=1), state)
        samples = extend(samples, 0, self.margin, self.mode)
        left = self._behind + x.shape[1] + self.margin
        fill = filling(left, self.length, self.hop) if self.padded else 0
        count = frame_count(left + fill, self.length, self.hop)
        if count < 1:
            return self.analyse(silence_like(x, self.length))[:, :0]
        return self._frames(samples, count)

    def _frames(self, samples: mx.array, count: int) -> mx.array:
        first = self._history - self._behind
        end = first + (count - 1) * self.hop + self.length
        # Fewer samples than a hop make no frame, so they need not be cut off.
        if first == 0 and 0 <= samples.shape[1] - end < self.hop:
            return self.analyse(samples)
        return self.analyse(excerpt(samples, first, end))

    def _continued_before(self, samples: mx.array, state: Arrays) -> mx.array:
        if not self._mirrors:
            return samples
        return _continued(samples, self._history + self.lead - state[1], self.mode)


def _continued(samples: mx.array, origin: mx.array, mode: str) -> mx.array:
    """The signal begins at `origin` [rows, 1]. What lies before becomes its continuation."""
    first = mx.stop_gradient(origin).astype(mx.int32)
    places = mx.arange(samples.shape[1])

    def at(index: mx.array) -> mx.array:
        return mx.take_along_axis(samples, mx.stop_gradient(mx.clip(index, 0, samples.shape[1] - 1)), axis=1)

    before = at(first if mode == "edge" else 2 * first - places - int(mode == "symmetric"))
    if mode == "antireflect":
        before = 2 * at(first) - before
    return mx.where(places < first, before, samples)


@dataclass(frozen=True, eq=False, kw_only=True)
class Synthesis(Step):
    """The inverse of framing. The state is the unfinished sums of the frames and of the windows' squares.

    Attributes:
        size: That of the transform.
        trim: How many samples are dropped at each end of the signal.
    """

    window: mx.array
    gain: mx.array
    size: int
    hop: int
    trim: int

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.hop)

    @property
    def delay(self) -> int:
        return self.lead * self.hop + self._held + self.trim

    @property
    def sizes(self) -> tuple[int, ...]:
        unfinished = max(self._unfinished, 1)
        return (unfinished, unfinished, 1) if self.lead else (unfinished, unfinished)

    @property
    def bins(self) -> int:
        return self.size // 2 + 1

    @property
    def _held(self) -> int:
        """Finished samples that are held back, since the signal may end before them."""
        return max(self.trim - (self.window.size - self.hop), 0)

    @property
    def _unfinished(self) -> int:
        return self._held + self.window.size - self.hop

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        count = x.shape[1]
        done = count * self.hop
        if x.shape[2] != self.bins:
            raise ValueError(f"the spectra have {x.shape[2]} bins, but nfft = {self.size} makes {self.bins}")
        check_length("noverlap", done, (len(x), count * self.bins))
        check_values("nfft", len(x) * count * self.size, x.size)
        windows = mx.broadcast_to(self.window, (1, count, self.window.size))
        counts = []
        if self.lead:
            begun, seen = has_begun(state[2], count, self.lead)
            windows = mx.where(begun[..., None], windows, 0)
            counts = [seen]

        def added(frames: mx.array, earlier: mx.array) -> mx.array:
            total = done + earlier.shape[1]
            new = excerpt(overlap_add(frames, self.window, self.hop), -self._held, total - self._held)
            return new + excerpt(earlier, 0, total)

        sums = added(inverse_rfft(x.astype(mx.complex64), self.size), state[0])
        energy = added(windows, state[1])
        y = sums[:, :done] * normaliser(self.gain, energy[:, :done])
        return y, sums[:, done:], energy[:, done:], *counts

    def finish(self, x: mx.array, state: Arrays) -> mx.array:
        y, sums, energy, *_ = self.advance(x, state) if x.shape[1] else (mx.zeros((len(x), 0)), *state)
        tail = (sums * normaliser(self.gain, energy))[:, : self._unfinished - self.trim]
        return mx.concatenate([y, tail], axis=1)
