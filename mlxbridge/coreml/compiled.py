"""Compiled models, kept between runs.

Core ML caches its work for the Neural Engine by the compiled model's path, so the same package has to
land on the same path each time.
"""

import hashlib
import os
import platform
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.errors import PackageError
from mlxbridge.files import digest, files_in, size_of

_MOST_MODELS = 64
_MOST_BYTES = 16 << 30
_MARK = "coremldata.bin"  # asking for the compute plan of a folder without it aborts the process
# A model loads when it is first run, and again on another compute unit, so these must stay.
_in_use: list[Path] = []


def _fingerprint(package: Path) -> str:
    """Of the program and weights, not the manifest, whose identifiers change with every save."""
    parts = [platform.mac_ver()[0], *map(digest, files_in(package / "Data"))]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def cached_model(package: Path, user: object) -> Path:
    """The .mlmodelc of `package`, compiled now unless an earlier run did. It stays while `user` lives."""
    cache = Path.home() / "Library" / "Caches" / "mlxbridge" / "models"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    target = cache / f"{_fingerprint(package)}.mlmodelc"
    _in_use.append(target)
    weakref.finalize(user, _in_use.remove, target)
    if not (target / _MARK).is_file():
        _remove(target)
        compile_model(package, target)
        _trim(cache)
    os.utime(target)
    return target


def compile_model(package: Path, target: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source, result = package, Path(scratch) / target.name
        # coremltools goes by the name, and Core ML fails on the links that download caches are made of.
        if package.suffix != ".mlpackage" or any(file.is_symlink() for file in files_in(package)):
            source = shutil.copytree(package, Path(scratch) / "model.mlpackage")
        try:
            import_coremltools().models.utils.compile_model(str(source), str(result))
        except RuntimeError as error:
            raise PackageError(f"Core ML could not compile {package}: {error}") from error
        with suppress(OSError):  # another process got there first
            result.rename(target)
    if not (target / _MARK).is_file():
        raise PackageError(f"Core ML left no compiled model for {package} in {target}")
    return target


def checked_units(model: Path, check: str) -> str | None:
    """The compute units on which a compiled model has passed the check of this name, on this machine."""
    with suppress(OSError):
        return _record(model, check).read_text(encoding="ascii", errors="replace")
    return None


def remember_units(model: Path, check: str, units: str) -> None:
    with suppress(OSError):  # then the next process checks again
        _record(model, check).parent.mkdir(exist_ok=True)
        _record(model, check).write_text(units, encoding="ascii")


def _record(model: Path, check: str) -> Path:
    """A home folder can move to a Mac with another chip."""
    name = hashlib.sha256(f"{check} {mx.device_info().get('device_name')}".encode()).hexdigest()[:16]
    return model.with_suffix(".checks") / name


def _remove(model: Path) -> None:
    for folder in (model, model.with_suffix(".checks")):
        shutil.rmtree(folder, ignore_errors=True)


def _trim(cache: Path) -> None:
    """Drop the least recently used models past the limits."""
    with suppress(FileNotFoundError):  # another process is doing the same
        total = 0
        newest_first = sorted(cache.glob("*.mlmodelc"), key=lambda model: -model.stat().st_mtime)
        for count, model in enumerate(newest_first, 1):
            total += size_of(model)
            if model not in _in_use and (count > _MOST_MODELS or total > _MOST_BYTES):
                _remove(model)
