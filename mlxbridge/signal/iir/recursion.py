"""Applies a recursive filter to rows, whatever kind of array holds its coefficients, signal and state."""

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import as_float
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.internals.tracers import has_values
from mlxbridge.msl import CannotLaunch, Target, current_backend
from mlxbridge.op import Arrays, Op, Operands, tracer
from mlxbridge.signal.coefficients import Frozen, Values, holds_complex, known, library
from mlxbridge.signal.iir.basis import change_basis, product, with_residue
from mlxbridge.signal.iir.blocked import blocks_of, run_blocks
from mlxbridge.signal.iir.cascade import level_gradients
from mlxbridge.signal.iir.design import Design, design
from mlxbridge.signal.iir.ordering import quietly_ordered
from mlxbridge.signal.iir.statespace import LARGEST, Basis, dense_form
from mlxbridge.signal.iir.varying import run_sections


def recur(factors: Values, x: mx.array, levels: mx.array | None = None, reverse: bool = False) -> mx.array:
    """Filter rows from rest. `factors` are as `design` takes them, and `levels` as `run_blocks` does."""
    return _dispatch(factors, x, None, levels, reverse)[0]


def recur_from(factors: Values, x: mx.array, zi: Values) -> Arrays:
    """Filter rows from SciPy's state `[rows, order]`, and give the final one too."""
    return _dispatch(factors, x, zi, None, False)


def _dispatch(factors: Values, x: mx.array, zi: Values, levels: mx.array | None, reverse: bool) -> Arrays:
    if any(holds_complex(values) for values in (factors, zi) if values is not None):
        x = x.astype(mx.complex64)
    if x.size == 0:
        return (x,) if zi is None else (x, as_float(zi, "zi", allow_complex=True).astype(x.dtype))
    levels = None if levels is None else levels.astype(x.dtype)
    if isinstance(factors, np.ndarray):
        return _run_fixed(factors, x, zi, levels, reverse)
    zi = None if zi is None else as_float(zi, "zi", allow_complex=True).astype(x.dtype)
    if (sections := _as_sections(factors, stateful=zi is not None)) is not None:
        return _run_sections(sections, x, zi, levels, reverse)
    op = _ADAPTIVE if zi is None and not holds_complex(x) else _ADAPTIVE.with_portable_gradient
    return (op if has_values(factors) else _TRACED)(x, zi, levels, factors, reverse=reverse)


def _as_sections(factors: mx.array, stateful: bool) -> mx.array | None:
    """Real biquads in the order to run them one by one, unless a dense system serves better."""
    if factors.shape[2] != 3 or holds_complex(factors):
        return None
    # Without a kernel, a few matrix products are quicker than a scan, and conversion folds their matrices.
    if (tracer.get() is not None or current_backend() == "portable") and has_values(factors):
        return None
    return quietly_ordered(factors, stateful)


def _run_sections(
    biquads: mx.array, x: mx.array, zi: mx.array | None, levels: mx.array | None, reverse: bool
) -> Arrays:
    rows, count = len(x), len(biquads)
    sos = mx.broadcast_to(biquads.reshape(count, 6), (rows, 1, count, 6))
    state = None if zi is None else zi.reshape(rows, count, 2)
    y, final = run_sections(sos, None, x if levels is None else x - levels[:, :1], state, reverse)
    return y if levels is None else y + levels[:, 1:], final.flatten(1)


def _run_fixed(
    factors: np.ndarray, x: mx.array, zi: Values, levels: mx.array | None, reverse: bool
) -> Arrays:
    factors = factors if factors.imag.any() else factors.real
    plan = design(Frozen.of(factors), zi is not None)
    if holds_complex(factors) or not holds_complex(x):
        return _run_design(plan, x, zi, levels, reverse)
    zi, levels = (None if values is None else _parts_as_rows(values) for values in (zi, levels))
    halves = (mx.split(rows, 2) for rows in _run_design(plan, _parts_as_rows(x), zi, levels, reverse))
    return tuple(real + 1j * imaginary for real, imaginary in halves)


def _parts_as_rows(values: Values) -> Values:
    xp = library(values)
    return xp.concatenate([values.real, values.imag if holds_complex(values) else xp.zeros_like(values)])


def _run_design(plan: Design, x: mx.array, zi: Values, levels: mx.array | None, reverse: bool) -> Arrays:
    state = None if zi is None else _enter(plan, zi).astype(x.dtype)
    finals, start = [], 0
    for i, cascade in enumerate(plan.cascades):
        end = start + len(cascade.system.b)
        # The first cascade subtracts one level, and the last adds the other.
        used = (i == 0, i == len(plan.cascades) - 1)
        own = levels if levels is None or all(used) else mx.where(mx.array(used), levels, 0)
        x, final = cascade(x, None if state is None else state[:, start:end], own, reverse)
        finals.append(final)
        start = end
    if state is None:
        return (x,)
    return x, _leave(plan, mx.concatenate(finals, axis=1), state, zi)


