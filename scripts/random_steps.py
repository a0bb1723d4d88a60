"""The steps that random programs are made of. A recipe draws its settings and returns the step."""

import math
import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from random_programs import Draw, Recipe, Step, cast

RECIPES: list[Recipe] = []
_ANY = "bifc"
# Steps that mlx.core has no function for. Those of mlx.nn are compiled, which is slow on a CPU.
_COMPOSED: dict[str, Any] = {
    "invert": operator.invert,
    "relu": lambda x: mx.maximum(x, 0),
    "softplus": lambda x: mx.logaddexp(x, 0),
    "log_softmax": lambda x, axis: mx.log(mx.softmax(x, axis)),
}


def recipe(kinds: str, weight: int = 2, **traits: Any) -> Callable[[Any], Any]:
    def register(make: Any) -> Any:
        RECIPES.extend([Recipe(make.__name__, make, kinds, **traits)] * weight)
        return make

    return register


def _each(names: str, make: Callable[[Any, Draw, mx.array], Step], kinds: str, **traits: Any) -> None:
    for name in names.split():
        function = _COMPOSED.get(name) or getattr(mx, name)
        RECIPES.append(Recipe(name, lambda d, x, f=function: make(f, d, x), kinds, **traits))


def _unary(function: Any, d: Draw, x: mx.array) -> Step:
    return function


def _inside_one(function: Any, d: Draw, x: mx.array) -> Step:
    return lambda x: function(x / (mx.abs(x) + 1))


def _positive(function: Any, d: Draw, x: mx.array) -> Step:
    return lambda x: function(mx.abs(x) + 1.125 if x.dtype == mx.float32 else x + 0.1j)


def _binary(function: Any, d: Draw, x: mx.array) -> Step:
    y, swap = d.partner(x), d.flag()
    return lambda x, *rest: function(y(rest), x) if swap else function(x, y(rest))


def _dividing(function: Any, d: Draw, x: mx.array) -> Step:
    """The processor traps on an integer division by 0, and on one of the least integer by -1."""
    y = d.partner(x)
    return lambda x, *rest: function(x, mx.where((y(rest) == 0) | (y(rest) + 1 == 0), 3, y(rest)))


def _shifting(function: Any, d: Draw, x: mx.array) -> Step:
    y = d.partner(x, mx.int32)
    return lambda x, *rest: function(x, (y(rest) % (8 * x.itemsize)).astype(x.dtype))


def _reducing(function: Any, d: Draw, x: mx.array) -> Step:
    axes, keep = d.sample(range(x.ndim), d.randint(1, x.ndim)), d.flag()
    return lambda x: function(x, axis=axes, keepdims=keep)


def _along(function: Any, d: Draw, x: mx.array) -> Step:
    axis = d.axis(x)
    return lambda x: function(x, axis=axis)


def _scanning(function: Any, d: Draw, x: mx.array) -> Step:
    axis, reverse, inclusive = d.axis(x), d.flag(), d.flag()
    return lambda x: function(x, axis=axis, reverse=reverse, inclusive=inclusive)


_each("negative square conj real imag", _unary, "ifc")
_each("abs relu", _unary, "if")
_each("abs exp sin cos tan sinh cosh tanh", _unary, "fc", rounds=True)
_each("expm1 erf sigmoid arctan arcsinh softplus", _unary, "f", rounds=True)
_each("arcsin arccos arctanh erfinv", _inside_one, "f", rounds=True)
_each("log log2 log10 log1p sqrt rsqrt", _positive, "fc", rounds=True)
_each("arccosh", _positive, "f", rounds=True)
_each("floor ceil round sign", _unary, "if", jumps=True)
_each("logical_not", _unary, "bif", jumps=True)
_each("invert", _unary, "i")
_each("add add multiply multiply", _binary, _ANY)
_each("subtract", _binary, "ifc")
_each("maximum minimum", _binary, "bif")
_each("divide", _dividing, "fc", rounds=True)
_each("logaddexp", _binary, "f", rounds=True)
_each("arctan2 power", _binary, "f", rounds=True, jumps=True)
_each("equal not_equal less less_equal greater greater_equal", _binary, _ANY, jumps=True)
_each("logical_and logical_or", _binary, "bif", jumps=True)
_each("bitwise_and bitwise_or bitwise_xor", _binary, "bi")
_each("left_shift right_shift power", _shifting, "i")
_each("floor_divide remainder", _dividing, "if", jumps=True)
_each("sum sum", _reducing, _ANY, least_rank=1)
_each("max min", _reducing, "bif", least_rank=1)
_each("prod", _reducing, _ANY, rounds=True, least_rank=1)
_each("mean var logsumexp", _reducing, "f", rounds=True, least_rank=1)
_each("all any", _reducing, "bif", jumps=True, least_rank=1)
_each("softmax log_softmax", _along, "f", rounds=True, least_rank=1)
_each("argmax argmin argsort", _along, "if", jumps=True, least_rank=1)
_each("sort", _along, "if", least_rank=1)
_each("cumsum", _scanning, _ANY, least_rank=1)
_each("cummax cummin", _scanning, "if", least_rank=1)
_each("cumprod", _scanning, "ifc", rounds=True, least_rank=1)
_each("logcumsumexp", _scanning, "f", rounds=True, least_rank=1)


