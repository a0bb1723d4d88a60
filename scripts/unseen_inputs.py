"""Random programs that are converted on one input and judged on others that are nothing like it.

Half of them hold a trunk that looks trained: gains and biases of its own, a few outlier channels, and a
residual stream. A result counts only where float32 is well conditioned, so that errors of 1e-6 in the
weights and between the steps move it by under 1e-4, as does a mask of -4e9 in place of -1e9, beside which
float32 rounds scores to multiples of 64. There it must be right, or the call must be refused.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

import mlxbridge
from mlxbridge.accuracy import error_of

TOLERANCE = 2e-2
_TOKENS, _WIDTH = 12, 32
_NUDGE, _WELL_CONDITIONED = 1e-6, 1e-4
_LEVELS = (1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100, 1e3, 1e4)

# From [tokens, width] and an additive mask over the tokens to [tokens, width].
Step = Callable[[mx.array, mx.array], mx.array]


def _rms(x):
    return mx.sqrt(x.square().mean(-1, keepdims=True))


def _power(x):
    return mx.abs(mx.fft.fft(x * mx.array(np.hanning(_WIDTH + 2)[1:-1], mx.float32))).square()


def _gelu(x):
    return x * (1 + mx.erf(x / 2**0.5)) / 2


# Steps without learnt weights, as front ends and tails are made of.
PLAIN = {
    "unit": lambda x, _: x / mx.linalg.norm(x),
    "standardise": lambda x, _: (x - x.mean()) / x.std(),
    "centre": lambda x, _: x - x.mean(0),
    "row norm": lambda x, _: x / (_rms(x) + 1e-8),
    "log power": lambda x, _: mx.log(_power(x) + 1e-10),
    "power law": lambda x, _: (_power(x) + 1e-12) ** 0.15,
    "difference": lambda x, _: x - 0.97 * mx.roll(x, 1, -1),
    "running sum": lambda x, _: mx.cumsum(x, 0),
    "phase": lambda x, _: mx.sin(x * 1e-3 ** mx.linspace(0, 1, _WIDTH)),
    "compand": lambda x, _: mx.sign(x) * mx.log1p(255 * mx.abs(x)),
    "softmax": lambda x, mask: mx.softmax(x.T + mask, axis=-1).T,
    "log softmax": lambda x, _: x - mx.logsumexp(x, -1, keepdims=True),
    "masked mean": lambda x, mask: x + (x * (mask == 0)[:, None]).sum(0) / mx.maximum((mask == 0).sum(), 1),
    "gram": lambda x, _: (x @ x.T / _WIDTH) @ x,
    "scale": lambda x, _: x / 32768,
    "square": lambda x, _: x * x,
    "clip": lambda x, _: mx.clip(x, -3, 3),
    "tanh": lambda x, _: mx.tanh(x),
}
ACTIVATIONS = (lambda x: mx.maximum(x, 0), _gelu, lambda x: x * mx.sigmoid(x), mx.tanh)


class Trunk:
    """Draws layers. With `nudge`, the same layers with weights that are off by that share."""

    def __init__(self, seed: int, nudge: float = 0) -> None:
        self.choose = random.Random(seed)
        self._numbers = np.random.default_rng(seed)
        self._nudge = nudge

    def _array(self, values):
        return mx.array(values * (1 + self._nudge * self._numbers.standard_normal(values.shape)), mx.float32)

    def linear(self, outliers=1.0):
        weight = self._numbers.standard_t(6, (_WIDTH, _WIDTH)) * self.choose.uniform(0.4, 1) / _WIDTH**0.5
        weight[:, :2] *= outliers
        weight, bias = self._array(weight), self._array(0.2 * self._numbers.standard_normal(_WIDTH))
        return (lambda x: x @ weight + bias) if self.choose.random() < 0.7 else lambda x: x @ weight

    def norm(self):
        gain = self._array(self._numbers.lognormal(0, 0.3, _WIDTH))
        return self.choose.choice(
            [
                lambda x: mx.fast.rms_norm(x, gain, 1e-6),
                lambda x: mx.fast.layer_norm(x, gain, gain / 9, 1e-5),
                lambda x: x * mx.rsqrt(x.square().mean(-1, keepdims=True) + 1e-6) * gain,
                lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-6) * gain,
            ]
        )

    def dense(self) -> Step:
        first, activation = self.linear(), self.choose.choice(ACTIVATIONS)
        return lambda x, _: activation(first(x))

    def convolution(self) -> Step:
        kernel = self._array(self._numbers.standard_normal((_WIDTH, 3, _WIDTH)) / (2 * _WIDTH) ** 0.5)
        shift = self._array(0.3 * self._numbers.standard_normal(_WIDTH))
        return lambda x, _: mx.maximum(mx.conv1d(x[None], kernel, padding=1)[0] + shift + x, 0)

    def feed_forward(self) -> Step:
        norm, gate, up = self.norm(), self.linear(), self.linear()
        down = self.linear(self.choose.choice([1, 30, 1000, 30_000]))
        activation = self.choose.choice(ACTIVATIONS)
        return lambda x, _: x + down(activation(gate(norm(x))) * up(norm(x)))

    def attention(self) -> Step:
        norm, output, *projections = self.norm(), *(self.linear() for _ in range(4))
        is_before = self.choose.random() < 0.7

        def attend(x, mask):
            q, k, v = (project(x).reshape(1, _TOKENS, 2, -1).swapaxes(1, 2) for project in projections)
            y = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask=mask)
            return output(y.swapaxes(1, 2).reshape(x.shape))

        return lambda x, mask: x + attend(norm(x), mask) if is_before else norm(x + attend(x, mask))


@dataclass
class Program:
    names: list[str]
    steps: list[Step]
    nudge: float

    def __call__(self, x: mx.array, mask: mx.array) -> mx.array:
        for i, step in enumerate(self.steps):
            if self.nudge:
                x = x * (1 + self.nudge * mx.random.normal(x.shape, key=mx.random.key(i)))
            x = step(x, mask)
        return x


def generate(seed: int, nudge: float = 0) -> Program:
    trunk = Trunk(seed, nudge)
    choose = trunk.choose
    if seed % 2:
        layers = choose.choices(["dense", "convolution", "feed_forward", "attention"], k=choose.randint(2, 4))
        before, inside, after = (choose.sample(list(PLAIN), choose.choice([0, 0, 1])) for _ in range(3))
        names = [*before, layers[0], *(inside if choose.random() < 0.5 else ()), *layers[1:], *after]
    else:
        names = choose.choices(list(PLAIN), k=choose.randint(1, 4))
    return Program(names, [PLAIN.get(name) or getattr(trunk, name)() for name in names], nudge)


def calls(seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The example first."""
    numbers = np.random.default_rng([seed, 1])
    scale = numbers.choice([1, 1, 0.05, 20])

    def noise():
        return scale * numbers.standard_normal((_TOKENS, _WIDTH))

    def mask(kept):
        return np.where(np.arange(_TOKENS) < kept, 0, -1e9)

    yield "the example", noise(), mask(numbers.choice([_TOKENS, 8]))
    for level in _LEVELS:
        yield f"noise times {level:g}", level * noise(), mask(numbers.integers(1, _TOKENS + 1))
    for offset in (3, -100, 1e4):
        yield f"noise plus {offset:g}", noise() + offset * scale, mask(_TOKENS)
    yield "silence", 0 * noise(), mask(_TOKENS)
    yield "all masked", noise(), mask(0)
    yield (
        "a tone",
        scale * np.sin(numbers.uniform(0.1, 3) * np.arange(noise().size)).reshape(-1, _WIDTH),
        mask(5),
    )


