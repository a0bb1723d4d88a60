"""Core AI behind the interface that conversion knows. coreai-core is imported only once it is needed."""

from collections.abc import Mapping
from pathlib import Path

from mlxbridge.coreai import library, runner
from mlxbridge.coreai.asset import HASH, METADATA, PROGRAM, Asset
from mlxbridge.coreai.vocabulary import VOCABULARY, narrow_codes
from mlxbridge.coreai.workload import workload
from mlxbridge.errors import ConversionError
from mlxbridge.formats import Compression, Entry, Interface, Model, Opening, WeightReport


class CoreAI:
    name = "coreai"
    suffix = ".aimodel"
    vocabulary = VOCABULARY
    is_readable = False
    # One file holds both the ops and the weights.
    weight_files = (PROGRAM,)
    program_files = (PROGRAM,)
    files = (METADATA, PROGRAM, HASH)

    def is_native(self) -> bool:
        return runner.is_native()

    def require(self, compression: Compression | None) -> None:
        library.require()
        if compression in ("palette4", "palette6"):
            raise narrow_codes(str(compression))

    def write(
        self, path: Path, functions: Mapping[str, Entry], compression: Compression | None
    ) -> WeightReport:
        self.require(compression)
        if any(entry.lowered.images for entry in functions.values()):
            raise ConversionError(
                "Core AI's runtime takes images only on Apple's systems, so an Image could not be checked: "
                "pass the pixels as an array"
            )
        from mlxbridge.coreai.writer import write_asset

        weights = write_asset(path, functions, compression)
        Asset(path).set_workloads({name: workload(entry.lowered) for name, entry in functions.items()})
        return weights

    def relabel(self, path: Path, default_function: str, metadata: Mapping[str, str]) -> None:
        """Core AI has no default function."""
        Asset(path).set_metadata(metadata)

    def metadata(self, path: Path) -> dict[str, str]:
        return Asset(path).metadata

    def interfaces(self, path: Path) -> dict[str, Interface]:
        return Asset(path).interfaces()

    def open(self, path: Path, function: str, opening: Opening) -> Model:
        from mlxbridge.coreai.model import CoreAIModel

        return CoreAIModel(path, function, opening)
