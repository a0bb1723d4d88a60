"""Pictures as arrays of [1, height, width, channels], with whole numbers from 0 to 255."""

import sys
from typing import Any

import numpy as np

_GREY_MODES = ("1", "F", "I", "L", "LA", "La")


def is_picture(x: Any) -> bool:
    """Whether it is one of Pillow's, which there cannot be before Pillow is imported."""
    return "PIL.Image" in sys.modules and isinstance(x, sys.modules["PIL.Image"].Image)


def pixels_of(image: Any, name: str, channels: int | None = None) -> np.ndarray:
    """In float32. A picture is turned upright, loses its alpha, and gets `channels` if they are given."""
    host = _from_picture(image, channels) if is_picture(image) else np.asarray(image)
    if host.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a Pillow image or an array of pixels, not {type(image).__name__}")
    host = host[..., None] if host.ndim == 2 else host
    host = host[None] if host.ndim == 3 else host
    if host.ndim != 4 or len(host) != 1 or host.shape[3] not in (1, 3, 4) or not host.size:
        raise ValueError(
            f"{name} must be one image, [height, width] or [height, width, 3], not {np.shape(image)}"
        )
    host = host[..., :3]
    if not (np.rint(np.clip(host, 0, 255)) == host).all():
        raise ValueError(f"{name} must hold whole numbers from 0 to 255, as Core ML's images have 8 bits")
    return host.astype(np.float32)


def _from_picture(picture: Any, channels: int | None) -> np.ndarray:
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    is_grey = picture.mode in _GREY_MODES if channels is None else channels == 1
    return np.asarray(picture.convert("L" if is_grey else "RGB"))
