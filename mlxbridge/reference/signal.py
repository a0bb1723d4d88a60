"""The definitions of `mlxbridge.signal`: SciPy's own, and those that it lacks."""

from typing import Any

import numpy as np
import scipy.signal


def __getattr__(name: str) -> Any:
    return getattr(scipy.signal, name)


def sosfilt_varying(sos: np.ndarray, x: np.ndarray, *, zi: np.ndarray | None = None) -> Any:
    frames, sections, _ = sos.shape[-3:]
    batch = np.broadcast_shapes(sos.shape[:-3], x.shape[:-1])
    sos = np.broadcast_to(sos / sos[..., 3:4], (*batch, frames, sections, 6))
    y = np.broadcast_to(x, (*batch, x.shape[-1])).reshape(*batch, frames, -1).copy()
    state = np.zeros((sections, *batch, 2), y.dtype) if zi is None else zi.astype(y.dtype)
    for row in np.ndindex(batch):
        for frame in range(frames):
            at = (*row, frame)
            y[at], state[:, *row] = scipy.signal.sosfilt(sos[at].copy(), y[at], zi=state[:, *row])
    y = y.reshape(*batch, -1)
    return y if zi is None else (y, state)