def run_case(seed: int, format: str = "coreml") -> Counter[str]:
    """How its calls fared. A wrong result raises AssertionError."""
    program, nudged = generate(seed), generate(seed, _NUDGE)

    def conditioned(arrays):
        """MLX's result, unless float32 itself cannot be trusted with it."""
        expected = np.asarray(program(*arrays))
        is_steady = error_of(np.asarray(nudged(arrays[0], 4 * arrays[1])), expected) <= _WELL_CONDITIONED
        return expected if is_steady and np.isfinite(expected).all() else None

    (_, example), *others = ((name, [mx.array(x, mx.float32) for x in call]) for name, *call in calls(seed))
    if conditioned(example) is None:
        return Counter(["programs ill conditioned"])
    converted = mlxbridge.convert(program, *example, format=format)
    outcomes = Counter({"programs": 1, "programs with float16": bool(converted.report.float16_share)})
    for name, arrays in others:
        if (expected := conditioned(arrays)) is None:
            outcomes["calls ill conditioned"] += 1
            continue
        try:
            error = error_of(np.asarray(converted(*arrays)), expected)
        except ValueError:
            outcomes["calls refused"] += 1
            continue
        assert error <= TOLERANCE, f"{program.names} is off by {error:.2g} on {name}"
        outcomes["calls right"] += 1
    return outcomes
