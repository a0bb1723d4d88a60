"""Runs a fixed recursive filter over rows, in parallel over time as well."""

import os
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.sums import long_sum
from mlxbridge.ops.tables import cached
from mlxbridge.signal.blocked import Blocks, blocks_of, run_blocks
from mlxbridge.signal.statespace import System, bounded, in_series, orbit, power, squares

_KERNEL = Kernel(
    "iir_cascade",
    inputs=("x", "state", "levels", "sections", "summaries", "leaps"),
    outputs=("y", "state_out"),
)

MAX_SECTIONS = 8  # in one launch
_SIDE = 32  # the kernel's samples in a chunk, and chunks in a tile
_TILE = _SIDE * _SIDE
_GPU_GROUPS = 4096  # enough to fill a large GPU
_MAX_SPANS = 2048  # every span reads the summaries of all before it
_MIN_SPLIT_TILES = 16  # a shorter row is done before a second launch would start


@dataclass(frozen=True, eq=False)
class Stage:
    """A float64 system. With its `coupled_sections`, at most MAX_SECTIONS of them, the kernel runs it."""

    system: System
    sections: np.ndarray | None = None

    @staticmethod
    def of(sections: np.ndarray) -> "Stage":
        return Stage(in_series(sections), sections)

    def __call__(self, x: mx.array, state: mx.array, levels: mx.array, reverse: bool) -> Arrays:
        """As `run_blocks`."""
        return (_DENSE if self.sections is None else _CASCADE)(x, state, levels, stage=self, reverse=reverse)

    @cached_property
    def adjoint(self) -> "Stage":
        """The transposed system, with its states in reverse order."""
        assert self.sections is not None
        return Stage.of(self.sections[::-1, [0, 1, 5, 4, 3, 2, 6]])

    @cached_property
    def table(self) -> mx.array:
        """For each section: its coefficients, a chunk's response to each state, and powers of its matrix."""
        assert self.sections is not None
        rows = []
        for section in self.sections:
            a, _, c, _ = in_series(section[None])
            p, q = orbit(np.array([1.0, 0.0]), power(a, _SIDE), _SIDE + 1).T
            # The zeros keep the responses 16-byte aligned.
            rows.append(np.concatenate([section, [0], orbit(c, a, _SIDE).ravel(), p, q, a[1, 0] * q, [0]]))
        return mx.array(bounded(np.array(rows)).astype(np.float32))


@cached
def _blocks(stage: Stage, length: int) -> Blocks:
    return blocks_of(stage.system, length)


@cached
def _leaps(stage: Stage, tiles: int) -> mx.array:
    """The state matrix across 1, 2, 4, ... 32 spans of this many tiles."""
    return mx.array(np.array(squares(power(stage.system.a, tiles * _TILE), 6), np.float32))


def _spans(target: Target, rows: int, tiles: int) -> int:
    """Into how many parts to cut each row. Cutting at all doubles the arithmetic."""
    spans = min(((os.cpu_count() or 1) if target == "cpu" else _GPU_GROUPS) // rows, _MAX_SPANS)
    if spans <= 2 or tiles < _MIN_SPLIT_TILES:
        return 1
    return -(-tiles // -(-tiles // spans))


def _portable(x: mx.array, state: mx.array, levels: mx.array, *, stage: Stage, reverse: bool) -> Arrays:
    return run_blocks(_blocks(stage, x.shape[1]), x, state, levels, reverse)


def _launch(
    target: Target, x: mx.array, state: mx.array, levels: mx.array, *, stage: Stage, reverse: bool
) -> Arrays:
    rows, order, tiles = *state.shape, -(-x.shape[1] // _TILE)
    spans = _spans(target, rows, tiles)
    leaps = _leaps(stage, -(-tiles // spans) if spans > 1 else 1)

    def launch(summaries: mx.array, summarise: bool, *shapes: tuple[int, ...]) -> list[mx.array]:
        return _KERNEL(
            target,
            [x, state, levels, stage.table, summaries, leaps],
            [(shape, mx.float32) for shape in shapes],
            groups=(rows * (spans - summarise), 1, 1),
            threads=32,
            template={"SECTIONS": order // 2, "REVERSE": reverse, "SUMMARISE": summarise, "SPLIT": spans > 1},
        )

    # Where the kernel reads only the shape of `summaries`, any array of that shape serves.
    shape = (rows, max(spans - 1, 1), order)
    summaries = launch(mx.zeros(shape), True, (1,), shape)[1] if spans > 1 else state.reshape(shape)
    return tuple(launch(summaries, False, x.shape, state.shape))


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, stage: Stage, reverse: bool
) -> Arrays:
    dy, dlast = cotangents
    no_levels = mx.zeros_like(operands[2])
    dx, dstate = _launch(target, dy, dlast[:, ::-1], no_levels, stage=stage.adjoint, reverse=not reverse)
    return dx, dstate[:, ::-1], mx.stack([-long_sum(dx), long_sum(dy)], axis=1)


_CASCADE = Op("iir", _portable, _launch, _backward, batched=(0, 1, 2), float32=True)
_DENSE = Op("iir_dense", _portable, float32=True)
