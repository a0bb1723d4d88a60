"""Where a kernel runs, and the per-thread switch that forces a path."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, get_args

import mlx.core as mx

Backend = Literal["auto", "portable", "emulator"]
Target = Literal["metal", "cuda", "cpu", "emulator"]

_backend: ContextVar[Backend] = ContextVar("mlxbridge.backend", default="auto")
current_backend = _backend.get

# What this machine really has, whatever `patch_metal_kernel` later makes MLX say.
GPU: Target | None = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Choose how kernels run, inside a `with` block and in this thread alone.

    Args:
        name: "auto", the default, runs kernels on MLX's default device. "portable" runs mlxbridge's
            functions as plain MLX ops, which `mx.export_function` needs, and leaves your own kernels on the
            default device. "emulator" runs every kernel in the strict Metal emulator, which raises
            `KernelError` for what a Mac would refuse or leave undefined.

    Returns:
        A context manager. A function under `mx.compile` keeps the choice that held when it was traced.

    Example:
        >>> import mlxbridge
        >>> with mlxbridge.backend("portable"):
        ...     mlxbridge.signal.lfilter([1], [1, -0.5], [1.0, 0.0, 0.0]).tolist()
        [1.0, 0.5, 0.25]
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
    return GPU if GPU and (device or mx.default_device()).type == mx.gpu else "cpu"


def memory_bytes(device_info: Mapping[str, Any]) -> int:
    """The memory of the device that MLX describes so. For the CPU, that is the machine's."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(device_info.get("total_memory") or device_info.get("memory_size") or host)
