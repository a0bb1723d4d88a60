"""Functions that act on the Fourier transform of a whole signal."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import index
from typing import Any, Literal, overload

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.common.entry import entry_point
from mlxbridge.common.limits import check_length, checked_points
from mlxbridge.common.tables import cached
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.rows import to_rows, widened
from mlxbridge.signal.spectral import fft
from mlxbridge.signal.spectral.reweigh import reweigh
from mlxbridge.signal.spectral.segments import evenly_spaced
from mlxbridge.signal.windows import WindowLike, hashable, named_window

SpectralWindow = WindowLike | Callable[[np.ndarray], Any] | None
Domain = Literal["time", "freq"]

_INTERLEAVE = Kernel("signal/spectral/interleave", inputs=("re", "im"), outputs=("out",))


@entry_point("x")
def hilbert(x: ArrayLike, N: int | None = None, axis: int = -1) -> mx.array:
    """The analytic signal, whose imaginary part is the Hilbert transform.

    Unlike `scipy.signal.hilbert`, it computes in float32.

    Args:
        x: A real signal.
        N: The size of the transform, by default the signal's length. An even one is fastest.
        axis: The axis of time.

    Returns:
        Complex64, with N samples along `axis`.

    >>> z = signal.hilbert([1, 0, -1, 0])
    >>> mx.allclose(z.imag, mx.array([0.0, 1, 0, -1]), atol=1e-6).item()
    True
    """
    x = as_float(x, "x", allow_complex=True)
    if x.dtype == mx.complex64:
        raise ValueError("x must be real.")
    rows, restore = to_rows(x, axis)
    size = rows.shape[1] if N is None else index(N)
    if size <= 0:
        raise ValueError("N must be positive.")
    checked_points(size, "N", rows.shape[1])
    check_length("N", size, rows.shape)
    quadrature = reweigh(rows, _quarter_turn(size), size, size)
    return restore(_COMPLEX(widened(excerpt(rows, 0, size)), quadrature)[0])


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


@overload
def resample(
    x: ArrayLike,
    num: int,
    t: None = None,
    axis: int = 0,
    window: SpectralWindow = None,
    domain: Domain = "time",
) -> mx.array: ...
@overload
def resample(
    x: ArrayLike,
    num: int,
    t: ArrayLike,
    axis: int = 0,
    window: SpectralWindow = None,
    domain: Domain = "time",
) -> tuple[mx.array, mx.array]: ...
@entry_point("x", "t", "window")
def resample(
    x: ArrayLike,
    num: int,
    t: ArrayLike | None = None,
    axis: int = 0,
    window: SpectralWindow = None,
    domain: Domain = "time",
) -> mx.array | tuple[mx.array, mx.array]:
    """Resample a periodic signal through its Fourier transform.

    Unlike `scipy.signal.resample`, it computes in float32.

    Args:
        x: The signal, real or complex.
        num: The new number of samples.
        t: The times of the samples, evenly spaced.
        axis: The axis of time. As in SciPy, it is the first by default.
        window: Weights for the spectrum: a SciPy name, the values, or a function of the frequencies.
        domain: "freq" says that `x` is the spectrum already.

    Returns:
        The new samples, in x's dtype, or with `t` the pair of those and their times.

    >>> y, t = signal.resample([1, 0, -1, 0], 8, t=[0, 1, 2, 3])
    >>> round(y[1].item(), 3), t[1].item()
    (0.707, 0.5)
    """
    if domain not in ("time", "freq"):
        raise ValueError(f"Parameter {domain=} not in ('time', 'freq')!")
    rows, restore = to_rows(as_float(x, "x", allow_complex=True), axis)
    length = rows.shape[1]
    num = index(num)
    if min(length, num) < 1:
        raise ValueError(f"Cannot resample {length} samples to {num}: both must be positive.")
    check_length("num", num, rows.shape)
    weights = _spectral_weights(window, length)
    if domain == "time" and rows.dtype != mx.complex64:
        y = restore(_resample_real(rows, num, weights).astype(rows.dtype))
    else:
        spectrum = fft.fft(rows, length) if domain == "time" else rows.astype(mx.complex64)
        weighted = spectrum if weights is None else spectrum * weights
        y = restore(fft.ifft(_resized(weighted, num) * (num / length), num))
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
    if num == length:
        return spectrum
    kept = min(length, num)
    half = (kept - 1) // 2
    # The Nyquist frequency of an even size is one bin in the shorter spectrum, and two in the longer.
    upper, lower = spectrum[:, half + 1 : half + 2], spectrum[:, -half - 1, None]
    if kept % 2:
        middle = [mx.zeros((rows, num - kept), spectrum.dtype)]
    elif num > length:
        middle = [upper / 2, mx.zeros((rows, num - kept - 1), spectrum.dtype), lower / 2]
    else:
        middle = [upper + lower]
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
