"""Frame, detrend, window and transform: the step that every short-time function shares."""

from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.limits import check_values
from mlxbridge.common.magnitude import squared_magnitude
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import floats, integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.extension import extend
from mlxbridge.signal.spectral import fft, tile_fft
from mlxbridge.signal.spectral.fft import mirror_counts
from mlxbridge.signal.spectral.frames import frame, frame_count, launch_overlap_add
from mlxbridge.signal.spectral.half_spectrum import Form, rfft
from mlxbridge.signal.spectral.taper import remove_trend

Output = Literal["complex", "folded complex", "power", "summed power"]

_KERNEL = Kernel(
    "signal/spectral/frame_spectra", inputs=("x", "window", "table", "geometry", "retained"), outputs=("out",)
)
_GRADIENT = Kernel("signal/spectral/frame_gradient", inputs=(*_KERNEL.inputs, "cotangent"), outputs=("out",))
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
    is_power = output in ("power", "summed power")
    if transform.one_sided:
        form: Form = "complex" if not is_power else "folded power" if transform.folded else "power"
        values = rfft(frames, transform.nfft, terms, window, transform.fixed_window, form)
    else:
        values = fft.fft(remove_trend(frames, terms) * window, transform.nfft)
        values = squared_magnitude(values) if is_power else values
    if output == "folded complex":
        return (values * mirror_counts(transform.nfft),)
    return (long_sum(values, axis=1) if output == "summed power" else values,)


def _emphasised(frames: mx.array, emphasis: float) -> mx.array:
    earlier = mx.concatenate([frames[..., :1], frames[..., :-1]], axis=-1)
    return (frames - earlier) + (1 - emphasis) * earlier


class _Frames(NamedTuple):
    """How the kernels go through the frames of x."""

    x: mx.array
    hop: int
    per_row: int
    summed: bool  # over several frames

    @staticmethod
    def of(target: Target, x: mx.array, window: mx.array, transform: Transform, output: Output) -> "_Frames":
        samples = x.shape[1]
        before, after = transform.zeros(window)
        count = frame_count(before + samples + after, window.size, transform.hop)
        # Rows of one frame would leave most of a GPU's tile empty, so they become the frames of one row.
        if target != "cpu" and count == 1 and not after and samples <= _LONGEST_HOP and x.size < 2**31:
            return _Frames(x.reshape(1, -1), samples, len(x), False)
        return _Frames(x, transform.hop, count, output == "summed power" and count > 1)

    def groups(self, target: Target, share: int) -> tuple[int, int, int]:
        """The CPU's tiles run on from one row into the next."""
        if target == "cpu" and not self.summed:
            return ceil_div(len(self.x) * self.per_row, share), 1, 1
        return ceil_div(self.per_row, share), len(self.x), 1


def _run(
    target: Target, x: mx.array, window: mx.array, transform: Transform, output: Output, *cotangent: mx.array
) -> mx.array:
    """The floats of the result, or given its cotangent, the gradient of each frame."""
    frames = _Frames.of(target, x, window, transform, output)
    tiling = tile_fft.tiling(transform.nfft, target)
    power = output in ("power", "summed power")
    adds_up = frames.summed and not cotangent
    share = tiling.frames * (_tiles_per_sum(len(x) * frames.per_row // tiling.frames) if adds_up else 1)
    groups = frames.groups(target, share)
    count = groups[0] if adds_up else frames.per_row * len(frames.x) // len(x)
    width = window.size if cotangent else (transform.nfft // 2 + 1) * (1 if power else 2)
    geometry = integers(frames.hop, transform.zeros(window)[0], frames.per_row, share)
    return (_GRADIENT if cotangent else _KERNEL)(
        target,
        [frames.x, window, tiling.table, geometry, floats(1 - transform.emphasis), *cotangent],
        [((len(x), count, width), mx.float32)],
        groups=groups,
        threads=tiling.threads,
        template={
            **tiling.template,
            "TREND": cast(int, transform.trend),
            "PADDED": window.size < transform.nfft,
            "EMPHASIS": bool(transform.emphasis),
            "POWER": power,
            "SUM": frames.summed,
            "FOLDED": (transform.folded and power) or output == "folded complex",
        },
    )[0]


def _tiles_per_sum(tiles: int) -> int:
    """Longer sums leave less to add afterwards, but fewer groups to fill the device."""
    return min(max(tiles // 4096, 4), 32)


def _launch(target: Target, x: mx.array, window: mx.array, *, transform: Transform, output: Output) -> Arrays:
    floats = _run(target, x, window, transform, output)
    if output == "summed power":
        return (long_sum(floats, axis=1),)
    return (floats if output == "power" else floats.view(mx.complex64),)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, _: Arrays, *, transform: Transform, output: Output
) -> tuple[mx.array, None]:
    x, window = operands
    frames = _run(target, x, window, transform, output, cotangents[0].view(mx.float32))
    dx = launch_overlap_add(target, frames, window.size, transform.hop, x.shape[1], trimmed=transform.centred)
    return dx, None


_FUSED = Op("frame_spectra", _portable, _launch, _backward, batched=(0,), float32=True, replay=True)
_COMPOSED = Op("composed_spectra", _portable, float32=True)
