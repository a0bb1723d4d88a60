"""Replaces a folder in one step, so that a save which fails or is killed leaves the previous one whole."""

import ctypes
import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to make the new folder, which takes the place of `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mlxbridge-saving-", dir=target.parent) as scratch:
        new = Path(scratch, target.name)
        yield new
        # A full disk may only show when the data is flushed.
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        try:
            new.rename(target)
        except OSError as error:
            # There is an earlier save, perhaps one that another process has only just finished.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not _swapped(new, target):
                _swap_in_two_steps(new, target)


def _swapped(first: Path, second: Path) -> bool:
    """Exchange two folders atomically, which Python has no call for. Some file systems cannot."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(first), bytes(second), _SWAP) == 0)
    return (
        hasattr(libc, "renameat2")
        and libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP) == 0
    )


def _swap_in_two_steps(new: Path, target: Path) -> None:
    previous = new.with_name("previous")
    try:
        target.rename(previous)
        new.rename(target)
    finally:
        if not target.exists():
            previous.rename(target)
