"""Runs MSL on an NVIDIA GPU, through `mx.fast.cuda_kernel`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import mlx.core as mx

from mlxbridge.errors import KernelError
from mlxbridge.msl import toolchain
from mlxbridge.msl.build import Size3, buffer_parameters, count_groups, with_entry
from mlxbridge.msl.generated import Generated
from mlxbridge.msl.translate import translate

_MAX_GROUPS_YZ = 65535
_MAX_BLOCK_Z = 64
_MAX_THREADS = 2**31 - 1  # MLX takes the grid as 32-bit counts of threads


def cuda_source(generated: Generated, *, converged: bool, flattened: bool, threads: int) -> tuple[str, str]:
    """The header and body for `mx.fast.cuda_kernel`, whose arrays are named a0, a1 and so on."""
    # MLX copies and hashes the source at every call, so the dialect is included, not pasted.
    dialect = str(toolchain.DIALECT / "cuda.h")
    if '"' in dialect or "\n" in dialect:
        raise KernelError(f"CUDA cannot include a file whose path has a quote or line break: {dialect!r}")
    header = f"""
{"#define MSL_CONVERGED" if converged else ""}
#include "{dialect}"
{with_entry(generated, translate(generated).code)}
#undef __global__
#define __global__ __location__(global) __launch_bounds__({threads})
"""
    spelling = {"shape": "a{}_shape.data()", "strides": "a{}_strides.data()", "ndim": "&a{}_ndim"}
    arguments = [
        "(void*)" + spelling.get(p.role, "a{}").format(p.array) for p in buffer_parameters(generated)
    ]
    body = f"""
void* const arguments[] = {{{", ".join(arguments)}}};
const auto place = msl::detail::{"flattened_place(geometry)" if flattened else "native_place()"};
if ({"place.index < place.extent.volume()" if flattened else "true"}) msl::entry(arguments, place);
"""
    return header, body


@lru_cache(maxsize=256)
def _geometry(grid: Size3, threadgroup: Size3) -> mx.array:
    return mx.array([*grid, *threadgroup], mx.uint32)


class CudaBuild:
    """`converged` promises 1-D groups of whole SIMD groups, whose lanes reach SIMD functions together."""

    def __init__(
        self, generated: Generated, output_dtypes: Sequence[mx.Dtype], converged: bool = False
    ) -> None:
        self.generated, self.output_dtypes, self.converged = generated, list(output_dtypes), converged
        self.variants: dict[tuple[bool, int], Callable[..., list[mx.array]]] = {}
        # NVRTC only runs once a result is evaluated, where its errors would not be KernelErrors.
        if not converged and (compiler := toolchain.host_compiler()):
            source = f'#include "one_lane.h"\n{with_entry(generated, translate(generated).code)}'
            toolchain.check_syntax(compiler, source, generated)

    def __call__(
        self,
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]:
        (gx, gy, gz), (tx, ty, tz) = grid, threadgroup
        threads = tx * ty * tz
        flattened = bool(gx % tx or gy % ty or gz % tz)
        if flattened or tz > _MAX_BLOCK_Z or gy > _MAX_GROUPS_YZ * ty or gz > _MAX_GROUPS_YZ * tz:
            total = math.prod(count_groups(grid, threadgroup)) * threads
            if total > _MAX_THREADS:
                raise toolchain.CannotLaunch(
                    f"a grid of this shape is limited to {_MAX_THREADS} threads on CUDA"
                )
            flattened, inputs = True, [*inputs, _geometry(grid, threadgroup)]
            grid, threadgroup = (total, 1, 1), (threads, 1, 1)
        # The bound keeps a large group's registers within what a multiprocessor has.
        key = flattened, threads if self.converged else 256 if threads <= 256 else 1024
        return (self.variants.get(key) or self._add_variant(*key))(
            inputs=inputs,
            output_shapes=output_shapes,
            output_dtypes=self.output_dtypes,
            grid=grid,
            threadgroup=threadgroup,
            init_value=init_value,
        )

    def _add_variant(self, flattened: bool, threads: int) -> Callable[..., list[mx.array]]:
        definition = self.generated.definition
        header, body = cuda_source(
            self.generated, converged=self.converged, flattened=flattened, threads=threads
        )
        count = len(definition.input_names)
        kernel = mx.fast.cuda_kernel(
            definition.name,
            [f"a{i}" for i in range(count)] + ["geometry"] * flattened,
            [f"a{count + i}" for i in range(len(self.output_dtypes))],
            body,
            header,
            definition.ensure_row_contiguous,
        )
        self.variants[flattened, threads] = kernel
        return kernel
