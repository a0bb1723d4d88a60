"""Temporary folders for the packages of programs that are not saved yet.

Each process keeps them under one root, on which it holds a lock. A root that nobody has locked is left from a
process that was killed, and the next conversion removes it.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX = "mlxbridge-scratch-"
_lock = threading.Lock()
_roots: dict[int, Path] = {}


class Scratch:
    """A folder that is removed with this object, by the process that made it and not by a forked child."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(dir=_root()))
        weakref.finalize(self, _remove, self.path, os.getpid()).atexit = False


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _root() -> Path:
    with _lock:
        if os.getpid() not in _roots or not _roots[os.getpid()].is_dir():
            for abandoned in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
                _remove_unless_locked(abandoned)
            # It takes its name only once it is locked.
            unnamed = Path(tempfile.mkdtemp())
            descriptor = os.open(unnamed, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            _roots[os.getpid()] = unnamed.rename(unnamed.with_name(_PREFIX + unnamed.name))
            atexit.register(_leave, _roots[os.getpid()], descriptor)
        return _roots[os.getpid()]


def _leave(root: Path, descriptor: int) -> None:
    """A forked child shares the lock, so whichever process ends last removes the root."""
    with suppress(OSError):
        os.close(descriptor)
    _remove_unless_locked(root)


def _remove_unless_locked(root: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.getuid():
                shutil.rmtree(root)
        finally:
            os.close(descriptor)
