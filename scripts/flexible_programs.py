"""Random MLX programs over [batch, time, width], converted for a range of sizes and called at others.

Some have a trap: a branch on the size that changes the result. Such a program must be refused.
"""

import random
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlxbridge
from mlxbridge.accuracy import error_of

_WIDTH = 8
_LIMITS = {"float32": 1e-3, "float16": 3e-2}
_CALLS = 12


def _attention(d):
    layer, rope = nn.Linear(_WIDTH, _WIDTH), nn.RoPE(4, traditional=d.random() < 0.5)
    window = d.choice([None, "causal", 3, 20])

    def step(x):
        batch, length, _ = x.shape
        q = rope(layer(x).reshape(batch, length, 2, 4).transpose(0, 2, 1, 3))
        mask = window
        if isinstance(window, int):
            mask = mx.abs(mx.arange(length)[:, None] - mx.arange(length)) < window
        y = mx.fast.scaled_dot_product_attention(q, q, q, scale=0.5, mask=mask)
        return x + y.transpose(0, 2, 1, 3).reshape(x.shape)

    return step


def _convolution(d):
    kernel, stride = d.randint(1, 7), d.randint(1, 5)
    kind = nn.ConvTranspose1d if stride < 3 and d.random() < 0.3 else nn.Conv1d
    return kind(_WIDTH, _WIDTH, kernel, stride, d.randint(0, kernel // 2))


def _pool(d):
    kernel = d.randint(2, 4)
    return d.choice([nn.MaxPool1d, nn.AvgPool1d])(kernel, d.randint(1, kernel), d.randint(0, kernel // 2))


def _subscript(d):
    part = slice(d.choice([None, 1, 2, 5]), d.choice([None, None, -1, -3]), d.choice([1, 1, 2, 3, 7]))
    return lambda x: x[:, part]


def _blocks(d):
    """Pads or trims to a multiple, always or only where it must."""
    size, is_trimmed, is_lazy = d.choice([2, 3, 5, 16, 48]), d.random() < 0.4, d.random() < 0.5

    def step(x):
        if x.shape[1] % size or not is_lazy:
            padded = mx.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, 0)])
            x = x[:, : x.shape[1] // size * size] if is_trimmed else padded
        blocks = x.reshape(len(x), x.shape[1] // size, size, _WIDTH)
        return (blocks - blocks.mean(2, keepdims=True) / 2).reshape(x.shape)

    return step


def _assignment(d):
    part = d.choice([slice(0, 1), slice(-1, None), slice(None, None, 2), slice(1, -1)])

    def step(x):
        y = x + 0
        y[:, part] = -x[:, part]
        return y

    return step


def _padding(d):
    widths, mode = [(0, 0), (d.randint(0, 3), d.randint(0, 3)), (0, 0)], d.choice(["constant", "edge"])
    return lambda x: mx.pad(x, widths, mode)


def _positions(x):
    return mx.arange(x.shape[1])[:, None]


_PLAIN = {
    "tanh": mx.tanh,
    "reverse": lambda x: x[:, ::-1],
    "roll": lambda x: mx.roll(x, 1, 1),
    "centre": lambda x: x - x.mean(1, keepdims=True) / 2,
    "deviation": lambda x: x / mx.sqrt(x.var((0, 1)) + 1),
    "softmax": lambda x: x + mx.softmax(x, 1),
    "cumsum": lambda x: x + x.cumsum(1) / x.shape[1],
    "root": lambda x: x + x.sum(1, keepdims=True) * x.shape[1] ** -0.5,
    "log": lambda x: x * float(np.log(x.shape[1] + 0.0) + 1) / 4,
    "sinusoid": lambda x: x + mx.sin(_positions(x) * 0.1),
    "ramp": lambda x: x + _positions(x) / x.shape[1],
    "countdown": lambda x: x + 1 / (x.shape[1] - _positions(x)),
    "numpy table": lambda x: x * mx.array(np.cos(np.arange(x.shape[1], dtype=np.float32)))[:, None],
    "last": lambda x: x + x[:, -1:],
    "middle": lambda x: x + x[:, x.shape[1] // 2][:, None],
    "halves": lambda x: mx.concatenate([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
    "twice": lambda x: mx.concatenate([x, -x], 1),
    "repeat": lambda x: mx.repeat(x, 2, 1),
    "token": lambda x: mx.concatenate([mx.ones((len(x), 1, _WIDTH)), x], 1),
    "broadcast": lambda x: mx.where(_positions(x) % 2 == 0, x, x.max(1, keepdims=True)),
    "flat": lambda x: mx.tanh(x.reshape(-1, _WIDTH) @ mx.eye(_WIDTH, k=1)).reshape(x.shape),
    "gram": lambda x: x @ (x.swapaxes(1, 2) @ x) / (x.shape[1] * _WIDTH),
    "triangle": lambda x: mx.tril(mx.ones((x.shape[1],) * 2)) @ x / (_positions(x) + 1),
}
_MADE = [_attention, _convolution, _convolution, _pool, _subscript, _blocks, _assignment, _padding]
_MADE += [lambda d: nn.Linear(_WIDTH, _WIDTH), lambda d: nn.LayerNorm(_WIDTH)]


def _trap(d, most):
    size, period = d.randint(most // 4, most - 1), d.randint(most // 8, most // 2)
    test = d.choice(
        [
            lambda n: n == size,
            lambda n: size <= n < size + 2,
            lambda n: n % period == period // 2,
            lambda n: 2 * n + 1 == 2 * size + 1,
            lambda n: n > size,
        ]
    )
    return lambda x: x[..., ::-1] if test(x.shape[1]) else x


def generate(seed):
    """The function, its steps' names, and the ranges of its axes."""
    d = random.Random(seed)
    mx.random.seed(seed)
    most, steps = d.choice([64, 100, 256, 300]), []
    if d.random() < 0.15:
        steps.append(("trap", _trap(d, most)))
    for _ in range(d.randint(1, 5)):
        make = d.choice(_MADE)
        steps.append((make.__name__, make(d)) if d.random() < 0.55 else d.choice(list(_PLAIN.items())))

    def function(x):
        for _, step in steps:
            x = step(x)
        return x

    sizes = {1: (d.choice([1, 1, 10]), most)} | ({0: (1, 4)} if d.random() < 0.25 else {})
    return function, [name for name, _ in steps], sizes


def run_case(seed: int, format: str = "coreml") -> Counter[str]:
    """How it fared. A wrong result raises AssertionError."""
    function, names, sizes = generate(seed)
    precision = "float32" if seed % 4 else "float16"
    example = mx.random.normal((2, sizes[1][1] // 2 + seed % 7, _WIDTH))
    try:
        is_valid = function(example).size > 0
    except ValueError:
        is_valid = False
    if not is_valid:
        return Counter(["left out, as MLX has no result"])
    try:
        program = mlxbridge.convert(
            function, mlxbridge.Flexible(example, sizes), precision=precision, format=format
        )
    except mlxbridge.ConversionError:
        return Counter(["traps refused" if "trap" in names else "refused"])
    assert "trap" not in names, f"a trap was converted: {names}"
    extents, d = dict(program["main"].inputs[0].extents), random.Random(seed)
    for _ in range(_CALLS):
        x = mx.random.normal(
            [d.choice(extents[i].sizes) if i in extents else n for i, n in enumerate(example.shape)]
        )
        got, want = np.asarray(program(x)), np.asarray(function(x))
        assert got.shape == want.shape and error_of(got, want) <= _LIMITS[precision], f"{names} at {x.shape}"
    return Counter(["right"])
