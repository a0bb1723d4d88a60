"""Runs kernels on the CPU: one lane wide, with Metal's geometry, or in the strict emulator."""

import ctypes
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import mlx.core as mx

from mlxbridge.msl import toolchain
from mlxbridge.msl.build import Size3, buffer_parameters, count_groups, with_entry
from mlxbridge.msl.generated import Generated
from mlxbridge.msl.host_memory import HostArray, allocate, evaluate
from mlxbridge.msl.translate import translate

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Waking a worker costs about as much as one core takes over this many bytes.
_BYTES_PER_WORKER = 1 << 18

_OPTIMISED = ("-O3", toolchain.NATIVE, "-ffp-contract=fast", "-fopenmp-simd")
_DIVISION_CHECK = "-fsanitize=integer-divide-by-zero"
_INSTRUMENTED = ("-O1", "-fsanitize=thread,bounds", _DIVISION_CHECK, "-DMSL_STRICT")

_ONE_LANE_ENTRY = """
MSL_EXPORT int msl_run(msl::detail::Launch* launch) {
  msl::detail::Place place;
  place.set_dispatch(launch->grid, {1, 1, 1}, 1);
  for (unsigned long long next, last; launch->claim(next, last);) {
    for (; next < last; ++next) {
      place.set_group(next);
      place.extent = {1, 1, 1};
      place.set_thread(0);
      msl::entry(launch->arguments, place);
    }
  }
  return 0;
}
"""
_FIBER_ENTRY = """
MSL_EXPORT void msl_thread(void* const* arguments, const msl::detail::Place* place) {
  msl::entry(arguments, *place);
}
"""
_GROUP_ENTRY = """
MSL_EXPORT void msl_group(void* const* arguments, const msl::detail::Place* group) {
  msl::detail::Place place = *group;
  auto& [x, y, z] = place.position;
  for (z = place.index = 0; z < place.extent.z; ++z)
    for (y = 0; y < place.extent.y; ++y)
      for (x = 0; x < place.extent.x; ++x, ++place.index) msl::entry(arguments, place);
}
"""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("size", ctypes.c_uint * 3),
        ("next", ctypes.c_uint64),
        ("count", ctypes.c_uint64),
        ("batch", ctypes.c_uint64),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    )


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("element_bytes", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("thread", ctypes.c_void_p),
        ("group", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_int),
        ("line", ctypes.c_int),
        ("message", ctypes.c_char * 512),
    )


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORES - 1, 1), thread_name_prefix="mlxbridge")


@cache
def _scheduler() -> ctypes.CDLL:
    library = toolchain.load_library('#include "scheduler.h"\n', ("-O2",))
    library.msl_services.restype = ctypes.c_void_p
    return library


def _on_workers(work: Callable[[], None], count: int) -> None:
    """Call `work`, which takes threadgroups from a shared counter, in this thread and `count - 1` more."""
    helping = [_workers().submit(work) for _ in range(count - 1)]
    try:
        work()
    finally:
        # Even on an error: the buffers must outlive every worker.
        started = [future for future in helping if not future.cancel()]
        errors = [future.exception() for future in started]
    for error in filter(None, errors):
        raise error


