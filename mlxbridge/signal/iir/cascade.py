"""Runs a fixed recursive filter over rows, in parallel over time as well."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.msl import CORES, Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.iir.blocked import Blocks, blocks_of, run_blocks
from mlxbridge.signal.iir.statespace import LARGEST, Powers, System, in_series

_FILTER = Kernel(
    "signal/iir/iir_cascade",
    inputs=("x", "state", "levels", "sections", "summaries", "leaps"),
    outputs=("y", "state_out"),
)
_SUMMARISE = Kernel(
    "signal/iir/iir_summary", inputs=("x", "levels", "weights", "across"), outputs=("summaries",)
)

MAX_SECTIONS = 8  # in one launch
_SIDE = 32  # the kernel's samples in a chunk, and chunks in a tile
_TILE = _SIDE * _SIDE
_GPU_GROUPS = 4096  # enough to fill a large GPU
_MAX_SPANS = 1024  # every span reads the summaries of all before it
_MIN_SPLIT_TILES = 16  # a shorter row is done before a second launch would start


@dataclass(frozen=True, eq=False)
class Cascade:
    """A float64 system. With its `coupled_sections`, at most MAX_SECTIONS of them, the kernel runs it."""

    system: System
    sections: np.ndarray | None = None

    @staticmethod
    def of(sections: np.ndarray) -> "Cascade":
        return Cascade(in_series(sections), sections)

    def __call__(self, x: mx.array, state: mx.array | None, levels: mx.array | None, reverse: bool) -> Arrays:
        """As `run_blocks`."""
        return (_DENSE if self.sections is None else _CASCADE)(
            x, state, levels, cascade=self, reverse=reverse
        )

    @cached_property
    def adjoint(self) -> "Cascade":
        """The transposed system, with its states in reverse order."""
        assert self.sections is not None
        return Cascade.of(self.sections[::-1, [1, 0, 2, 6, 5, 4, 3, 7]])

    @cached_property
    def table(self) -> mx.array:
        """For each section: its coefficients, a chunk's response to each state, and powers of its matrix."""
        assert self.sections is not None
        rows = []
        for section in self.sections:
            a, _, c, _ = in_series(section[None])
            powers = Powers(a)
            across = [Powers(powers[_SIDE]).orbit(unit, _SIDE + 1).T.ravel() for unit in np.eye(2)]
            rows.append(np.concatenate([section, powers.orbit(c, _SIDE).ravel(), *across]))
        return mx.array(np.clip(rows, -LARGEST, LARGEST))

    @cached_property
    def summary_tables(self) -> Arrays:
        """The `weights` and `across` that the summary kernel describes."""
        powers = Powers(self.system.a)
        b = self.system.b
        weights = Powers(powers[_SIDE].T).orbit(b, _SIDE)[::-1].reshape(_SIDE, -1, 2).swapaxes(0, 1)
        across = [*(powers[k] for k in range(_SIDE - 1, 0, -1)), np.eye(len(b)), powers[_TILE]]
        return mx.array(np.ascontiguousarray(weights)), mx.array(np.array(across))


@cached
def _blocks(cascade: Cascade, length: int) -> Blocks:
    return blocks_of(cascade.system, length)


@cached
def _leaps(cascade: Cascade, tiles: int) -> mx.array:
    """The state matrix across 1, 2, 4, ... 32 spans of this many tiles."""
    spans = Powers(Powers(cascade.system.a)[tiles * _TILE])
    return mx.array(np.array([spans.square(k) for k in range(6)]))


@cached
def zero_states(rows: int, columns: int) -> mx.array:
    """Filling an array would take a launch, as the whole filter does."""
    return mx.array(np.zeros((rows, columns), np.float32))


def _spans(target: Target, rows: int, tiles: int) -> int:
    """Into how many parts to cut each row. Cutting at all reads the rows twice."""
    spans = min((CORES if target == "cpu" else _GPU_GROUPS) // rows, _MAX_SPANS)
    if spans < 2 or tiles < _MIN_SPLIT_TILES:
        return 1
    return ceil_div(tiles, ceil_div(tiles, spans))


def _portable(
    x: mx.array, state: mx.array | None, levels: mx.array | None, *, cascade: Cascade, reverse: bool
) -> Arrays:
    return run_blocks(_blocks(cascade, x.shape[1]), x, state, levels, reverse)


def _launch(
    target: Target,
    x: mx.array,
    state: mx.array | None,
    levels: mx.array | None,
    *,
    cascade: Cascade,
    reverse: bool,
) -> Arrays:
    rows, order = len(x), len(cascade.system.b)
    tiles = ceil_div(x.shape[1], _TILE)
    state = zero_states(rows, order) if state is None else state
    levels = zero_states(rows, 2) if levels is None else levels
    spans = _spans(target, rows, tiles)
    leaps = _leaps(cascade, ceil_div(tiles, spans) if spans > 1 else 1)
    template = {"SECTIONS": order // 2, "REVERSE": reverse}
    summaries = state
    if spans > 1:
        (summaries,) = _SUMMARISE(
            target,
            [x, levels, *cascade.summary_tables],
            [((rows, spans - 1, order), mx.float32)],
            groups=(spans - 1, rows, 1),
            threads=32,
            template=template,
        )
    outputs = _FILTER(
        target,
        [x, state, levels, cascade.table, summaries, leaps],
        [(x.shape, mx.float32), (state.shape, mx.float32)],
        groups=(rows * spans, 1, 1),
        threads=32,
        # An Apple core has too little threadgroup memory for each of its groups to hold the tables.
        template={**template, "STAGED": target == "cuda"},
    )
    return tuple(outputs)


def _backward(
    target: Target,
    operands: Operands,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    cascade: Cascade,
    reverse: bool,
) -> Operands:
    dy, dlast = cotangents
    dx, dstate = _launch(target, dy, dlast[:, ::-1], None, cascade=cascade.adjoint, reverse=not reverse)
    return dx, dstate[:, ::-1], None if operands[2] is None else level_gradients(dx, dy)


def level_gradients(dx: mx.array, dy: mx.array) -> mx.array:
    return mx.stack([-long_sum(dx), long_sum(dy)], axis=1)


_CASCADE = Op("iir", _portable, _launch, _backward, batched=(0, 1, 2), float32=True, replay=True)
_DENSE = Op("iir_dense", _portable, float32=True)
