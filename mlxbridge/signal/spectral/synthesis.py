"""From short-time spectra back to rows: the inverse FFT, then the overlap-add that undoes the window."""

import mlx.core as mx

from mlxbridge.msl import Target
from mlxbridge.op import Arrays, Op, Operands
from mlxbridge.signal.extension import excerpt
from mlxbridge.signal.spectral.frames import launch_overlap_add, normaliser, unwindow
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft
from mlxbridge.signal.spectral.spectra import Transform


def synthesise(
    spectra: mx.array,
    window: mx.array,
    gain: mx.array,
    size: int,
    hop: int,
    trimmed: bool,
    fixed_window: bool,
) -> mx.array:
    """`unwindow` of the real frames of `size` samples whose spectra are [rows, count, bins]."""
    return (_OP if fixed_window else _form)(spectra, window, gain, size=size, hop=hop, trimmed=trimmed)[0]


def _form(
    spectra: mx.array, window: mx.array, gain: mx.array, *, size: int, hop: int, trimmed: bool
) -> Arrays:
    return (unwindow(inverse_rfft(spectra, size), window, gain, hop, trimmed),)


def _backward(
    target: Target,
    operands: Arrays,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    size: int,
    hop: int,
    trimmed: bool,
) -> Operands:
    """The transpose is a short-time transform."""
    (spectra, window, gain), (cotangent,) = operands, cotangents
    squares = mx.broadcast_to(window, (1, spectra.shape[1], window.size))
    energy = launch_overlap_add(target, squares, window, hop, cotangent.shape[1], trimmed=trimmed)
    transform = Transform(hop, size, fixed_window=True, centred=trimmed)
    bins = transform(cotangent * normaliser(gain / size, energy), window, "folded complex")
    return excerpt(bins, 0, spectra.shape[2]), None, None


_OP = Op(
    "synthesis", _form, lambda _, *arrays, **static: _form(*arrays, **static), _backward, (0,), replay=True
)
