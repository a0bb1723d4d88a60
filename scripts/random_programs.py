"""A seeded generator of random MLX programs whose results leave no room for doubt.

A program grows a step at a time, on real inputs. Floats start as multiples of a quarter, so ties are common
and sums are exact. A step with a jump in it (a comparison, a sort, a cast to an integer) takes only exact
values. Any other result has a twin that carries rounding-sized noise, and a step that magnifies the noise is
dropped. NaNs and infinities go only through steps that do not round. So two correct implementations agree on
every program, to within `TOLERANCE`.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

TOLERANCE = 2e-4
_NOISE = 5e-7
_LARGEST_DRIFT = 2e-5
_LARGEST_SIZE = 20_000
_INTEGERS = (mx.int32, mx.int32, mx.int8, mx.uint8, mx.int16, mx.uint16, mx.uint32, mx.int64)
_INPUT_TYPES = (*[mx.float32] * 12, mx.complex64, mx.complex64, mx.bool_, *_INTEGERS)

Step = Callable[..., mx.array]


@dataclass(frozen=True)
class Item:
    value: mx.array
    twin: mx.array
    is_exact: bool


@dataclass
class Program:
    """`steps` holds each step's name, function, and operands' positions among the inputs and results."""

    inputs: list[mx.array]
    steps: list[tuple[str, Step, list[int]]] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)

    def __call__(self, *inputs: mx.array) -> list[mx.array]:
        values = list(inputs)
        for _, step, operands in self.steps:
            values.append(step(*(values[i] for i in operands)))
        return [values[i] for i in self.outputs]

    def __str__(self) -> str:
        lines = [f"v{i}: {x.dtype} {x.shape}" for i, x in enumerate(self.inputs)]
        steps = enumerate(self.steps, len(self.inputs))
        return "\n".join(lines + [f"v{i} = {name} of {operands}" for i, (name, _, operands) in steps])


class Draw(random.Random):
    """What a recipe asks for its operands and settings. The first operand is chosen for it."""

    items: list[Item]
    operands: list[int]

    def array(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        numbers = np.random.default_rng(self.getrandbits(32))
        if dtype == mx.complex64:
            return self.array(shape, mx.float32) + 1j * self.array(shape, mx.float32)
        if dtype == mx.float32:
            return mx.array(numbers.integers(-12, 13, shape) / 4, dtype)
        reach = 2 if dtype == mx.bool_ else self.choice([3, 10, 100, 100, 30_000, 2**31])
        low = -reach if mx.issubdtype(dtype, mx.signedinteger) else 0
        return mx.array(numbers.integers(low, reach, shape)).astype(dtype)

    def input(self) -> mx.array:
        x = self.array(self.shape(), self.choice(_INPUT_TYPES))
        if x.dtype == mx.float32 and self.random() < 0.15:
            x = mx.where(x > 2.5, mx.nan, mx.where(mx.abs(x) == 1.25, x * mx.inf, x))
        return x

    def shape(self) -> tuple[int, ...]:
        rank = self.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7])
        return tuple(self.choice([1, 2, 3, 3, 4, 5, 6, 8] if rank < 5 else [1, 2, 2, 3]) for _ in range(rank))

    def axis(self, x: mx.array) -> int:
        return self.randrange(-x.ndim, x.ndim)

    def flag(self) -> bool:
        return self.random() < 0.5

    def other(self, shape: Sequence[int], dtype: mx.Dtype) -> Callable[[Sequence[mx.array]], mx.array]:
        """A further operand: a constant, or an earlier value made to fit."""
        if self.random() < 0.35:
            constant = self.array(shape, dtype)
            return lambda _: constant
        fitting = [i for i, item in enumerate(self.items) if item.value.shape == tuple(shape)]
        usable = [i for i, item in enumerate(self.items) if item.is_exact or mx.issubdtype(dtype, mx.inexact)]
        chosen = self.choice([i for i in fitting if i in usable] or usable)
        place, count = len(self.operands) - 1, math.prod(shape)
        self.operands.append(chosen)

        def fitted(rest: Sequence[mx.array]) -> mx.array:
            x = rest[place]
            if x.shape != tuple(shape):
                x = mx.tile(x.flatten(), -(-count // x.size))[:count].reshape(shape)
            return x if x.dtype == dtype else cast(x, dtype)

        return fitted

    def partner(self, x: mx.array, dtype: mx.Dtype | None = None) -> Any:
        """An operand that broadcasts with `x`."""
        shape = [size if self.random() < 0.75 else 1 for size in x.shape[self.choice([0, 0, 1, x.ndim]) :]]
        return self.other(shape, dtype or x.dtype)

    def indices(self, shape: Sequence[int], size: int) -> Any:
        """Indices in range, the negative ones included."""
        raw = self.other(shape, mx.int32)
        return lambda rest: raw(rest) % (2 * size) - size

    def slices(self, x: mx.array) -> tuple[slice, ...]:
        def one(size: int) -> slice:
            first, last = sorted(self.randrange(size) for _ in range(2))
            step = self.choice([1, 1, 2, 3, -1, -2])
            return (
                slice(first, last + 1, step) if step > 0 else slice(last, first - 1 if first else None, step)
            )

        return tuple(one(size) if self.flag() else slice(None) for size in x.shape)


def cast(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """A float outside an integer type's range has no defined cast."""
    if mx.issubdtype(x.dtype, mx.inexact) and mx.issubdtype(dtype, mx.integer):
        x = mx.clip(mx.nan_to_num(x.real), -1000, 1000).astype(mx.int32)
    return x.astype(dtype)


