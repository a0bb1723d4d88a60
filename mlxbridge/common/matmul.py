"""A float32 matrix product that stays float32 on matrix units."""

from typing import Any

import mlx.core as mx

from mlxbridge.common.device import rounds_products


def exact_matmul(a: mx.array, b: mx.array) -> mx.array:
    """`a @ b`, of rank two or more, within about 1e-6; so are its gradients."""
    if a.dtype != mx.float32 or not rounds_products():
        return a @ b
    if b.ndim == 2:
        return _product(a.flatten(0, -2), b).reshape(*a.shape[:-1], b.shape[1])
    batch = mx.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _product(*(mx.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def _split_product(a: mx.array, b: mx.array) -> mx.array:
    # The leading bits survive any rounding, and the rest is so small that its rounding does not show.
    a_high, b_high = (x.astype(mx.bfloat16).astype(mx.float32) for x in (a, b))
    corrections = (a - a_high) @ b_high + a @ (b - b_high)
    # Where a factor is infinite, the leading product has the whole answer.
    return a_high @ b_high + mx.where(mx.isfinite(corrections), corrections, 0)


_product: Any = mx.custom_function(_split_product)


@_product.vjp
def _(factors: tuple[mx.array, mx.array], cotangent: mx.array, _: mx.array) -> tuple[mx.array, mx.array]:
    a, b = factors
    return _product(cotangent, b.swapaxes(-1, -2)), _product(a.swapaxes(-1, -2), cotangent)


@_product.jvp
def _(factors: tuple[mx.array, mx.array], tangents: tuple[mx.array | None, mx.array | None]) -> mx.array:
    (a, b), (da, db) = factors, tangents
    terms = [_product(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return sum(terms[1:], terms[0])


@_product.vmap
def _(factors: tuple[mx.array, mx.array], axes: tuple[int | None, int | None]) -> tuple[mx.array, int]:
    a, b = (
        x[None] if axis is None else mx.moveaxis(x, axis, 0) for x, axis in zip(factors, axes, strict=True)
    )
    return exact_matmul(a, b), 0
