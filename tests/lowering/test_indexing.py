"""Views of any rank, indexing, sorting and scans."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes


@given(array_shapes(min_dims=1, max_dims=8, max_side=3), st.data())
def test_chains_of_views_match_numpy(converted, shape, data):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    first, second = (data.draw(st.permutations(range(len(shape)))) for _ in range(2))

    def views(x, lib=mx):
        y = lib.broadcast_to(lib.transpose(x, first), [max(shape[axis], 2) for axis in first])
        y = lib.transpose(y.reshape([y.shape[axis] for axis in second]), first)
        return [y, lib.transpose(x, second).reshape(shape) * x, y.sum(axis=tuple(first[::2]))]

    converted(views, mx.array(x)).check(views(x, np))


def test_operands_that_broadcast_on_alternate_axes_of_rank_seven(converted, normal):
    converted(
        lambda a, b: a * b + mx.where(a > 0, a, b), normal(2, 1, 3, 1, 2, 1, 2), normal(2, 1, 3, 1, 2, 1)
    ).check()
    converted(mx.matmul, normal(2, 1, 3, 1, 2, 4, 5), normal(2, 1, 3, 2, 5, 3)).check()


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "op"),
    [
        ((37, 16), (4, 1), 3, "sliding_windows"),
        ((4, 5, 3), (-20, 0, -2), 100, "reverse"),
        ((90, 90), (99, 100), 0, "gather"),
    ],
)
def test_as_strided(converted, shape, strides, offset, op):
    x = np.arange(200 if op != "gather" else 18_000, dtype=np.float32)
    expected = np.lib.stride_tricks.as_strided(x[offset:], shape, [4 * stride for stride in strides])
    assert (
        op
        in converted(lambda x: mx.as_strided(x, shape, strides, offset), mx.array(x)).check(expected).op_types
    )


def test_negative_indices_count_from_the_end(converted, normal):
    def indexed(x, i):
        columns = mx.broadcast_to(i, (4, 3))
        return [
            *(
                x[i],
                x[:, i],
                x[i, i[::-1]],
                x[mx.array([-1, 0])],
                (x > 0)[i],
                x.at[i].add(1),
                x.at[:2, i].maximum(0),
            ),
            mx.take_along_axis(x, columns, 1),
            mx.put_along_axis(x, columns, mx.array(9.0), 1),
        ]

    converted(indexed, normal(4, 5), mx.array([-1, 2, -4])).check()


def assigned(x, subscript, update):
    x = x * 1
    x[subscript] = update
    return x


SLICES = {
    "an integer": lambda x: x[1],
    "integers from the end": lambda x: x[-1, :, -2],
    "one element": lambda x: x[1, 2, 3],
    "of booleans": lambda x: (x > 0)[:, 1],
    "of complex numbers": lambda x: (x * 1j + 1)[[2, 1, 3]],
    "a range": lambda x: x[:, mx.arange(1, 5, 2)],
    "a range backwards": lambda x: x[..., mx.arange(5, -1, -1)],
    "a folded range": lambda x: x[..., mx.arange(6).reshape(2, 3)],
    "a crop": lambda x: x[mx.arange(1, 3), :, mx.arange(2, 5)[:, None]],
    "repeats": lambda x: x[mx.full((2, 3), 2)],
    "reflected padding": lambda x: x[:, [2, 1, 0, 1, 2, 3, 4, 3, 2]],
    "take": lambda x: mx.take(x, mx.array([1, 2]), axis=1),
    "take_along_axis": lambda x: mx.take_along_axis(x, mx.arange(3)[None, :, None], 1),
    "slice": lambda x: mx.slice(x, mx.array([1, 2]), (0, 2), (2, 5, 3)),
    "slice_update": lambda x: mx.slice_update(x, -x[:2, :, :3], mx.array([1, 2]), (0, 2)),
    "an assignment": lambda x: assigned(x, (mx.arange(3, 0, -2), slice(None), mx.arange(3)[:, None]), 7),
    "an addition": lambda x: x.at[:, mx.arange(1, 3)].add(x[:, :2]),
    "put_along_axis": lambda x: mx.put_along_axis(x, mx.array([[[4, 2]]]), x[..., :2], 2),
    "a gradient": mx.grad(lambda x: mx.sin(x[1, :, mx.arange(2, 4)]).sum()),
}


@pytest.mark.parametrize("name", SLICES)
def test_constant_ranges_are_slices(converted, normal, name):
    op_types = converted(SLICES[name], normal(4, 5, 6)).check().op_types
    assert not [op for op in op_types if op.startswith(("gather", "scatter"))]


@given(st.data())
def test_constant_indices_of_any_kind_match_numpy(converted, data):
    x = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)

    def index(size):
        positions = st.integers(-size, size - 1)
        ranges = st.builds(
            lambda first, step: (first + step * np.arange(3)) % size, positions, st.integers(-2, 2)
        )
        vectors = ranges | st.lists(positions, min_size=3, max_size=3).map(np.array)
        return st.just(slice(1, None)) | positions | vectors | vectors.map(lambda v: v[:, None])

    subscripts = [tuple(data.draw(index(size)) for size in x.shape) for _ in range(4)]
    expected = []
    for subscript in subscripts:
        expected += [x[subscript], x.copy()]
        np.add.at(expected[-1], subscript, x[subscript] ** 2)

    def indexed(x):
        given = [tuple(mx.array(i) if isinstance(i, np.ndarray) else i for i in s) for s in subscripts]
        return [y for s in given for y in (x[s], x.at[s].add(x[s] * x[s]))]

    converted(indexed, mx.array(x)).check(expected)


def test_an_update_at_a_run_time_offset_has_no_run_time_slice(converted, normal):
    cache = converted(
        lambda x, new, at: mx.slice_update(x, new, at, [2]),
        normal(1, 2, 9, 4),
        normal(1, 2, 3, 4),
        mx.array([6]),
    ).check()
    assert not {"slice_update", "scatter"} & set(cache.op_types)


def test_sorting_is_stable_with_nans_last(converted):
    x = np.array([[2, np.nan, 1, np.inf, 2, -0.0, 0.0, np.nan, -np.inf, 1, np.inf]] * 2, np.float32).T
    expected = [np.argsort(x, 0, kind="stable"), np.sort(x, 0)]
    converted(lambda x: [mx.argsort(x, 0), mx.sort(x, 0)], mx.array(x)).check(expected)


@pytest.mark.parametrize("size", [7, 70_000])
def test_sorting_is_stable_however_core_ml_orders_ties(converted, monkeypatch, size):
    x = np.random.default_rng(0).integers(0, size // 3, size).astype(np.int32)
    expected, stable = np.argsort(x, kind="stable"), np.argsort
    order = converted(mx.argsort, mx.array(x))

    def ties_reversed(keys, axis=-1, **_):
        return keys.shape[axis] - 1 - stable(np.flip(keys, axis), axis, kind="stable")

    monkeypatch.setattr(np, "argsort", ties_reversed)
    order.check(expected)


def test_arg_reductions_take_the_first_of_equals(converted):
    x = mx.array([[1, 3, 3, 0, 0], [-np.inf] * 5, [1, np.nan, 2, 2, -1], [np.nan, 1, 2, 0, 0], [np.nan] * 5])
    converted(lambda x: [mx.argmax(x, 1), mx.argmin(x, 1), mx.argmax(x, 0)], x).check()


def test_extremes_keep_nans(converted):
    x = mx.array([[1, np.nan, 2], [np.inf, -np.inf, 0]])
    converted(lambda x: [x.max(1), x.min(0), mx.cummax(x, 1), mx.cummin(x, 1, reverse=True)], x).check()


def test_search_sorted(converted):
    table, x = (
        np.float32([-np.inf, 0, 1, 1, 1, 5, np.nan]),
        np.float32([[1, -np.inf, 7], [np.nan, 0.5, np.inf]]),
    )
    sides = ("left", "right")
    search = converted(
        lambda t, x: [mx.searchsorted(t, x, side) for side in sides], mx.array(table), mx.array(x)
    )
    search.check([np.searchsorted(table, x, side) for side in sides])


def test_a_long_scan_is_a_short_program(converted, normal):
    x = normal(2, 4096) * 30
    scan = converted(lambda x: mx.logcumsumexp(x, axis=1), x).check(np.logaddexp.accumulate(np.float64(x), 1))
    assert len(scan.ops) < 300
