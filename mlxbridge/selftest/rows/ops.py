"""The rows of `mlxbridge.ops`."""

from math import prod

import numpy as np

from mlxbridge.common.device import on_gpu
from mlxbridge.selftest.rows.row import Row, Size, noise, noises, signals, signals_shape


def stage_inputs(count: int, n: int) -> list[np.ndarray]:
    gate, rev, *twiddles = np.random.default_rng(0).random((4, n // 2), np.float32)
    return [noise((count, 2 * n)), np.where(gate < 0.1, 0, gate), rev.round(), *twiddles]


def butterflies(size: Size) -> list[np.ndarray]:
    if size == "check":
        return stage_inputs(5, 192)
    return stage_inputs(max(prod(signals_shape(size)) // 8192, 8), 512 if size == "small" else 4096)


def vectors(size: Size) -> list[np.ndarray]:
    """Each is near a code, so that rounding cannot change which."""
    count, samples = signals_shape(size)
    length = samples // (1024 if on_gpu() else 512) + 1
    x, codes = noises((count, length, 64), (1024, 64))
    return [x / 2 + codes[np.random.default_rng(0).integers(1024, size=x.shape[:2])], codes]


ROWS = [
    Row(
        "ops.fft_butterfly_stage",
        butterflies,
        lambda m, *arrays: m.ops.fft_butterfly_stage(*arrays, 5),
        grad=(0, 3, 4),
    ),
    Row(
        "ops.vector_quantize, 1024 codes of 64",
        vectors,
        lambda m, x, codes: m.ops.vector_quantize(x, codes)[1],
    ),
    Row("ops.fake_quantize", signals, lambda m, x: m.ops.fake_quantize(x, 1 / 16), slope=lambda m, x: x),
    Row(
        "ops.interpolate1d, to twice the length",
        signals,
        lambda m, x: m.ops.interpolate1d(x, 2 * x.shape[1] - 1),
    ),
    Row(
        "ops.complex_norm_sq",
        lambda size: [signals(size)[0].view(np.complex64)],
        lambda m, z: m.ops.complex_norm_sq(z),
    ),
]
