"""How far a result is from what was expected."""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import HALVES

Array = TypeVar("Array", mx.array, np.ndarray)

# One step between an output's values in these dtypes, at its peak.
RESOLUTION = {mx.float16: 2.0**-10, mx.bfloat16: 2.0**-7}
NUDGES = (1, 3, 7)
# Values below this stand for minus infinity, and must not set the scale for the others.
_SENTINEL = -1e8
# The peak of well-behaved values, such as Gaussian ones, is less than this many times their median.
_SPREAD = 16
# Float32 resolves nothing finer than this share of a peak.
_FINEST = 2.0**-22
_SAMPLE = 1 << 16


def error_of(result: np.ndarray, expected: np.ndarray, scales: np.ndarray | None = None) -> float:
    """The largest difference as a share of the expected peak, or of each element's own scale.

    Integers, NaN and infinity must be the same.
    """
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(result, expected) else float("inf")
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return float("inf")
        return error_of(result[finite], expected[finite], None if scales is None else scales[finite])
    if (
        scales is None
        and expected.dtype.kind == "f"
        and (low := expected < _SENTINEL).any()
        and not low.all()
    ):
        return max(error_of(result[low], expected[low]), error_of(result[~low], expected[~low]))
    with np.errstate(all="ignore"):
        divisor = (np.abs(expected).max(initial=0) or 1.0) if scales is None else scales
        error = np.max(np.abs(result - expected) / divisor, initial=0)
    return float(error) if np.isfinite(error) else float("inf")


def on_host(x: mx.array) -> np.ndarray:
    return np.asarray(x.astype(mx.float32) if x.dtype in HALVES else x)


def scales_of(expected: np.ndarray) -> np.ndarray:
    """What each element's error is a share of, if a large element is not to hide the loss of small ones.

    That is the peak, unless the peak is far above both the element and the median.
    """
    sizes = np.abs(np.where(np.isfinite(expected), expected, 0))
    if not sizes.any():
        return np.ones_like(sizes)
    is_sentinel = expected.real < _SENTINEL
    ordinary = sizes[~is_sentinel & (sizes > 0)]
    if not ordinary.size:
        return np.where(is_sentinel, sizes, 1)
    top = ordinary.max()
    median = np.median(ordinary[:: 1 + ordinary.size // _SAMPLE])
    scales = np.clip(np.minimum(np.maximum(sizes, median), top / _SPREAD) * _SPREAD, top * _FINEST, top)
    return np.where(is_sentinel, sizes, scales)


def nudged(arrays: Sequence[Array], step: float) -> list[Array]:
    """A call that is all but the same as `arrays`, and rounds differently.

    How far a function's results move on a few, with each of `NUDGES` times a step, shows how much of those
    results is rounding noise.
    """
    return [x * (1 - step) if _is_inexact(x) else x for x in arrays]


def _is_inexact(x: Array) -> bool:
    return mx.issubdtype(x.dtype, mx.inexact) if isinstance(x, mx.array) else x.dtype.kind in "fc"
