"""Windows as SciPy's functions take them, scaled for a spectrum or a density."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.ops.tables import cached

WindowLike: TypeAlias = str | tuple[Any, ...] | ArrayLike


def is_named(window: WindowLike) -> bool:
    return isinstance(window, str | tuple)


def hashable(name: Any) -> Hashable:
    """A window's name and parameters, some of which may be lists, as a cache key."""
    return tuple(map(hashable, name)) if isinstance(name, tuple | list | np.ndarray) else name


@cached
def named_window(name: Hashable, length: int) -> np.ndarray:
    """SciPy's window, periodic unless the name says otherwise. Callers must not write to it."""
    from scipy.signal import get_window

    return get_window(name, length)


@dataclass(frozen=True, eq=False)
class Window:
    """A name with a length, or given values. Values given as an MLX array stay differentiable."""

    length: int
    name: Hashable = None
    given: mx.array | np.ndarray | None = None

    @staticmethod
    def of(window: WindowLike, length_if_named: int) -> "Window":
        if is_named(window):
            return Window(length_if_named, name=hashable(window))
        checked = as_float(window, "window")
        if checked.ndim != 1 or checked.size == 0:
            raise ValueError(f"window must be 1-D and not empty, got shape {checked.shape}")
        if isinstance(window, mx.array):
            return Window(checked.size, given=checked.astype(mx.float32))
        if not np.isfinite(window).all():
            raise ValueError("window must have finite entries")
        return Window(checked.size, given=np.asarray(window, np.float64))

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.given, mx.array)

    def values(self) -> Any:
        return named_window(self.name, self.length) if self.given is None else self.given

    def norm(self, scaling: str | None, fs: float) -> Any:
        """What SciPy divides a transform by, for "spectrum" or "density"."""
        if scaling is None:
            return 1.0
        values = self.values()
        return (fs * (values * values).sum()) ** 0.5 if scaling == "density" else abs(values.sum())

    def scaled(self, scaling: str | None = None, fs: float = 1.0, gain: float = 1.0) -> mx.array:
        """The window with that division folded in, times `gain`."""
        if self.given is None:
            return _scaled_by_name(self.name, self.length, scaling, fs, gain)
        return self._scaled(scaling, fs, gain)

    def _scaled(self, scaling: str | None, fs: float, gain: float) -> mx.array:
        return as_float(self.values() * (gain / self.norm(scaling, fs)), "window")


@cached
def _scaled_by_name(name: Hashable, length: int, scaling: str | None, fs: float, gain: float) -> mx.array:
    return Window(length, name)._scaled(scaling, fs, gain)
