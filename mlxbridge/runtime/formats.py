"""The formats that programs can be written in. No other file of the runtime knows any of them."""

from pathlib import Path
from typing import Literal

from mlxbridge.coreai.format import CoreAI
from mlxbridge.coreml.format import CoreML
from mlxbridge.formats import Format

FormatName = Literal["coreml", "coreai"]

DEFAULT: Format = CoreML()
FORMATS: dict[str, Format] = {format.name: format for format in (DEFAULT, CoreAI())}


def format_for(destination: Path, asked: FormatName | None) -> str:
    """The format to convert to, for a program that is to be saved at `destination`."""
    implied = next((name for name, found in FORMATS.items() if found.suffix == destination.suffix), None)
    if asked and implied and asked != implied:
        raise ValueError(f"the format {asked} is saved as {FORMATS[asked].suffix}, not as {destination.name}")
    return asked or implied or DEFAULT.name


def format_of(package: Path) -> Format:
    """By what it holds, since a download cache may give it any name; failing that, by its suffix."""
    holding = [found for found in FORMATS.values() if (package / found.program_files[0]).exists()]
    named = [found for found in FORMATS.values() if found.suffix == package.suffix]
    return [*holding, *named, DEFAULT][0]
