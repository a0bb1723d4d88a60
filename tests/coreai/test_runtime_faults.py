"""Values on which Apple's runtime crashes, and steps whose results its compiler changes."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxbridge
from mlxbridge import MLXBridgeError

LOW, HIGH = -(2**31), 2**31 - 1
int32s = st.one_of(st.sampled_from([LOW, HIGH, -1, 0, 1]), st.integers(LOW, HIGH))
vectors = st.lists(int32s, min_size=6, max_size=6).map(lambda values: np.array(values, np.int32))
PLACES = np.array([0, 0, 0, 2, 2, 5], np.int32)


def converted(fn, *example, precision="float32"):
    return mlxbridge.convert(fn, *example, format="coreai", precision=precision, verify=False)


def integer_steps(x, y):
    places = mx.array(PLACES)
    return x // y, x.cumsum(), x.cumsum(reverse=True), x.at[places].add(y), x.sum(), x.prod(), x * y - abs(x)


@pytest.fixture(scope="module")
def on_integers():
    program = converted(integer_steps, mx.ones(6, mx.int32), mx.ones(6, mx.int32))
    assert not program.plan.is_hybrid
    return program


@given(x=vectors, y=vectors)
def test_integers_wrap_and_divide_by_zero_without_a_crash(on_integers, x, y):
    scattered = x.copy()
    np.add.at(scattered, PLACES, y)
    with np.errstate(all="ignore"):
        running = x.cumsum(dtype=np.int32), x[::-1].cumsum(dtype=np.int32)[::-1]
        expected = x // y, *running, scattered, x.sum(dtype=np.int32), x.prod(dtype=np.int32), x * y - abs(x)
    for result, wanted in zip(on_integers(x, y), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_the_one_quotient_that_overflows(on_integers):
    assert on_integers(np.full(6, LOW), np.full(6, -1))[0].tolist() == [LOW] * 6


def test_a_scattered_product_that_may_overflow_stays_in_mlx():
    def multiplied(x):
        return x.at[mx.array(PLACES)].multiply(x)

    x = mx.full(6, 123_456_789)
    program = converted(multiplied, x)
    assert "crashes if a scattered product" in str(program.plan)
    assert mx.array_equal(program(x), multiplied(x))


def test_a_sum_that_the_compiler_works_out_itself_wraps():
    def total(x):
        return mx.cummin(x, axis=0, inclusive=False).sum()

    x = mx.ones((1, 8), mx.int32)
    assert converted(total, x)(x).item() == total(x).item() == -8


@pytest.mark.parametrize("index", [3, 10**9, HIGH - 1, -4, -5, LOW])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: x.at[i].add(1),
        lambda x, i: mx.take_along_axis(x, mx.broadcast_to(i, (1, 2)), 0),
        lambda x, i: mx.put_along_axis(x, mx.broadcast_to(i, (1, 2)), mx.array(9.0), 0),
    ],
)
def test_an_index_out_of_range_is_an_error(fn, index):
    x = mx.ones((3, 2))
    program = converted(fn, x, mx.array([0]))
    with pytest.raises(MLXBridgeError, match="out of bounds for an axis of size 3"):
        program(x, mx.array([index]))
    assert mx.array_equal(program(x, mx.array([-3])), fn(x, mx.array([0])))


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x: x.astype(mx.int32).astype(mx.float32), [1.5, -2.5, -0.5]),
        (lambda x: x.astype(mx.float32).astype(mx.int32), [2**24 + 1, 3]),
        (lambda x: x + 2.0**23 - 2.0**23, [0.25, 1.75]),
        (lambda x: (x + 2.0**23).reshape(2, 1) - 2.0**23, [0.25, 1.75]),
        (lambda x: x * 1e-30 * 1e-30, [1e38, -1e30]),
        (lambda x: 1e30 / (x / 1e30), [1e38, -1e30]),
        (mx.floor, [np.inf, -np.inf, np.nan, -0.0, -0.25, 2.0**23 + 1]),
        (mx.ceil, [np.inf, -np.inf, np.nan, -0.0, -0.75, 2.0**23 + 1]),
    ],
)
def test_the_compiler_changes_no_rounding(fn, values):
    x = mx.array(values)
    result, wanted = np.asarray(converted(fn, x)(x)), np.asarray(fn(x))
    np.testing.assert_array_equal(result, wanted)
    np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("kind", ["maximum", "minimum"])
def test_a_scattered_extreme_keeps_nan(kind):
    x, updates = np.array([np.nan, 1, 2], np.float32), np.array([5, np.nan, -7], np.float32)
    program = converted(lambda x, u: getattr(x.at[mx.array([0, 1, 2])], kind)(u), x, updates)
    np.testing.assert_array_equal(program(x, updates), getattr(np, kind)(x, updates))


def test_a_float16_average_whose_sum_would_overflow():
    first, last = nn.Conv2d(32, 32, 1, bias=False), nn.Conv2d(32, 32, 1, bias=False)
    first.weight = last.weight = mx.full((32, 1, 1, 32), 1 / 32)
    x = mx.full((1, 8, 8, 32), 3000.0)
    program = converted(nn.Sequential(first, nn.AvgPool2d(8), last), x, precision="float16")
    assert not program["main"].kept_float32
    assert mx.allclose(program(x), mx.array(3000.0), rtol=1e-3)


def test_a_tensor_too_large_to_allocate_is_refused():
    with pytest.raises(MLXBridgeError, match=r"\(70000, 70000\) has over 2³¹ elements"):
        converted(lambda x: mx.sin(x[:, None] * x).max(), mx.ones(70_000))
