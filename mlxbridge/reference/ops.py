"""The definitions of `mlxbridge.ops`."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist


def fft_butterfly_stage(
    z: np.ndarray, gate: np.ndarray, rev: np.ndarray, tw_re: np.ndarray, tw_im: np.ndarray, stage: int
) -> np.ndarray:
    z = z[..., ::2] + 1j * z[..., 1::2]
    span, out = 2**stage, z.copy()
    for j in np.flatnonzero(gate):
        i = 2 * span * (j // span) + j % span
        t = (tw_re[j] + 1j * tw_im[j]) * z[..., i + span]
        results = z[..., i] + t, z[..., i] - t
        out[..., i], out[..., i + span] = results[::-1] if rev[j] >= 0.5 else results
    return np.stack([out.real, out.imag], axis=-1).reshape(*z.shape[:-1], -1)


def vector_quantize(x: np.ndarray, codebook: np.ndarray, metric: str = "l2") -> tuple[np.ndarray, np.ndarray]:
    distances = cdist(x.reshape(-1, x.shape[-1]), codebook, "sqeuclidean" if metric == "l2" else metric)
    indices = distances.argmin(1).reshape(x.shape[:-1])
    return indices, codebook[indices]


def fake_quantize(
    x: np.ndarray, scale: ArrayLike | None = None, bits: int = 8, axis: int | None = None
) -> np.ndarray:
    limit = 2 ** (bits - 1) - 1
    others = tuple(i for i in range(x.ndim) if axis is None or i != axis % x.ndim)
    if scale is None:
        step = np.maximum(np.abs(x).max(others, keepdims=True) / limit, 1e-12)
    else:
        step = np.reshape(scale, [1 if i in others else -1 for i in range(x.ndim)])
    return step * np.clip(np.sign(x) * np.floor(np.abs(x) / step + 0.5), -limit, limit)


def interpolate1d(x: np.ndarray, size: int, mode: str = "linear", align_corners: bool = True) -> np.ndarray:
    j, length = np.arange(size), x.shape[-1]
    positions = j * (length - 1) / max(size - 1, 1) if align_corners else (j + 0.5) * length / size - 0.5
    if mode == "nearest":
        positions = np.floor(positions + 0.5)
    return np.apply_along_axis(lambda row: np.interp(positions, np.arange(length), row), -1, x)


def complex_norm_sq(z: np.ndarray) -> np.ndarray:
    return np.abs(z) ** 2
