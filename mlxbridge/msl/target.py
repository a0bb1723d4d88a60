"""Where a kernel runs, and the per-thread switch that forces a path."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

import mlx.core as mx

Backend = Literal["auto", "portable", "emulator"]
Target = Literal["metal", "cuda", "cpu", "emulator"]

_backend: ContextVar[Backend] = ContextVar("mlxbridge.backend", default="auto")
current_backend = _backend.get

_GPU: Target = "metal" if mx.metal.is_available() else "cuda"


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Force a path in this thread.

    "auto" runs kernels on MLX's default device. "portable" runs mlxbridge's functions as plain MLX
    ops. "emulator" runs every kernel in the strict Metal emulator.
    """
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}; got {name!r}")
    token = _backend.set(name)
    try:
        yield
    finally:
        _backend.reset(token)


def choose_target(device: mx.Device | None = None) -> Target:
    """The target for a kernel launched now on `device`, or else on MLX's default device."""
    if current_backend() == "emulator":
        return "emulator"
    return _GPU if (device or mx.default_device()).type == mx.gpu else "cpu"
