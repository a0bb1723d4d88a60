"""Windows as SciPy's functions take them, scaled for a spectrum or a density."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias, TypeVar

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.tables import cached

T = TypeVar("T")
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


def _cached_if_named(method: Callable[..., T]) -> Callable[..., T]:
    by_name = cached(lambda length, name, *args: method(Window(length, name), *args))

    @wraps(method)
    def call(window: "Window", *args: Hashable) -> T:
        return by_name(window.length, window.name, *args) if window.given is None else method(window, *args)

    return call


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

    def _norm(self, scaling: str | None, fs: float) -> Any:
        if scaling is None:
            return 1.0
        values = self.values()
        return (fs * (values * values).sum()) ** 0.5 if scaling == "density" else abs(values.sum())

    @_cached_if_named
    def norm(self, scaling: str, fs: float) -> mx.array:
        """What SciPy divides a transform by, for "spectrum" or "density"."""
        return as_float(self._norm(scaling, fs), "window")

    @_cached_if_named
    def scaled(self, scaling: str | None = None, fs: float = 1.0, gain: float = 1.0) -> mx.array:
        """The window with that division folded in, times `gain`."""
        return as_float(self.values() * (gain / self._norm(scaling, fs)), "window")

    @_cached_if_named
    def least_energy(self, hop: int, count: int, trimmed: bool) -> np.floating:
        """The smallest sum of squared weights that `count` frames give to any sample."""
        span = ceil_div(self.length, hop)
        # More frames than this only repeat the middle.
        count = min(count, 2 * span + 1)
        squares = np.zeros((span + 2 * count - 1) * hop)
        squares[count * hop : count * hop + self.length] = np.asarray(self.values()) ** 2
        running = squares.reshape(-1, hop).cumsum(axis=0)
        energy: np.ndarray = (running[count:] - running[:-count]).ravel()
        margin = self.length // 2 if trimmed else 0
        return energy[margin : self.length + (count - 1) * hop - margin].min(initial=np.inf)
