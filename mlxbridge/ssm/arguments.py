"""Checks and conversions that the state-space functions share."""

import math

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float

Shape = tuple[int, ...]
Pair = tuple[mx.array, mx.array]


def require_axes(name: str, shape: Shape, *axes: str) -> None:
    if len(shape) < len(axes):
        raise ValueError(f"{name} must have shape [..., {', '.join(axes)}]; got {shape}")


def require_shape(name: str, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"{name} must have shape {expected} to match the other arguments; got {shape}")


def require_groups(b: Shape, c: Shape, steps: Shape, heads: int) -> None:
    """b and c are `steps` followed by (N,), or by (G, N) where G divides the heads."""
    if len(b) - len(steps) not in (1, 2) or b[: len(steps)] != steps:
        raise ValueError(f"b must have shape {steps} followed by (N,) or (G, N); got {b}")
    if len(b) - len(steps) == 2 and (b[-2] == 0 or heads % b[-2]):
        raise ValueError(f"the {b[-2]} groups of b must divide the {heads} heads")
    require_shape("c", c, b)


def sequence(x: ArrayLike, name: str, *axes: str) -> mx.array:
    """`x` as a float array that has the named trailing axes."""
    x = as_float(x, name)
    require_axes(name, x.shape, *axes)
    return x


def shaped(x: ArrayLike, name: str, shape: Shape) -> mx.array:
    """`x` as a float array of exactly this shape."""
    x = as_float(x, name)
    require_shape(name, x.shape, shape)
    return x


def shaped_or_zeros(x: ArrayLike | None, name: str, shape: Shape, dtype: mx.Dtype = mx.float32) -> mx.array:
    if x is None:
        return mx.zeros(shape, dtype)
    x = shaped(x, name, shape)
    return x if x.dtype == dtype else x.astype(dtype)


def step_mask(mask: ArrayLike | None, steps: Shape) -> mx.array | None:
    """`mask` as booleans of shape `steps`, which is [..., L]; its batch axes may broadcast."""
    if mask is None:
        return None
    mask = mask if isinstance(mask, mx.array) else as_float(mask, "mask")
    fits = 1 <= mask.ndim <= len(steps) and mask.shape[-1] == steps[-1]
    if not fits or any(
        size not in (1, full) for size, full in zip(mask.shape[::-1], steps[::-1], strict=False)
    ):
        raise ValueError(f"mask must have shape {steps}, a value per step; got {mask.shape}")
    return mx.broadcast_to(mask.astype(mx.bool_), steps)


def masked(mask: mx.array, x: mx.array, filling: float = 0) -> mx.array:
    """`x` with `filling` at masked steps. Selecting, unlike multiplying, also removes NaN padding."""
    return mx.where(mask.reshape(*mask.shape, *(1,) * (x.ndim - mask.ndim)), x, filling)


def skipped(mask: mx.array, d: mx.array, x: mx.array) -> mx.array:
    """The skip term d·x of the masked steps, whose x the scan does not see."""
    return d * masked(~mask, x)


def rates(
    a_log: mx.array, dt: mx.array, dt_bias: mx.array, *, limits: tuple[float | mx.array, float | mx.array]
) -> tuple[mx.array, mx.array]:
    """a and the step sizes, in float32, from the parameters that mlx-lm keeps."""
    steps = mx.logaddexp(dt.astype(mx.float32) + dt_bias, 0)
    return -mx.exp(a_log.astype(mx.float32)), mx.clip(steps, *limits)


def one_batch_axis(batch: Shape, *arrays: mx.array) -> list[mx.array]:
    """Merge the leading axes `batch` of each array into one."""
    if len(batch) == 1:
        return list(arrays)
    return [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in arrays]
