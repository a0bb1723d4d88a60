"""Reads and labels a saved .aimodel, whichever tool wrote it."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlxbridge.coreai.library import authoring, require_text
from mlxbridge.errors import PackageError
from mlxbridge.formats import Feature, Interface, Workload

METADATA = "metadata.json"
PROGRAM = "main.mlirb"
HASH = "main.hash"

# The keys of a program's metadata that fill fields of Core AI's own.
_FIELDS = {
    "author": "author",
    "license": "license",
    "licence": "license",
    "description": "model_description",
    "short_description": "model_description",
}
# The public API cannot list a function's ops, so what they add up to is noted as they are written.
_WORKLOADS = "mlxbridge.workloads"
# As a summary describes a feature: "NDArray (Float16, 1 × ? × 64)".
_ARRAY = re.compile(r"NDArray \((Bool|U?Int(?:8|16|32|64)|Float(?:16|32|64))(?:, (.*))?\)")


class Asset:
    """Raises PackageError for a folder that is not one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        assets = authoring().AIModelAsset
        require_text(str(path), "a path")
        for name in (METADATA, PROGRAM, HASH):
            if not (path / name).is_file():
                raise PackageError(f"{path} is not a Core AI model: it has no {name}")
        try:
            self.loaded = assets.load(path)
        except RuntimeError as error:
            raise PackageError(f"cannot read {path}: {error}") from None

    def checked_digest(self) -> bytes:
        """Call this before the program is parsed, since a damaged one can crash the parser."""
        with (self.path / PROGRAM).open("rb") as file:
            found = hashlib.file_digest(file, "sha256").digest()
        if found != (self.path / HASH).read_bytes():
            raise PackageError(f"cannot read {self.path}: its {PROGRAM} is truncated or damaged")
        return found

    @property
    def metadata(self) -> dict[str, str]:
        stored = self.loaded.metadata
        custom = stored.creator_defined_metadata.items()
        found = {k: v if isinstance(v, str) else json.dumps(v) for k, v in custom if k != _WORKLOADS}
        for key, field in _FIELDS.items():
            if getattr(stored, field) and field not in {_FIELDS.get(other.lower()) for other in found}:
                found[key] = getattr(stored, field)
        return found

    def set_metadata(self, metadata: Mapping[str, str]) -> None:
        for text in (*metadata, *metadata.values()):
            require_text(text, "metadata")

        def update(stored: Any) -> None:
            for key in set(stored.creator_defined_metadata) - {_WORKLOADS}:
                stored.remove_custom(key)
            for field in _FIELDS.values():
                setattr(stored, field, "")
            for key, text in metadata.items():
                stored.set_custom(key, text)
                if key.lower() in _FIELDS:
                    setattr(stored, _FIELDS[key.lower()], text)

        self.loaded.update_metadata(update)

    def workload(self, function: str) -> Workload:
        """Nothing, for another tool's."""
        try:
            return Workload(*map(int, self.loaded.metadata.creator_defined_metadata[_WORKLOADS][function]))
        except (LookupError, TypeError, ValueError):
            return Workload()

    def set_workloads(self, workloads: Mapping[str, Workload]) -> None:
        counts = {name: list(workload) for name, workload in workloads.items()}
        self.loaded.update_metadata(lambda stored: stored.set_custom(_WORKLOADS, counts))

    def summary(self) -> Any:
        self.checked_digest()
        try:
            summary = self.loaded.summary()
        except RuntimeError as error:
            raise PackageError(f"cannot read {self.path}: {error}") from None
        if not (summary and summary.function_names):
            raise PackageError(f"cannot read {self.path}: Core AI finds no function in its {PROGRAM}")
        return summary

    def interfaces(self) -> dict[str, Interface]:
        """Core AI counts ops for a whole asset, so each function lists those of all."""
        summary = self.summary()
        ops = [op for op, count in summary.operation_distribution if op != "constant" for _ in range(count)]
        return {
            name: Interface(
                _features(summary.function_inputs(name)), _features(summary.function_outputs(name)), ops
            )
            for name in sorted(summary.function_names, key=lambda name: name != "main")
        }


def _features(described: list[tuple[str, str]]) -> list[Feature]:
    features = []
    for name, kind in described:
        if not (found := _ARRAY.fullmatch(kind)):
            raise PackageError(f"only arrays of NumPy's real types can be passed, and {name} is {kind}")
        shape = tuple(int(size) if size.isdigit() else None for size in (found[2] or "").split(" × ") if size)
        features.append(Feature(name, shape, np.dtype(found[1].lower())))
    return features
