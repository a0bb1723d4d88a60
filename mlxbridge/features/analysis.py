"""The checked arguments of a spectrogram, which serve a whole signal and a stream alike."""

from dataclasses import dataclass, replace
from math import inf, prod
from typing import Literal, get_args

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.limits import checked_points, positive
from mlxbridge.common.magnitude import magnitude
from mlxbridge.common.sparse import SparseMatrix
from mlxbridge.signal.extension import extend
from mlxbridge.signal.spectral.spectra import Transform
from mlxbridge.signal.windows import Window, WindowLike

Log = bool | Literal["db"]
PadMode = Literal["constant", "reflect", "edge", "symmetric"]

DB_FLOOR = 1e-10
_LN_FLOOR = 1e-8


@dataclass(frozen=True, eq=False)
class Analysis:
    """Frame, transform, raise to a power, sum into bands, and take the logarithm."""

    transform: Transform
    window: mx.array
    margin: int
    pad_mode: PadMode
    power: float | None
    log: Log
    floor: float
    bank: SparseMatrix | None = None

    @staticmethod
    def of(
        n_fft: int,
        hop_length: int,
        window: WindowLike,
        win_length: int | None,
        center: bool,
        pad_mode: PadMode,
        power: float | None,
        log: Log,
        floor: float | None,
        samples: int = 0,
    ) -> "Analysis":
        n_fft = checked_points(n_fft, "n_fft", samples)
        hop = checked_points(hop_length, "hop_length", samples)
        if power is not None and not 0 < power < inf:
            raise ValueError(f"power must be positive, got {power}")
        if pad_mode not in get_args(PadMode):
            raise ValueError(f"pad_mode must be one of {', '.join(get_args(PadMode))}; got {pad_mode!r}")
        if log not in (True, False, "db"):
            raise ValueError(f"log must be True, False or 'db', got {log!r}")
        if log and power is None:
            raise ValueError("log needs a power: with power=None the spectrum is complex")
        if floor is None:
            floor = DB_FLOOR if log == "db" else _LN_FLOOR
        elif not log:
            raise ValueError("floor has no effect without log")
        transform = Transform(hop, n_fft, fixed_window=not isinstance(window, mx.array))
        taper = _centred_window(window, win_length, n_fft)
        return Analysis(
            transform, taper, n_fft // 2 if center else 0, pad_mode, power, log, checked_floor(floor)
        )

    def with_bank(self, bank: SparseMatrix) -> "Analysis":
        if self.power is None:
            raise ValueError("mel bands sum a power of the magnitudes, so power cannot be None")
        return replace(self, bank=bank)

    def __call__(self, x: mx.array) -> mx.array:
        """A whole signal [..., samples] to [..., frames, bins]."""
        needed = max(self.window.size - 2 * self.margin, 1)
        if x.ndim == 0 or x.shape[-1] < needed:
            raise ValueError(f"x of shape {x.shape} is too short: one frame needs {needed} samples")
        rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
        if self.pad_mode == "constant":
            y = self.of_frames(rows, centred=self.margin > 0)
        else:
            y = self.of_frames(extend(rows, self.margin, self.margin, self.pad_mode))
        return y.reshape(*x.shape[:-1], *y.shape[1:])

    def of_frames(self, rows: mx.array, centred: bool = False) -> mx.array:
        """Every frame that fits in the rows, which `centred` extends with zeros."""
        transform = self.transform._replace(centred=True) if centred else self.transform
        values = raised_spectra(transform, rows, self.window, self.power)
        if self.bank is not None:
            values = self.bank.apply(values)
        if self.log == "db":
            return 10 * mx.log10(mx.maximum(values, self.floor))
        return mx.log(values + self.floor) if self.log else values


def signal_and_length(x: ArrayLike, name: str = "x") -> tuple[mx.array, int]:
    signal = as_float(x, name)
    return signal, signal.shape[-1] if signal.ndim else 0


def checked_floor(floor: float) -> float:
    if not (floor == 0 or np.finfo(np.float32).tiny <= floor < inf):
        raise ValueError(f"floor must be zero, or positive and within float32's range; got {floor}")
    return float(floor)


def raised_spectra(transform: Transform, rows: mx.array, window: mx.array, power: float | None) -> mx.array:
    """A power of the spectra's magnitudes, or for None the spectra."""
    if power == 2:
        return transform(rows, window, "power")
    spectra = transform(rows, window, "complex")
    if power is None:
        return spectra
    sizes = magnitude(spectra)
    if power == 1:
        return sizes
    # Silence would have an infinite gradient under a power below one.
    silent = sizes == 0
    return mx.where(silent, 0, mx.where(silent, 1, sizes) ** power)


def _centred_window(window: WindowLike, win_length: int | None, n_fft: int) -> mx.array:
    taper = Window.of(window, n_fft if win_length is None else positive(win_length, "win_length"))
    if win_length not in (None, taper.length):
        raise ValueError(f"the window has {taper.length} values, but win_length is {win_length}")
    spare = n_fft - taper.length
    if spare < 0:
        raise ValueError(f"the window has {taper.length} values, more than n_fft = {n_fft}")
    return extend(taper.scaled(), spare // 2, spare - spare // 2, "constant")
