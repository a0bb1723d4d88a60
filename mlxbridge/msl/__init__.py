"""Runs one MSL source on Metal, CUDA, the CPU and a strict emulator."""

from mlxbridge.msl.builtin import Kernel
from mlxbridge.msl.dropin import MetalKernel, metal_kernel, patch_metal_kernel, tracing_kernels
from mlxbridge.msl.generated import Definition
from mlxbridge.msl.node import CORES, outside_transforms
from mlxbridge.msl.target import GPU, Target, backend, choose_target, current_backend
from mlxbridge.msl.toolchain import CannotLaunch

__all__ = [
    "CORES",
    "GPU",
    "CannotLaunch",
    "Definition",
    "Kernel",
    "MetalKernel",
    "Target",
    "backend",
    "choose_target",
    "current_backend",
    "metal_kernel",
    "outside_transforms",
    "patch_metal_kernel",
    "tracing_kernels",
]
