"""Looks into what mx.compile, mx.grad, mx.vmap, mx.checkpoint and mx.custom_function return."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxbridge.internals.checks import assumption

Callee = Callable[..., Any]

# All but the custom function share this type.
TRANSFORMED: Any = type(mx.checkpoint(abs))
WRAPPERS = (TRANSFORMED, mx.custom_function)
_call = TRANSFORMED.__call__


def held_by(wrapper: Any) -> list[Any]:
    """A custom function's body and then its rules; or a transform's settings and then its function."""
    _check_order()
    return _referents(wrapper)


def is_transparent(wrapper: Any) -> bool:
    """Whether it is from mx.compile or mx.checkpoint, which change no value."""
    _check_kinds()
    return _is_transparent(wrapper)


def _referents(wrapper: Any) -> list[Any]:
    """MLX shows them to the garbage collector alone."""
    return [x for x in gc.get_referents(wrapper) if x is not type(wrapper)]


def _is_transparent(wrapper: Any) -> bool:
    """A compiled function is never called to find out: a call that stops early loses its captured state."""
    *settings, _ = _referents(wrapper)
    return not _are_axes(settings) if settings else not _is_gradient(wrapper)


def _are_axes(settings: list[Any]) -> bool:
    """mx.vmap holds trees of axes where mx.compile holds trees of state."""
    leaves = [leaf for leaf in dict(tree_flatten(settings)).values() if leaf is not None]
    return bool(leaves) and all(isinstance(leaf, int) for leaf in leaves)


def _is_gradient(wrapper: Any) -> bool:
    """A gradient refuses a lone keyword. A checkpoint passes it on, and is stopped before any Python runs."""

    class Reached(BaseException):
        pass

    def stop(frame: Any, event: str, _: Any) -> None:
        if event == "call":
            raise Reached

    previous, is_collecting = sys.getprofile(), gc.isenabled()
    try:
        gc.disable()  # a finaliser would be stopped in the function's place
        sys.setprofile(stop)
        _call(wrapper, mlxbridge_probe=None)
    except (ValueError, TypeError) as error:
        return str(error).startswith(("[grad]", "[value_and_grad]"))
    except Reached:
        pass
    finally:
        sys.setprofile(previous)
        if is_collecting:
            gc.enable()
    return False


@assumption("the order in which a wrapped function holds its parts")
def _check_order() -> bool:
    custom = mx.custom_function(abs)
    custom.vmap(max)
    custom.jvp(min)
    custom.vjp(sum)
    transformed = [transform(abs) for transform in (mx.compile, mx.checkpoint, mx.grad, mx.vmap)]
    return _referents(custom) == [abs, sum, min, max] and all(_referents(f)[-1] is abs for f in transformed)


@assumption("how mx.compile and mx.checkpoint differ from mx.grad and mx.vmap")
def _check_kinds() -> bool:
    transforms: list[Any] = [mx.compile, mx.checkpoint, mx.grad, mx.value_and_grad, mx.vmap]
    found = [_is_transparent(transform(lambda **_: None)) for transform in transforms]
    return found == [True, True, False, False, False]
