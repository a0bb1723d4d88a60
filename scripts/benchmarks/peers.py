"""Times the libraries that the signal functions are measured against."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from harness import ON_GPU, measure

SHAPES = ((64, 1 << 20), (1, 1 << 24), (4096, 4096), (8, 4000))


def optional(name: str) -> ModuleType | None:
    """A peer's module, if it is installed."""
    return import_module(name) if find_spec(name.partition(".")[0]) else None


def _wait() -> None:
    if ON_GPU and "cupy" in sys.modules:
        sys.modules["cupy"].cuda.Device().synchronize()
    if ON_GPU and "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        sys.modules["torch"].cuda.synchronize()


def peer_ms(call: Callable[[], object], seconds: float = 0.1) -> float:
    """Milliseconds for one call of SciPy, CuPy or PyTorch, waited for."""
    return measure(lambda: (call(), _wait()), seconds)


def fastest(calls: Mapping[str, Callable[[], object]]) -> tuple[str, float]:
    """The name and milliseconds of the quickest of several peers. One that fails is named and left out."""
    times = {}
    for name, call in calls.items():
        try:
            times[name] = peer_ms(call)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
    return min(times.items(), key=lambda entry: entry[1], default=("none runs", float("nan")))
