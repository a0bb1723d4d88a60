"""Turns fixed coefficients into stages that are accurate in float32. All of it is float64, and cached."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from mlxbridge.signal.cascade import MAX_SECTIONS, Stage
from mlxbridge.signal.coefficients import Frozen
from mlxbridge.signal.statespace import (
    Basis,
    coupled_basis,
    coupled_sections,
    dense_form,
    in_series,
    orthonormalised,
)

# A cascade that magnifies its own rounding by more than this, as wide band-stops do, runs as one dense system.
_MAX_NOISE_GAIN = 64
_MAX_DENSE_SECTIONS = 64


@dataclass(frozen=True, eq=False)
class Design:
    """Stages in series. `basis` relates their joined states to SciPy's, if the caller passes a state."""

    factors: np.ndarray
    stages: tuple[Stage, ...]
    basis: Basis | None

    @cached_property
    def sensitivity(self) -> float:
        """About how many times larger than an error in SciPy's state its effect on the output is."""
        from scipy.signal import lfilter

        echoes = (
            np.abs(lfilter([np.abs(a).sum() / 4], a, np.eye(1, 1 << 14)[0])) for a in self.factors[:, 1]
        )
        # An unstable filter's output grows as fast as its errors do.
        peaks = [echo.max() for echo in echoes if echo[-1] < 2.5 * echo[: 1 << 13].max()]
        in_sections = self.factors.shape[2] == 3 and self.factors.dtype.kind == "f"
        return float(max([*peaks, _noise_gain(self.factors) if in_sections else 1]))


@lru_cache(maxsize=256)
def design(coefficients: Frozen, stateful: bool) -> Design:
    """For one transfer function `[1, 2, taps]`, or biquads `[count, 2, 3]`, each as (b, a)."""
    factors = coefficients.thaw()
    factors = factors / factors[:, 1:, :1]
    stages: tuple[Stage, ...]
    if factors.dtype.kind == "c" or not np.isfinite(factors).all():
        stages, basis = _dense(factors)
    elif factors.shape[2] == 3:
        # The caller's state belongs to the sections in the caller's order.
        stages, basis = _cascade(factors if stateful else _quietest_order(factors), stateful)
    else:
        stages, basis = _factored(*factors[0], stateful) or _dense(factors)
    return Design(factors, stages, basis)


def _dense(factors: np.ndarray) -> tuple[tuple[Stage, ...], Basis]:
    system, basis = dense_form(factors)
    return (Stage(system),), basis


def _cascade(biquads: np.ndarray, stateful: bool) -> tuple[tuple[Stage, ...], Basis | None]:
    # SciPy puts the whole gain in the first section, and for a narrow filter it can underflow float32.
    peaks = np.cumsum(_log_gains(biquads), axis=0).max(axis=1)
    scales = np.exp2(np.append(np.clip(np.round(peaks[-1] - peaks[:-1]), -900, 900), 0))
    balanced = biquads.copy()
    balanced[:, 0] *= (scales / np.append(1, scales[:-1]))[:, None]
    sections = coupled_sections(balanced)
    dense = len(sections) <= _MAX_DENSE_SECTIONS and _noise_gain(biquads) > _MAX_NOISE_GAIN
    basis = None
    if stateful or dense:
        (enter, leave), scales = coupled_basis(sections), np.repeat(scales, 2)
        basis = Basis(enter * scales, leave / scales)
        if dense:
            system, basis = orthonormalised(in_series(sections), basis)
            return (Stage(system),), basis if stateful else None
    return tuple(
        Stage.of(sections[i : i + MAX_SECTIONS]) for i in range(0, len(sections), MAX_SECTIONS)
    ), basis


def _log_gains(biquads: np.ndarray) -> np.ndarray:
    """Each section's log2 gain, `[count, frequencies]`, on a grid that includes every resonance."""
    a1, a2 = biquads[:, 1, 1:].T
    resonances = np.angle(np.sqrt(a1 * a1 - 4 * a2 + 0j) - a1)
    delays = np.exp(-1j * np.append(np.linspace(0, np.pi, 65), resonances) * np.arange(3)[:, None])
    floor = 1e-14 * np.abs(biquads).max(axis=2, keepdims=True) + 1e-300
    above, below = np.log2(np.abs(biquads @ delays) + floor).swapaxes(0, 1)
    return np.where(biquads[:, 0].any(axis=1, keepdims=True), above - below, 0)


