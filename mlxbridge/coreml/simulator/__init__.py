"""Runs a saved Core ML package in NumPy, with float16's rounding and overflow after every op.

It follows MIL's op definitions and shares no code with the lowering, so one misreading cannot hide in both.
"""

from mlxbridge.coreml.simulator import (  # noqa: F401  (each fills in its part of the table)
    compressed,
    elementwise,
    indexing,
    layout,
    linear,
    recurrent,
    reductions,
    resizing,
    windows,
)
from mlxbridge.coreml.simulator.machine import Observer, Simulator

__all__ = ["Observer", "Simulator"]
