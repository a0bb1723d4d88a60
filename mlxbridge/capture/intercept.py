"""Puts the stand-ins in place for a trace."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType

from mlxbridge.capture.custom import CustomFunctions
from mlxbridge.capture.stand_ins import STAND_INS, Trace
from mlxbridge.internals import wrappers
from mlxbridge.internals.interception import Interception
from mlxbridge.internals.patching import Replacement, patch
from mlxbridge.internals.wrappers import Callee
from mlxbridge.msl import tracing_kernels

_interception = Interception[Trace](STAND_INS)


@contextmanager
def intercepting(custom: CustomFunctions) -> Iterator[None]:
    with _interception.acting(Trace(custom.recorder, custom)), tracing_kernels():
        yield


def stand_in_for(fn: Callee) -> Callee:
    """While tracing, what stands in for `fn` if it is one of MLX's functions or a partial of one."""
    if type(fn) is partial:
        return partial(stand_in_for(fn.func), *fn.args, **fn.keywords)
    return next((dispatch for real, dispatch in _interception.pairs if real is fn), fn)


@contextmanager
def reaching_everywhere() -> Iterator[None]:
    """Scan the heap to replace earlier references too, as from `from mlx.core.linalg import solve`."""
    with _interception.acting(None), patch(_earlier_references()):
        yield


def _earlier_references() -> list[Replacement]:
    """Not those of `wrappers`, which needs the real call to tell a gradient from a checkpoint."""
    stand_ins = {id(real): dispatch for real, dispatch in _interception.pairs}
    found = []
    for holder in gc.get_referrers(*(real for real, _ in _interception.pairs)):
        if isinstance(holder, CellType):
            found.append(Replacement(holder, "cell_contents", stand_ins[id(holder.cell_contents)]))
        elif type(holder) is dict and "__wrapped__" not in holder and holder is not vars(wrappers):
            # The namespace shares the dict, so that its items can be patched as attributes.
            namespace = _Namespace()
            namespace.__dict__ = holder
            names = [key for key, x in list(holder.items()) if id(x) in stand_ins and isinstance(key, str)]
            found += [Replacement(namespace, name, stand_ins[id(holder[name])]) for name in names]
    return found


class _Namespace:
    pass