class _HostBuild:
    strict = False

    def __init__(self, generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> None:
        self.generated, self.output_dtypes = generated, output_dtypes
        self.parameters = buffer_parameters(generated)

    def __call__(
        self,
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]:
        arrays = evaluate(inputs, self.generated.definition.ensure_row_contiguous)
        arrays += allocate(output_shapes, self.output_dtypes, init_value, poison=self.strict)
        count = math.prod(count_groups(grid, threadgroup))
        workers = min(CORES, count, 1 + sum(array.bytes for array in arrays) // _BYTES_PER_WORKER)
        launch = _Launch(grid, threadgroup, 0, count, max(1, count // (16 * workers)))
        self.run(launch, [arrays[p.array].argument(p.role) for p in self.parameters], workers)
        return [output.array for output in arrays[len(inputs) :]]

    def run(self, launch: _Launch, arguments: list[HostArray], workers: int) -> None:
        raise NotImplementedError


def _addresses(arguments: Sequence[HostArray]) -> Any:
    return (ctypes.c_void_p * len(arguments))(*[argument.address for argument in arguments])


class OneLaneBuild(_HostBuild):
    """For kernels written to run with any group and SIMD width, here both 1."""

    def __init__(self, generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> None:
        super().__init__(generated, output_dtypes)
        code = with_entry(generated, translate(generated).code, restrict_outputs=True)
        source = f'#include "launch.h"\n#include "one_lane.h"\n{code}{_ONE_LANE_ENTRY}'
        self.library = toolchain.load_library(source, _OPTIMISED, generated)

    def run(self, launch: _Launch, arguments: list[HostArray], workers: int) -> None:
        launch.arguments = _addresses(arguments)
        _on_workers(lambda: self.library.msl_run(ctypes.byref(launch)), workers)


class ScheduledBuild(_HostBuild):
    """For any kernel: Metal's threadgroups and SIMD groups, as fibers if its threads cooperate."""

    def __init__(self, generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> None:
        super().__init__(generated, output_dtypes)
        translation = translate(generated, fibers=True)
        fibers = self.strict or translation.cooperative
        source = f'#include "scheduled.h"\n{with_entry(generated, translation.code)}'
        self.library = self.compile(source + (_FIBER_ENTRY if fibers else _GROUP_ENTRY))
        self.library.msl_connect(ctypes.c_void_p(_scheduler().msl_services()))
        entry = ctypes.cast(self.library["msl_thread" if fibers else "msl_group"], ctypes.c_void_p)
        self.entries = (entry, None) if fibers else (None, entry)

    def compile(self, source: str) -> ctypes.CDLL:
        return toolchain.load_library(source, (*_OPTIMISED, _DIVISION_CHECK), self.generated)

    def run(self, launch: _Launch, arguments: list[HostArray], workers: int) -> None:
        launch.arguments = _addresses(arguments)
        _on_workers(lambda: self.schedule(launch, _Job(*self.entries)), workers)

    def schedule(self, launch: _Launch, job: _Job) -> None:
        if _scheduler().msl_schedule(ctypes.byref(launch), ctypes.byref(job)):
            raise self.generated.error(job.message.decode(errors="replace"), job.line)


class EmulatorBuild(ScheduledBuild):
    """The same on one core, with Metal's address spaces checked and every memory access watched."""

    strict = True

    def compile(self, source: str) -> ctypes.CDLL:
        if toolchain.address_space_checker() is None:
            warnings.warn("clang was not found, so the emulator does not check address spaces", stacklevel=1)
        code = with_entry(self.generated, translate(self.generated, address_spaces=True).code)
        checked = f'#include "address_spaces.h"\n{code}'
        return toolchain.load_library(source, _INSTRUMENTED, self.generated, checked_as=checked)

    def run(self, launch: _Launch, arguments: list[HostArray], workers: int) -> None:
        first_output = len(self.generated.definition.input_names)
        copies = [argument.isolated() for argument in arguments]
        launch.arguments = addresses = _addresses(copies)
        watched = [
            _Buffer(p.name.encode(), copy.start, copy.bytes, copy.element_bytes, p.array >= first_output)
            for p, copy in zip(self.parameters, copies, strict=True)
        ]
        watched.append(
            _Buffer(b"the argument table", ctypes.addressof(addresses), ctypes.sizeof(addresses), 8)
        )
        self.schedule(launch, _Job(*self.entries, (_Buffer * len(watched))(*watched), len(watched)))
        for parameter, argument, copy in zip(self.parameters, arguments, copies, strict=True):
            if parameter.array >= first_output:
                ctypes.memmove(argument.start, copy.start, copy.bytes)
