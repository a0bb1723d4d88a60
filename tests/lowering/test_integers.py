"""Integers of every width give MLX's results, in Core ML where int32 is proven enough and else in MLX."""

import mlx.core as mx
import numpy as np
import pytest

NARROW = ["int8", "uint8", "int16", "uint16", "int32"]


def extremes(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, 0, 1, 2, 5, 100, info.max // 2 + 1, info.max - 1, info.max]
    return np.array([value for value in values if value >= info.min], dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_arithmetic_wraps_as_numpy_does(converted, dtype):
    def everything(a, b, lib=mx):
        divisor = lib.where(b == 0, 3, b).astype(a.dtype)
        counts = b & (8 * a.itemsize - 1)
        return [
            *(a + b, a - b, a * b, -a, abs(a), a // divisor, a % divisor, a**counts),
            *(a & b, a | b, a ^ b, ~a, a << counts, a >> counts, a >> 3, a << 5, a & 15, a & 5),
            lib.where(a < b, a, b),
        ]

    a, b = extremes(dtype)[:, None], extremes(dtype)
    converted(everything, mx.array(a), mx.array(b)).check(everything(a, b, np))


@pytest.mark.parametrize("source", NARROW)
def test_casts_wrap(converted, source):
    x, targets = extremes(source), [*NARROW, "int64", "float32", "bool_"]
    casts = converted(lambda x: [x.astype(getattr(mx, name)) for name in targets], mx.array(x))
    casts.check([x.astype(getattr(np, name)) for name in targets], tolerance=0)


def test_a_view_changes_the_sign_alone(converted):
    x = extremes("int16")
    converted(lambda x: x.view(mx.uint16), mx.array(x)).check(x.view(np.uint16))


def test_divmod_rounds_down(converted):
    a, b = np.int32([[7], [-7], [0]]), np.int32([2, -2, 7])
    converted(mx.divmod, mx.array(a), mx.array(b)).check(np.divmod(a, b))


def test_boolean_logic(converted):
    def logic(a, b):
        return [
            a & b,
            a | b,
            a ^ b,
            ~a,
            a + b,
            a * b,
            a == b,
            a < b,
            mx.where(a, b, ~b),
            b.sum(),
            b.any(),
            b.all(),
        ]

    converted(logic, mx.array([[False], [True]]), mx.array([False, True])).check()


def test_large_integers_do_not_pass_through_select(converted):
    x = mx.array([2**24 + 1, -(2**31), 2**31 - 1])
    assert "select" not in converted(lambda x: mx.where(x > 0, x, 2**24 + 3), x).check().op_types


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x * x, mx.array([100_000], mx.int64)),
        (lambda x: (x.astype(mx.int64) * 4).astype(mx.float32), mx.array([2**30])),
        (lambda x: (x - 1) // 2, mx.array([0, 1], mx.uint32)),
        (lambda x: x.astype(mx.uint32) > 5, mx.array([-1, 1])),
        (lambda x: x.astype(mx.int64), mx.array([1e12])),
        (lambda x: x + mx.array(2**40), mx.array([1])),
        (lambda x: x.astype(mx.int64) << 33, mx.array([1], mx.uint8)),
        (lambda x: x.astype(mx.int64).prod(), mx.array([200] * 5, mx.uint8)),
        (lambda x: x.astype(mx.int64) ** 9, mx.array([200], mx.uint8)),
        (lambda x: x.astype(mx.int64).cumsum(), mx.array([2**30] * 3)),
        (lambda x: x // 3, mx.array([2**40], mx.int64)),
    ],
)
def test_what_may_not_fit_int32_runs_in_mlx(converted, fn, x):
    result = converted(fn, x).check(native=False)
    assert "int32" in result.segments[-1].why


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x * 2 + 1, mx.array([-5, 7], mx.int64)),
        (lambda x: mx.argsort(x) * 1000 // 3 + mx.argmax(x), mx.array([3.0, 1.0, 2.0])),
        (lambda x: x.astype(mx.int64) * 70_000, mx.array([255], mx.uint8)),
        (lambda x: x.sum(), mx.array([255] * 9, mx.uint8)),
        (lambda x: (x % 7).astype(mx.uint32) ** 3, mx.array([-(2**31), 6])),
    ],
)
def test_wide_integers_that_are_proven_to_fit_run_in_core_ml(converted, fn, x):
    converted(fn, x).check()


def test_an_input_beyond_the_proven_range_is_refused(converted):
    doubled = converted(lambda x: x * 2, mx.array([1], mx.int64))
    with pytest.raises(ValueError, match="must hold values from"):
        doubled(mx.array([2**30], mx.int64))
