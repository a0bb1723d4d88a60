"""One second-order section whose coefficients are arrays: they may be traced, and differ by row and frame."""

from functools import reduce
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
    outputs=("y", "last", "extra"),
)

_TABLE_COLUMNS = 20
_SEGMENT = 128  # the most samples that a thread runs through, in which the rounding of a pole builds up
_COLUMNS, _GRADIENT_COLUMNS = 32, 16  # samples staged at once; a gradient stages three arrays
_RUN = 32  # maps that a GPU's thread takes in turn
_TILE = 64
_FEW_SEGMENTS = 4
_UNUSED = ((4,), mx.float32)

_Maps = tuple[mx.array, mx.array]


def run_section(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, reverse: bool = False
) -> Arrays:
    """Filter real rows, and give SciPy's final state [rows, 2] too.

    Args:
        sos: [rows, frames, 6], where the frames divide the samples.
        residue: What rounding the coefficients to float32 took from them.
    """
    return _OP(sos, residue, x, zi, reverse=reverse)


def _portable(
    sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, *, reverse: bool
) -> Arrays:
    """A scan of the maps that the samples apply to the state.

    A map is a sign, and [deviation | added]: its matrix is the sign times the identity, plus the deviation.
    That keeps the digits of a pole near ±1 through any number of products.
    """
    if reverse:
        flipped = None if residue is None else residue[:, ::-1]
        y, zf = _portable(sos[:, ::-1], flipped, x[:, ::-1], zi, reverse=False)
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
        self, sos: mx.array, residue: mx.array | None, x: mx.array, zi: mx.array | None, *forward: mx.array
    ) -> Arrays:
        """The output and the final state. Given the `forward` input and output, each segment's gradients."""
        rows, frames, _ = sos.shape
        hold = x.shape[1] // frames
        length = min(hold, _SEGMENT)
        per_frame = ceil_div(hold, length)
        table = self._table(sos, residue, integers(length, hold - (per_frame - 1) * length))
        plan = integers(hold, length, per_frame, frames * per_frame)
        per_segment = (rows, frames * per_frame, 6), mx.float32
        held, lanes = (16, 1) if self.target == "cpu" else (1, 32)
        columns = min(_GRADIENT_COLUMNS if forward else _COLUMNS, 1 << (length - 1).bit_length())

        def launch(states: mx.array | None) -> list[mx.array]:
            summary = states is None
            gradient = bool(forward) and not summary
            results = [_UNUSED, _UNUSED] if summary else [(x.shape, mx.float32), ((rows, 2), mx.float32)]
            # x stands in for what the kernel will not read.
            return _SECTION(
                self.target,
                [x, table, plan, x if states is None else states, *(forward if gradient else (x, x))],
                [*results, per_segment if summary or gradient else _UNUSED],
                groups=(ceil_div(rows * frames * per_frame, held * lanes), 1, 1),
                threads=32,
                template={
                    "SUMMARY": summary,
                    "GRADIENT": gradient,
                    "BACKWARDS": self.backwards,
                    "COLUMNS": columns,
                    "HELD": held,
                },
            )

        start = zero_states(rows, 2) if zi is None else self._in_kernel_order(zi)
        y, last, gradients = launch(self._carried(launch(None)[2], start[:, None]))
        return y, self._in_kernel_order(last), gradients

    def _in_kernel_order(self, state: mx.array) -> mx.array:
        """The adjoint has its two states swapped. Doing this twice undoes it."""
        return state[:: -1 if self.backwards else 1, :: -1 if self.adjoint else 1]

    def _table(self, sos: mx.array, residue: mx.array | None, lengths: mx.array) -> mx.array:
        return _TABLE(
            self.target,
            [sos, sos if residue is None else residue, lengths],
            [((*sos.shape[:2], _TABLE_COLUMNS), mx.float32)],
            groups=(ceil_div(sos.size // 6, _TILE), 1, 1),
            threads=_TILE,
            template={
                "TILE": _TILE,
                "PRECISE": residue is not None,
                "BACKWARDS": self.backwards,
                "ADJOINT": self.adjoint,
            },
        )[0]

    def _carried(self, maps: mx.array, start: mx.array) -> mx.array:
        """The state before each of the maps [rows, count, 6], and after the last."""
        rows, count, _ = maps.shape
        span, tile = (count, 1) if self.target == "cpu" else (_RUN, _TILE)
        runs = ceil_div(count, span)

        def launch(starts: mx.array, summary: bool) -> mx.array:
            return _CARRY(
                self.target,
                [maps, starts, integers(span)],
                [((rows, runs, 6) if summary else (rows, count + 1, 2), mx.float32)],
                groups=(ceil_div(rows * runs, tile), 1, 1),
                threads=_TILE,
                template={"TILE": tile, "SUMMARY": summary},
            )[0]

        return launch(self._carried(launch(start, summary=True), start) if runs > 1 else start, summary=False)


def _launch(
    target: Target,
    sos: mx.array,
    residue: mx.array | None,
    x: mx.array,
    zi: mx.array | None,
    *,
    reverse: bool,
) -> Arrays:
    return _Pass(target, reverse)(sos, residue, x, zi)[:2]


def _backward(
    target: Target, operands: Operands, cotangents: Arrays, outputs: Arrays, *, reverse: bool
) -> Operands:
    sos, residue, x, _ = operands
    assert sos is not None and x is not None
    dy, dlast = cotangents
    dx, dzi, shares = _Pass(target, not reverse, adjoint=True)(sos, residue, dy, dlast, x, outputs[0])
    return _by_frame(shares.reshape(*sos.shape[:2], -1, 6)), None, dx, dzi


def _by_frame(shares: mx.array) -> mx.array:
    """The sum over each frame's segments. A GPU's reductions are made for long axes, so a few are added."""
    if shares.shape[2] > _FEW_SEGMENTS:
        return long_sum(shares, axis=2)
    return reduce(mx.add, mx.split(shares, shares.shape[2], axis=2)).squeeze(2)


_OP = Op("iir_section", _portable, _launch, _backward, batched=(0, 1, 2, 3), float32=True, replay=True)
