"""Turns fixed coefficients into cascades that are accurate in float32. All of it is float64, and cached."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlxbridge.signal.coefficients import Frozen
from mlxbridge.signal.iir.cascade import MAX_SECTIONS, Cascade
from mlxbridge.signal.iir.factoring import (
    factor,
    hides_a_pole,
    log_gains,
    noise_gain,
    quietest_order,
    state_shares,
)
from mlxbridge.signal.iir.statespace import (
    Basis,
    coupled_basis,
    coupled_sections,
    dense_form,
    in_series,
    orthonormalised,
)

# A cascade that magnifies its rounding by more than this, as wide band-stops do, runs as one dense system.
MAX_NOISE_GAIN = 64


@dataclass(frozen=True, eq=False)
class Design:
    """Cascades in series. `basis` relates their joined states to SciPy's, if the caller passes a state."""

    factors: np.ndarray
    cascades: tuple[Cascade, ...]
    basis: Basis | None


@lru_cache(maxsize=256)
def design(coefficients: Frozen, stateful: bool) -> Design:
    """For one transfer function `[1, 2, taps]`, or biquads `[count, 2, 3]`, each as (b, a)."""
    factors = coefficients.thaw()
    factors = factors / factors[:, 1:, :1]
    if factors.dtype.kind == "f" and np.isfinite(factors).all():
        if factors.shape[2] == 3:
            # The caller's state belongs to the sections in the caller's order.
            return Design(factors, *_cascade(factors if stateful else factors[quietest_order(factors)]))
        biquads = factor(factors[0, 0], factors[0, 1])
        if biquads is not None and not (stateful and hides_a_pole(biquads)):
            cascades, basis = _cascade(biquads)
            return Design(
                factors, cascades, _joined(basis, biquads, factors.shape[2] - 1) if stateful else None
            )
    system, basis = dense_form(factors)
    return Design(factors, (Cascade(system),), basis)


def _cascade(biquads: np.ndarray) -> tuple[tuple[Cascade, ...], Basis]:
    # SciPy puts the whole gain in the first section, and for a narrow filter it can underflow float32.
    peaks = np.cumsum(log_gains(biquads), axis=0).max(axis=1)
    scales = np.exp2(np.append(np.clip(np.round(peaks[-1] - peaks[:-1]), -900, 900), [0]))
    balanced = biquads.copy()
    balanced[:, 0] *= (scales / np.append([1], scales[:-1]))[:, None]
    sections = coupled_sections(balanced)
    scales = np.repeat(scales, 2)
    enter, leave = coupled_basis(sections)
    basis = Basis(enter * scales, leave / scales)
    if noise_gain(biquads) > MAX_NOISE_GAIN:
        system, basis = orthonormalised(in_series(sections), basis)
        return (Cascade(system),), basis
    starts = range(0, len(sections), MAX_SECTIONS)
    return tuple(Cascade.of(sections[i : i + MAX_SECTIONS]) for i in starts), basis


def _joined(basis: Basis, biquads: np.ndarray, order: int) -> Basis:
    """From a basis for the sections' states, one for the state of their product."""
    # With an odd order, one section never uses its second state.
    used = np.ones(2 * len(biquads), bool)
    used[2 * np.flatnonzero(~biquads[:, :, 2].any(axis=1))[: order % 2] + 1] = False
    shares = state_shares(biquads, order)[used]
    return Basis(np.linalg.solve(shares, basis.enter[used]), basis.leave[:, used] @ shares)
