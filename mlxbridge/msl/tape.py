"""Repeats what a call added to MLX's graph, without running its Python, through host/tape.h."""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence

import mlx.core as mx

from mlxbridge.arrays import alias
from mlxbridge.msl.node import connected_library

Arrays = Sequence[mx.array]

_BLANK = mx.array(0)


class Tape:
    """What `function` does to arrays like `examples`.

    It is given arrays that have no values and cannot get any, so it raises if it tries to read one.
    Constants that are among `lent` do not count toward the memory that a tape may keep.
    """

    def __init__(self, function: Callable[..., Arrays], examples: Arrays, lent: Arrays) -> None:
        library = connected_library()
        inputs = [alias(x) for x in examples]
        library.msl_forget_values(_handles(inputs), len(inputs))
        outputs = function(*inputs)
        self._outputs = len(outputs)
        self._replay = library.msl_replay
        handles = _handles([*inputs, *outputs, *lent])
        address = library.msl_record(handles, len(inputs), len(outputs), len(lent))
        if not address:
            raise MemoryError("the tape would keep too much alive")
        self._tape = ctypes.c_void_p(address)
        weakref.finalize(self, library.msl_erase, self._tape)

    def __call__(self, inputs: Arrays) -> tuple[mx.array, ...]:
        outputs = tuple([alias(_BLANK) for _ in range(self._outputs)])
        self._replay(self._tape, _handles((*inputs, *outputs)), len(inputs))
        return outputs


def _handles(arrays: Iterable[mx.array]) -> bytes:
    return array("q", map(id, arrays)).tobytes()
