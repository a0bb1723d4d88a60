"""Filtering whole real rows in the frequency domain, as resampling, `hilbert` and long convolutions do."""

import mlx.core as mx

from mlxbridge.msl import Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.rows import is_complex
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft, rfft
from mlxbridge.signal.spectral.real_fft import Factors, Spectra


def reweigh(x: mx.array, gains: mx.array, size: int, num: int, fixed: bool = True) -> mx.array:
    """`irfft(rfft(x, size)[:, :bins] * gains, num)` of real rows, for no more gains than either has bins.

    `fixed` says that no gradient has to reach the gains.
    """
    op = _OP if fixed else _OP.with_portable_gradient
    return op(x[:, :size] if x.shape[1] > size else x, gains, size=size, num=num)[0]


def _portable(x: mx.array, gains: mx.array, *, size: int, num: int) -> Arrays:
    if is_complex(gains):
        return (inverse_rfft(rfft(x, size)[:, : gains.size] * gains, num),)
    return (inverse_rfft(rfft(x, size), num, gains),)


def _launch(target: Target, x: mx.array, gains: mx.array, *, size: int, num: int) -> Arrays:
    return (Spectra.of_rows(target, x, size).inverse(num, gains),)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, size: int, num: int
) -> Operands:
    """The transpose conjugates the gains. An inverse FFT counts twice each bin that is not real."""
    x, gains = operands
    transposing = Factors(size / num, real_before=0.5, real_after=2, imaginary_parts=-1)
    return Spectra.of_rows(target, cotangents[0], num).inverse(size, gains, transposing)[
        :, : x.shape[1]
    ], None


_OP = Op("reweigh", _portable, _launch, _backward, batched=(0,), replay=True)
