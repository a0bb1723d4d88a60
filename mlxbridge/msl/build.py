"""What the CPU and CUDA builds of a kernel have in common."""

from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.msl.generated import Generated, Parameter
from mlxbridge.msl.toolchain import KERNEL_FILE

Size3 = tuple[int, int, int]


class Build(Protocol):
    """A kernel compiled for one target and signature. The grid counts threads, as Metal's does."""

    def __call__(
        self,
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]: ...


def count_groups(grid: Size3, threadgroup: Size3) -> Size3:
    return (
        ceil_div(grid[0], threadgroup[0]),
        ceil_div(grid[1], threadgroup[1]),
        ceil_div(grid[2], threadgroup[2]),
    )


def with_entry(generated: Generated, code: str, *, restrict_outputs: bool = False) -> str:
    """The translated kernel, and `msl::entry(arguments, place)`, which runs one thread of it.

    `arguments` holds an address for each parameter that is not a thread attribute. Outputs are only
    `restrict` where no other thread can write them behind the compiler's back.
    """
    passed = []
    for i, parameter in enumerate(generated.parameters):
        if parameter.role == "attribute":
            passed.append(f"detail::attribute(place.{parameter.name}())")
        else:
            conversion = "Value" if parameter.role in ("scalar", "ndim") else "Address"
            passed.append(f"detail::{conversion}{{arguments[{i}]}}")
    return f"""
#define MSL_INPUT __restrict__
#define MSL_OUTPUT {"__restrict__" if restrict_outputs else ""}
namespace msl {{
#line 1 "{KERNEL_FILE}"
{code}
#line 1 "msl_entry"
#ifndef MSL_CHECK
MSL_INLINE void entry(void* const* arguments, const detail::Place& place) {{
  {generated.function}({", ".join(passed)});
}}
#elif {int("<" in generated.function)}
template decltype({generated.function}) {generated.function};
#endif
}}
"""


def buffer_parameters(generated: Generated) -> list[Parameter]:
    return [parameter for parameter in generated.parameters if parameter.role != "attribute"]
