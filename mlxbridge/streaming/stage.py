"""The stage that users call, and the joining of several into one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from math import lcm, prod
from operator import index

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import in_float32
from mlxbridge.common.limits import MAX_POINTS, at_most, check_values
from mlxbridge.op import Arrays
from mlxbridge.signal.rows import widened
from mlxbridge.streaming.step import Layout, Silence, Step, silence_like

State = tuple[mx.array, ...]

_SHAPES = {"samples": "[..., samples]", "spectra": "[..., bins, frames]", "frames": "[..., frames, bins]"}


class Stage:
    """A pure function `y, state = stage(chunk, state)`. The functions of `mlxbridge.streaming` make them.

    Joined along `time_axis`, the outputs for each chunk and then that of `flush` are `delay` values to drop,
    followed by what one call on the whole signal gives.

    Attributes:
        block: A chunk's length must be a multiple of this.
        ratio: The output's length over the chunk's.
        delay: How many outputs come before the signal's first.
        time_axis: That of the output: −2 for spectrograms, and otherwise −1.

    >>> stage = streaming.lfilter([1], [1, -0.5])
    >>> y, state = stage([8, 0], stage.init())
    >>> y.tolist(), stage([0, 0], state)[0].tolist()
    ([8.0, 4.0], [2.0, 1.0])
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._given = tuple(steps)
        self._steps = tuple(_aligned(steps))
        self._sizes = [size for step in self._steps for size in step.sizes]
        self._takes, self._gives = self._steps[0].takes, self._steps[-1].gives
        self.ratio = Fraction(1)
        self.block = 1
        for step in self._steps:
            self.ratio *= step.ratio
            self.block = lcm(self.block, self.ratio.denominator)
        self.delay = self._steps[-1].delay
        self.time_axis = -2 if self._gives == "frames" else -1

    def __repr__(self) -> str:
        shapes = f"{_SHAPES[self._takes]} to {_SHAPES[self._gives]}"
        return f"<Stage {shapes}, block {self.block}, ratio {self.ratio}, delay {self.delay}>"

    def init(self, batch_shape: int | Sequence[int] = ()) -> State:
        """The state before the first chunk.

        Args:
            batch_shape: The chunks' axes before those of time and frequency.

        Returns:
            Float32 arrays of shape `[*batch_shape, size]`. Each stream's state is its own row of them.
        """
        batch = tuple(map(index, batch_shape if isinstance(batch_shape, Sequence) else [batch_shape]))
        if min(batch, default=0) < 0:
            raise ValueError(f"batch_shape must not be negative, got {batch}")
        check_values("batch_shape", prod(batch) * sum(self._sizes))
        starts = [part for step in self._steps for part in step.start()]
        try:
            return tuple(mx.contiguous(mx.broadcast_to(part, (*batch, part.shape[-1]))) for part in starts)
        except ValueError:
            raise ValueError(f"the batch axes of zi do not broadcast to batch_shape {batch}") from None

    def __call__(self, chunk: ArrayLike, state: Sequence[ArrayLike]) -> tuple[mx.array, State]:
        """Process the next chunk.

        Args:
            chunk: Time is its last axis, whose length is a multiple of `block`.
            state: What `init` or the call before returned.

        Returns:
            The float32 or complex64 output, and the next state.
        """
        batch, states = self._checked_state(state)
        x = self._checked_chunk(chunk, "chunk", batch)
        length = x.shape[1]
        if length % self.block:
            raise ValueError(
                f"a chunk's length must be a multiple of {self.block}, got {length}: keep the rest for the "
                "next chunk, or give it to flush"
            )
        x = x if length else silence_like(x, self.block)
        updated: list[mx.array] = []
        for step, own in zip(self._steps, states, strict=True):
            x, *new = _run(step, batch, x, own, last=False)
            updated += new if length else own
        y = _for_user(x if length else x[:, :0], self._gives, batch)
        return y, tuple(part.reshape(*batch, part.shape[1]) for part in updated)

    def flush(self, state: Sequence[ArrayLike], rest: ArrayLike | None = None) -> mx.array:
        """End the signal.

        Args:
            state: What the last call returned.
            rest: The signal's last samples, of any length, if some were left over.

        Returns:
            The output that was still to come, which may be empty.
        """
        batch, states = self._checked_state(state)
        if rest is None:
            bins = next(step.bins for step in self._steps if step.sizes)
            rest = mx.zeros((*batch, 0) if bins is None else (*batch, bins, 0))
        x = self._checked_chunk(rest, "rest", batch)
        for step, own in zip(self._steps, states, strict=True):
            (x,) = _run(step, batch, x, own, last=True)
        return _for_user(x, self._gives, batch)

    def _checked_state(self, state: Sequence[ArrayLike]) -> tuple[tuple[int, ...], list[Arrays]]:
        """The batch shape, and each step's arrays as rows."""
        if not isinstance(state, tuple | list):
            raise TypeError(
                f"state must be the tuple that init or a call returned, not {type(state).__name__}"
            )
        arrays = [as_float(part, "state") for part in state]
        batch = arrays[0].shape[:-1] if arrays else ()
        shapes, expected = [part.shape for part in arrays], [(*batch, size) for size in self._sizes]
        if shapes != expected:
            raise ValueError(f"the state is not this stage's: its shapes are {shapes}, and not {expected}")
        if any(part.dtype != mx.float32 for part in arrays):
            raise TypeError("the state must stay float32")
        rows = (part.reshape(prod(batch), part.shape[-1]) for part in arrays)
        return batch, [tuple(islice(rows, len(step.sizes))) for step in self._steps]

    def _checked_chunk(self, chunk: ArrayLike, name: str, batch: tuple[int, ...]) -> mx.array:
        x = widened(as_float(chunk, name, allow_complex=self._takes == "spectra"))
        rank = len(batch) + (1 if self._takes == "samples" else 2)
        if x.ndim != rank or x.shape[: len(batch)] != batch:
            raise ValueError(
                f"{name} has shape {x.shape}, but must be {_SHAPES[self._takes]} with the state's batch "
                f"shape, {batch}: give that to init"
            )
        return _as_rows(x, self._takes, batch)


