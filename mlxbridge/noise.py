"""Turns the noise that a function draws for itself, as vocoders do, into an argument."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import alias
from mlxbridge.capture.noise import noise_interception
from mlxbridge.runtime import Program, trees
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.trees import Spec

__all__ = ["draw_noise", "with_noise_input"]

Noise = dict[str, mx.array]


def with_noise_input(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which reads the keyword argument `noise` where it drew from `mx.random`.

    It then converts, since a program cannot draw. `draw_noise` makes the argument.

    Args:
        fn: A function or module that calls `mx.random`'s normal, uniform, bernoulli, categorical, gumbel or
            randint without a key. Its draws must have the same shapes in every call.

    Returns:
        A function with one more argument, `noise`: a dict with an array for each draw. "normal_0" and its
        like are standard normal, and "uniform_1" and its like are uniform from 0 up to 1.

    Example:
        >>> import mlx.core as mx, mlxbridge
        >>> dither = mlxbridge.with_noise_input(lambda x: x + mx.random.normal(x.shape, scale=0.5))
        >>> dither(mx.zeros(2), noise={"normal_0": mx.array([1.0, -2.0])}).tolist()
        [0.5, -1.0]
    """
    return _WithNoise(fn)


def draw_noise(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Noise:
    """Fresh noise for one call, from MLX's global random state.

    After the same `mx.random.seed`, normal and uniform draws are those that the original function makes.

    Args:
        fn: What `with_noise_input` returned, or a program that was converted from it.
        *args, **kwargs: The call's other arguments.

    Returns:
        The `noise` to pass beside them.

    Example:
        >>> import mlx.core as mx, mlxbridge
        >>> dither = mlxbridge.with_noise_input(lambda x: x + mx.random.uniform(shape=x.shape))
        >>> x = mx.zeros(3)
        >>> program = mlxbridge.convert(dither, x, noise=mlxbridge.draw_noise(dither, x))
        >>> program(x, noise=mlxbridge.draw_noise(program, x)).shape
        (3,)
    """
    drawn = _Drawn()
    if isinstance(fn, _WithNoise):
        with noise_interception.acting(drawn):
            fn.__wrapped__(*trees.map_leaves(_guarded, args), **trees.map_leaves(_guarded, kwargs))
    elif isinstance(fn, Program | Function):
        for name, spec in _noise_of(fn, args, kwargs).items():
            if spec.shape is None or None in spec.shape:
                raise ValueError(
                    f"the size of {spec.name} varies, so draw it for the function, not its program"
                )
            drawn.take(name.partition("_")[0], spec.shape, spec.dtype)
    else:
        raise TypeError(f"expected the result of with_noise_input, or its program, not {type(fn).__name__}")
    return drawn.noise


def _guarded(_: str, leaf: Any) -> Any:
    """The function may change an array in place, and the real call is still to come."""
    return alias(leaf) if isinstance(leaf, mx.array) else leaf


def _noise_of(program: Program | Function, args: Any, kwargs: Any) -> dict[str, Any]:
    """The layout of the noise, in the function that the other arguments fit."""
    functions = program.functions.values() if isinstance(program, Program) else [program]
    layouts = {f: noise for f in functions if isinstance(noise := f.signature.parameters.get("noise"), dict)}
    if not layouts:
        raise ValueError("the program takes no noise: convert the result of with_noise_input")
    if len(layouts) == 1:
        return next(iter(layouts.values()))
    for function, layout in layouts.items():
        silence = {name: mx.zeros(spec.shape, spec.dtype) for name, spec in layout.items()}
        with suppress(TypeError, ValueError):
            function.signature.flatten(args, {**kwargs, "noise": silence})
            return layout
    raise ValueError("the arguments fit none of the program's functions that take noise")


class _WithNoise:
    def __init__(self, fn: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(fn).parameters.values())
        if any(parameter.name == "noise" for parameter in parameters):
            raise TypeError("the function has a parameter named noise already: wrap it in one that has none")
        parameters.append(inspect.Parameter("noise", inspect.Parameter.KEYWORD_ONLY))
        self.__signature__ = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
        self.__wrapped__ = fn

    def __call__(self, /, *args: Any, noise: Mapping[str, mx.array], **kwargs: Any) -> Any:
        given = _Given(noise)
        with noise_interception.acting(given):
            result = self.__wrapped__(*args, **kwargs)
        if given.count != len(noise):
            raise ValueError(f"the function drew {given.count} times, but noise has {len(noise)} arrays")
        return result


class _Drawn:
    """Draws each array as it is asked for."""

    def __init__(self) -> None:
        self.noise: Noise = {}

    def take(self, distribution: str, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        with noise_interception.acting(None):
            drawn: mx.array = getattr(mx.random, distribution)(shape=shape, dtype=dtype)
        self.noise[f"{distribution}_{len(self.noise)}"] = drawn
        return alias(drawn)

    def seed(self, seed: int) -> None:
        with noise_interception.acting(None):
            mx.random.seed(seed)


class _Given:
    """Hands out the caller's arrays in turn."""

    def __init__(self, noise: Mapping[str, mx.array]) -> None:
        self._noise = noise
        self.count = 0

    def take(self, distribution: str, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        name = f"{distribution}_{self.count}"
        if name not in self._noise:
            raise ValueError(f"the function draws {name}, which noise lacks: make it with draw_noise")
        self.count += 1
        return alias(Spec(f"noise[{name!r}]", shape, dtype).accept(self._noise[name]))

    def seed(self, seed: int) -> None:
        """The caller has chosen the noise already."""
