"""Runs one MSL source on Metal, CUDA, the CPU and a strict emulator."""

from mlxbridge.errors import KernelError
from mlxbridge.msl.target import Target, backend, choose_target, current_backend


class CannotLaunch(KernelError):
    pass


__all__ = ["CannotLaunch", "Target", "backend", "choose_target", "current_backend"]
