"""The complex FFT between two kernels, on rows [count, 2 * points] of interleaved floats.

It is MLX's on a GPU. On the CPU, where MLX's takes one core and narrow vectors, it is a kernel of ours.
"""

from functools import lru_cache
from math import isqrt

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ceil_div
from mlxbridge.common.elementwise import THREADS, TILE
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.signal.spectral import fft

_PASS = Kernel("signal/spectral/fft_pass", inputs=("x", "plan", "roots", "coarse", "fine"), outputs=("out",))
_MODULATE = Kernel("signal/spectral/modulate", inputs=("x", "table", "size"), outputs=("out",))

_OWN_FFT_ON = ("cpu",)
_RADICES = (8, 4, 2, 3, 5, 7)
_SIDE = 16  # sequences that the kernel transforms at once
_MOST_POINTS = 4096  # in one pass
_FEWEST_TO_SPLIT = 256


def complex_fft(target: Target, x: mx.array) -> mx.array:
    points = x.shape[1] // 2
    if target in _OWN_FFT_ON and _fits(points):
        return _own(target, x)
    if size := _chirp_size(target, points):
        return _by_chirp(target, x, size)
    return fft.fft(x.view(mx.complex64), points).view(mx.float32)


def as_complex(target: Target, x: mx.array, points: int) -> mx.array:
    """Real rows with imaginary parts of zero, and padded to `points`."""
    return _modulated(target, x, None, points)


def unit_roots(count: int, order: int) -> np.ndarray:
    """exp(-2 pi i k / order) for k below `count`. Two short tables multiply far quicker than `exp` runs."""
    width = isqrt(count) + 1
    coarse, fine = (np.exp(-2j * np.pi / order * step * np.arange(width)) for step in (width, 1))
    return np.outer(coarse, fine).ravel()[:count]


def as_pairs(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.complex64).ravel().view(np.float32))


@lru_cache(maxsize=1024)
def _radices(points: int) -> tuple[int, ...] | None:
    """None if a prime factor is too large."""
    found = []
    for radix in _RADICES:
        while points % radix == 0:
            found.append(radix)
            points //= radix
    return tuple(found) if points == 1 else None


@lru_cache(maxsize=1024)
def _split(points: int) -> tuple[int, int]:
    """The sizes of two passes, as equal as can be."""
    first = next(size for size in range(isqrt(points), 0, -1) if points % size == 0)
    return first, points // first


def _fits(points: int) -> bool:
    return _radices(points) is not None and max(_split(points)) <= _MOST_POINTS


def _own(target: Target, x: mx.array) -> mx.array:
    rows, points = len(x), x.shape[1] // 2
    # Enough rows fill the vectors by themselves. Otherwise a row is a matrix, whose columns do.
    if points < _FEWEST_TO_SPLIT or (points <= _MOST_POINTS and rows > _SIDE // 2):
        return _pass(target, x, points, rows, from_rows=True, to_rows=True)
    first, second = _split(points)
    x = _pass(target, x, first, second, from_rows=False, to_rows=True)
    return _pass(target, x, second, first, from_rows=False, to_rows=False)


def _pass(target: Target, x: mx.array, points: int, count: int, from_rows: bool, to_rows: bool) -> mx.array:
    radices = _radices(points) or ()
    roots = _roots(points)
    twiddles = _twiddles(points, count) if to_rows and not from_rows else (roots, roots)
    return _PASS(
        target,
        [x, integers(points, count, from_rows, to_rows, len(radices), *radices), roots, *twiddles],
        [(x.shape, mx.float32)],
        groups=(x.size // (2 * points * count) * ceil_div(count, _SIDE), 1, 1),
        threads=1,
        template={"MOST_POINTS": _MOST_POINTS},
    )[0]


@cached
def _roots(points: int) -> mx.array:
    return as_pairs(unit_roots(points, points))


@cached
def _twiddles(points: int, count: int) -> tuple[mx.array, mx.array]:
    """The kernel's `coarse` and `fine`."""
    turn = -2j * np.pi / (points * count) * np.arange(points)
    coarse = np.exp(np.outer(np.arange(0, count, _SIDE), turn))
    fine = np.exp(np.outer(turn, np.arange(_SIDE)))
    return as_pairs(coarse), mx.array(np.stack([fine.real, fine.imag], axis=1).astype(np.float32).ravel())


def _chirp_size(target: Target, points: int) -> int | None:
    """The size at which to run Bluestein's algorithm with tables that are kept, where that is quickest."""
    size = fft.fast_size(2 * points - 1)
    if target in _OWN_FFT_ON:
        return size if _fits(size) else None
    return size if fft.takes_bluestein(points) and not fft.too_large(size) else None


def _by_chirp(target: Target, x: mx.array, size: int) -> mx.array:
    """As 2nk = (n + k)² − n² − k², the FFT is a correlation with a chirp, which two larger ones give."""
    points = x.shape[1] // 2
    chirp, response = _chirps(points, size)
    spectra = complex_fft(target, _modulated(target, x, chirp, size))
    sums = complex_fft(target, _modulated(target, spectra, response, size))
    return _modulated(target, sums, chirp, points)


@cached
def _chirps(points: int, size: int) -> tuple[mx.array, mx.array]:
    from scipy.fft import ifft

    chirp = unit_roots(2 * points, 2 * points)[np.arange(2 * points - 1) ** 2 % (2 * points)]
    return as_pairs(chirp[:points].conj()), as_pairs(ifft(chirp, size))


def _modulated(target: Target, x: mx.array, table: mx.array | None, points: int) -> mx.array:
    return _MODULATE(
        target,
        [x, x if table is None else table, integers(points)],
        [((len(x), 2 * points), mx.float32)],
        groups=(len(x) * ceil_div(points, TILE), 1, 1),
        threads=THREADS,
        template={"TILE": TILE, "REAL": table is None},
    )[0]
