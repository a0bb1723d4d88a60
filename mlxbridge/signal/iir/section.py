"""Second-order sections whose coefficients are arrays: they may be traced, and differ by row and frame."""

from functools import reduce
from itertools import zip_longest
from math import isqrt
from typing import NamedTuple

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.scans import Along, scan
from mlxbridge.signal.iir.cascade import zero_states
from mlxbridge.signal.iir.statespace import LARGEST, sheared

_TABLE = Kernel("signal/iir/varying_table", inputs=("sos", "residue", "lengths"), outputs=("table",))
_CARRY = Kernel("signal/iir/varying_carry", inputs=("maps", "starts", "span"), outputs=("out",))
_SECTION = Kernel(
    "signal/iir/varying_section",
    inputs=("x", "table", "plan", "states", "input", "output"),
    outputs=("y", "last", "maps", "shares"),
)

_TABLE_COLUMNS = 20
_SEGMENT = 128  # the most samples that a thread runs through, in which the rounding of a pole builds up
_COLUMNS, _GRADIENT_COLUMNS = 32, 16  # samples that a GPU stages at once; a gradient stages three arrays
_RUN, _CARRIERS = 32, 256  # the most maps that a GPU's thread takes in turn, and the threads in a group
_TILE = 64
_HELD = 16  # segments or entries that the CPU takes side by side
_FEW_SEGMENTS = 4
MOST_SECTIONS = 4  # in one op, which keeps each one's output for the gradient
_UNUSED = ((4,), mx.float32)

_Maps = tuple[mx.array, mx.array]


def run_cascade(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, reverse: bool = False
) -> Arrays:
    """Filter real rows, and give SciPy's final states [rows, sections, 2] too.

    Args:
        sos: [rows, frames, sections, 6], where the frames divide the samples.
        residue: What rounding the coefficients to float32 took from them.
    """
    *_, y, zf = _OP(sos, residue, x, zi, reverse=reverse)
    return y, zf


def _portable(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, *, reverse: bool
) -> Arrays:
    """Each section's output, and then the final states."""
    outputs, finals = [], []
    for i in range(sos.shape[2]):
        its_residue = None if residue is None else residue[:, :, i]
        x, final = _one_section(sos[:, :, i], its_residue, x, None if zi is None else zi[:, i], reverse)
        outputs.append(x)
        finals.append(final)
    return *outputs, mx.stack(finals, axis=1)


def _one_section(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, reverse: bool
) -> Arrays:
    """A scan of the maps that the samples apply to the state.

    A map is a sign, and [deviation | added]: its matrix is the sign times the identity, plus the deviation.
    That keeps the digits of a pole near ±1 through any number of products.
    """
    if reverse:
        flipped = None if residue is None else residue[:, ::-1]
        y, zf = _one_section(sos[:, ::-1], flipped, x[:, ::-1], zi, reverse=False)
        return y[:, ::-1], zf
    rows, frames, _ = sos.shape
    hold = x.shape[1] // frames
    form = sheared(*(part.reshape(rows, frames, 1, 2, 3) for part in (sos, residue) if part is not None))
    samples = x.reshape(rows, frames, hold)

    # Each frame's last sample also changes the state into the next frame's terms, or at the end into SciPy's.
    later_side, later_shift = (
        mx.pad(part[:, 1:], [(0, 0), (0, 1), (0, 0)]) for part in (form.side, form.shift2)
    )
    change = ((later_side - form.side) + (later_shift - form.shift2)) * (mx.arange(hold) == hold - 1)
    upper = [form.shift1, mx.ones_like(form.side), form.b1 * samples]
    lower = [
        form.d + change * (form.side + form.shift1),
        form.shift2 + change,
        (form.b2 + change * form.b1) * samples,
    ]
    maps = mx.stack(list(mx.broadcast_arrays(*upper, *lower)), axis=-1).reshape(rows, frames * hold, 2, 3)
    signs = mx.broadcast_to(form.side, samples.shape).reshape(rows, frames * hold, 1, 1)

    z1, z2 = mx.split(mx.zeros((rows, 2)) if zi is None else zi, 2, axis=1)
    state = mx.stack([z1, (form.side[:, 0] * z1 + z2) + form.shift2[:, 0] * z1], axis=-1)
    # A map that forgets everything and adds the first state.
    signs = mx.pad(signs, [(0, 0), (1, 0), (0, 0), (0, 0)])
    maps = mx.concatenate([mx.pad(state[..., None], [(0, 0), (0, 0), (0, 0), (2, 0)]), maps], axis=1)
    _, maps = scan(_compose, (signs, maps), Along(1), in_pairs_above=1)
    return maps[:, :-1, 0, 2] + (form.gain * samples).reshape(x.shape), maps[:, -1, :, 2]


def _compose(earlier: _Maps, later: _Maps, level: int) -> _Maps:
    (first_sign, first), (second_sign, second) = earlier, later
    product = second[..., :1] * first[..., :1, :] + second[..., 1:2] * first[..., 1:, :]
    is_matrix = mx.array([True, True, False])
    maps = second_sign * first + (mx.where(is_matrix, first_sign, 1) * second + product)
    return first_sign * second_sign, mx.where(is_matrix, mx.clip(maps, -LARGEST, LARGEST), maps)