@dataclass(frozen=True)
class Recipe:
    """`kinds` are the first operand's: bool, integer, float, complex. `rounds` says that floats are inexact
    afterwards, and `jumps` that they must be exact before."""

    name: str
    make: Callable[[Draw, mx.array], Step]
    kinds: str
    rounds: bool = False
    jumps: bool = False
    least_rank: int = 0


def _kind(x: mx.array) -> str:
    return {mx.bool_: "b", mx.float32: "f", mx.complex64: "c"}.get(x.dtype, "i")


def generate(seed: int, recipes: Sequence[Recipe]) -> Program:
    draw = Draw(seed)
    program = Program([draw.input() for _ in range(draw.randint(1, 3))])
    draw.items = [Item(x, x, True) for x in program.inputs]
    length = draw.randint(1, 10)
    while len(program.steps) < length:
        recipe = draw.choice(recipes)
        draw.operands = [len(draw.items) - 1 if draw.flag() else draw.randrange(len(draw.items))]
        x = draw.items[draw.operands[0]].value
        if _kind(x) in recipe.kinds and x.ndim >= recipe.least_rank:
            step = recipe.make(draw, x)
            if item := _tried(draw, recipe, step):
                draw.items.append(item)
                program.steps.append(
                    (f"{recipe.name} -> {item.value.dtype} {item.value.shape}", step, draw.operands)
                )
    read = {i for _, _, operands in program.steps for i in operands}
    program.outputs = [
        i for i in range(len(program.inputs), len(draw.items)) if i not in read or draw.random() < 0.2
    ]
    return program


def _tried(draw: Draw, recipe: Recipe, step: Step) -> Item | None:
    """The step's result, unless it is too large, or depends on how its operands were rounded."""
    operands = [draw.items[i] for i in draw.operands]
    exact = all(item.is_exact for item in operands)
    if recipe.jumps and not exact:
        return None
    try:
        y = step(*(item.value for item in operands))
    except ValueError:  # MLX itself refuses these operands.
        return None
    if not 0 < y.size <= _LARGEST_SIZE or y.ndim > 8:
        return None
    if _kind(y) in "bi":
        return Item(y, y, True) if exact else None
    host = np.asarray(y)
    numbers = host[np.isfinite(host)]
    peak = np.abs(numbers).max(initial=0)
    if not (peak == 0 or 1e-3 < peak < 1e4):
        return None
    stays_exact = (
        exact and not recipe.rounds and peak < 256 and np.array_equal(numbers * 64, np.round(numbers * 64))
    )
    if not all(np.isfinite(x).all() for x in (host, *(item.value for item in operands))):
        return Item(y, y, True) if stays_exact and _kind(y) == "f" else None
    if stays_exact:
        return Item(y, y, True)
    twin = step(*(item.twin for item in operands))
    scale = max(
        peak, *(np.abs(np.asarray(item.value)).max() for item in operands if _kind(item.value) in "fc"), 0
    )
    noise = np.random.default_rng(draw.getrandbits(32)).choice([-1, 1], (2, *y.shape)) * _NOISE * scale
    twin = twin + mx.array(noise[0] + 1j * noise[1] if _kind(y) == "c" else noise[0], y.dtype)
    return Item(y, twin, False) if np.abs(np.asarray(twin) - host).max() <= _LARGEST_DRIFT * peak else None
