"""The bins of non-negative frequency, which determine the spectrum of a real signal."""

from math import prod
from typing import Literal

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.magnitude import squared_magnitude
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.spectral import fft, tile_fft
from mlxbridge.signal.spectral.fft import mirror_counts
from mlxbridge.signal.spectral.real_fft import Factors, Spectra
from mlxbridge.signal.spectral.taper import launch_taper, remove_trend

Form = Literal["complex", "power", "folded power"]

_INVERSE = Kernel("signal/spectral/inverse_rfft", inputs=("spectra", "table"), outputs=("out",))


def aligned(x: mx.array) -> mx.array:
    """`x` for a real FFT, since cuFFT refuses a view that starts at an odd element."""
    # An array that an op reads twice cannot lend the result its buffer.
    return mx.maximum(x, x) if mx.cuda.is_available() else x


def rfft(
    x: mx.array,
    size: int | None = None,
    terms: int = 0,
    window: mx.array | None = None,
    fixed: bool = True,
    form: Form = "complex",
) -> mx.array:
    """Of the last axis of [batch, ..., samples], which first loses `terms` of trend and is windowed.

    `fixed` says that no gradient has to reach the window. Folding adds each dropped bin to its mirror image.
    """
    op = _FORWARD if fixed else _FORWARD.with_portable_gradient
    return op(x, window, size=x.shape[-1] if size is None else size, terms=terms, form=form)[0]


def inverse_rfft(spectra: mx.array, size: int, gains: mx.array | None = None) -> mx.array:
    """`irfft` of [batch, ..., bins], or of as many bins as there are real `gains`, times those.

    The imaginary parts at zero and Nyquist frequency are ignored, which cuFFT does not promise.
    """
    return _REAL(spectra, gains, size=size)[0]


def _forward_portable(x: mx.array, window: mx.array | None, *, size: int, terms: int, form: Form) -> Arrays:
    x = remove_trend(x, terms)
    x = x if window is None else x * window
    spectra = fft.rfft(x if size > x.shape[-1] else aligned(x), size)
    if form == "complex":
        return (spectra,)
    power = squared_magnitude(spectra)
    return (power if form == "power" else power * mirror_counts(size),)


def _forward_launch(
    target: Target, x: mx.array, window: mx.array | None, *, size: int, terms: int, form: Form
) -> Arrays:
    spectra = Spectra.of_rows(target, x.flatten(0, -2), size, window, terms)
    bins = spectra.bins(power=form != "complex", folded=form == "folded power").reshape(*x.shape[:-1], -1)
    return (bins.view(mx.complex64) if form == "complex" else bins,)


def _forward_backward(
    target: Target, operands: Operands, cotangents: Arrays, _: Arrays, *, size: int, terms: int, form: Form
) -> Operands:
    """An inverse FFT counts twice each bin that is not real, as folding does, and divides by its size."""
    x, window = operands
    assert x is not None
    cotangent = cotangents[0].flatten(0, -2)
    if form == "complex":
        spectra = Spectra(target, cotangent.view(mx.float32), size, packed=False)
        rows = spectra.inverse(size, None, Factors(size / 2, real_after=2))
    else:
        factors = Factors(size, real_after=2) if form == "power" else Factors(2 * size)
        rows = Spectra.of_rows(target, x.flatten(0, -2), size, window, terms).inverse(
            size, cotangent, factors
        )
    rows = rows[:, : x.shape[-1]]
    rows = rows if window is None else launch_taper(target, rows, x.shape[-1], window)
    return remove_trend(rows, terms).reshape(x.shape), None


def _inverse_portable(spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    spectra = spectra[..., : size // 2 + 1] if gains is None else spectra[..., : gains.size] * gains
    bins = spectra.shape[-1]
    return (fft.irfft(mx.where(mirror_counts(size)[:bins] == 1, spectra.real, spectra), size),)


def _inverse_launch(target: Target, spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    *batch, given = spectra.shape
    pairs = spectra.flatten(0, -2).view(mx.float32)
    if gains is not None or given != size // 2 + 1 or size not in tile_fft.SIZES:
        return (Spectra(target, pairs, size, packed=False).inverse(size, gains).reshape(*batch, size),)
    frames, threads, template, table = tile_fft.tiling(size, target)
    (out,) = _INVERSE(
        target,
        [pairs, table],
        [((*batch, size), mx.float32)],
        groups=(ceil_div(prod(batch), frames), 1, 1),
        threads=threads,
        template=template,
    )
    return (out,)


_REAL = Op("inverse_rfft", _inverse_portable, _inverse_launch, batched=(0,), replay=True)
_FORWARD = Op("rfft", _forward_portable, _forward_launch, _forward_backward, batched=(0,), replay=True)
