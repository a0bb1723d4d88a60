"""The portable form of a recursive filter: matrix products in chunks, and a log-depth scan across them."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float, ceil_div
from mlxbridge.common.gather import take
from mlxbridge.op import Arrays
from mlxbridge.scans import Along, scan
from mlxbridge.signal.coefficients import holds_complex, library
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.iir.statespace import LARGEST, Powers, System, constant_like
from mlxbridge.signal.rows import matmul, without_faults

_CHUNK_BITS = 6
_SHORT_SCAN = 256


class Blocks(NamedTuple):
    """What a chunk does, as matrices that multiply row vectors from the right."""

    input_to_output: mx.array
    input_to_state: mx.array
    state_to_output: mx.array
    across_tail: mx.array  # the state across the last chunk, which may be short
    across_chunks: mx.array  # the state across 1, 2, 4, ... chunks


def blocks_of(system: System, length: int) -> Blocks:
    """The matrices for rows of `length` samples, formed in the system's precision."""
    a, b, c, d = system
    xp = library(a)
    powers = Powers(a)
    size = min(1 << _CHUNK_BITS, length)
    doublings = ((length - 1) // size).bit_length()
    responses = powers.orbit(c, size)
    impulse = xp.concatenate([constant_like(np.zeros(1), a), d[None], responses @ b])
    lags = np.maximum(np.arange(size) - np.arange(size)[:, None] + 1, 0)
    leaps = xp.stack([powers.square(_CHUNK_BITS + k).T for k in range(max(doublings, 1))])
    matrices = (
        impulse[lags] if xp is np else take(impulse, mx.array(lags)),
        powers.orbit(b, size, transposed=True)[::-1],
        responses.T,
        powers[(length - 1) % size + 1].T,
        leaps if holds_complex(a) else xp.clip(xp.where(xp.isnan(leaps), LARGEST, leaps), -LARGEST, LARGEST),
    )
    return Blocks(*(as_float(matrix, "filter", allow_complex=True) for matrix in matrices))


def run_blocks(
    blocks: Blocks, x: mx.array, state: mx.array | None, levels: mx.array | None, reverse: bool
) -> Arrays:
    """Filter the rows of `x - levels[:, 0]` from `state`, add `levels[:, 1]`, and give the last state too."""
    rows, length = x.shape
    size = blocks.input_to_output.shape[0]
    count = ceil_div(length, size)
    tail = (length - 1) % size + 1
    x = x[:, ::-1] if reverse else x
    x = x if levels is None else x - levels[:, :1]
    state = mx.zeros((rows, blocks.across_tail.shape[0]), x.dtype) if state is None else state
    chunks = excerpt(x, 0, count * size).reshape(rows, count, size)
    starts = _first_states(blocks, chunks, state)
    finite, spoiled = without_faults(chunks)
    forced = matmul(finite, blocks.input_to_output)
    y = forced + matmul(starts, blocks.state_to_output) + spoiled
    y = y.reshape(rows, count * size)[:, :length]
    y = y if levels is None else y + levels[:, 1:]
    last = matmul(starts[:, -1], blocks.across_tail)
    last = last + matmul(x[:, -tail:], blocks.input_to_state[-tail:])
    return (y[:, ::-1] if reverse else y), last


def _first_states(blocks: Blocks, chunks: mx.array, state: mx.array) -> mx.array:
    if chunks.shape[1] == 1:
        return state[:, None]
    added = matmul(chunks, blocks.input_to_state)[:, :-1]

    def carry(earlier: mx.array, later: mx.array, level: int) -> mx.array:
        return later + matmul(earlier, blocks.across_chunks[level])

    return scan(carry, mx.concatenate([state[:, None], added], axis=1), Along(1), in_pairs_above=_SHORT_SCAN)
