"""Access to coreai-core, which is an optional extra."""

import asyncio
import importlib
import importlib.metadata
import os
import re
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from mlxbridge.errors import MLXBridgeError

# The ops are written around the faults of this release, so no other will do.
RELEASE = "1.0.0b3"

T = TypeVar("T")


@cache
def _imported_by() -> int:
    """The process that imported it."""
    try:
        found = importlib.metadata.version("coreai-core")
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found != RELEASE:
        instead = f", not {found}" if found else ""
        raise MLXBridgeError(
            f"Core AI needs coreai-core {RELEASE}{instead}: run `pip install 'mlxbridge[coreai]'`"
        )
    try:
        importlib.import_module("coreai.authoring")
    except ImportError as error:
        raise MLXBridgeError(f"coreai-core is installed, but does not load here: {error}") from error
    return os.getpid()


def require() -> None:
    """Raise unless this process can use it. A forked child lacks its threads, and would wait for ever."""
    if _imported_by() != os.getpid():
        raise MLXBridgeError(
            'Core AI cannot run in a process forked from one that used it: start workers with "spawn"'
        )


def authoring() -> Any:
    require()
    return importlib.import_module("coreai.authoring")


def runtime() -> Any:
    require()
    return importlib.import_module("coreai.runtime")


def require_text(text: str, what: str) -> None:
    """The runtime crashes on a string that is not Unicode, and ends one at its first NUL."""
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"for Core AI, {what} must be Unicode text without a NUL, not {text!r}")


def awaited(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since the caller's may be in an event loop, as a notebook's is."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()