def chain(*stages: Stage | Callable[[mx.array], mx.array]) -> Stage:
    """Join stages, so that each takes the output of the one before.

    Each sees the signal begin where it does, whatever the delays before it. So the chain equals the
    functions for whole signals, called one after another.

    Args:
        *stages: Stages, or functions that treat each sample or frame alone, such as a mask between `stft`
            and `istft`. Those have no state, and must keep the batch axes and the axis of time.

    Returns:
        One stage, whose `block` suits them all.

    >>> sos = scipy.signal.butter(4, [0.5, 40], "band", fs=360, output="sos")
    >>> streaming.chain(streaming.sosfilt(sos), streaming.resample_poly(25, 36))
    <Stage [..., samples] to [..., samples], block 36, ratio 25/36, delay 11>
    """
    layout = next((stage._takes for stage in stages if isinstance(stage, Stage)), None)
    if layout is None:
        raise ValueError("a chain needs at least one stage")
    steps: list[Step] = []
    for place, stage in enumerate(stages):
        if isinstance(stage, Stage):
            if stage._takes != layout:
                raise ValueError(
                    f"stage {place} takes {_SHAPES[stage._takes]}, but is given {_SHAPES[layout]}"
                )
            steps += stage._given
            layout = stage._gives
        elif callable(stage):
            steps.append(_Pointwise(function=stage, takes=layout, gives=layout))
        else:
            raise TypeError(f"stage {place} must be a stage or a function, not {type(stage).__name__}")
    return Stage(steps)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Pointwise(Step):
    function: Callable[[mx.array], mx.array]
    batch: tuple[int, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return ()

    def advance(self, x: mx.array, state: Arrays) -> Arrays:
        given = _for_user(x, self.takes, self.batch)
        y = widened(
            as_float(self.function(given), "a function's result", allow_complex=self.gives != "samples")
        )
        axis = -2 if self.gives == "frames" else -1
        if y.ndim != given.ndim or (*y.shape[: len(self.batch)], y.shape[axis]) != (*self.batch, x.shape[1]):
            raise ValueError(
                f"a function in a chain must keep the batch and time, but made {y.shape} of {given.shape}"
            )
        return (_as_rows(y, self.gives, self.batch),)


def _aligned(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step told how late its input is. One with a memory gets zeros until then."""
    lead, silent = 0, True
    for step in steps:
        if lead and step.sizes and not silent:
            yield Silence(lead=lead, takes=step.takes, gives=step.takes)
        late = replace(step, lead=lead)
        yield late
        lead = at_most(late.delay, "the delay", MAX_POINTS)
        silent = late.keeps_silence


def _run(step: Step, batch: tuple[int, ...], x: mx.array, state: Arrays, last: bool) -> Arrays:
    """The step's output and, unless the signal ends here, its next state."""
    own = replace(step, batch=batch) if isinstance(step, _Pointwise) else step

    def compute() -> Arrays:
        return (own.finish(x, state),) if last else own.advance(x, state)

    # A user's function may hold a model's layers, which float16 suits.
    return compute() if own is not step else in_float32("streaming", compute, x, *state)


def _as_rows(x: mx.array, layout: Layout, batch: tuple[int, ...]) -> mx.array:
    rows = x.reshape(prod(batch), *x.shape[len(batch) :])
    return rows.swapaxes(1, 2) if layout == "spectra" else rows


def _for_user(rows: mx.array, layout: Layout, batch: tuple[int, ...]) -> mx.array:
    x = rows.reshape(*batch, *rows.shape[1:])
    return x.swapaxes(-1, -2) if layout == "spectra" else x