def _log_noise_gains(so_far: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Rounding after a section scales with the peak gain up to there, times that of the sections left."""
    return so_far.max(axis=1) + (total - so_far).max(axis=1) - total.max()


def _noise_gain(biquads: np.ndarray) -> float:
    so_far = np.cumsum(_log_gains(biquads), axis=0)
    return float(np.exp2(min(_log_noise_gains(so_far, so_far[-1]).max(), 1000)))


def _quietest_order(biquads: np.ndarray) -> np.ndarray:
    gains = _log_gains(biquads)
    done, total = np.zeros(gains.shape[1]), gains.sum(axis=0)
    left, order = list(range(len(biquads))), []
    while left:
        order.append(left.pop(np.argmin(_log_noise_gains(done + gains[left], total))))
        done += gains[order[-1]]
    return biquads[order]


def _factored(b: np.ndarray, a: np.ndarray, stateful: bool) -> tuple[tuple[Stage, ...], Basis | None] | None:
    """b/a as a cascade, unless its roots cannot be trusted or its state has no place in one."""
    if not b.any():
        return None
    biquads = _quietest_order(_paired(b, a))
    poles_before = list(accumulate(biquads[:, 1], np.convolve, initial=np.ones(1)))
    zeros_after = list(accumulate(biquads[::-1, 0], np.convolve, initial=np.ones(1)))[::-1]
    for product, wanted in ((zeros_after[0], b), (poles_before[-1], a)):
        if np.abs(product[: len(wanted)] - wanted).max() > 1e-9 * np.abs(wanted).max():
            return None
    stages, basis = _cascade(biquads, stateful)
    if basis is None:
        return stages, None
    if _hides_a_pole(biquads):
        return None
    # SciPy's state is the numerator, over a, of the response to no input. Each section adds its share.
    shares = np.array(
        [
            np.convolve(unit, np.convolve(before, after))[: len(a) - 1]
            for before, after in zip(poles_before[:-1], zeros_after[1:], strict=True)
            for unit in np.eye(2)
        ]
    )
    # With an odd order, one section never uses its second state.
    used = np.ones(len(shares), bool)
    used[2 * np.flatnonzero(~biquads[:, :, 2].any(axis=1))[: len(shares) - len(a) + 1] + 1] = False
    leave = basis.leave[:, used] @ shares[used]
    return stages, Basis(np.linalg.solve(shares[used], basis.enter[used]), leave)


def _paired(b: np.ndarray, a: np.ndarray) -> np.ndarray:
    """Biquads in which each pair of poles, sharpest first, has the zeros that damp it most.

    SciPy's `tf2sos` drops delays and a narrow filter's small coefficients, so it cannot serve.
    """
    (gain, numerators), (_, denominators) = _quadratics(b), _quadratics(a)
    biquads = [(numerators.pop(), denominators.pop())] if len(a) % 2 == 0 else []
    poles = [max(np.roots(quadratic), key=abs) for quadratic in denominators]
    for i in np.argsort(np.abs(1 - np.abs(poles))):
        damping = np.abs(np.array(numerators) @ poles[i] ** np.arange(2, -1, -1)) / np.abs(numerators).max(1)
        biquads.append((numerators.pop(np.argmin(damping)), denominators[i]))
    result = np.array(biquads, np.float64)
    result[0, 0] *= gain
    return result


def _quadratics(polynomial: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """A gain and real factors, in powers of the delay. For an odd order the last is linear."""
    # A leading tap that is zero but for rounding would put a root near infinity.
    delay = int(np.argmax(np.abs(polynomial) > 1e-14 * np.abs(polynomial).max())) if polynomial[0] != 1 else 0
    roots = _roots(polynomial[delay:])
    linear = [(1, -root) for root in np.sort(roots[roots.imag == 0].real)] + [(0, 1)] * delay + [(1, 0)]
    factors = [np.array([1, -2 * z.real, z.real**2 + z.imag**2]) for z in roots[roots.imag > 0]]
    return polynomial[delay], factors + [
        np.convolve(*linear[i : i + 2]) for i in range(0, len(linear) - 1, 2)
    ]


def _roots(polynomial: np.ndarray) -> np.ndarray:
    """Roots that crowd around ±1 are found more accurately as offsets from there."""
    mean = -polynomial[1] / polynomial[0] / (len(polynomial) - 1) if len(polynomial) > 1 else 0
    if not 0.75 < abs(mean) < 1.25 or polynomial[-1] == 0:
        return np.roots(polynomial)
    centre, shifted = round(mean), [Fraction(value) for value in polynomial]
    for end in range(len(shifted), 1, -1):
        shifted[:end] = accumulate(shifted[:end], lambda total, value: centre * total + value)
    return np.roots(np.array(shifted, np.float64)) + centre


def _hides_a_pole(biquads: np.ndarray) -> bool:
    """Whether a zero all but cancels an earlier section's pole, whose state then cannot reach the output."""
    poles = np.zeros(0)
    for b, a in biquads:
        degree = 2 if b[2] or a[2] else 1
        distances = np.abs(np.roots(b[: degree + 1])[:, None] - poles)
        if (distances <= 0.01 * np.abs(1 - np.abs(poles)) + 1e-7).any():
            return True
        poles = np.append(poles, np.roots(a[: degree + 1]))
    return False
