"""Filtering whole real rows in the frequency domain, as resampling, `hilbert` and long convolutions do."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.rows import is_complex
from mlxbridge.signal.spectral import fft
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft, rfft
from mlxbridge.signal.spectral.taper import launch_taper

_KERNEL = Kernel("signal/spectral/reweigh", inputs=("packed", "gains", "before", "after"), outputs=("out",))
_THREADS = 256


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


@cached
def _roots(points: int) -> mx.array:
    return mx.array(
        np.exp(-1j * np.pi / points * np.arange(points + 1)).astype(np.complex64).view(np.float32)
    )


def _launch(target: Target, x: mx.array, gains: mx.array, *, size: int, num: int) -> Arrays:
    """Complex FFTs of half the size leave out the passes that real ones, and the inverse's scaling, take."""
    if size % 2 or num % 2:
        return _portable(x, gains, size=size, num=num)
    # On a GPU the copy also aligns a view that starts at an odd element.
    ready = target == "cpu" and x.shape[1] == size and x.dtype == mx.float32
    packed = fft.fft((x if ready else launch_taper(target, x, size)).view(mx.complex64), size // 2)
    rows = 4 if len(x) > 2 else 1
    (out,) = _KERNEL(
        target,
        [
            packed.view(mx.float32),
            gains.astype(mx.complex64).view(mx.float32),
            _roots(size // 2),
            _roots(num // 2),
        ],
        [((len(x), num), mx.float32)],
        groups=(ceil_div(num // 4 + 1, _THREADS) * ceil_div(len(x), rows), 1, 1),
        threads=_THREADS,
        template={"TILE": _THREADS, "ROWS": rows},
    )
    return (fft.fft(out.view(mx.complex64), num // 2).view(mx.float32),)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, size: int, num: int
) -> Operands:
    (x, gains), (cotangent,) = operands, cotangents
    (dx,) = _launch(
        target, cotangent, mx.conj(gains) * _transposing_gains(size, num, gains.size), size=num, num=size
    )
    return dx[:, : x.shape[1]], None


@cached
def _transposing_gains(size: int, num: int, bins: int) -> mx.array:
    before, after = (fft.mirrors(length)[:bins] / length for length in (size, num))
    return mx.array(after / before, mx.float32)


_OP = Op("reweigh", _portable, _launch, _backward, batched=(0,), replay=True)
