"""Sizes and digests of saved folders."""

from pathlib import Path

import xxhash

_BLOCK = 1 << 20


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_in(folder))


def digest(file: Path) -> str:
    """XXH3's 128 bits, which show damage at several gigabytes a second, but are no proof against forgery."""
    state = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(_BLOCK):
            state.update(block)
    return state.hexdigest()


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
