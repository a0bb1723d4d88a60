"""Whether a filter can go on from SciPy's state once that has been rounded to float32."""

from functools import lru_cache
from itertools import accumulate

import mlx.core as mx
import numpy as np
from numpy.linalg import norm

from mlxbridge.signal.coefficients import Frozen, Values

_ROUNDING = 2.0**-25  # the typical error of a float32, as a share of its size
# The shares of the output's size that a state rounded at every sample may cost. SciPy's own float32 loses as
# much, so sections are refused only where nothing would be left. A transfer function can become sections.
_SECTIONS_MAY_LOSE, _POLYNOMIALS_MAY_LOSE = 3e-2, 2e-4
_MOST_WORK = 1 << 26


def check_chunking(factors: np.ndarray, zi: Values) -> None:
    """Refuse a rounded state that filters in series, `[count, 2, taps]`, would magnify too much."""
    if not _may_be_rounded(zi):
        return
    loss = _ROUNDING * _magnification(Frozen.of(factors))
    in_sections = factors.shape[2] <= 3
    if loss > (_SECTIONS_MAY_LOSE if in_sections else _POLYNOMIALS_MAY_LOSE):
        sections = "" if in_sections else 'design it with output="sos" and use sosfilt, or '
        raise ValueError(
            "this filter cannot go on from a float32 zi, whose rounding it would magnify to about "
            f"{loss:.0e} of its output: {sections}use mlxbridge.streaming, whose state suits any filter"
        )


def _may_be_rounded(zi: Values) -> bool:
    """A state that SciPy computed in float64, such as a steady one, is taken as it is."""
    if isinstance(zi, mx.array):
        return True
    with np.errstate(over="ignore"):
        return bool(zi.any()) and np.array_equal(zi, zi.astype(np.complex64))


@lru_cache(maxsize=256)
def _magnification(filters: Frozen) -> float:
    """The largest share of the output that a state's rounding becomes, for white noise, in units of it."""
    from scipy.signal import lfilter

    factors = filters.thaw() / filters.thaw()[:, 1:, :1]
    lengths = [_settling_length(a) for a in factors[:, 1]]
    # A filter that never settles has an output that grows as its errors do.
    if not all(lengths):
        return 0.0
    impulse = np.eye(1, max(lengths))[0]
    responses = list(accumulate(factors, lambda x, factor: lfilter(*factor, x), initial=impulse))[1:]
    output = norm(responses[-1])
    shares, rest = [0.0], impulse
    for (b, a), response in zip(factors[::-1], responses[::-1], strict=True):
        # A state's terms are about as large as the section's output times those of its denominator.
        if output:
            shares.append(float(norm(a[1:]) * norm(response) / output * norm(lfilter([1], a, rest))))
        rest = lfilter(b, a, rest)
    return max(shares)


def _settling_length(a: np.ndarray) -> int:
    """In how many samples the response of 1/a dies down, or zero if it does not."""
    from scipy.signal import lfilter

    length = max(1 << 10, 8 * a.size)
    while length * a.size <= _MOST_WORK:
        with np.errstate(all="ignore"):
            early, late = np.square(np.abs(lfilter([1], a, np.eye(1, length)[0]))).reshape(2, -1).sum(axis=1)
        if not np.isfinite(late):
            break
        if late <= early / 16:
            return length
        length *= 4
    return 0
