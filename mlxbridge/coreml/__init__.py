"""Core ML: lowering graphs to MIL, writing packages, and checking and running what was written."""

from mlxbridge.coreml.writer import COMPRESSIONS, Function, WeightReport, write_package
from mlxbridge.lowering import refusals

__all__ = ["COMPRESSIONS", "Function", "WeightReport", "refusals", "write_package"]
