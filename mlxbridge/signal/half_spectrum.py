"""The bins of non-negative frequency, which determine the spectrum of a real signal."""

import mlx.core as mx
import numpy as np

from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.ops.elementwise import THREADS, TILE, groups_for
from mlxbridge.ops.tables import cached
from mlxbridge.signal import tile_fft

_INVERSE = Kernel("inverse_rfft", inputs=("spectra", "table"), outputs=("out",))
_PREPARE = Kernel("half_spectrum", inputs=("spectra", "gains", "size"), outputs=("out",))


@cached
def mirror_counts(size: int) -> mx.array:
    """How many bins of the whole spectrum each bin of a real FFT stands for."""
    return mx.array(np.where(2 * np.arange(size // 2 + 1) % size == 0, 1, 2), mx.float32)


def inverse_rfft(spectra: mx.array, size: int, gains: mx.array | None = None) -> mx.array:
    """`irfft` of [batch, ..., bins], or of as many bins as there are real `gains`, times those.

    The imaginary parts at zero and Nyquist frequency are ignored, which cuFFT does not promise.
    """
    return _OP(spectra, gains, size=size)[0]


def _portable(spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    spectra = spectra[..., : size // 2 + 1] if gains is None else spectra[..., : gains.size] * gains
    bins = spectra.shape[-1]
    if size % 2:
        # MLX's forward derivative of irfft forgets that the size was odd.
        return (mx.fft.ifft(spectra * mirror_counts(size)[:bins], n=size).real,)
    return (mx.fft.irfft(mx.where(mirror_counts(size)[:bins] == 1, spectra.real, spectra), n=size),)


def _launch(target: Target, spectra: mx.array, gains: mx.array | None, *, size: int) -> Arrays:
    *batch, given = spectra.shape
    pairs, bins = mx.view(spectra.reshape(-1, given), mx.float32), size // 2 + 1
    if gains is None and given == bins and size in tile_fft.SIZES:
        frames, threads, template, table = tile_fft.tiling(size, target)
        groups = (-(-len(pairs) // frames), 1, 1)
        outputs = [((*batch, size), mx.float32)]
        return tuple(
            _INVERSE(target, [pairs, table], outputs, groups=groups, threads=threads, template=template)
        )
    (prepared,) = _PREPARE(
        target,
        [pairs, mx.ones(min(given, bins)) if gains is None else gains, size],
        [((*batch, 2 * bins), mx.float32)],
        groups=groups_for(bins, len(pairs)),
        threads=THREADS,
        template={"TILE": TILE},
    )
    return (mx.fft.irfft(mx.view(prepared, mx.complex64), n=size),)


_OP = Op("inverse_rfft", _portable, _launch, batched=(0,))
