"""Core AI's compiler moves reshapes and broadcasts past products and sums, and not always rightly.

So these programs hold little else. Their numbers are small integers, so sums are exact in any order.
"""

import itertools
import math
import operator
import random

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge


def regrouped(shape, draw):
    """Neighbouring axes merged, an axis split, or an axis of one added."""
    at = draw.randrange(len(shape))
    end = draw.randint(at + 1, len(shape))
    size = math.prod(shape[at:end])
    part = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    return (*shape[:at], *draw.choice([[size], [size], [part, size // part]]), *shape[end:])


def chain(seed, xp, operand):
    """`operand(shape, is_input)` gives each further array."""
    draw = random.Random(seed)

    def sizes(count):
        return [draw.choice([1, 2, 2, 3, 4]) for _ in range(count)]

    def other(shape):
        made = draw.choice([shape, regrouped(shape, draw)])
        return operand(tuple(made), draw.random() < 0.6).reshape(shape)

    def thinned(shape):
        return [size if draw.random() < 0.7 else 1 for size in shape[draw.randint(0, len(shape)) :]]

    x = operand(tuple(sizes(draw.randint(2, 4))), True)
    for _ in range(draw.randint(2, 5)):
        x = x.reshape(regrouped(x.shape, draw))
        x = x if x.ndim > 1 else x[None]
        step = draw.choice(["right", "right", "left", "combine", "combine", "broadcast", "transpose"])
        if step == "right":
            x = x @ other([*thinned(x.shape[:-2]), x.shape[-1], *sizes(1)])
        elif step == "left":
            x = other([*thinned(x.shape[:-2]), *sizes(1), x.shape[-2]]) @ x
        elif step == "broadcast":
            x = xp.broadcast_to(
                x, [*sizes(draw.randint(0, 1)), *(n if n > 1 else sizes(1)[0] for n in x.shape)]
            )
        elif step == "transpose":
            x = x.transpose(draw.sample(range(x.ndim), x.ndim))
        if step == "combine" or draw.random() < 0.5:
            pair = draw.sample([x, other(thinned(x.shape) or [1])], 2)
            x = draw.choice([operator.add, operator.sub, operator.mul, xp.maximum])(*pair)
    return x


@pytest.mark.parametrize("seed", range(40))
def test_chain(seed):
    numbers = np.random.default_rng(seed)
    arrays = []

    def drawn(shape, is_input):
        arrays.append((numbers.integers(-2, 3, shape).astype(np.float32), is_input))
        return arrays[-1][0]

    def fn(*inputs):
        given = iter(inputs)
        operands = (next(given) if is_input else mx.array(x) for x, is_input in arrays)
        return chain(seed, mx, lambda *_: next(operands))

    expected = chain(seed, np, drawn)
    inputs = [x for x, is_input in arrays if is_input]
    program = mlxbridge.convert(fn, *inputs, format="coreai", precision="float32", verify=False)
    np.testing.assert_allclose(program(*inputs), expected, rtol=1e-6)


def test_a_reshape_to_a_matrix_then_a_product_and_a_sum():
    def fn(x, y, z):
        return x.reshape(15, 4) @ y + z

    inputs = [mx.ones(shape) for shape in ((5, 3, 4), (4, 3), (15, 3))]
    assert (mlxbridge.convert(fn, *inputs, format="coreai")(*inputs) == 5).all()


def with_ones(shape):
    """`shape` with one or two axes of one, in every place."""
    once = {(*shape[:at], 1, *shape[at:]) for at in range(len(shape) + 1)}
    return sorted(once | {(*x[:at], 1, *x[at:]) for x in once for at in range(len(x) + 1)})


BETWEEN = {"nothing": lambda x, y: x, "a constant": lambda x, y: x * 2, "a variable": lambda x, y: x + y}
FACTORS = [((2, 2), (2, 2)), ((3, 2), (2, 4)), ((2, 2, 2), (2, 2)), ((2, 2, 2), (2, 2, 2)), ((2, 1), (1, 2))]


@pytest.mark.slow
@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("shapes", FACTORS, ids=str)
@pytest.mark.parametrize("side", [0, 1])
def test_axes_of_one_that_are_dropped_before_a_product(side, shapes, between):
    numbers = np.random.default_rng(0)
    weight = numbers.integers(-3, 4, shapes[1 - side]).astype(np.float32)

    def product(x, y, other, z):
        factors = [other, other]
        factors[side] = BETWEEN[between](x.reshape(shapes[side]), y.reshape(shapes[side]))
        return factors[0] @ factors[1] + z

    functions = product, lambda x, y, _, z: product(x, y, mx.array(weight), z)
    examples = {}
    for stored, fn in itertools.product(with_ones(shapes[side]), functions):
        x, y, z = (
            numbers.integers(-3, 4, n) * 1.0 for n in (stored, stored, np.matmul(*map(np.ones, shapes)).shape)
        )
        examples[f"f{len(examples)}"] = mlxbridge.Example(fn, [mx.array(a) for a in (x, y, weight, z)])
    program = mlxbridge.convert_functions(examples, format="coreai", precision="float32", verify=False)
    for name, example in examples.items():
        np.testing.assert_array_equal(program[name](*example.args), example.fn(*example.args))
