"""Cutting rows into overlapping frames, and adding such frames back together."""

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.elementwise import THREADS, TILE, groups_for
from mlxbridge.common.tables import integers
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.rows import by_parts

_OVERLAP_ADD = Kernel(
    "signal/spectral/overlap_add", inputs=("frames", "window", "gain", "geometry"), outputs=("out",)
)

# SciPy leaves a sample unnormalised where the squared windows over it sum to no more than this.
LEAST_ENERGY = 1e-10


def frame_count(samples: int, length: int, hop: int) -> int:
    return (samples - length) // hop + 1


def frame(x: mx.array, length: int, hop: int) -> mx.array:
    """x [rows, samples] as [rows, frames, length]. Samples after the last whole frame are left out."""
    if x.shape[1] == length:
        return x[:, None]
    return _FRAME(x, length=length, hop=hop)[0]


def unwindow(frames: mx.array, window: mx.array, gain: mx.array, hop: int, trimmed: bool) -> mx.array:
    """`gain` times the rows whose windowed frames are closest to real `frames` [rows, count, width].

    Only as much of each frame as the window covers is read. `trimmed` drops half a window at each end.
    """
    return _UNWINDOW(frames, window, gain.reshape(1), hop=hop, trimmed=trimmed)[0]


def overlap_add(frames: mx.array, window: mx.array, hop: int) -> mx.array:
    """The sum of real `frames` [rows, count, width], each cut to the window and multiplied by it."""
    return _SUM(frames, window, hop=hop)[0]


def normaliser(gain: mx.array, energy: mx.array) -> mx.array:
    """What `unwindow` multiplies a sample by, given the summed squares of the windows over it."""
    return gain / mx.where(energy > LEAST_ENERGY, energy, 1)


def _frame_portable(x: mx.array, *, length: int, hop: int) -> Arrays:
    """Built from slices: `mx.as_strided` cannot be mapped, and its gradient's indices wrap at 2^31."""
    count = frame_count(x.shape[1], length, hop)
    span = ceil_div(length, hop)
    if count <= 1 + span // 16:
        return (mx.stack([x[:, i * hop : i * hop + length] for i in range(count)], axis=1),)
    # The same two ops at any length, so that one package can serve them all.
    x = mx.pad(x[:, : (count - 1) * hop + length], [(0, 0), (0, span * hop - length)])
    frames = x.reshape(x.shape[0], count + span - 1, hop)
    covered = 1
    # Each round lengthens every frame by the end of a later one, doubling the hops that it covers.
    while covered < span:
        added = min(covered, span - covered)
        frames = mx.concatenate([frames[:, :-added], frames[:, added:, -added * hop :]], axis=2)
        covered += added
    return (frames[:, :, :length],)


def _frame_view(target: Target, x: mx.array, *, length: int, hop: int) -> Arrays:
    rows, samples = x.shape
    return (mx.as_strided(x, (rows, frame_count(samples, length, hop), length), (samples, hop, 1)),)


def _frame_backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, length: int, hop: int
) -> Arrays:
    samples = operands[0].shape[1]
    return (by_parts(lambda part: launch_overlap_add(target, part, length, hop, samples), cotangents[0]),)


def launch_overlap_add(
    target: Target,
    frames: mx.array,
    window: mx.array | int,
    hop: int,
    size: int,
    gain: mx.array | None = None,
    trimmed: bool = False,
) -> mx.array:
    """Window the frames, or cut them to a length, and sum them into rows of `size` samples.

    With a gain, it goes on as `unwindow` does.
    """
    windowed = isinstance(window, mx.array)
    geometry = integers(hop, size, window.size if isinstance(window, mx.array) else window)
    # The geometry stands in for what is not read.
    return _OVERLAP_ADD(
        target,
        [frames, window if windowed else geometry, geometry if gain is None else gain, geometry],
        [((frames.shape[0], size), mx.float32)],
        groups=groups_for(size, frames.shape[0]),
        threads=THREADS,
        template={"TILE": TILE, "WINDOWED": windowed, "INVERT": gain is not None, "TRIMMED": trimmed},
    )[0]


def _overlap_add_portable(frames: mx.array, hop: int) -> mx.array:
    """The transpose of framing."""
    rows, count, length = frames.shape
    anywhere = mx.zeros((rows, length + (count - 1) * hop))
    return mx.vjp(lambda x: _frame_portable(x, length=length, hop=hop)[0], [anywhere], [frames])[1][0]


def _sum_portable(frames: mx.array, window: mx.array, *, hop: int) -> Arrays:
    return (_overlap_add_portable(frames[:, :, : window.size] * window, hop),)


def _sum_launch(target: Target, frames: mx.array, window: mx.array, *, hop: int) -> Arrays:
    return (launch_overlap_add(target, frames, window, hop, (frames.shape[1] - 1) * hop + window.size),)


def _unwindow_portable(
    frames: mx.array, window: mx.array, gain: mx.array, *, hop: int, trimmed: bool
) -> Arrays:
    length = window.size
    (sums,) = _sum_portable(frames, window, hop=hop)
    energy = _overlap_add_portable(mx.broadcast_to(mx.square(window), (1, frames.shape[1], length)), hop)
    x = sums * normaliser(gain, energy)
    margin = length // 2 if trimmed else 0
    return (x[:, margin : x.shape[1] - margin],)


def _unwindow_launch(
    target: Target, frames: mx.array, window: mx.array, gain: mx.array, *, hop: int, trimmed: bool
) -> Arrays:
    size = (frames.shape[1] - 1) * hop + (window.size % 2 if trimmed else window.size)
    if size == 0:
        return (mx.zeros((frames.shape[0], 0)),)
    return (launch_overlap_add(target, frames, window, hop, size, gain, trimmed),)


_FRAME = Op("frame", _frame_portable, _frame_view, _frame_backward, batched=(0,), replay=True)
_SUM = Op("overlap_add", _sum_portable, _sum_launch, batched=(0,), replay=True)
_UNWINDOW = Op("unwindow", _unwindow_portable, _unwindow_launch, batched=(0,), float32=True, replay=True)