@recipe(_ANY, weight=5)
def astype(d: Draw, x: mx.array) -> Step:
    dtype = d.choice(
        [mx.float32] * 5 + [mx.complex64, mx.bool_, mx.int32, mx.int8, mx.uint16, mx.int64, mx.uint32]
    )
    return lambda x: cast(x, dtype)


@recipe(_ANY)
def where(d: Draw, x: mx.array) -> Step:
    condition, y = d.partner(x, mx.bool_), d.partner(x)
    return lambda x, *rest: mx.where(condition(rest), x, y(rest))


@recipe(_ANY, weight=6)
def reshape(d: Draw, x: mx.array) -> Step:
    shape: list[int] = []
    for size in d.sample(x.shape, x.ndim) if d.random() < 0.25 else x.shape:
        factor = d.choice([n for n in range(1, size + 1) if size % n == 0])
        merged = [*shape[:-1], math.prod(shape[-1:]) * size]
        shape = d.choice([[*shape, size], [*shape, factor, size // factor], merged])
    return lambda x: x.reshape(shape)


@recipe(_ANY, weight=8, least_rank=2)
def transpose(d: Draw, x: mx.array) -> Step:
    axes = d.sample(range(x.ndim), x.ndim)
    return lambda x: x.transpose(axes)


@recipe(_ANY, weight=3)
def broadcast(d: Draw, x: mx.array) -> Step:
    shape = [d.randint(1, 3)] * d.randint(0, 1) + [d.randint(1, 3) if size == 1 else size for size in x.shape]
    return lambda x: mx.broadcast_to(x, shape)


@recipe(_ANY, least_rank=1)
def repeat(d: Draw, x: mx.array) -> Step:
    axis, reps = d.axis(x), [d.choice([1, 1, 2]) for _ in x.shape]
    return d.choice(
        [lambda x: mx.repeat(x, 2, axis), lambda x: mx.tile(x, reps), lambda x: mx.roll(x, 2, axis)]
    )


@recipe(_ANY, weight=4, least_rank=1)
def subscript(d: Draw, x: mx.array) -> Step:
    return operator.itemgetter(d.slices(x))


def _assigned(x: mx.array, where: Any, update: mx.array, how: str) -> mx.array:
    if how != "set":
        return getattr(x.at[where], how)(update)
    x = mx.array(x)
    x[where] = update
    return x


def _combination(d: Draw, x: mx.array) -> str:
    return d.choice(["add"] if x.dtype == mx.complex64 else ["add", "multiply", "maximum", "minimum"])


@recipe(_ANY, weight=3, least_rank=1)
def slice_update(d: Draw, x: mx.array) -> Step:
    where, how = d.slices(x), "set" if d.flag() else _combination(d, x)
    update = d.partner(x[where])
    return lambda x, *rest: _assigned(x, where, update(rest), how)


@recipe(_ANY, least_rank=1)
def concatenate(d: Draw, x: mx.array) -> Step:
    axis = d.axis(x) % x.ndim
    y = d.other([d.randint(1, 3) if i == axis else size for i, size in enumerate(x.shape)], x.dtype)
    return lambda x, *rest: mx.concatenate([y(rest), x, y(rest)], axis)


@recipe(_ANY, least_rank=1)
def split(d: Draw, x: mx.array) -> Step:
    axis = d.axis(x)
    cuts = sorted(d.randint(0, x.shape[axis]) for _ in range(2))
    return lambda x: mx.concatenate(mx.split(x, cuts, axis)[::-1], axis)


@recipe(_ANY, least_rank=1)
def pad(d: Draw, x: mx.array) -> Step:
    widths = [(d.randint(0, 2), d.randint(0, 2)) if d.flag() else (0, 0) for _ in x.shape]
    mode, fill = d.choice(["constant", "constant", "edge"]), d.other((), x.dtype)
    return lambda x, *rest: mx.pad(x, widths, mode, fill(rest))


@recipe(_ANY)
def as_strided(d: Draw, x: mx.array) -> Step:
    shape, strides, room = [], [], x.size - 1
    for _ in range(d.randint(1, 4)):
        shape.append(d.randint(1, 5))
        strides.append(d.randint(0, room // shape[-1]))
        room -= (shape[-1] - 1) * strides[-1]
    offset = d.randint(0, room)
    return lambda x: mx.as_strided(x, shape, strides, offset)


def _index_arrays(d: Draw, x: mx.array) -> Callable[[Any], tuple[Any, ...]]:
    shape = [d.randint(1, 3) for _ in range(d.randint(0, 2))]
    axes = d.sample(range(x.ndim), d.randint(1, min(x.ndim, 3)))
    parts = [d.indices(shape, x.shape[i]) if i in axes else part for i, part in enumerate(d.slices(x))]
    return lambda rest: tuple(part(rest) if callable(part) else part for part in parts)


@recipe(_ANY, weight=3, least_rank=1)
def gather(d: Draw, x: mx.array) -> Step:
    where = _index_arrays(d, x)
    return lambda x, *rest: x[where(rest)]


@recipe("ifc", weight=3, least_rank=1)
def scatter(d: Draw, x: mx.array) -> Step:
    """Updates come from the places that they go to, so it does not matter which of several wins."""
    where, how = _index_arrays(d, x), "set" if d.random() < 0.3 else _combination(d, x)
    return lambda x, *rest: _assigned(x, where(rest), x[where(rest)] + 1, how)


@recipe(_ANY, least_rank=1)
def along_axis(d: Draw, x: mx.array) -> Step:
    axis, put = d.axis(x) % x.ndim, d.flag()
    at = d.indices([d.randint(1, 3) if i == axis else size for i, size in enumerate(x.shape)], x.shape[axis])

    def step(x: mx.array, *rest: mx.array) -> mx.array:
        taken = mx.take_along_axis(x, at(rest), axis)
        return mx.put_along_axis(mx.zeros_like(x), at(rest), taken, axis) if put else taken

    return step


@recipe(_ANY, least_rank=1)
def dynamic_slice(d: Draw, x: mx.array) -> Step:
    axes = sorted(d.sample(range(x.ndim), d.randint(1, min(x.ndim, 2))))
    shape = [d.randint(1, size) for size in x.shape]
    room = mx.array([x.shape[axis] - shape[axis] + 1 for axis in axes])
    start, update = d.other([len(axes)], mx.int32), d.other(shape, x.dtype)
    if d.flag():
        return lambda x, *rest: mx.slice(x, start(rest) % room, axes, shape)
    return lambda x, *rest: mx.slice_update(x, update(rest), start(rest) % room, axes)


@recipe("if", weight=1, least_rank=1)
def masked_assignment(d: Draw, x: mx.array) -> Step:
    mask, source = d.other(x.shape, mx.bool_), d.other([x.size], x.dtype)
    return lambda x, *rest: _assigned(x, mask(rest), source(rest), "set")


@recipe("if", weight=1, least_rank=1)
def top_k(d: Draw, x: mx.array) -> Step:
    axis = d.axis(x)
    k = d.randint(1, x.shape[axis])
    return lambda x: mx.sort(mx.topk(x, k, axis), axis)


@recipe("if", weight=1, jumps=True)
def search_sorted(d: Draw, x: mx.array) -> Step:
    table, side = d.other([d.randint(1, 9)], x.dtype), d.choice(["left", "right"])
    return lambda x, *rest: mx.searchsorted(mx.sort(table(rest)), x, side)


@recipe("fc", weight=5, rounds=True, least_rank=1)
def matmul(d: Draw, x: mx.array) -> Step:
    batch = [size if d.flag() else 1 for size in x.shape[:-2]] if d.flag() else []
    shape = [*batch, x.shape[-1], d.randint(1, 5)] if batch or d.random() < 0.8 else [x.shape[-1]]
    y, bias = d.other(shape, x.dtype), d.array(shape[1:][-1:], x.dtype) * d.flag()
    return lambda x, *rest: x @ y(rest) + bias


@recipe("f", rounds=True, least_rank=2)
def gather_mm(d: Draw, x: mx.array) -> Step:
    experts = d.randint(1, 4)
    weights, chosen = d.other([experts, x.shape[-1], 3], x.dtype), d.indices(x.shape[:-2], experts)
    return lambda x, *rest: mx.gather_mm(x, weights(rest), rhs_indices=chosen(rest) % experts)


@recipe("f", weight=5, rounds=True, least_rank=3)
def convolution(d: Draw, x: mx.array) -> Step:
    sizes = x.shape[1:-1][-3:]
    groups = d.choice([n for n in (1, 2, x.shape[-1]) if x.shape[-1] % n == 0]) if len(sizes) < 3 else 1
    strides, kernel, dilation, spread = ([d.choice([1, 1, 2, 3]) for _ in sizes] for _ in range(4))
    spread = spread if d.flag() else [1] * len(sizes)
    low = [d.randint(0, 2) for _ in sizes]
    high = [
        max(d.randint(0, 2), (k - 1) * step + 1 - n)
        for k, step, n in zip(kernel, dilation, sizes, strict=True)
    ]
    weight = d.other([groups * d.randint(1, 3), *kernel, x.shape[-1] // groups], x.dtype)
    settings = strides, (low, high), dilation, spread, groups, d.flag()
    return lambda x, *rest: mx.conv_general(x.reshape(-1, *sizes, x.shape[-1]), weight(rest), *settings)


@recipe("f", rounds=True, least_rank=3)
def pool(d: Draw, x: mx.array) -> Step:
    sizes = x.shape[1:-1][-3:]
    kernel = [d.randint(1, min(size, 3)) for size in sizes]
    strides = kernel if d.flag() else [d.randint(1, 3) for _ in sizes]
    layer = getattr(nn, f"{d.choice(['Max', 'Avg'])}Pool{len(sizes)}d")
    pooling = layer(tuple(kernel), tuple(strides), tuple(d.randint(0, size // 2) for size in kernel))
    return lambda x: pooling(x.reshape(-1, *sizes, x.shape[-1]))


@recipe("fc", weight=4, rounds=True, least_rank=1)
def fft(d: Draw, x: mx.array) -> Step:
    transform = getattr(mx.fft, d.choice(["fftn", "ifftn", "rfftn", "irfftn"]))
    axes = d.sample(range(x.ndim), d.randint(1, min(x.ndim, 2)))
    lengths = [
        d.choice([2, 3, 8, 15, 64, 521, 600, 1024, 1042] if x.size < 50 and len(axes) < 2 else [2, 5, 6])
        for _ in axes
    ]
    return lambda x: transform(x, lengths, axes)


@recipe("f", rounds=True, least_rank=1)
def norm(d: Draw, x: mx.array) -> Step:
    weight, bias = (d.other(x.shape[-1:], x.dtype) for _ in range(2))
    if d.flag():
        return lambda x, *rest: mx.fast.rms_norm(x, weight(rest), 1e-2)
    return lambda x, *rest: mx.fast.layer_norm(x, weight(rest), bias(rest), 1e-2)


@recipe("f", weight=5, rounds=True, jumps=True, least_rank=3)
def gradient(d: Draw, x: mx.array) -> Step:
    step = d.choice([convolution, pool, matmul, gather, subscript, norm, repeat, slice_update])(d, x)
    return mx.grad(lambda x, *rest: mx.square(step(x, *map(mx.stop_gradient, rest))).sum())
