"""Filters that run forwards and then backwards."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import ArrayLike, as_float
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.common.tables import cached
from mlxbridge.signal.coefficients import Frozen, Values, known, library, padded, vector
from mlxbridge.signal.extension import PADTYPES, PadType, extend
from mlxbridge.signal.fir.polyphase import Rate, polyphase
from mlxbridge.signal.iir.offset import following, following_fixed
from mlxbridge.signal.iir.recursion import recur
from mlxbridge.signal.iir.statespace import LARGEST
from mlxbridge.signal.iir.transfer import Transfer, alike, biquads
from mlxbridge.signal.rows import matmul, signal_rows


@entry_point("sos", "x")
def sosfiltfilt(
    sos: ArrayLike, x: ArrayLike, axis: int = -1, padtype: PadType | None = "odd", padlen: int | None = None
) -> mx.array:
    """Filter forwards and then backwards by second-order sections, for zero phase.

    Unlike `scipy.signal.sosfiltfilt`, it computes in float32. While `mx.compile` or `mx.vmap` traces `sos`,
    the default `padlen` takes none of its coefficients to be zero.

    Args:
        sos: `[sections, 6]`, as in `sosfilt`.
        x: The signal, real or complex.
        axis: The axis of time.
        padtype: How the signal is continued at each end, or None for not at all.
        padlen: By how many samples, which must be fewer than it has. By default, three times the taps.

    Returns:
        An array in the shape and dtype of `x`.

    >>> y = signal.sosfiltfilt(scipy.signal.butter(4, 0.2, output="sos"), mx.arange(100.0))
    >>> round(y[50].item(), 3)
    50.0
    """
    factors = biquads(sos)
    rows, restore = signal_rows(x, axis)
    if padlen is None:
        padlen = 3 * _taps_in(factors)
    extended, edge = _extended(rows, padtype, padlen)
    return restore(_there_and_back(partial(recur, factors), factors[:, 0], factors[:, 1], extended, edge))


@entry_point("b", "a", "x")
def filtfilt(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    padtype: PadType | None = "odd",
    padlen: int | None = None,
    method: Literal["pad", "gust"] = "pad",
    irlen: int | None = None,
) -> mx.array:
    """Filter forwards and then backwards by the transfer function b/a, for zero phase.

    Unlike `scipy.signal.filtfilt`, it computes in float32.

    Args:
        b, a: The numerator and the denominator, as in `lfilter`.
        x: The signal, real or complex.
        axis: The axis of time.
        padtype: How the signal is continued at each end, or None for not at all.
        padlen: By how many samples, which must be fewer than it has. By default, three times the taps.
        method: "gust" solves for the states at the ends and does not pad. It needs NumPy coefficients.
        irlen: For "gust", how much of the impulse response counts. By default, all of it.

    Returns:
        An array in the shape and dtype of `x`.

    >>> y = signal.filtfilt(*scipy.signal.butter(4, 0.2), mx.arange(100.0))
    >>> round(y[50].item(), 3)
    50.0
    """
    if method not in ("pad", "gust"):
        raise ValueError("method must be 'pad' or 'gust'.")
    transfer = Transfer(b, a)
    rows, restore = signal_rows(x, axis)
    if method == "gust":
        return restore(_gustafsson(transfer, rows, irlen))
    extended, edge = _extended(rows, padtype, 3 * (transfer.order + 1) if padlen is None else padlen)
    if transfer.is_fir:
        return restore(_fir_there_and_back(transfer.taps, extended, edge))
    return restore(_there_and_back(transfer, transfer.b[None], transfer.a[None], extended, edge))


@entry_point("x", "taps")
def fir_filtfilt(x: ArrayLike, taps: ArrayLike) -> mx.array:
    """A zero-padded "same" convolution along the last axis, forwards and then backwards.

    Args:
        x: The signal, real or complex.
        taps: The filter. An MLX array gets gradients.

    Returns:
        An array in the shape and dtype of `x`.

    >>> signal.fir_filtfilt([0, 0, 1, 0, 0], [1, 2]).tolist()
    [0.0, 2.0, 5.0, 2.0, 0.0]
    """
    taps = vector(taps, "taps")
    rows, restore = signal_rows(x, -1)
    forward = polyphase(rows, taps, Rate(1, 1, (taps.size - 1) // 2, rows.shape[1]))
    return restore(polyphase(forward, taps[::-1], Rate(1, 1, taps.size // 2, rows.shape[1])))


def _taps_in(biquads: Values) -> int:
    """As SciPy counts them. Where the coefficients are being traced, none is taken to be zero."""
    values = known(biquads)
    first_order = 0 if values is None else int((values[:, :, 2] == 0).sum(0).min())
    return 2 * len(biquads) + 1 - first_order


def _extended(x: mx.array, padtype: PadType | None, padlen: int) -> tuple[mx.array, int]:
    if padtype is not None and padtype not in PADTYPES:
        raise ValueError(
            f"Unknown value {padtype!r} given to padtype. padtype must be 'even', 'odd', 'constant', or None."
        )
    edge = 0 if padtype is None else max(operator.index(padlen), 0)
    if x.shape[1] <= edge:
        raise ValueError(f"The length of the input vector x must be greater than padlen, which is {edge}.")
    return (x if padtype is None else extend(x, edge, edge, PADTYPES[padtype])), edge


def _steady_gain(b: Values, a: Values) -> Values:
    """What the filters in the rows of b and a, in series, multiply a constant by."""
    if (values := known(a)) is not None and not values.sum(axis=1).all():
        raise np.linalg.LinAlgError("the filter has a pole at 1, so it has no steady state to start from")
    if library(b, a) is np:
        return (b.sum(axis=1) / a.sum(axis=1)).prod().item()
    above, below = (as_float(x.sum(axis=1), "filter", allow_complex=True) for x in (b, a))
    # MLX has no second derivative of `prod`.
    return reduce(operator.mul, mx.split(above / below, len(above)))


def _there_and_back(run: Callable[..., mx.array], b: Values, a: Values, x: mx.array, edge: int) -> mx.array:
    """Each pass starts in the steady state for its first sample, which is rest once that is subtracted.

    The forward pass leaves its own constant out, so that a large offset costs no precision.
    """
    gain = _steady_gain(b, a)
    follow = _follower(b, a, x.shape[1])
    first = mx.stop_gradient(x[:, :1])
    forward = follow(run(x, first * mx.array([1.0, 0.0])), x[:, :1])
    last = mx.stop_gradient(forward[:, -1:])
    y = run(forward, mx.concatenate([last, gain * (last + gain * first)], axis=1), reverse=True)
    return follow(y, forward[:, -1:], reverse=True)[:, edge : x.shape[1] - edge]


def _follower(b: Values, a: Values, length: int) -> Callable[..., mx.array]:
    """`following`, for the sample that sets a pass's steady state."""
    if library(b, a) is np:
        arguments = Frozen.of(b), Frozen.of(a), 1 << (length - 1).bit_length()
        return lambda y, start, reverse=False: following_fixed(
            y, start, _fixed_ringing, *arguments, reverse=reverse
        )
    impulse = (mx.arange(length) == 0).astype(mx.float32)[None]
    return partial(following, response=_ringing(lambda b, a, x: Transfer(b, a)(x), b, a, impulse).reshape(-1))


