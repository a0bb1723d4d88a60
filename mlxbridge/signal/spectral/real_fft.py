"""The launches on either side of a complex FFT that make it one of real rows.

A row of even size is packed: its even and odd samples are the parts of an FFT of half the size.
"""

from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.tables import cached, floats, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.signal.rows import is_complex
from mlxbridge.signal.spectral.complex_fft import as_complex, as_pairs, complex_fft, unit_roots
from mlxbridge.signal.spectral.taper import launch_taper

_BINS = Kernel("signal/spectral/real_bins", inputs=("spectra", "roots", "size"), outputs=("out",))
_REWEIGH = Kernel(
    "signal/spectral/reweigh",
    inputs=("spectra", "gains", "before", "after", "sizes", "factors"),
    outputs=("out",),
)
_THREADS = 256


class Factors(NamedTuple):
    """What multiplies every gain; and besides, those of bins that are real before the filter, or after."""

    scale: float = 1.0
    real_before: float = 1.0
    real_after: float = 1.0
    imaginary_parts: float = 1.0


class Spectra(NamedTuple):
    """Those of real rows of `size` samples, as interleaved floats: packed, or at least their first bins."""

    target: Target
    pairs: mx.array
    size: int
    packed: bool

    @staticmethod
    def of_rows(
        target: Target, x: mx.array, size: int, window: mx.array | None = None, terms: int = 0
    ) -> "Spectra":
        """Of rows that first lose `terms` of trend, and are windowed and padded."""
        # On a GPU the copy also aligns a view that starts at an odd element.
        whole = size % 2 or (target == "cpu" and x.shape[1] == size and x.dtype == mx.float32)
        if window is not None or terms or not whole:
            x = launch_taper(target, x, size, window, terms)
        pairs = complex_fft(target, as_complex(target, x, size) if size % 2 else x)
        return Spectra(target, pairs, size, size % 2 == 0)

    def bins(self, power: bool = False, folded: bool = False) -> mx.array:
        """The floats of the bins of non-negative frequency, or their power."""
        count = self.size // 2 + 1
        template = {"POWER": power, "FOLDED": folded}
        inputs = [self.pairs, self._roots(), integers(self.size)]
        return self._launch(_BINS, inputs, count if power else 2 * count, count, template)

    def inverse(self, size: int, gains: mx.array | None = None, factors: Factors = Factors()) -> mx.array:  # noqa: B008
        """`irfft` of as many bins as there are gains, times those. They are [bins] or [rows, bins]."""
        even = size % 2 == 0
        points = size // 2 if even else size
        kept = (
            min(self.pairs.shape[1] // 2 + self.packed, size // 2 + 1) if gains is None else gains.shape[-1]
        )
        sizes = integers(self.size, size, kept)
        inputs = [
            self.pairs,
            sizes if gains is None else gains.view(mx.float32),
            self._roots(),
            _half_roots(size) if even else sizes,
            sizes,
            floats(*factors),
        ]
        template = {
            "EVEN": even,
            "GAINS": 0 if gains is None else 1 + is_complex(gains),
            "BY_ROW": gains is not None and gains.ndim == 2,
        }
        samples = complex_fft(
            self.target, self._launch(_REWEIGH, inputs, 2 * points, points // 2 + 1, template)
        )
        return samples if even else samples.view(mx.complex64).real

    def _roots(self) -> mx.array:
        return _half_roots(self.size) if self.packed else self.pairs

    def _launch(
        self, kernel: Kernel, inputs: list[mx.array], width: int, bins: int, template: Mapping[str, int]
    ) -> mx.array:
        rows = len(self.pairs)
        # A GPU's thread reads each table once for several rows.
        held, threads, together = (512, 1, 1) if self.target == "cpu" else (1, _THREADS, 4 if rows > 2 else 1)
        return kernel(
            self.target,
            inputs,
            [((rows, width), mx.float32)],
            groups=(ceil_div(bins, held * threads) * ceil_div(rows, together), 1, 1),
            threads=threads,
            template={**template, "PACKED": self.packed, "HELD": held, "ROWS": together},
        )[0]


@cached
def _half_roots(size: int) -> mx.array:
    return as_pairs(unit_roots(size // 2 + 1, size))
