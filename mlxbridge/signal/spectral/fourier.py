"""Functions that act on the Fourier transform of a whole signal."""

from collections.abc import Callable, Hashable
from operator import index
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.common.precision import in_float32
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.rows import to_rows, widened
from mlxbridge.signal.spectral.reweigh import reweigh
from mlxbridge.signal.spectral.segments import evenly_spaced
from mlxbridge.signal.windows import WindowLike, hashable, named_window

_INTERLEAVE = Kernel("signal/spectral/interleave", inputs=("re", "im"), outputs=("out",))


def hilbert(x: ArrayLike, N: int | None = None, axis: int = -1) -> mx.array:
    """The analytic signal, from an FFT of N points. See `scipy.signal.hilbert`."""
    x = as_float(x, "x", allow_complex=True)
    if x.dtype == mx.complex64:
        raise ValueError("x must be real.")
    rows, restore = to_rows(x, axis)
    size = rows.shape[1] if N is None else index(N)
    if size <= 0:
        raise ValueError("N must be positive.")

    def analytic(x: mx.array) -> mx.array:
        return _COMPLEX(widened(excerpt(x, 0, size)), reweigh(x, _quarter_turn(size), size, size))[0]

    return restore(in_float32("hilbert", analytic, rows))


@cached
def _quarter_turn(size: int) -> mx.array:
    """The Hilbert transform's gains. It drops zero frequency, and an even size's Nyquist frequency."""
    return mx.array(np.append([0], np.full((size - 1) // 2, -1j)).astype(np.complex64))


def _interleave(target: Target, re: mx.array, im: mx.array) -> Arrays:
    (out,) = _INTERLEAVE(
        target,
        [re, im],
        [((len(re), 2 * re.shape[1]), mx.float32)],
        groups=groups_for(re.size),
        threads=THREADS,
        template={"TILE": TILE},
    )
    return (out.view(mx.complex64),)


_COMPLEX = Op(
    "interleave",
    lambda re, im: (re + 1j * im,),
    _interleave,
    lambda _, operands, cotangents, outputs: (cotangents[0].real, cotangents[0].imag),
    batched=(0, 1),
    replay=True,
)


def resample(
    x: ArrayLike,
    num: int,
    t: ArrayLike | None = None,
    axis: int = 0,
    window: WindowLike | float | Callable[[np.ndarray], Any] | None = None,
    domain: str = "time",
) -> mx.array | tuple[mx.array, mx.array]:
    """Resample a periodic signal to `num` samples through its FFT. See `scipy.signal.resample`."""
    if domain not in ("time", "freq"):
        raise ValueError(f"Parameter {domain=} not in ('time', 'freq')!")
    rows, restore = to_rows(as_float(x, "x", allow_complex=True), axis)
    length, num = rows.shape[1], index(num)
    if min(length, num) < 1:
        raise ValueError(f"Cannot resample {length} samples to {num}: both must be positive.")
    weights = _spectral_weights(window, length)

    def resampled(x: mx.array) -> mx.array:
        if domain == "time" and x.dtype != mx.complex64:
            return _resample_real(x, num, weights).astype(x.dtype)
        spectrum = mx.fft.fft(x) if domain == "time" else x.astype(mx.complex64)
        return mx.fft.ifft(
            _resized(spectrum if weights is None else spectrum * weights, num) * (num / length)
        )

    y = restore(in_float32("resample", resampled, rows))
    return y if t is None else (y, _new_times(t, num, length / num))


def _resample_real(x: mx.array, num: int, weights: mx.array | None) -> mx.array:
    gains = _real_gains(x.shape[1], num)
    if weights is not None:
        mirrored = mx.concatenate([weights[:1], weights[:0:-1]])
        gains = gains * ((weights + mirrored)[: gains.size] / 2)
    return reweigh(x, gains, x.shape[1], num, fixed=weights is None)


@cached
def _real_gains(length: int, num: int) -> mx.array:
    kept = min(length, num)
    gains = np.full(kept // 2 + 1, num / length)
    if kept % 2 == 0 and num != length:
        # The shorter signal has one bin at its Nyquist frequency, where the longer one has two.
        gains[-1] *= 2 if num < length else 0.5
    return mx.array(gains, mx.float32)


def _resized(spectrum: mx.array, num: int) -> mx.array:
    """The same frequencies in a two-sided spectrum of `num` bins."""
    rows, length = spectrum.shape
    kept = min(length, num)
    half = (kept - 1) // 2
    middle = [mx.zeros((rows, max(num - 2 * half - 1 - 2 * (1 - kept % 2), 0)), spectrum.dtype)]
    if kept % 2 == 0:
        upper, lower = spectrum[:, half + 1, None], spectrum[:, -half - 1, None]
        middle = (
            [upper / 2, *middle, lower / 2] if num > length else [upper + lower if num < length else upper]
        )
    return mx.concatenate([spectrum[:, : half + 1], *middle, spectrum[:, length - half :]], axis=1)


def _spectral_weights(window: Any, length: int) -> mx.array | None:
    if window is None:
        return None
    if not callable(window) and not hasattr(window, "shape"):
        return _centred_on_zero(hashable(window), length)
    values = window(np.fft.fftfreq(length)) if callable(window) else window
    weights = as_float(values, "window", allow_complex=True)
    if weights.shape != (length,):
        raise ValueError(
            f"window.shape={weights.shape} != ({length},), i.e., window length is not equal to number "
            "of frequency bins!"
        )
    return weights


@cached
def _centred_on_zero(name: Hashable, length: int) -> mx.array:
    return mx.array(np.fft.fftshift(named_window(name, length)), mx.float32)


def _new_times(t: ArrayLike, num: int, stretch: float) -> mx.array:
    times = as_float(t, "t") if isinstance(t, mx.array) else np.asarray(t, np.float64)
    if times.ndim != 1 or times.size < 2:
        raise ValueError(f"t must list at least two sample times, got shape {times.shape}")
    if isinstance(times, np.ndarray):
        return evenly_spaced(num, times[0], (times[1] - times[0]) * stretch)
    times = times.astype(mx.float32)
    return times[0] + (times[1] - times[0]) * evenly_spaced(num, 0.0, stretch)
