"""Runs the node of a user's Metal kernel."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import dtype_named
from mlxbridge.graph.ir import Node
from mlxbridge.msl import MetalKernel, metal_kernel


def run_kernel(
    node: Node,
    *arrays: mx.array,
    grid: Sequence[int],
    threadgroup: Sequence[int],
    template: Sequence[tuple[str, Any]],
    init_value: float | None,
    **definition: Any,
) -> list[mx.array]:
    return _kernel(**definition)(
        inputs=arrays,
        output_shapes=[y.shape for y in node.outputs],
        output_dtypes=[y.dtype for y in node.outputs],
        grid=grid,
        threadgroup=threadgroup,
        template=[(name, dtype_named(x) if isinstance(x, str) else x) for name, x in template],
        init_value=init_value,
    )


@lru_cache(maxsize=256)
def _kernel(math_mode: str, **definition: Any) -> MetalKernel:
    return metal_kernel(**definition, compile_options={"math_mode": math_mode})