def _ringing(run: Callable[..., Values], b: Values, a: Values, impulse: Values) -> Values:
    """What the filters in the rows of b and a, in series, give once an input that was always one stops."""
    size = max(b.shape[1], a.shape[1])
    y = 0 * impulse
    level = 1
    for i in range(len(b)):
        section = [side[i : i + 1].reshape(-1) for side in (b, a)]
        above, below = alike(*(padded(side, 0, size - side.size) for side in section))
        gain = above.sum() / below.sum()
        # (gain − b/a) / (1 − 1/z), in which the division leaves no remainder.
        y = run(*section, y) + level * run((gain * below - above).cumsum()[:-1], section[1], impulse)
        level = level * gain
    return y


@cached
def _fixed_ringing(b: Frozen, a: Frozen, longest: int) -> mx.array:
    """`_ringing`, until it has died away."""
    from scipy.signal import lfilter

    length = 64 * max(b.shape[1], a.shape[1])
    while True:
        y = _ringing(lfilter, b.thaw(), a.thaw(), np.eye(1, min(length, longest))[0])
        sizes = np.abs(y)
        if length >= longest or sizes[length // 2 :].sum() <= 1e-9 * sizes.sum():
            return as_float(np.where(sizes < LARGEST, y, 0), "filter", allow_complex=True)
        length *= 2


def _fir_there_and_back(taps: Values, x: mx.array, edge: int) -> mx.array:
    # The steady state is a constant past, which shows only if the padding is shorter than the filter.
    order, length = taps.size - 1, x.shape[1] - 2 * edge
    extra = max(order - edge, 0)
    forward = polyphase(extend(x, extra, 0, "edge"), taps, Rate(1, 1, extra + edge, length + edge))
    return polyphase(extend(forward, 0, extra, "edge"), taps[::-1], Rate(1, 1, order, length))


def _gustafsson(transfer: Transfer, x: mx.array, irlen: int | None) -> mx.array:
    """Choose the two initial states so that the order of the passes matters as little as possible."""
    if library(transfer.b, transfer.a) is mx:
        raise TypeError("method='gust' solves for its states on the host, so b and a cannot be MLX arrays")
    if irlen is not None and operator.index(irlen) < 1:
        raise ValueError(f"irlen must be positive, got {irlen}")
    y = transfer(transfer(x), reverse=True)
    length = x.shape[1]
    if transfer.order == 0 or x.size == 0:
        return y
    mismatch = transfer(transfer(x, reverse=True)) - y
    ends = irlen if irlen is not None and length > 2 * irlen else None
    if ends:
        mismatch = mx.concatenate([mismatch[:, :ends], mismatch[:, -ends:]], axis=1)
    onto, back = _gustafsson_maps(Frozen.of(transfer.b), Frozen.of(transfer.a), ends or length, bool(ends))
    correction = matmul(mx.stack([long_sum(mismatch * column) for column in onto], axis=1), back)
    if not ends:
        return y + correction
    parts = [y[:, :ends] + correction[:, :ends], y[:, ends:-ends], y[:, -ends:] + correction[:, ends:]]
    return mx.concatenate(parts, axis=1)


@cached
def _gustafsson_maps(b: Frozen, a: Frozen, length: int, separate_ends: bool) -> tuple[mx.array, mx.array]:
    """The least-squares map from mismatch to correction, as two thin factors of which one is orthonormal."""
    from scipy.linalg import block_diag, toeplitz
    from scipy.signal import lfilter

    order = max(b.shape[0], a.shape[0]) - 1
    # The response to each initial state, and that response filtered backwards.
    free = toeplitz(lfilter(a.thaw()[:1], a.thaw(), np.eye(1, length)[0]), np.zeros(order))
    echo = lfilter(b.thaw(), a.thaw(), free[::-1], axis=0)[::-1]
    join = block_diag if separate_ends else lambda *blocks: np.hstack(blocks)
    left, values, right = np.linalg.svd(join(echo - free, (free - echo)[::-1]), full_matrices=False)
    inverses = np.divide(1, values, out=np.zeros_like(values), where=values > np.finfo(float).eps * values[0])
    back = join(echo, free[::-1]) @ right.conj().T * inverses
    return as_float(left.conj().T, "b", allow_complex=True), as_float(back.T, "b", allow_complex=True)
