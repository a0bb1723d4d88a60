"""Frame, detrend, window and transform: the step that every short-time function shares."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement
from math import prod
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.norm import complex_norm_sq
from mlxbridge.ops.sums import long_sum
from mlxbridge.ops.tables import cached
from mlxbridge.signal.frames import frame, frame_count, launch_overlap_add
from mlxbridge.signal.half_spectrum import inverse_rfft, mirror_counts
from mlxbridge.signal.trend import remove_trend

Output = Literal["complex", "power", "summed power"]

_KERNEL = Kernel("frame_spectra", inputs=("x", "window", "table", "hop"), outputs=("out",))

# The kernel is compiled for each size, and a frame must fit in threadgroup memory.
FUSED_SIZES = frozenset(
    size for odd in (1, 3, 5, 25, 125) for twos in range(1, 13) if 64 <= (size := odd << twos) <= 4096
)
_RADICES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20)


class Transform(NamedTuple):
    """How rows become spectra.

    Attributes:
        trend: The number of polynomial terms to remove from each frame, or a function of the frames.
        one_sided: Keep the bins of non-negative frequency only. The rows must be real.
        folded: Add the power of each dropped bin to its mirror image.
        fixed_window: No gradient has to reach the window.
    """

    hop: int
    nfft: int
    trend: int | Callable[[mx.array], mx.array] = 0
    one_sided: bool = True
    folded: bool = False
    fixed_window: bool = False

    def __call__(self, x: mx.array, window: mx.array, output: Output) -> mx.array:
        """x [rows, samples] to [rows, frames, bins], or to [rows, bins] for the summed power."""
        if self.one_sided and self.nfft in FUSED_SIZES and not callable(self.trend):
            op = _FUSED if self.fixed_window else _FUSED_WITH_WINDOW_GRADIENT
        else:
            op = _COMPOSED
        return op(x, window, transform=self, output=output)[0]

    def fold(self, power: mx.array) -> mx.array:
        return power * mirror_counts(self.nfft) if self.folded else power


def _portable(x: mx.array, window: mx.array, *, transform: Transform, output: Output) -> Arrays:
    frames = frame(x, window.size, transform.hop)
    frames = transform.trend(frames) if callable(transform.trend) else remove_trend(frames, transform.trend)
    spectra = (mx.fft.rfft if transform.one_sided else mx.fft.fft)(frames * window, n=transform.nfft)
    if output == "complex":
        return (spectra,)
    power = complex_norm_sq(spectra)
    return (transform.fold(power if output == "power" else long_sum(power, axis=1)),)


class _Tiling(NamedTuple):
    radices: tuple[int, ...]
    frames: int
    threads: int


@cache
def _tiling(nfft: int, on_cpu: bool) -> _Tiling:
    points = nfft // 2
    choices = (radices for radices in combinations_with_replacement(_RADICES, 3) if prod(radices) == points)
    # The fewest passes over the tile, then the fewest registers.
    radices = min((radices for radices in choices if radices[1] > 1), key=lambda r: (r[0] > 1, r[2], -r[0]))
    frames = 8 if on_cpu else min(1 << ((2560 // points).bit_length() - 1), 16)
    butterflies = frames * points // radices[2]
    return _Tiling(radices, frames, min(-(-butterflies // 32) * 32, 256))


@cached
def _table(r0: int, r1: int, r2: int) -> mx.array:
    """The roots of unity and the twiddles, laid out as tile_fft.h reads them."""
    turns = [np.arange(2 * r0 * r1 * r2) / (2 * r0 * r1 * r2)]
    for radix, span in ((r0, r1 * r2), (r1, r2)):
        turns.append(np.outer(np.arange(radix), np.arange(span)).ravel() / (radix * span))
    return mx.array(np.exp(-2j * np.pi * np.concatenate(turns)).astype(np.complex64).view(np.float32))


def _launch(target: Target, x: mx.array, window: mx.array, *, transform: Transform, output: Output) -> Arrays:
    hop, nfft = transform.hop, transform.nfft
    radices, frames, threads = _tiling(nfft, target == "cpu")
    rows, count, bins = x.shape[0], frame_count(x.shape[1], window.size, hop), nfft // 2 + 1
    tiles, summed, power = -(-count // frames), output == "summed power", output != "complex"
    (out,) = _KERNEL(
        target,
        [x, window, _table(*radices), hop],
        [((rows, tiles if summed else count, bins if power else 2 * bins), mx.float32)],
        groups=(tiles, rows, 1),
        threads=threads,
        template={
            **dict(zip(("R0", "R1", "R2"), radices, strict=True)),
            "FRAMES": frames,
            "SIDE": frames if target == "cpu" else 1,
            "TREND": transform.trend,
            "PADDED": window.size < nfft,
            "POWER": power,
            "SUM": summed,
            "FOLDED": transform.folded and power,
        },
        sizes={"HOP": hop},
    )
    return (long_sum(out, axis=1) if summed else out if power else mx.view(out, mx.complex64),)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, _: Arrays, *, transform: Transform, output: Output
) -> tuple[mx.array, None]:
    """Each step's transpose, in reverse order."""
    (x, window), (pull,), nfft = operands, cotangents, transform.nfft
    weights = nfft / mirror_counts(nfft)
    if output != "complex":
        weights = transform.fold(2 * weights) * (pull if output == "power" else pull[:, None])
        (pull,) = _launch(target, x, window, transform=transform, output="complex")
    frames = inverse_rfft(pull * weights, nfft)
    if transform.trend:
        assert not callable(transform.trend)
        frames, window = (
            remove_trend(frames[..., : window.size] * window, transform.trend),
            mx.ones_like(window),
        )
    return launch_overlap_add(target, frames, window, transform.hop, x.shape[1]), None


_FUSED = Op("frame_spectra", _portable, _launch, _backward, batched=(0,), float32=True)
_FUSED_WITH_WINDOW_GRADIENT = replace(_FUSED, backward=None)
_COMPOSED = replace(_FUSED_WITH_WINDOW_GRADIENT, name="composed_spectra", kernel=None)
