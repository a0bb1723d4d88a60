"""The sizes, tables and launch geometry of the kernels that include tile_fft.h."""

from functools import cache
from itertools import combinations_with_replacement
from math import prod
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.msl import Target

# A kernel is compiled for each size, and a frame must fit in threadgroup memory.
SIZES = frozenset(
    size for odd in (1, 3, 5, 25, 125) for twos in range(1, 13) if 64 <= (size := odd << twos) <= 4096
)
_RADICES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20)
_POINTS_PER_TILE = 2560  # 22 KB of Metal's 32


class Tiling(NamedTuple):
    frames: int
    threads: int
    template: dict[str, int]
    table: mx.array


@cache
def tiling(size: int, target: Target) -> Tiling:
    """How a threadgroup transforms several real frames of `size` samples."""
    points = size // 2
    choices = [r for r in combinations_with_replacement(_RADICES, 3) if prod(r) == points and r[1] > 1]
    # A small first radix keeps the later passes wide, and 1 skips its pass. Then the fewest registers.
    r0, r1, r2 = min(choices, key=lambda r: (r[0], r[2]))
    frames = 16 if target == "cpu" else min(1 << ((_POINTS_PER_TILE // points).bit_length() - 1), 16)
    threads = min(ceil_div(frames * r0 * r1, 32) * 32, 256)
    template = {"R0": r0, "R1": r1, "R2": r2, "FRAMES": frames, "SIDE": frames if target == "cpu" else 1}
    return Tiling(frames, threads, template, _table(r0, r1, r2))


def _table(r0: int, r1: int, r2: int) -> mx.array:
    turns = [np.arange(2 * r0 * r1 * r2) / (2 * r0 * r1 * r2)]
    for radix, span in ((r0, r1 * r2), (r1, r2)):
        turns.append(np.outer(np.arange(radix), np.arange(span)).ravel() / (radix * span))
    return mx.array(np.exp(-2j * np.pi * np.concatenate(turns)).astype(np.complex64).view(np.float32))
