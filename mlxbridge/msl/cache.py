"""Compiled kernels on disk: private to the user, written atomically, checked before use, bounded."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from mlxbridge.errors import KernelError

MAX_ENTRIES = 2048


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def folder() -> Path:
    """Where entries are kept. Code is loaded from it, so nobody else may be able to write there."""
    root = os.environ.get("MLXBRIDGE_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mlxbridge"
    )
    path = Path(root, "kernels").expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return _folder_for_this_process()
    info = path.stat()
    if info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise KernelError(
            f"the kernel cache {path} must belong to this user alone: remove it, or set MLXBRIDGE_CACHE"
        )
    return path


@cache
def _folder_for_this_process() -> Path:
    """For a home folder that is read-only, as in many containers."""
    path = tempfile.mkdtemp(prefix="mlxbridge-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def fetch(key: str, build: Callable[[Path], None]) -> Path:
    """The entry for `key`; `build(path)` writes it if there is no sound one.

    An entry is named KEY.CHECKSUM.bin, because loading a truncated library can crash the process.
    """
    home = folder()
    for entry in home.glob(f"{key}.*.bin"):
        with suppress(FileNotFoundError):
            if entry.name == f"{key}.{digest(entry.read_bytes())}.bin":
                entry.touch()
                return entry
            entry.unlink()
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        built = Path(scratch, "kernel.bin")
        build(built)
        entry = built.replace(home / f"{key}.{digest(built.read_bytes())}.bin")
    _drop_least_recently_used(home)
    return entry


def _drop_least_recently_used(home: Path) -> None:
    entries = list(home.glob("*.bin"))
    if len(entries) > MAX_ENTRIES:
        # Another process may be doing the same.
        with suppress(FileNotFoundError):
            for entry in sorted(entries, key=lambda path: path.stat().st_mtime)[: -MAX_ENTRIES * 3 // 4]:
                entry.unlink()
