"""Marks arithmetic whose range or resolution is beyond float16."""

from collections.abc import Callable

import mlx.core as mx

from mlxbridge.op import Op, tracer


def in_float32(name: str, form: Callable[..., mx.array], *operands: mx.array) -> mx.array:
    """`form(*operands)`, which a conversion to float16 leaves in float32."""
    if tracer.get() is None:
        return form(*operands)
    return Op(name, lambda *arrays: (form(*arrays),), float32=True)(*operands)[0]
