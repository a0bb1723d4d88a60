"""Reads a saved program: a plain package, or an .mlxbridge bundle of packages and MLX segments."""

import hashlib
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxbridge.errors import PackageError
from mlxbridge.files import digest
from mlxbridge.runtime.bundle import manifest
from mlxbridge.runtime.bundle.foreign import foreign_functions
from mlxbridge.runtime.formats import format_of
from mlxbridge.runtime.function import Function

Contents = tuple[dict[str, Function], dict[str, str]]

MANIFEST = "manifest.json"
ARRAYS = "arrays.safetensors"


def sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def is_bundle(folder: Path) -> bool:
    """By listing: on a Mac's file system, a package's Manifest.json answers to "manifest.json" too."""
    return MANIFEST in (entry.name for entry in folder.iterdir())


def read(path: str | PathLike[str], allow_kernels: bool) -> Contents:
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise PackageError(f"{folder} does not exist")
    if not folder.is_dir():
        raise PackageError(f"{folder} is a file, but an .mlpackage, .aimodel or .mlxbridge is a folder")
    if is_bundle(folder):
        with manifest.reading(folder):
            return _read_bundle(folder, allow_kernels)
    if folder.suffix == ".mlxbridge" and not (folder / "Manifest.json").exists():
        raise PackageError(f"{folder} is not an mlxbridge bundle: it has no {MANIFEST}")
    format = format_of(folder)
    metadata = format.metadata(folder)
    if manifest.FORMAT not in metadata:
        return foreign_functions(format, folder), metadata
    with manifest.reading(folder):
        described = manifest.parse(metadata.pop(manifest.FORMAT))
        functions = manifest.functions_of(described, lambda _: folder, {})
        _check_consent(functions, allow_kernels)
        _check_digests(folder, described["digests"])
    return functions, metadata


def _check_digests(folder: Path, digests: Mapping[str, str]) -> None:
    for name, expected in digests.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PackageError(f"its manifest points outside the bundle, to {name!r}")
        if not os.path.isfile(folder / name):
            raise PackageError(f"its {name} is missing")
        if digest(folder / name) != expected:
            raise PackageError(f"its {name} is truncated or damaged, or is from another save")


def _read_bundle(folder: Path, allow_kernels: bool) -> Contents:
    described = manifest.parse((folder / MANIFEST).read_bytes())
    arrays: Any = {}
    if "arrays_sha256" in described:
        file = _member(folder, ARRAYS)
        if sha256(file) != described["arrays_sha256"]:
            raise PackageError(f"its {ARRAYS} is truncated or damaged")
        arrays = mx.load(file)
    functions = manifest.functions_of(described, lambda name: _member(folder, name), arrays)
    _check_consent(functions, allow_kernels)
    _check_digests(folder, described["digests"])
    return functions, {str(key): str(value) for key, value in described["metadata"].items()}


def _member(folder: Path, name: str) -> Path:
    member = folder / name
    # Download caches link files to a store of their own, but never folders.
    if Path(name).name != name or name in ("", "..") or (os.path.islink(member) and member.is_dir()):
        raise PackageError(f"its manifest points outside the bundle, to {name!r}")
    if not os.path.exists(member):
        raise PackageError(f"its {name} is missing")
    return member


def _check_consent(functions: Mapping[str, Function], allow_kernels: bool) -> None:
    nodes = (node for f in functions.values() for segment in f.mlx_segments for node in segment.graph.nodes)
    kernels = {node.label for node in nodes if node.op == "CustomKernel"}
    if kernels and not allow_kernels:
        raise PackageError(
            f"it holds code, {', '.join(sorted(kernels))}. If you trust its author, pass allow_kernels=True"
        )
