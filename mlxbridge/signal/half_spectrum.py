"""The bins of non-negative frequency, which determine the spectrum of a real signal."""

import mlx.core as mx
import numpy as np

from mlxbridge.ops.tables import cached


@cached
def mirror_counts(size: int) -> mx.array:
    """How many bins of the whole spectrum each bin of a real FFT stands for."""
    return mx.array(np.where(2 * np.arange(size // 2 + 1) % size == 0, 1, 2), mx.float32)


def inverse_rfft(spectrum: mx.array, size: int) -> mx.array:
    """`irfft` that ignores the imaginary parts at zero and Nyquist frequency, which cuFFT may not."""
    spectrum = spectrum[..., : size // 2 + 1]
    bins = spectrum.shape[-1]
    if size % 2:
        # MLX's forward derivative of irfft forgets that the size was odd.
        return mx.fft.ifft(spectrum * mirror_counts(size)[:bins], n=size).real
    edges = (..., slice(0, bins, size // 2))
    spectrum[edges] = spectrum[edges].real
    return mx.fft.irfft(spectrum, n=size)