@cached
def _basis(plan: Design) -> Basis:
    assert plan.basis is not None
    if np.abs(plan.basis.enter).max() > LARGEST:
        raise ValueError(
            "the gain of this filter's first sections is too small for SciPy's state to be held in float32: "
            "use mlxbridge.streaming, whose state is accurate for any filter"
        )
    return Basis(*map(with_residue, plan.basis))


def _enter(plan: Design, zi: Values) -> mx.array:
    """The cascades' state. A NumPy `zi` is rounded only afterwards."""
    assert plan.basis is not None
    if isinstance(zi, np.ndarray):
        return as_float(zi @ plan.basis.enter, "zi", allow_complex=True)
    return change_basis(zi, _basis(plan).enter)


def _leave(plan: Design, final: mx.array, first: mx.array, zi: Values) -> mx.array:
    """SciPy's state. Over a short chunk it barely moves, so adding the change rounds it least."""
    if isinstance(zi, np.ndarray):
        return change_basis(final, _basis(plan).leave)
    return zi + change_basis(final - first, _basis(plan).leave)


def _adaptive_portable(
    x: mx.array, zi: mx.array | None, levels: mx.array | None, factors: mx.array, *, reverse: bool
) -> Arrays:
    # Only the CPU has float64, and Core ML has none: there it serves just for constants, which are folded.
    wide = not holds_complex(factors) and (tracer.get() is None or known(factors) is not None)
    with mx.stream(mx.cpu):
        factors = factors.astype(mx.float64) if wide else factors
        system, basis = dense_form(factors / factors[:, 1:, :1])
        blocks = blocks_of(system, x.shape[1])
        enter, leave = (as_float(matrix, "filter", allow_complex=True) for matrix in basis)
    y, final = run_blocks(blocks, x, None if zi is None else product(zi, enter), levels, reverse)
    return (y,) if zi is None else (y, product(final, leave))


def _adaptive_launch(
    target: Target,
    x: mx.array,
    zi: mx.array | None,
    levels: mx.array | None,
    factors: mx.array,
    *,
    reverse: bool,
) -> Arrays:
    return _run_fixed(_on_host(factors), x, zi, levels, reverse)


def _on_host(factors: mx.array) -> np.ndarray:
    values = known(factors)
    if values is None:
        raise CannotLaunch("the kernel's tables are formed on the host, from coefficients that have values")
    return values


def _adaptive_backward(
    target: Target, operands: Operands, cotangents: Arrays, outputs: Arrays, *, reverse: bool
) -> Operands:
    """From rest, filters commute: a coefficient's gradient is a correlation with another filter's output."""
    x, _, levels, factors = operands
    (cotangent,), (y,) = cotangents, outputs
    assert x is not None and factors is not None
    values = _on_host(factors)
    if levels is not None:
        x, y = x - levels[:, :1], y - levels[:, 1:]

    def cotangent_through(filters: np.ndarray) -> mx.array:
        return _run_fixed(filters, cotangent, None, None, not reverse)[0]

    def correlation(filtered: mx.array, signal: mx.array) -> mx.array:
        later, earlier = (signal, filtered) if reverse else (filtered, signal)
        lags = (later[:, k:] * earlier[:, : max(x.shape[1] - k, 0)] for k in range(values.shape[2]))
        return mx.stack([long_sum(products.flatten()) for products in lags])

    dfactors = []
    for i in range(len(values)):
        without_zeros = values.copy()
        without_zeros[i, 0] = np.eye(1, values.shape[2])
        through_poles = cotangent_through(without_zeros[i : i + 1])
        through_rest = cotangent_through(without_zeros) if len(values) > 1 else through_poles
        dfactors += [correlation(through_rest, x), -correlation(through_poles, y)]
    dx = cotangent_through(values)
    dlevels = None if levels is None else level_gradients(dx, cotangent)
    return dx, None, dlevels, mx.stack(dfactors).reshape(values.shape)


# Coefficients without values cannot reach the kernel, so MLX may differentiate the portable form directly.
_TRACED = Op("iir_adaptive", _adaptive_portable, float32=True)
_ADAPTIVE = Op(
    "iir_adaptive", _adaptive_portable, _adaptive_launch, _adaptive_backward, batched=(0, 1, 2), float32=True
)
