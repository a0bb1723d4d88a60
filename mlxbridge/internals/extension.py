"""What C++ that extends MLX needs: its headers and library, and a way to raise Python's exceptions."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

import mlx.core as mx

_HOME = Path(mx.__file__).parent
INCLUDE = _HOME / "include"


def shared_library() -> Path | None:
    """None where MLX came without what an extension is built against, as in a frozen application."""
    found = [path for name in ("libmlx.so", "libmlx.dylib") if (path := _HOME / "lib" / name).exists()]
    return found[0] if found and (INCLUDE / "mlx" / "primitives.h").exists() else None


def messenger(fail: Callable[[str], NoReturn]) -> mx.array:
    """An array whose primitive's `vjp` calls `fail` with the text in its cotangent.

    MLX turns an exception from C++ into a RuntimeError, but one from a Python rule stays as it is.
    """
    function = mx.custom_function(lambda x: x)
    function.vjp(lambda _, text, __: fail(bytes(text).decode(errors="replace")))
    return cast(mx.array, function(mx.array(0)))
