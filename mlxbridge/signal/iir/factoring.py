"""Splits a transfer function into biquads `[count, 2, 3]`, and weighs their order."""

from fractions import Fraction
from functools import reduce
from itertools import accumulate

import numpy as np

from mlxbridge.signal.coefficients import Values, library
from mlxbridge.signal.iir.statespace import constant_like

GRID = 65  # frequencies at which gains are weighed, besides the resonances


def factor(b: np.ndarray, a: np.ndarray) -> np.ndarray | None:
    """Monic b/a, both of one length, as biquads; or None if its roots cannot be trusted.

    SciPy's `tf2sos` drops delays and a narrow filter's small coefficients, so it cannot serve.
    """
    if not b.any():
        return None
    # A leading tap that is zero but for rounding would put a root near infinity.
    delay = int(np.argmax(np.abs(b) > 1e-14 * np.abs(b).max()))
    biquads = _paired(_quadratics(b[delay:], delay), _quadratics(a, 0), len(a) % 2 == 0)
    biquads = biquads[quietest_order(biquads)]
    biquads[0, 0] *= b[delay]
    for side, wanted in enumerate((b, a)):
        product = reduce(np.convolve, biquads[:, side])[: len(wanted)]
        if np.abs(product - wanted).max() > 1e-9 * np.abs(wanted).max():
            return None
    return biquads


def _paired(numerators: list[np.ndarray], denominators: list[np.ndarray], odd: bool) -> np.ndarray:
    """Give each pair of poles, sharpest first, the zeros that damp it most."""
    biquads = [(numerators.pop(), denominators.pop())] if odd else []
    poles = [max(np.roots(quadratic), key=abs) for quadratic in denominators]
    for i in np.argsort(np.abs(1 - np.abs(poles))):
        damping = np.abs(np.array(numerators) @ poles[i] ** np.arange(2, -1, -1)) / np.abs(numerators).max(1)
        biquads.append((numerators.pop(np.argmin(damping)), denominators[i]))
    return np.array(biquads, np.float64)


def _quadratics(polynomial: np.ndarray, delay: int) -> list[np.ndarray]:
    """The real factors of a delayed polynomial. For an odd order the last is linear."""
    roots = _roots(polynomial)
    linear = [(1, -root) for root in np.sort(roots[roots.imag == 0].real)] + [(0, 1)] * delay + [(1, 0)]
    real_pairs = [
        np.convolve(first, second) for first, second in zip(linear[::2], linear[1::2], strict=False)
    ]
    return [np.array([1, -2 * z.real, z.real**2 + z.imag**2]) for z in roots[roots.imag > 0]] + real_pairs


def _roots(polynomial: np.ndarray) -> np.ndarray:
    """Roots that crowd around ±1 are found more accurately as offsets from there."""
    mean = -polynomial[1] / polynomial[0] / (len(polynomial) - 1) if len(polynomial) > 1 else 0
    if not 0.75 < abs(mean) < 1.25 or polynomial[-1] == 0:
        return np.roots(polynomial)
    centre = round(mean)
    shifted = [Fraction(value) for value in polynomial]
    for end in range(len(shifted), 1, -1):
        shifted[:end] = accumulate(shifted[:end], lambda total, value: centre * total + value)
    return np.roots(np.array(shifted, np.float64)) + centre


def state_shares(biquads: np.ndarray, order: int) -> np.ndarray:
    """What each section's states add to their product's, `[2 * count, order]`, all in SciPy's form.

    That state is the numerator of the response to no input.
    """
    poles_before = accumulate(biquads[:-1, 1], np.convolve, initial=np.ones(1))
    zeros_after = list(accumulate(biquads[:0:-1, 0], np.convolve, initial=np.ones(1)))[::-1]
    others = [np.convolve(before, after) for before, after in zip(poles_before, zeros_after, strict=True)]
    return np.array([np.convolve(unit, product)[:order] for product in others for unit in np.eye(2)])


def hides_a_pole(biquads: np.ndarray) -> bool:
    """Whether a zero all but cancels an earlier section's pole, whose state then cannot reach the output."""
    poles = np.zeros(0)
    for b, a in biquads:
        degree = 2 if b[2] or a[2] else 1
        distances = np.abs(np.roots(b[: degree + 1])[:, None] - poles)
        if (distances <= 0.01 * np.abs(1 - np.abs(poles)) + 1e-7).any():
            return True
        poles = np.append(poles, np.roots(a[: degree + 1]))
    return False


def log_gains(biquads: Values) -> Values:
    """Each section's log2 gain, `[count, frequencies]`, on a grid that includes every resonance."""
    xp = library(biquads)
    # A frequency's cosine is side·(1 − gap), so that float32 tells those near ±1 apart.
    a0, a1, a2 = (biquads[:, 1, k] for k in range(3))
    radii = xp.sqrt(xp.maximum(a2 / a0, 1e-30))
    resonances = xp.clip(((1 - abs(a1 / a0) + a2 / a0) - (1 - radii) ** 2) / (2 * radii), 0, 1)
    grid = np.cos(np.linspace(0, np.pi, GRID))
    gaps = xp.concatenate([constant_like(1 - abs(grid), biquads), resonances])
    sides = xp.where(xp.concatenate([constant_like(-grid, biquads), a1 / a0]) > 0, -1.0, 1.0)

    first, middle, last = xp.split(biquads, 3, axis=2)
    peaks = abs(biquads).max(axis=2, keepdims=True)
    peaks = xp.where(peaks > 0, peaks, 1)
    real = ((first + sides * middle + last) - gaps * (first + last)) / peaks
    squares = real**2 + ((first - last) / peaks) ** 2 * gaps * (2 - gaps)
    sizes = xp.log2(peaks) + xp.log2(squares + 1e-28) / 2
    return xp.where(biquads[:, 0].any(axis=1, keepdims=True), sizes[:, 0] - sizes[:, 1], 0)


def _log_noise_gains(so_far: Values, total: Values) -> Values:
    """Rounding after a section scales with the peak gain up to there, times that of the sections left."""
    return so_far.max(axis=1) + (total - so_far).max(axis=1) - total.max()


def noise_gain(biquads: np.ndarray) -> float:
    """How much the cascade magnifies its own rounding."""
    so_far = np.cumsum(log_gains(biquads), axis=0)
    return float(np.exp2(min(_log_noise_gains(so_far, so_far[-1]).max(), 1000)))


def quietest_order(biquads: Values) -> Values:
    """The places of the sections, each chosen in turn for the least noise gain."""
    xp = library(biquads)
    gains = log_gains(biquads)
    total = gains.sum(axis=0)
    done = xp.zeros_like(total)
    taken = xp.zeros(len(gains)) > 0
    order = []
    for _ in range(len(gains)):
        order.append(xp.where(taken, xp.inf, _log_noise_gains(done + gains, total)).argmin())
        chosen = xp.arange(len(gains)) == order[-1]
        done = done + (chosen[:, None] * gains).sum(axis=0)
        taken = taken | chosen
    return xp.stack(order)
