"""Builds kernels for the CPU: one lane wide, with Metal's geometry, or for the strict emulator."""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlxbridge.errors import KernelError
from mlxbridge.internals.tracers import has_values
from mlxbridge.msl import node, toolchain
from mlxbridge.msl.build import Build, Size3, with_entry
from mlxbridge.msl.generated import Generated
from mlxbridge.msl.node import Mode, load_build
from mlxbridge.msl.threads import concurrently, once
from mlxbridge.msl.translate import translate

_SCHEDULER_SOURCE = '#include "scheduler.h"\n'
_SCHEDULER_FLAGS = ("-std=c++17", "-O2", "-fno-exceptions", "-Wno-deprecated-declarations")

_OPTIMISED = ("-O3", toolchain.NATIVE, "-ffp-contract=fast", "-fopenmp-simd")
_DIVISION_CHECK = "-fsanitize=integer-divide-by-zero"
_INSTRUMENTED = ("-O1", "-fsanitize=thread,bounds", _DIVISION_CHECK, "-DMSL_STRICT")

_ONE_LANE_ENTRY = """
MSL_EXPORT void msl_run(msl::detail::Launch* launch, msl::detail::Fault*) {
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
}
"""
_FIBER_ENTRY = """
static void run_thread(void* const* arguments, const msl::detail::Place* place) {
  msl::entry(arguments, *place);
}
MSL_RUN(run_thread, nullptr)
"""
_GROUP_ENTRY = """
static void run_group(void* const* arguments, const msl::detail::Place* group) {
  msl::detail::Place place = *group;
  auto& [x, y, z] = place.position;
  for (z = place.index = 0; z < place.extent.z; ++z)
    for (y = 0; y < place.extent.y; ++y)
      for (x = 0; x < place.extent.x; ++x, ++place.index) msl::entry(arguments, place);
}
MSL_RUN(nullptr, run_group)
"""


def one_lane_build(generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> Build:
    """For kernels written to run with any group and SIMD width, here both 1."""
    code = with_entry(generated, translate(generated).code, restrict_outputs=True)
    source = f'#include "launch.h"\n#include "one_lane.h"\n{code}{_ONE_LANE_ENTRY}'
    build = partial(toolchain.build_kernel, source, _OPTIMISED, generated)
    path, _ = concurrently(build, node.load_library)
    return load_build(toolchain.load(path, ctypes.CDLL), Mode.UNCHECKED, generated, output_dtypes)


def scheduled_build(generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> Build:
    """For any kernel: Metal's threadgroups and SIMD groups, as fibers if its threads cooperate."""
    source = _scheduled_source(generated)
    library = _scheduled(partial(toolchain.build_kernel, source, (*_OPTIMISED, _DIVISION_CHECK), generated))
    return load_build(library, Mode.CHECKED, generated, output_dtypes)


def emulator_build(generated: Generated, output_dtypes: Sequence[mx.Dtype]) -> Build:
    """The same on one core, with Metal's address spaces checked and every memory access watched."""
    if toolchain.address_space_checker() is None:
        warnings.warn("clang was not found, so the emulator does not check address spaces", stacklevel=1)
    code = with_entry(generated, translate(generated, address_spaces=True).code)
    checked = f'#include "address_spaces.h"\n{code}'

    def build(*, unset_locals: bool) -> Path:
        source = _scheduled_source(generated, strict=True, unset_locals=unset_locals)
        return toolchain.build_kernel(source, _INSTRUMENTED, generated, checked)

    def build_watching_locals() -> Path:
        try:
            return build(unset_locals=True)
        except KernelError:
            # A watched local is a reference, which C++ does not allow everywhere. A real error recurs.
            return build(unset_locals=False)

    library = _scheduled(build_watching_locals)
    add_node = load_build(library, Mode.STRICT, generated, output_dtypes)

    def launch(
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]:
        outputs = add_node(inputs, output_shapes, grid, threadgroup, init_value)
        has_values(*outputs)  # at once if it can be, so that a fault's traceback leads to the call
        return outputs

    return launch


def _scheduled_source(generated: Generated, *, strict: bool = False, unset_locals: bool = False) -> str:
    translation = translate(generated, fibers=True, unset_locals=unset_locals)
    entry = _FIBER_ENTRY if strict or translation.cooperative else _GROUP_ENTRY
    return f'#include "scheduled.h"\n{with_entry(generated, translation.code)}{entry}'


def _scheduled(build: Callable[[], Path]) -> ctypes.CDLL:
    path, *_ = concurrently(build, _scheduler_services, node.load_library)
    library = toolchain.load(path, ctypes.CDLL)
    library.msl_connect(_scheduler_services())
    return library


@once
def _scheduler_services() -> ctypes.c_void_p:
    library = toolchain.load(toolchain.build_host_library(_SCHEDULER_SOURCE, _SCHEDULER_FLAGS), ctypes.CDLL)
    library.msl_services.restype = ctypes.c_void_p
    return ctypes.c_void_p(library.msl_services())
