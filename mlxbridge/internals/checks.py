"""Quick checks that MLX still behaves as mlxbridge assumes, so that a new release cannot mislead it."""

from collections.abc import Callable
from contextvars import Context
from functools import cache, wraps

import mlx.core as mx

from mlxbridge.errors import MLXBridgeError


def assumption(behaviour: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turn a test of MLX's `behaviour` into a function that raises if it fails. A pass is remembered."""

    def decorate(holds: Callable[[], bool]) -> Callable[[], None]:
        @cache
        @wraps(holds)
        def check() -> None:
            message = (
                f"MLX {mx.__version__} has changed {behaviour}, "  # type: ignore[attr-defined]
                "which mlxbridge relies on: install the MLX version that mlxbridge asks for"
            )
            try:
                # In an empty context, where no capture that is under way intercepts it.
                passed = Context().run(holds)
            except Exception as error:
                raise MLXBridgeError(f"{message} ({error})") from error
            if not passed:
                raise MLXBridgeError(message)

        return check

    return decorate
