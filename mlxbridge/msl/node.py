"""Makes a kernel that was built for the CPU a lazy node of MLX's graph, through host/node.h."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import NoReturn

import mlx.core as mx

from mlxbridge.arrays import alias
from mlxbridge.errors import KernelError, MLXBridgeError
from mlxbridge.internals import extension
from mlxbridge.internals.checks import assumption
from mlxbridge.internals.instances import instance_offset
from mlxbridge.msl import toolchain
from mlxbridge.msl.build import Size3, buffer_parameters
from mlxbridge.msl.generated import Definition, Generated
from mlxbridge.msl.threads import once

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_SOURCE = '#include "node.h"\n'
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-pthread", "-Wno-deprecated-declarations")

_ROLES = {"pointer": 0, "scalar": 0, "shape": 1, "strides": 2, "ndim": 3}
# By the address of the C++ kernel, for its errors. A node may outlive everything else that Python had.
_defined: dict[int, Generated] = {}
_loaded = threading.Event()


class Mode(IntEnum):
    UNCHECKED = 0  # it cannot fault, so it runs in MLX's stream
    CHECKED = 1
    STRICT = 2


@once
def load_library() -> ctypes.PyDLL:
    """Calls nothing in MLX, so any thread may build and load it."""
    mlx = extension.shared_library()
    if mlx is None:
        raise toolchain.CannotLaunch("running a kernel on the CPU needs the C++ headers that MLX's wheel has")
    libraries = (str(mlx), "-Xlinker", "-rpath", "-Xlinker", str(mlx.parent))
    installed = f"// {mx.__version__} {mlx.stat().st_size}\n"  # type: ignore[attr-defined]
    path = toolchain.build_host_library(installed + _SOURCE, (*_FLAGS, f"-I{extension.INCLUDE}"), libraries)
    library = toolchain.load(path, ctypes.PyDLL)
    _loaded.set()
    return library


@cache
def load_in_background() -> None:
    """For a caller that can do without the library, and should not wait for it to be built."""

    def load() -> None:
        with suppress(KernelError, OSError):
            load_library()

    with suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=load).start()


@once
def connected_library() -> ctypes.PyDLL:
    library = load_library()
    library.msl_connect.argtypes = ctypes.c_size_t, ctypes.py_object
    library.msl_define.restype = library.msl_record.restype = ctypes.c_void_p
    library.msl_add_node.restype = ctypes.c_bool
    library.msl_connect(instance_offset(), extension.messenger(_raise))
    return library


def _raise(text: str) -> NoReturn:
    kernel, line, message = text.split(" ", 2)
    raise _defined[int(kernel)].error(message, int(line))


@assumption("how C++ adds a node to its graph, or how an error comes back from one")
def _check_nodes() -> bool:
    """The node is never evaluated, so it needs no code."""
    definition = Definition("probe", ("x",), ("y",), "")
    build = HostBuild(0, Mode.CHECKED, Generated(definition, "", "", (), frozenset()), [mx.float16])
    x, one = mx.array(0.0), (1, 1, 1)
    (y,) = build([x], [(2, 3)], one, one, None)
    try:
        mx.vjp(lambda x: build([x], [(2, 3)], one, one, None), [x], [y])
    except KernelError as error:
        return (y.shape, y.dtype) == ((2, 3), mx.float16) and "no derivative" in str(error)
    return False


@assumption("when an array counts as a tracer")
def _check_tracing() -> bool:
    answers = []

    def ask(x: mx.array) -> mx.array:
        answers.append(bool(connected_library().msl_situation() % 4))
        return x

    x = mx.array([0.0])
    mx.vjp(ask, [x], [x])
    mx.jvp(ask, [x], [x])
    mx.vmap(ask)(x)
    return answers == [True] * 3


def situation() -> int | None:
    """Stands for this thread's stream, and whether it is in a transform. None until the library is there."""
    ask = _loaded.is_set() and _situation_function()
    return ask() if ask else None


def outside_transforms() -> bool:
    """Whether this thread is known to be in no transform."""
    found = situation()
    return found is not None and found % 4 == 0


@cache
def _situation_function() -> Callable[[], int] | None:
    try:
        _check_tracing()
    except MLXBridgeError:  # a kernel on the CPU reports it, and a GPU's can do without
        return None
    return connected_library().msl_situation


def load_build(
    library: ctypes.CDLL, mode: Mode, generated: Generated, output_dtypes: Sequence[mx.Dtype]
) -> "HostBuild":
    """The kernel in `library`, which exports `msl_run`."""
    _check_nodes()
    run = ctypes.cast(library.msl_run, ctypes.c_void_p).value or 0
    return HostBuild(run, mode, generated, output_dtypes)


@cache
def _define(run: int, mode: Mode, generated: Generated) -> ctypes.c_void_p:
    definition, parameters = generated.definition, buffer_parameters(generated)
    counts = len(definition.input_names), len(definition.output_names), CORES, len(parameters)
    roles = [number for p in parameters for number in (_ROLES[p.role], p.array)]
    numbers = array("q", [mode, definition.ensure_row_contiguous, *counts, *roles])
    names = (ctypes.c_char_p * len(parameters))(*[p.name.encode() for p in parameters])
    kernel = connected_library().msl_define(ctypes.c_void_p(run), numbers.tobytes(), names)
    _defined[kernel] = generated
    return ctypes.c_void_p(kernel)


class HostBuild:
    def __init__(self, run: int, mode: Mode, generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> None:
        self.kernel = _define(run, mode, generated)
        self.add_node = connected_library().msl_add_node
        self.blanks = [mx.zeros((), dtype, stream=mx.cpu) for dtype in output_dtypes]

    def __call__(
        self,
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]:
        outputs = list(map(alias, self.blanks))
        numbers = [*grid, *threadgroup, *map(id, inputs), *map(id, outputs)]
        for shape in output_shapes:
            numbers += len(shape), *shape
        value = None if init_value is None else ctypes.byref(ctypes.c_float(init_value))
        if not self.add_node(self.kernel, array("q", numbers).tobytes(), value):
            raise ValueError(f"output_shapes must hold sizes from 0 to 2**31 - 1, got {output_shapes}")
        return outputs
