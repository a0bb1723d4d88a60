"""Converting, running, saving, loading and verifying programs."""

from mlxbridge.runtime.bundle.saving import check_destination
from mlxbridge.runtime.compilation import compile
from mlxbridge.runtime.conversion.api import convert, convert_functions
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.program import Program, load
from mlxbridge.runtime.report import Report
from mlxbridge.runtime.signature import Example
from mlxbridge.runtime.verification.api import verify
from mlxbridge.runtime.wrappers import Classifier, Flexible, Image

__all__ = [
    "Classifier",
    "Example",
    "Flexible",
    "Function",
    "Image",
    "Program",
    "Report",
    "check_destination",
    "compile",
    "convert",
    "convert_functions",
    "load",
    "verify",
]
