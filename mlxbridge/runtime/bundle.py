"""Programs on disk: a plain .mlpackage, or an .mlxbridge bundle of packages and MLX segments."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxbridge.coreml.reader import read_package
from mlxbridge.coreml.stored import PackageError
from mlxbridge.errors import ConversionError, MLXBridgeError
from mlxbridge.runtime import manifest
from mlxbridge.runtime.atomic import replacing
from mlxbridge.runtime.foreign import foreign_functions
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import MLXSegment

Contents = tuple[dict[str, Function], dict[str, str]]

_MANIFEST = "manifest.json"
_ARRAYS = "arrays.safetensors"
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
    packages = list(dict.fromkeys(s.package for f in functions.values() for s in f.native_segments))
    reasons = [why for segment in _mlx_segments(functions) for why in segment.why.split("; ")]
    if target.suffix == ".mlpackage" and reasons:
        raise ConversionError(
            f"An .mlpackage cannot hold the parts that run in MLX: {'; '.join(dict.fromkeys(reasons))}. "
            f"Save the program as a bundle, {target.with_suffix('.mlxbridge')}."
        )
    if changed := [s.package for f in functions.values() for s in f.native_segments if not s.is_unchanged()]:
        raise MLXBridgeError(f"{changed[0]} has changed since the program was loaded from it: load it again")
    try:
        with replacing(target.resolve()) as folder:
            if target.suffix == ".mlpackage":
                _copy_package(packages[0], folder)
            else:
                _write_bundle(folder, functions, metadata, packages)
    except OSError as error:
        raise OSError(error.errno, f"cannot save {target}: {error.strerror}") from None


def _copy_package(source: Path, target: Path) -> None:
    """Unlike copytree, this stops at the first error, and takes no permissions from a temporary folder."""
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _write_bundle(
    folder: Path, functions: Mapping[str, Function], metadata: Mapping[str, str], packages: list[Path]
) -> None:
    names = {package: f"segment{i}.mlpackage" for i, package in enumerate(packages)}
    arrays: dict[str, mx.array] = {}
    described = manifest.describe(functions, metadata, names.__getitem__, arrays)
    folder.mkdir()
    for package, name in names.items():
        _copy_package(package, folder / name)
    if arrays:
        with (folder / _ARRAYS).open("wb") as file:
            mx.save_safetensors(file, arrays)
        described["arrays_sha256"] = _digest(folder / _ARRAYS)
    (folder / _MANIFEST).write_text(json.dumps(described, indent=1), encoding="utf-8")


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _is_replaceable(folder: Path) -> bool:
    """Whether it is empty, or an earlier save with nothing added."""
    if not folder.is_dir():
        return False
    files = {
        str(f.relative_to(folder)) for f in folder.rglob("*") if not f.is_dir() and f.name != _FINDER_FILE
    }
    try:
        with manifest.reading(folder):
            return not files or files <= _own_files(folder)
    except (PackageError, OSError):
        return False


def _own_files(folder: Path) -> set[str]:
    inner = (
        "Manifest.json",
        "Data/com.apple.CoreML/model.mlmodel",
        "Data/com.apple.CoreML/weights/weight.bin",
    )
    if not _is_bundle(folder):
        return set(inner) if manifest.FORMAT in read_package(folder).metadata else set()
    functions = manifest.parse((folder / _MANIFEST).read_bytes())["functions"].values()
    packages = {segment.get("package") for function in functions for segment in function["segments"]}
    return {_MANIFEST, _ARRAYS, *(f"{package}/{file}" for package in packages for file in inner)}


def _is_bundle(folder: Path) -> bool:
    """By listing: on a Mac's file system, a package's Manifest.json answers to "manifest.json" too."""
    return _MANIFEST in (entry.name for entry in folder.iterdir())


def read(path: str | PathLike[str], allow_kernels: bool) -> Contents:
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise PackageError(f"{folder} does not exist")
    if not folder.is_dir():
        raise PackageError(f"{folder} is a file, but an .mlpackage or .mlxbridge is a folder")
    if _is_bundle(folder):
        with manifest.reading(folder):
            return _read_bundle(folder, allow_kernels)
    if folder.suffix == ".mlxbridge" and not (folder / "Manifest.json").exists():
        raise PackageError(f"{folder} is not an mlxbridge bundle: it has no {_MANIFEST}")
    package = read_package(folder)
    metadata = dict(package.metadata)
    if manifest.FORMAT not in metadata:
        return foreign_functions(package), metadata
    with manifest.reading(folder):
        functions = manifest.functions_of(manifest.parse(metadata.pop(manifest.FORMAT)), lambda _: folder, {})
        _check_consent(functions, allow_kernels)
    return functions, metadata


def _read_bundle(folder: Path, allow_kernels: bool) -> Contents:
    described = manifest.parse((folder / _MANIFEST).read_bytes())
    arrays: Any = {}
    if "arrays_sha256" in described:
        file = _member(folder, _ARRAYS)
        if _digest(file) != described["arrays_sha256"]:
            raise PackageError(f"its {_ARRAYS} is truncated or damaged")
        arrays = mx.load(file)
    functions = manifest.functions_of(described, lambda name: _member(folder, name), arrays)
    _check_consent(functions, allow_kernels)
    return functions, {str(key): str(value) for key, value in described["metadata"].items()}


def _member(folder: Path, name: str) -> Path:
    member = folder / name
    # Download caches link files to a store of their own, but never folders.
    if Path(name).name != name or name in ("", "..") or (member.is_symlink() and member.is_dir()):
        raise PackageError(f"its manifest points outside the bundle, to {name!r}")
    if not member.exists():
        raise PackageError(f"its {name} is missing")
    return member


def _mlx_segments(functions: Mapping[str, Function]) -> list[MLXSegment]:
    return [s for function in functions.values() for s in function.plan.segments if isinstance(s, MLXSegment)]


def _check_consent(functions: Mapping[str, Function], allow_kernels: bool) -> None:
    kernels = {n.label for s in _mlx_segments(functions) for n in s.graph.nodes if n.op == "CustomKernel"}
    if kernels and not allow_kernels:
        raise PackageError(
            f"it holds code, {', '.join(sorted(kernels))}. If you trust its author, pass allow_kernels=True"
        )
