"""The bins of non-negative frequency, which determine the spectrum of a real signal."""

from math import prod

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.common.tables import integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.spectral import fft, tile_fft
from mlxbridge.signal.spectral.fft import mirror_counts
from mlxbridge.signal.spectral.taper import launch_taper, remove_trend

_INVERSE = Kernel("signal/spectral/inverse_rfft", inputs=("spectra", "table"), outputs=("out",))
_PREPARE = Kernel("signal/spectral/half_spectrum", inputs=("spectra", "gains", "size"), outputs=("out",))


def aligned(x: mx.array) -> mx.array:
    """`x` for a real FFT, since cuFFT refuses a view that starts at an odd element."""
    # An array that an op reads twice cannot lend the result its buffer.
    return mx.maximum(x, x) if mx.cuda.is_available() else x


def rfft(
    x: mx.array, size: int | None = None, terms: int = 0, window: mx.array | None = None, fixed: bool = True
) -> mx.array:
    """Of the last axis of [batch, ..., samples], which first loses `terms` of trend and is windowed.

    `fixed` says that no gradient has to reach the window.
    """
    op = _FORWARD if fixed else _FORWARD.with_portable_gradient
    return op(x, window, size=x.shape[-1] if size is None else size, terms=terms)[0]


def inverse_rfft(spectra: mx.array, size: int, gains: mx.array | None = None) -> mx.array:
    """`irfft` of [batch, ..., bins], or of as many bins as there are real `gains`, times those.

    The imaginary parts at zero and Nyquist frequency are ignored, which cuFFT does not promise.
    """
    return _REAL(spectra, gains, size=size)[0]


def _forward_portable(x: mx.array, window: mx.array | None, *, size: int, terms: int) -> Arrays:
    x = remove_trend(x, terms)
    x = x if window is None else x * window
    return (fft.rfft(x if size > x.shape[-1] else aligned(x), size),)


def _forward_launch(target: Target, x: mx.array, window: mx.array | None, *, size: int, terms: int) -> Arrays:
    as_it_is = window is None and not terms and x.shape[-1] == size and x.dtype == mx.float32
    ready = x if as_it_is and target != "cuda" else launch_taper(target, x, size, window, terms)
    return (fft.rfft(ready, size),)


def _forward_backward(
    target: Target, operands: Operands, cotangents: Arrays, outputs: Arrays, *, size: int, terms: int
) -> Operands:
    x, window = operands
    assert x is not None
    cotangent = inverse_rfft(cotangents[0], size, mirror_counts(size, size, -1))[..., : x.shape[-1]]
    return remove_trend(cotangent if window is None else cotangent * window, terms), None


def _inverse_portable(spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    spectra = spectra[..., : size // 2 + 1] if gains is None else spectra[..., : gains.size] * gains
    bins = spectra.shape[-1]
    return (fft.irfft(mx.where(mirror_counts(size)[:bins] == 1, spectra.real, spectra), size),)


def _inverse_launch(target: Target, spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    *batch, given = spectra.shape
    if gains is not None or given != size // 2 + 1 or size not in tile_fft.SIZES:
        gains = mx.ones(min(given, size // 2 + 1)) if gains is None else gains
        return (fft.irfft(_prepare(target, spectra, gains, size), size),)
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


def _prepare(target: Target, spectra: mx.array, gains: mx.array, size: int) -> mx.array:
    batch, bins = spectra.shape[:-1], size // 2 + 1
    (out,) = _PREPARE(
        target,
        [_pairs(spectra), gains, integers(size)],
        [((*batch, 2 * bins), mx.float32)],
        groups=groups_for(bins, prod(batch)),
        threads=THREADS,
        template={"TILE": TILE},
    )
    return mx.view(out, mx.complex64)


def _pairs(spectra: mx.array) -> mx.array:
    return mx.view(spectra.flatten(0, -2), mx.float32)


_REAL = Op("inverse_rfft", _inverse_portable, _inverse_launch, batched=(0,), replay=True)
_FORWARD = Op("rfft", _forward_portable, _forward_launch, _forward_backward, batched=(0,), replay=True)
