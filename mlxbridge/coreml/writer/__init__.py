"""Writes .mlpackage folders.

coremltools supplies the schema and the compression, but not the builder: importing it takes longer than
a whole conversion here, it holds copies of every weight, and several of its passes change results.
"""

from mlxbridge.coreml.writer.compression import COMPRESSIONS
from mlxbridge.coreml.writer.package import (
    PACKAGE_FILES,
    Function,
    copy_package,
    relabel_package,
    write_package,
)
from mlxbridge.coreml.writer.weights import WeightReport

__all__ = [
    "COMPRESSIONS",
    "PACKAGE_FILES",
    "Function",
    "WeightReport",
    "copy_package",
    "relabel_package",
    "write_package",
]