class _Pass(NamedTuple):
    """One direction through the rows. Going backwards, the kernels take the rows in reverse order too."""

    target: Target
    backwards: bool
    adjoint: bool = False

    def __call__(
        self, sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, *signals: mx.array
    ) -> tuple[list[mx.array], mx.array, list[mx.array]]:
        """Each section's output, the final states, and each section's shares of its gradient.

        The adjoint takes the last section first, and needs the `signals` into and out of each.
        """
        rows, frames, count, _ = sos.shape
        hold = x.shape[1] // frames
        length = min(hold, _SEGMENT)
        per_frame = ceil_div(hold, length)
        table = self._table(sos, residue, integers(length, hold - (per_frame - 1) * length))
        per_segment = (rows, frames * per_frame, 6), mx.float32
        held, lanes = (_HELD, 1) if self.target == "cpu" else (1, 32)
        staged = _SEGMENT if self.target == "cpu" else _GRADIENT_COLUMNS if self.adjoint else _COLUMNS
        columns = min(staged, 1 << (length - 1).bit_length())

        def launch(
            x: mx.array, states: mx.array, section: int | None, following: int | None
        ) -> list[mx.array]:
            """Filter by one section, and summarise the next. `states` stands in for what is not read."""
            filters = section is not None
            gradient = filters and self.adjoint
            entries = [count - 1 - (i or 0) if self.backwards else i or 0 for i in (section, following)]
            plan = integers(hold, length, per_frame, frames * per_frame, *entries)
            return _SECTION(
                self.target,
                [x, table, plan, states, *(signals[section:][:2] if gradient else (states, states))],
                [
                    *([(x.shape, mx.float32), ((rows, 2), mx.float32)] if filters else [_UNUSED] * 2),
                    _UNUSED if following is None else per_segment,
                    per_segment if gradient else _UNUSED,
                ],
                groups=(ceil_div(rows * frames * per_frame, held * lanes), 1, 1),
                threads=32,
                template={
                    "FILTER": filters,
                    "SUMMARY": following is not None,
                    "GRADIENT": gradient,
                    "BACKWARDS": self.backwards,
                    "COLUMNS": columns,
                    "HELD": held,
                },
            )

        order = range(count)[:: -1 if self.adjoint else 1]
        maps = launch(x, table, None, order[0])[2]
        results = {}
        for section, following in zip_longest(order, order[1:]):
            start = zero_states(rows, 2) if zi is None else self._in_kernel_order(zi[:, section])
            x, last, maps, shares = launch(x, self._carried(maps, start[:, None]), section, following)
            results[section] = x, last, shares
        outputs, finals, gradients = zip(*(results[i] for i in range(count)), strict=True)
        return list(outputs), self._in_kernel_order(mx.stack(list(finals), axis=1)), list(gradients)

    def _in_kernel_order(self, state: mx.array) -> mx.array:
        """The adjoint has its two states swapped. Doing this twice undoes it."""
        return state[:: -1 if self.backwards else 1, ..., :: -1 if self.adjoint else 1]

    def _table(self, sos: mx.array, residue: mx.array | None, lengths: mx.array) -> mx.array:
        held, threads = (_HELD, 1) if self.target == "cpu" else (1, _TILE)
        return _TABLE(
            self.target,
            [sos, sos if residue is None else residue, lengths],
            [((*sos.shape[:3], _TABLE_COLUMNS), mx.float32)],
            groups=(ceil_div(sos.size // 6, held * threads), 1, 1),
            threads=_TILE,
            template={
                "HELD": held,
                "PRECISE": residue is not None,
                "BACKWARDS": self.backwards,
                "ADJOINT": self.adjoint,
            },
        )[0]

    def _carried(self, maps: mx.array, start: mx.array) -> mx.array:
        """The state before each of the maps [rows, count, 6], and after the last."""
        rows, count, _ = maps.shape
        if self.target == "cpu":
            span, groups = count, 1
        else:
            # A group's first thread goes through all the runs, so they are about as many as they are long.
            span = min(isqrt(count // 2) + 1, _RUN)
            groups = ceil_div(count, span * _CARRIERS)

        def launch(starts: mx.array, summary: bool) -> mx.array:
            return _CARRY(
                self.target,
                [maps, starts, integers(span)],
                [((rows, groups, 6) if summary else (rows, count + 1, 2), mx.float32)],
                groups=(rows * groups, 1, 1),
                threads=_CARRIERS,
                template={"SUMMARY": summary},
            )[0]

        return launch(
            self._carried(launch(start, summary=True), start) if groups > 1 else start, summary=False
        )


def _launch(
    target: Target,
    sos: mx.array,
    residue: mx.array | None,
    x: mx.array,
    zi: mx.array | None,
    *,
    reverse: bool,
) -> Arrays:
    outputs, zf, _ = _Pass(target, reverse)(sos, residue, x, zi)
    return *outputs, zf


def _backward(
    target: Target, operands: Operands, cotangents: Arrays, outputs: Arrays, *, reverse: bool
) -> Operands:
    sos, residue, x, _ = operands
    assert sos is not None and x is not None
    # `run_cascade` hands on no other outputs.
    *_, dy, dlast = cotangents
    (dx, *_), dzi, shares = _Pass(target, not reverse, adjoint=True)(
        sos, residue, dy, dlast, x, *outputs[:-1]
    )
    return _by_frame(mx.stack(shares, axis=2).reshape(*sos.shape[:2], -1, *sos.shape[2:])), None, dx, dzi


def _by_frame(shares: mx.array) -> mx.array:
    """The sum over each frame's segments. A GPU's reductions are made for long axes, so a few are added."""
    if shares.shape[2] > _FEW_SEGMENTS:
        return long_sum(shares, axis=2)
    return reduce(mx.add, mx.split(shares, shares.shape[2], axis=2)).squeeze(2)


_OP = Op("iir_section", _portable, _launch, _backward, batched=(0, 1, 2, 3), float32=True, replay=True)
