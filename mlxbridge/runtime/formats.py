"""The formats that programs can be written in. No other file of the runtime knows any of them."""

from pathlib import Path
from typing import Literal

from mlxbridge.coreml.format import CoreML
from mlxbridge.formats import Format

FormatName = Literal["coreml"]

DEFAULT: Format = CoreML()
FORMATS: dict[str, Format] = {DEFAULT.name: DEFAULT}


def format_of(package: Path) -> Format:
    """By its suffix. A download cache may hold a package under any name."""
    return next((found for found in FORMATS.values() if found.suffix == package.suffix), DEFAULT)
