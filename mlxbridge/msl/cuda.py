"""Runs MSL on an NVIDIA GPU, as a node of MLX's graph."""

import math
from collections.abc import Sequence
from functools import cache
from typing import cast

import mlx.core as mx

from mlxbridge.msl.build import Size3, buffer_parameters, count_groups, with_entry
from mlxbridge.msl.generated import Generated, Launcher
from mlxbridge.msl.nvrtc import compile_cuda
from mlxbridge.msl.toolchain import CannotLaunch
from mlxbridge.msl.translate import translate

_MAX_GROUPS_YZ = 65535
_MAX_BLOCK_Z = 64
_MAX_THREADS = 2**31 - 1  # MLX takes the grid as 32-bit counts of threads


class CudaBuild:
    """`converged` promises 1-D groups of whole SIMD groups, whose lanes reach SIMD functions together.

    MLX passes the inputs, one array for each `_strides`, the outputs, and then integers: the shapes
    that the kernel reads and, if CUDA's grid cannot express the launch, Metal's grid and group.
    """

    def __init__(
        self, generated: Generated, output_dtypes: Sequence[mx.Dtype], converged: bool = False
    ) -> None:
        self.generated, self.output_dtypes, self.converged = generated, list(output_dtypes), converged
        self.name = f"msl_{generated.definition.name}"
        parameters = buffer_parameters(generated)
        self.measured = sorted({p.array for p in parameters if p.role in ("shape", "ndim")})
        self.strided = [p.array for p in parameters if p.role == "strides"]
        self.variants: dict[tuple[bool, int, tuple[int, ...]], bytes] = {}

    def __call__(
        self,
        inputs: Sequence[mx.array],
        output_shapes: Sequence[Sequence[int]],
        grid: Size3,
        threadgroup: Size3,
        init_value: float | None,
    ) -> list[mx.array]:
        (gx, gy, gz), (tx, ty, tz) = grid, threadgroup
        threads, contiguous = tx * ty * tz, self.generated.definition.ensure_row_contiguous
        shapes = [inputs[i].shape for i in self.measured]
        integers = [size for shape in shapes for size in shape]
        partial_groups = bool(gx % tx or gy % ty or gz % tz)
        flattened = partial_groups or tz > _MAX_BLOCK_Z or max(gy // ty, gz // tz) > _MAX_GROUPS_YZ
        if flattened:
            total = math.prod(count_groups(grid, threadgroup)) * threads
            if total > _MAX_THREADS:
                raise CannotLaunch(f"a grid of this shape is limited to {_MAX_THREADS} threads on CUDA")
            integers += (*grid, *threadgroup)
            grid, threadgroup = (total, 1, 1), (threads, 1, 1)
        # The bound keeps a large group's registers within what a multiprocessor has.
        bound = threads if self.converged else 256 if threads <= 256 else 1024
        key = flattened, bound, tuple(map(len, shapes))
        if key not in self.variants:
            self.variants[key] = compile_cuda(self.source(*key), self.generated)
        return mx.fast.precompiled_cuda_kernel(
            name=self.name,
            compiled_source=self.variants[key],
            inputs=[*inputs, *[_strides(inputs[i], contiguous) for i in self.strided]],
            output_shapes=[tuple(shape) for shape in output_shapes],
            output_dtypes=self.output_dtypes,
            scalars=integers,
            grid=grid,
            threadgroup=threadgroup,
            init_value=init_value,
            ensure_row_contiguous=contiguous,
        )

    def source(self, flattened: bool, bound: int, ranks: Sequence[int]) -> str:
        first_output = len(self.generated.definition.input_names)
        pointers = [
            *(f"array{i}" for i in range(first_output)),
            *(f"strides{i}" for i in self.strided),
            *(f"array{first_output + i}" for i in range(len(self.output_dtypes))),
        ]
        integers, lines = [], []
        for i, rank in zip(self.measured, ranks, strict=True):
            sizes = [f"size{i}_{axis}" for axis in range(rank)]
            integers += sizes
            lines.append(f"int shape{i}[] = {{{', '.join(sizes)}}}, ndim{i}[] = {{{rank}}};")
        geometry = ["gx", "gy", "gz", "tx", "ty", "tz"] * flattened
        signature = [f"void* {name}" for name in pointers] + [f"int {name}" for name in integers]
        signature += [f"unsigned {name}" for name in geometry]
        arguments = [
            f"{'array' if p.role in ('pointer', 'scalar') else p.role}{p.array}"
            for p in buffer_parameters(self.generated)
        ]
        place = "flattened_place({gx, gy, gz}, {tx, ty, tz})" if flattened else "native_place()"
        return f"""
{"#define MSL_CONVERGED" if self.converged else ""}
#include "cuda.h"
{with_entry(self.generated, translate(self.generated).code)}
extern "C" __global__ void __launch_bounds__({bound}) {self.name}({", ".join(signature)}) {{
  {" ".join(lines)}
  void* const arguments[] = {{{", ".join(arguments)}}};
  const auto place = msl::detail::{place};
  {"if (place.index >= place.extent.volume()) return;" if flattened else ""}
  msl::entry(arguments, place);
}}
"""


@cache
def _stride_reader(row_contiguous: bool) -> Launcher:
    source = "out[threadIdx.x] = x_strides[threadIdx.x];"
    kernel = mx.fast.cuda_kernel("strides", ["x"], ["out"], source, ensure_row_contiguous=row_contiguous)
    return cast(Launcher, kernel)


def _strides(x: mx.array, row_contiguous: bool) -> mx.array:
    """Strides are unknown until `x` is evaluated, and only a kernel that MLX compiles is told them."""
    size = (x.ndim, 1, 1)
    launch = _stride_reader(row_contiguous)
    return launch(inputs=[x], output_shapes=[size], output_dtypes=[mx.int64], grid=size, threadgroup=size)[0]
