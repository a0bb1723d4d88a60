"""How far a result is from what was expected."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES

# One step between an output's values in these dtypes, at its peak.
RESOLUTION = {mx.float16: 2.0**-10, mx.bfloat16: 2.0**-7}
# Values below this stand for minus infinity, and must not set the scale for the others.
_SENTINEL = -1e8


def error_of(result: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the expected peak. Integers, NaN and infinity must be the same."""
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(result, expected) else float("inf")
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return float("inf")
        result, expected = result[finite], expected[finite]
    if expected.dtype.kind == "f" and (low := expected < _SENTINEL).any() and not low.all():
        return max(error_of(result[low], expected[low]), error_of(result[~low], expected[~low]))
    with np.errstate(all="ignore"):
        difference, top = np.abs(result - expected).max(initial=0), np.abs(expected).max(initial=0)
    return float(difference) / (float(top) or 1.0) if np.isfinite(difference) else float("inf")


def on_host(x: mx.array) -> np.ndarray:
    return np.asarray(x.astype(mx.float32) if x.dtype in HALVES else x)
