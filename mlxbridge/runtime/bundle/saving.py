"""Saves a program as a plain package, or as an .mlxbridge bundle of packages and MLX segments."""

import json
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path, PurePath

import mlx.core as mx

from mlxbridge.errors import ConversionError, MLXBridgeError, PackageError
from mlxbridge.files import digest
from mlxbridge.formats import Format
from mlxbridge.runtime.bundle import manifest
from mlxbridge.runtime.bundle.atomic import replacing
from mlxbridge.runtime.bundle.reading import ARRAYS, MANIFEST, is_bundle, sha256
from mlxbridge.runtime.formats import FORMATS, format_of
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import PackageSegment

BUNDLE_SUFFIX = ".mlxbridge"
_FINDER_FILE = ".DS_Store"


def check_destination(path: str | PathLike[str]) -> Path:
    """Where `path` leads, if a program may be saved there."""
    target = Path(path).expanduser()
    suffixes = sorted(format.suffix for format in FORMATS.values())
    if target.suffix not in (*suffixes, BUNDLE_SUFFIX):
        raise ValueError(
            f"a program is saved as {', '.join(suffixes)} or {BUNDLE_SUFFIX}, not as {target.name!r}"
        )
    if target.exists() and not _is_replaceable(target):
        raise MLXBridgeError(
            f"{target} holds something that mlxbridge did not write: move it, or choose another name"
        )
    return target


def save(functions: Mapping[str, Function], metadata: Mapping[str, str], path: str | PathLike[str]) -> None:
    target = check_destination(path)
    segments = [segment for function in functions.values() for segment in function.package_segments]
    _check_sources(functions, segments, target)
    if target.suffix == BUNDLE_SUFFIX:
        sources = {segment.package: segment.format for segment in segments}
        names = {package: f"segment{i}{sources[package].suffix}" for i, package in enumerate(sources)}
    else:
        names = {segments[0].package: "."}
    destination = target.resolve()
    overwritten = [segment for segment in segments if segment.package.resolve().is_relative_to(destination)]
    try:
        with replacing(destination) as folder:
            if target.suffix == BUNDLE_SUFFIX:
                _write_bundle(folder, functions, metadata, names)
            else:
                _write_package(folder, functions, metadata, segments[0])
    except OSError as error:
        raise OSError(error.errno, f"cannot save {target}: {error.strerror}") from None
    for segment in overwritten:
        segment.move_to(destination / names[segment.package])


def _check_sources(functions: Mapping[str, Function], segments: list[PackageSegment], target: Path) -> None:
    if any(function.precision is None for function in functions.values()):
        raise MLXBridgeError("this package was made by another tool: copy its folder instead of saving it")
    reasons = [why for f in functions.values() for s in f.mlx_segments for why in s.why.split("; ")]
    if target.suffix != BUNDLE_SUFFIX and reasons:
        raise ConversionError(
            f"An {target.suffix} cannot hold the parts that run in MLX: {'; '.join(dict.fromkeys(reasons))}. "
            f"Save the program as a bundle, {target.with_suffix(BUNDLE_SUFFIX)}."
        )
    if target.suffix not in (BUNDLE_SUFFIX, *(segment.format.suffix for segment in segments)):
        format = segments[0].format
        wanted = next(name for name, other in FORMATS.items() if other.suffix == target.suffix)
        raise ValueError(
            f"this is a {format.vocabulary.title} program: save it as {target.stem}{format.suffix}, "
            f'or convert it again with format="{wanted}"'
        )
    if target.suffix != BUNDLE_SUFFIX and len({segment.package for segment in segments}) > 1:
        raise ConversionError(
            f"An {target.suffix} cannot hold a program in several parts. "
            f"Save it as a bundle, {target.with_suffix(BUNDLE_SUFFIX)}."
        )
    if changed := [segment.package for segment in segments if not segment.is_unchanged()]:
        raise MLXBridgeError(f"{changed[0]} has changed since the program read it: load or convert it again")


def _copy(format: Format, source: Path, target: Path) -> None:
    """Without the source's permissions, or anything that was added to it."""
    for name in format.files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _write_package(
    folder: Path, functions: Mapping[str, Function], metadata: Mapping[str, str], first: PackageSegment
) -> None:
    _copy(first.format, first.package, folder)
    digests = {name: digest(folder / name) for name in first.format.weight_files}
    described = json.dumps(
        manifest.describe(functions, metadata, lambda _: ".", digests, {}), separators=(",", ":")
    )
    first.format.relabel(folder, first.function, {**metadata, manifest.FORMAT: described})


def _write_bundle(
    folder: Path, functions: Mapping[str, Function], metadata: Mapping[str, str], names: Mapping[Path, str]
) -> None:
    folder.mkdir()
    digests = {}
    segments = [segment for function in functions.values() for segment in function.package_segments]
    for package, name in names.items():
        first = next(segment for segment in segments if segment.package == package)
        _copy(first.format, package, folder / name)
        first.format.relabel(folder / name, first.function, metadata)
        for file in dict.fromkeys([*first.format.program_files, *first.format.weight_files]):
            digests[f"{name}/{file}"] = digest(folder / name / file)
    arrays: dict[str, mx.array] = {}
    described = manifest.describe(functions, metadata, names.__getitem__, digests, arrays)
    if arrays:
        with (folder / ARRAYS).open("wb") as opened:
            mx.save_safetensors(opened, arrays)
        described["arrays_sha256"] = sha256(folder / ARRAYS)
    (folder / MANIFEST).write_text(json.dumps(described, indent=1), encoding="utf-8")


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
    if not is_bundle(folder):
        format = format_of(folder)
        return set(format.files) if manifest.FORMAT in format.metadata(folder) else set()
    functions = manifest.parse((folder / MANIFEST).read_bytes())["functions"].values()
    packages = [s for function in functions for s in function["segments"] if "package" in s]
    return {
        MANIFEST,
        ARRAYS,
        *(f"{s['package']}/{file}" for s in packages for file in FORMATS[s["backend"]].files),
    }
