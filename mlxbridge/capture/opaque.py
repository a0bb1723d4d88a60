"""Results that a trace needs only the shapes of, since a region will say what they are."""

from typing import Any

import mlx.core as mx

OPAQUE = "mlxbridge_opaque"


def opaque(inputs: list[mx.array], like: list[mx.array]) -> list[mx.array]:
    """Results of a kernel that never runs. Unlike arithmetic in its place, it refuses every transform."""
    names = [f"a{i}" for i in range(len(inputs))], [f"b{i}" for i in range(len(like))]
    kernel: Any = mx.fast.metal_kernel(OPAQUE, *names, source="")
    return kernel(
        inputs=inputs,
        output_shapes=[y.shape for y in like],
        output_dtypes=[y.dtype for y in like],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
