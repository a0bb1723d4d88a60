"""Frame, detrend, window and transform: the step that every short-time function shares."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, cast

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.limits import check_values
from mlxbridge.common.magnitude import squared_magnitude
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import extend
from mlxbridge.signal.spectral import fft, tile_fft
from mlxbridge.signal.spectral.fft import mirror_counts
from mlxbridge.signal.spectral.frames import frame, frame_count, launch_overlap_add
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft, rfft
from mlxbridge.signal.spectral.taper import remove_trend

Output = Literal["complex", "power", "summed power"]

_KERNEL = Kernel(
    "signal/spectral/frame_spectra", inputs=("x", "window", "table", "geometry", "retained"), outputs=("out",)
)
# Offsets within a tile of frames are 32-bit.
_LONGEST_HOP = 1 << 24


class Transform(NamedTuple):
    """How rows become spectra.

    Attributes:
        trend: The number of polynomial terms to remove from each frame, or a function of the frames.
        one_sided: Keep the bins of non-negative frequency only. The rows must be real.
        folded: Add the power of each dropped bin to its mirror image.
        fixed_window: No gradient has to reach the window.
        centred: Half a window of zeros goes before and after each row.
        fill: How many more zeros follow.
        emphasis: After a constant trend, each sample of a frame loses this much of the one before it, and
            the first of itself. The spectra must be one-sided, and the rows need no zeros.
    """

    hop: int
    nfft: int
    trend: int | Callable[[mx.array], mx.array] = 0
    one_sided: bool = True
    folded: bool = False
    fixed_window: bool = False
    centred: bool = False
    fill: int = 0
    emphasis: float = 0.0

    def __call__(self, x: mx.array, window: mx.array, output: Output) -> mx.array:
        """x [rows, samples] to [rows, frames, bins], or to [rows, bins] for the summed power."""
        count = frame_count(x.shape[1] + sum(self.zeros(window)), window.size, self.hop)
        check_values("the transform's size and hop", len(x) * count * self.nfft, x.size)
        fits = self.nfft in tile_fft.SIZES and self.hop <= _LONGEST_HOP
        if not (fits and self.one_sided) or callable(self.trend):
            return _COMPOSED(x, window, transform=self, output=output)[0]
        if self.trend and (self.centred or self.fill):
            extended = extend(x, *self.zeros(window), "constant")
            return self._replace(centred=False, fill=0)(extended, window, output)
        op = _FUSED if self.fixed_window else _FUSED.with_portable_gradient
        return op(x, window, transform=self, output=output)[0]

    def zeros(self, window: mx.array) -> tuple[int, int]:
        margin = window.size // 2 if self.centred else 0
        return margin, margin + self.fill

    def fold(self, power: mx.array) -> mx.array:
        return power * mirror_counts(self.nfft) if self.folded else power


def _portable(x: mx.array, window: mx.array, *, transform: Transform, output: Output) -> Arrays:
    frames = frame(extend(x, *transform.zeros(window), "constant"), window.size, transform.hop)
    terms = 0 if callable(transform.trend) else transform.trend
    if callable(transform.trend):
        frames = transform.trend(frames)
    if transform.emphasis:
        frames = _emphasised(remove_trend(frames, terms), transform.emphasis)
        terms = 0
    if transform.one_sided:
        spectra = rfft(frames, transform.nfft, terms, window, transform.fixed_window)
    else:
        spectra = fft.fft(remove_trend(frames, terms) * window, transform.nfft)
    if output == "complex":
        return (spectra,)
    power = squared_magnitude(spectra)
    return (transform.fold(power if output == "power" else long_sum(power, axis=1)),)


def _emphasised(frames: mx.array, emphasis: float) -> mx.array:
    earlier = mx.concatenate([frames[..., :1], frames[..., :-1]], axis=-1)
    return (frames - earlier) + (1 - emphasis) * earlier


@cached
def _retained(emphasis: float) -> mx.array:
    # Longer than a scalar, for the reason that `integers` gives.
    return mx.array([1 - emphasis] * 4)


def _launch(target: Target, x: mx.array, window: mx.array, *, transform: Transform, output: Output) -> Arrays:
    rows, samples = x.shape
    before, after = transform.zeros(window)
    hop = transform.hop
    count = frame_count(before + samples + after, window.size, hop)
    # Rows of one frame would leave most of a tile empty, so they become the frames of one row.
    joined = count == 1 and not after and samples <= _LONGEST_HOP and x.size < 2**31
    if joined:
        x = x.reshape(1, -1)
        hop = samples
        count = rows
    frames, threads, template, table = tile_fft.tiling(transform.nfft, target)
    power = output != "complex"
    summed = output == "summed power" and not joined
    share = frames * (_tiles_per_sum(rows * count // frames) if summed else 1)
    groups = ceil_div(count, share)
    width = (transform.nfft // 2 + 1) * (1 if power else 2)
    spectra_per_row = groups if summed else count
    (out,) = _KERNEL(
        target,
        [x, window, table, integers(hop, before, count, share), _retained(transform.emphasis)],
        [((rows, 1 if joined else spectra_per_row, width), mx.float32)],
        groups=(groups, len(x), 1),
        threads=threads,
        template={
            **template,
            "TREND": cast(int, transform.trend),
            "PADDED": window.size < transform.nfft,
            "EMPHASIS": bool(transform.emphasis),
            "POWER": power,
            "SUM": summed,
            "FOLDED": transform.folded and power,
        },
    )
    if output == "summed power":
        return (long_sum(out, axis=1),)
    return (out if power else mx.view(out, mx.complex64),)


def _tiles_per_sum(tiles: int) -> int:
    """Longer sums leave less to add afterwards, but fewer groups to fill the device."""
    return min(max(tiles // 4096, 4), 32)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, _: Arrays, *, transform: Transform, output: Output
) -> tuple[mx.array, None]:
    """Each step's transpose, in reverse order."""
    x, window = operands
    (cotangent,) = cotangents
    nfft = transform.nfft
    weights = mirror_counts(nfft, nfft, -1)
    if output != "complex":
        # Folding multiplied each bin by its count, which cancels the division by it.
        weights = mirror_counts(nfft, 2 * nfft, 0 if transform.folded else -1)
        weights = weights * (cotangent if output == "power" else cotangent[:, None])
        (spectra,) = _launch(target, x, window, transform=transform, output="complex")
    frames = inverse_rfft((cotangent if output == "complex" else spectra) * weights, nfft)
    if transform.trend or transform.emphasis:
        frames = frames[..., : window.size] * window
        if transform.emphasis:
            frames = mx.vjp(partial(_emphasised, emphasis=transform.emphasis), [frames], [frames])[1][0]
        frames = remove_trend(frames, cast(int, transform.trend))
        window = mx.ones_like(window)
    dx = launch_overlap_add(target, frames, window, transform.hop, x.shape[1], trimmed=transform.centred)
    return dx, None


_FUSED = Op("frame_spectra", _portable, _launch, _backward, batched=(0,), float32=True, replay=True)
_COMPOSED = Op("composed_spectra", _portable, float32=True)
