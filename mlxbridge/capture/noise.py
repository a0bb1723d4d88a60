"""Stand-ins for MLX's random functions, which make every draw from standard normal or uniform noise.

Each is called with a source of that noise, the real function and its arguments.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import mlx.core as mx

from mlxbridge.capture.draws import SAMPLERS, caller, uses_global_state
from mlxbridge.errors import ConversionError
from mlxbridge.internals.interception import Interception
from mlxbridge.internals.wrappers import TRANSFORMED, Callee, held_by, is_transparent


class NoiseSource(Protocol):
    def take(self, distribution: str, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        """The next noise: "normal", or "uniform" from 0 up to 1."""

    def seed(self, seed: int) -> None: ...


def _normal(
    source: NoiseSource,
    shape: Sequence[int] = (),
    dtype: Any = None,
    loc: Any = None,
    scale: Any = None,
    *_: Any,
) -> mx.array:
    noise = source.take("normal", tuple(shape), dtype or mx.float32)
    if scale is not None:
        noise = noise * _like(scale, noise)
    return noise if loc is None else noise + _like(loc, noise)


def _uniform(
    source: NoiseSource, low: Any = 0, high: Any = 1, shape: Sequence[int] = (), dtype: Any = None, *_: Any
) -> mx.array:
    noise = source.take("uniform", tuple(shape), dtype or mx.float32)
    low, high = _like(low, noise), _like(high, noise)
    return (high - low) * noise + low


def _bernoulli(source: NoiseSource, p: Any = 0.5, shape: Sequence[int] | None = None, *_: Any) -> mx.array:
    p = mx.array(p)
    return source.take("uniform", tuple(p.shape if shape is None else shape), mx.float32) < p


def _randint(
    source: NoiseSource, low: Any, high: Any, shape: Sequence[int] = (), dtype: Any = None, *_: Any
) -> mx.array:
    drawn = mx.floor(_uniform(source, low, high, shape))
    return mx.maximum(mx.minimum(drawn, high - 1), low).astype(dtype or mx.int32)


def _gumbel(source: NoiseSource, shape: Sequence[int] = (), dtype: Any = None, *_: Any) -> mx.array:
    return -mx.log(-mx.log(source.take("uniform", tuple(shape), dtype or mx.float32)))


def _categorical(
    source: NoiseSource,
    logits: mx.array,
    axis: int = -1,
    shape: Sequence[int] | None = None,
    num_samples: int | None = None,
    *_: Any,
) -> mx.array:
    logits = mx.moveaxis(logits, axis, -1)
    if num_samples is not None:
        shape = (*logits.shape[:-1], num_samples)
        logits = logits[..., None, :]
    shape = logits.shape[:-1] if shape is None else shape
    return mx.argmax(logits + _gumbel(source, (*shape, logits.shape[-1])), axis=-1)


def _like(number: Any, noise: mx.array) -> mx.array:
    return mx.array(number).astype(noise.dtype)


_FROM_NOISE: dict[str, Callee] = {
    "bernoulli": _bernoulli,
    "categorical": _categorical,
    "gumbel": _gumbel,
    "normal": _normal,
    "randint": _randint,
    "uniform": _uniform,
}


def _sampler(name: str, source: NoiseSource, real: Callee, /, *args: Any, **kwargs: Any) -> mx.array:
    if not uses_global_state(name, args, kwargs):
        return real(*args, **kwargs)
    if name not in _FROM_NOISE:
        raise ConversionError(
            f"mx.random.{name}, at {caller()}, cannot take its noise from an input. "
            f"These can: {', '.join(_FROM_NOISE)}."
        )
    settings = {key: x for key, x in kwargs.items() if key not in ("key", "stream")}
    # Never evaluated: it only raises what MLX would for wrong arguments.
    real(*args[: SAMPLERS[name]], **settings, key=mx.random.key(0))
    return _FROM_NOISE[name](source, *args, **settings)


def _uncompiled(source: NoiseSource, real: Callee, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function would skip its draws, or else keep one call's noise for ever."""
    if is_transparent(wrapper):
        return held_by(wrapper)[-1](*args, **kwargs)
    return real(wrapper, *args, **kwargs)


noise_interception = Interception[NoiseSource](
    [
        *((mx.random, name, partial(_sampler, name)) for name in SAMPLERS),
        (mx.random, "seed", lambda source, real, seed: source.seed(seed)),
        (TRANSFORMED, "__call__", _uncompiled),
    ]
)
