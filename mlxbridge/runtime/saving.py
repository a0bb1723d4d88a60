"""Saves a program as a plain .mlpackage, or as an .mlxbridge bundle of packages and MLX segments."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path, PurePath

import mlx.core as mx

from mlxbridge.coreml.reader import read_package
from mlxbridge.coreml.stored import PackageError
from mlxbridge.coreml.writer import PACKAGE_FILES, copy_package, relabel_package
from mlxbridge.errors import ConversionError, MLXBridgeError
from mlxbridge.runtime import bundle, manifest
from mlxbridge.runtime.atomic import replacing
from mlxbridge.runtime.function import Function

_FINDER_FILE = ".DS_Store"


def package_metadata(functions: Mapping[str, Function], metadata: Mapping[str, str]) -> dict[str, str]:
    """What a package's own metadata holds. One that is a whole program carries the manifest."""
    if any(function.plan.is_hybrid for function in functions.values()):
        return dict(metadata)
    described = manifest.describe(functions, metadata, lambda _: ".", {})
    return {**metadata, manifest.FORMAT: json.dumps(described, separators=(",", ":"))}


def check_destination(path: str | PathLike[str]) -> Path:
    """Where `path` leads, if a program may be saved there."""
    target = Path(path).expanduser()
    if target.suffix not in (".mlpackage", ".mlxbridge"):
        raise ValueError(f"a program is saved as .mlpackage or .mlxbridge, not as {target.name!r}")
    if target.exists() and not _is_replaceable(target):
        raise MLXBridgeError(
            f"{target} holds something that mlxbridge did not write: move it, or choose another name"
        )
    return target


def save(functions: Mapping[str, Function], metadata: Mapping[str, str], path: str | PathLike[str]) -> None:
    target = check_destination(path)
    if any(function.precision is None for function in functions.values()):
        raise MLXBridgeError("this package was made by another tool: copy its folder instead of saving it")
    reasons = [why for f in functions.values() for s in f.mlx_segments for why in s.why.split("; ")]
    if target.suffix == ".mlpackage" and reasons:
        raise ConversionError(
            f"An .mlpackage cannot hold the parts that run in MLX: {'; '.join(dict.fromkeys(reasons))}. "
            f"Save the program as a bundle, {target.with_suffix('.mlxbridge')}."
        )
    segments = [segment for function in functions.values() for segment in function.native_segments]
    if changed := [segment.package for segment in segments if not segment.is_unchanged()]:
        raise MLXBridgeError(f"{changed[0]} has changed since the program read it: load or convert it again")
    packages = list(dict.fromkeys(segment.package for segment in segments))
    try:
        with replacing(target.resolve()) as folder:
            if target.suffix == ".mlpackage":
                copy_package(packages[0], folder)
                # The source may describe more functions than this program kept, or other metadata.
                relabel_package(folder, segments[0].function, package_metadata(functions, metadata))
            else:
                _write_bundle(folder, functions, metadata, packages)
    except OSError as error:
        raise OSError(error.errno, f"cannot save {target}: {error.strerror}") from None


def _write_bundle(
    folder: Path, functions: Mapping[str, Function], metadata: Mapping[str, str], packages: list[Path]
) -> None:
    names = {package: f"segment{i}.mlpackage" for i, package in enumerate(packages)}
    arrays: dict[str, mx.array] = {}
    described = manifest.describe(functions, metadata, names.__getitem__, arrays)
    folder.mkdir()
    for package, name in names.items():
        copy_package(package, folder / name)
    if arrays:
        with (folder / bundle.ARRAYS).open("wb") as file:
            mx.save_safetensors(file, arrays)
        described["arrays_sha256"] = bundle.digest(folder / bundle.ARRAYS)
    (folder / bundle.MANIFEST).write_text(json.dumps(described, indent=1), encoding="utf-8")


def _is_replaceable(folder: Path) -> bool:
    """Whether it is empty, or an earlier save with nothing added, not even a folder or a link."""
    if not folder.is_dir():
        return False
    entries = {entry.relative_to(folder) for entry in folder.rglob("*") if entry.name != _FINDER_FILE}
    try:
        with manifest.reading(folder):
            files = list(map(PurePath, _own_files(folder))) if entries else []
    except (PackageError, OSError):
        return False
    return entries <= {path for file in files for path in (file, *file.parents)}


def _own_files(folder: Path) -> set[str]:
    if not bundle.is_bundle(folder):
        return set(PACKAGE_FILES) if manifest.FORMAT in read_package(folder).metadata else set()
    functions = manifest.parse((folder / bundle.MANIFEST).read_bytes())["functions"].values()
    packages = {s["package"] for function in functions for s in function["segments"] if "package" in s}
    return {
        bundle.MANIFEST,
        bundle.ARRAYS,
        *(f"{name}/{file}" for name in packages for file in PACKAGE_FILES),
    }
