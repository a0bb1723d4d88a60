"""Continues a signal past its ends."""

from collections.abc import Callable
from typing import Literal, get_args

import mlx.core as mx

Mode = Literal[
    "constant", "edge", "smooth", "line", "wrap", "symmetric", "antisymmetric", "reflect", "antireflect"
]
MODES = get_args(Mode)

PadType = Literal["even", "odd", "constant"]
# SciPy's filters and transforms have their own names for three of the modes.
PADTYPES = {"even": "reflect", "odd": "antireflect", "constant": "edge"}

# For each mode that repeats the signal: the samples that come just before it, as many as it yields.
_IMAGES: dict[str, Callable[[mx.array], mx.array]] = {
    "wrap": lambda x: x,
    "symmetric": lambda x: x[..., ::-1],
    "antisymmetric": lambda x: -x[..., ::-1],
    "reflect": lambda x: x[..., :0:-1],
    "antireflect": lambda x: 2 * x[..., :1] - x[..., :0:-1],
}


def extend(x: mx.array, before: int, after: int, mode: str, cval: complex | mx.array = 0) -> mx.array:
    """Add samples at each end of the last axis, in one of `scipy.signal.upfirdn`'s modes."""
    if mode not in MODES:
        raise ValueError(f"Unknown mode {mode!r}: it must be one of {', '.join(MODES)}")
    if mode != "constant" and x.shape[-1] == 0 and (before or after):
        raise ValueError(f"an empty signal cannot be extended in mode {mode!r}")
    parts = [x]
    if before:
        parts.insert(0, _preceding(x, before, mode, cval))
    if after:
        parts.append(_preceding(x[..., ::-1], after, mode, cval)[..., ::-1])
    return mx.concatenate(parts, axis=-1) if len(parts) > 1 else x


def excerpt(x: mx.array, start: int, stop: int) -> mx.array:
    """Samples `start` to `stop` of the last axis, which is zero past its ends."""
    length = x.shape[-1]
    inside = x[..., min(max(start, 0), length) : min(max(stop, 0), length)]
    before = min(max(-start, 0), stop - start)
    after = stop - start - before - inside.shape[-1]
    if not inside.size:
        return mx.zeros((*x.shape[:-1], stop - start), x.dtype)
    return extend(inside, before, after, "constant")


def _preceding(x: mx.array, count: int, mode: str, cval: complex | mx.array) -> mx.array:
    shape, length = (*x.shape[:-1], count), x.shape[-1]
    if mode == "constant":
        # The gradient that `mx.full` gives its value is wrong.
        return mx.broadcast_to(mx.array(cval).astype(x.dtype), shape)
    if mode == "edge" or (length == 1 and mode != "antisymmetric"):
        return mx.broadcast_to(x[..., :1], shape)
    if mode in ("smooth", "line"):
        run = 1 if mode == "smooth" else length - 1
        rise = x[..., run : run + 1] - x[..., :1]
        return (x[..., :1] + rise * (mx.arange(-count, 0) / run)).astype(x.dtype)
    near_edge = x[..., -count:] if mode == "wrap" else x[..., : count + 1]
    before = _IMAGES[mode](near_edge)
    # A signal shorter than its extension is repeated together with what already precedes it.
    while before.shape[-1] < count:
        image = _IMAGES[mode](mx.concatenate([before, near_edge], axis=-1))
        before = mx.concatenate([image, before], axis=-1)
    return before[..., -count:]
