"""Small operations that MLX lacks."""

from mlxbridge.ops.butterfly import fft_butterfly_stage
from mlxbridge.ops.codebook import vector_quantize
from mlxbridge.ops.interpolate import interpolate1d
from mlxbridge.ops.norm import complex_norm_sq
from mlxbridge.ops.quantize import fake_quantize

__all__ = ["complex_norm_sq", "fake_quantize", "fft_butterfly_stage", "interpolate1d", "vector_quantize"]


def __dir__() -> list[str]:
    return __all__
