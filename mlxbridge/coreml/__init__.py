"""Core ML: lowering graphs to MIL, writing packages, and checking and running what was written."""

from mlxbridge.coreml.lowering import refusals
from mlxbridge.coreml.writer import COMPRESSIONS, Function, WeightReport, write_package

__all__ = ["COMPRESSIONS", "Function", "WeightReport", "refusals", "write_package"]
