"""The bins of non-negative frequency, which determine the spectrum of a real signal."""

from math import prod

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.elementwise import THREADS, TILE, groups_for
from mlxbridge.ops.tables import cached, integers
from mlxbridge.signal import tile_fft

_INVERSE = Kernel("inverse_rfft", inputs=("spectra", "table"), outputs=("out",))
_PREPARE = Kernel("half_spectrum", inputs=("spectra", "gains", "size"), outputs=("out",))


@cached
def mirror_counts(size: int, gain: float = 1.0) -> mx.array:
    """How many bins of the whole spectrum each bin of a real FFT stands for, times `gain`."""
    return mx.array(gain * np.where(2 * np.arange(size // 2 + 1) % size == 0, 1, 2), mx.float32)


def aligned(x: mx.array) -> mx.array:
    """`x` for a real FFT, since cuFFT refuses a view that starts at an odd element."""
    # An array that an op reads twice cannot lend the result its buffer.
    return mx.maximum(x, x) if mx.cuda.is_available() else x


def rfft(x: mx.array, size: int | None = None) -> mx.array:
    """Of the last axis, in float32."""
    x, size = x.astype(mx.float32), x.shape[-1] if size is None else size
    return mx.fft.rfft(x if size > x.shape[-1] else aligned(x), n=size)


def inverse_rfft(spectra: mx.array, size: int, gains: mx.array | None = None) -> mx.array:
    """`irfft` of [batch, ..., bins], or of as many bins as there are real `gains`, times those.

    The imaginary parts at zero and Nyquist frequency are ignored, which cuFFT does not promise.
    """
    return _REAL(spectra, gains, size=size)[0]


def analytic_signal(spectra: mx.array, size: int) -> mx.array:
    """The complex rows with no negative frequencies whose real parts have these half spectra."""
    return _ANALYTIC(spectra, size=size)[0]


def _portable(spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    spectra = spectra[..., : size // 2 + 1] if gains is None else spectra[..., : gains.size] * gains
    bins = spectra.shape[-1]
    if size % 2:
        # MLX's forward derivative of irfft forgets that the size was odd.
        return (mx.fft.ifft(spectra * mirror_counts(size)[:bins], n=size).real,)
    return (mx.fft.irfft(mx.where(mirror_counts(size)[:bins] == 1, spectra.real, spectra), n=size),)


def _launch(target: Target, spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    *batch, given = spectra.shape
    if gains is not None or given != size // 2 + 1 or size not in tile_fft.SIZES:
        gains = mx.ones(min(given, size // 2 + 1)) if gains is None else gains
        return (mx.fft.irfft(_prepare(target, spectra, gains, size, reverse=False), n=size),)
    frames, threads, template, table = tile_fft.tiling(size, target)
    (out,) = _INVERSE(
        target,
        [_pairs(spectra), table],
        [((*batch, size), mx.float32)],
        groups=(ceil_div(prod(batch), frames), 1, 1),
        threads=threads,
        template=template,
    )
    return (out,)


def _analytic_portable(spectra: mx.array, *, size: int) -> Arrays:
    return (mx.fft.ifft(spectra * mirror_counts(size), n=size),)


def _analytic_launch(target: Target, spectra: mx.array, *, size: int) -> Arrays:
    # A forward FFT of the bins in reverse is the inverse, without its pass for scaling.
    return (mx.fft.fft(_prepare(target, spectra, mirror_counts(size, 1 / size), size, reverse=True)),)


def _prepare(target: Target, spectra: mx.array, gains: mx.array, size: int, reverse: bool) -> mx.array:
    batch, bins = spectra.shape[:-1], size if reverse else size // 2 + 1
    (out,) = _PREPARE(
        target,
        [_pairs(spectra), gains, integers(size)],
        [((*batch, 2 * bins), mx.float32)],
        groups=groups_for(bins, prod(batch)),
        threads=THREADS,
        template={"TILE": TILE, "REVERSED": reverse},
    )
    return mx.view(out, mx.complex64)


def _pairs(spectra: mx.array) -> mx.array:
    return mx.view(spectra.flatten(0, -2), mx.float32)


_REAL = Op("inverse_rfft", _portable, _launch, batched=(0,), replay=True)
_ANALYTIC = Op("analytic_signal", _analytic_portable, _analytic_launch, batched=(0,), replay=True)
