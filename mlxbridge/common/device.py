"""What the device that MLX's own ops are about to run on does differently."""

import os
import re
from functools import cache

import mlx.core as mx

from mlxbridge.msl import GPU
from mlxbridge.op import tracer

# MLX reads this once too.
_TF32_ALLOWED = os.environ.get("MLX_ENABLE_TF32") != "0"
_FIRST_ROUNDING_GENERATION = 17  # of Apple's GPUs: that of the M5


def on_gpu() -> bool:
    """Never while a function is converted, since its graph must be the same on every machine."""
    return tracer.get() is None and mx.default_device().type == mx.DeviceType.gpu


def on_metal() -> bool:
    return on_gpu() and GPU == "metal"


def rounds_products() -> bool:
    """Whether a float32 matrix product may round its factors to TF32's 11 bits, which costs 4e-4."""
    return _TF32_ALLOWED and on_gpu() and (not on_metal() or _has_matrix_units())


@cache
def _has_matrix_units() -> bool:
    """An architecture has a name such as "applegpu_g14s". One that is not known is taken to have them."""
    generation = re.fullmatch(r"applegpu_g(\d+)\w", str(mx.device_info().get("architecture")))
    return generation is None or int(generation[1]) >= _FIRST_ROUNDING_GENERATION
