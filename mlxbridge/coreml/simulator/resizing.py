"""Resizing and cropping of the last two axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.table import Array, along, op

# Where output i of `new` reads an axis of `old` values.
_GRIDS: dict[str, Callable[[Array, int, int], Array]] = {
    "STRICT_ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / max(1, new - 1),
    "ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / (new - 1) if new > 1 else i + (old - 1) / 2,
    "DEFAULT": lambda i, old, new: i * old / new,
    "OFFSET_CORNERS": lambda i, old, new: (i + 0.5) * max(1, old - 1) / new,
    "UNALIGN_CORNERS": lambda i, old, new: (i + 0.5) * old / new - 0.5,
}


@op()
def resize_bilinear(
    x: Array, target_size_height: Any = 1, target_size_width: Any = 1, sampling_mode: str = "DEFAULT"
) -> Array:
    for axis, new in ((-2, int(target_size_height)), (-1, int(target_size_width))):
        old = x.shape[axis]
        places = _GRIDS[sampling_mode](np.arange(new), old, new).clip(0, old - 1)
        weight = along(np.float32(places % 1), axis, x.ndim)
        below, above = (x.take(end(places).astype(int), axis) for end in (np.floor, np.ceil))
        x = below * (1 - weight) + above * weight
    return x


@op(exact=True)
def resize_nearest_neighbor(x: Array, target_size_height: Any, target_size_width: Any) -> Array:
    for axis, new in ((-2, int(target_size_height)), (-1, int(target_size_width))):
        x = x.take(np.arange(new) * x.shape[axis] // new, axis)
    return x


@op(exact=True)
def crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


def _scaled(x: Array, scale_factor_height: Any = 1, scale_factor_width: Any = 1) -> tuple[int, int]:
    return int(x.shape[-2] * scale_factor_height), int(x.shape[-1] * scale_factor_width)


@op()
def upsample_bilinear(
    x: Array, align_corners: Any = True, half_pixel_centers: Any = True, **scales: Any
) -> Array:
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    return resize_bilinear(x, *_scaled(x, **scales), mode)


@op(exact=True)
def upsample_nearest_neighbor(x: Array, **scales: Any) -> Array:
    return resize_nearest_neighbor(x, *_scaled(x, **scales))
