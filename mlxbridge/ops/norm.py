"""The squared magnitude of complex numbers."""

from __future__ import annotations

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.magnitude import squared_magnitude


@entry_point("z", float32=False)
def complex_norm_sq(z: ArrayLike) -> mx.array:
    """re² + im² of each element, in one pass.

    Args:
        z: Complex or real, of any shape.

    Returns:
        Float32 for a complex `z`, or else z's dtype. The gradient follows MLX's convention, 2·g·z.

    >>> ops.complex_norm_sq(mx.array([3 + 4j, 2j])).tolist()
    [25.0, 4.0]
    """
    z = as_float(z, "z", allow_complex=True)
    return squared_magnitude(z) if z.dtype == mx.complex64 else mx.square(z)
