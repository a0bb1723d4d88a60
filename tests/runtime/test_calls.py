"""A saved program is called as its function was, and returns the same trees, shapes and dtypes."""

from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlxbridge
from mlxbridge import ConversionError, MLXBridgeError
from mlxbridge.coreml.reader import read_package
from mlxbridge.runtime import Example, convert_functions

X = mx.random.normal((3, 8), key=mx.random.key(0))
Pair = namedtuple("Pair", "low high")

CALLS = {
    "trees": (lambda d, xs: {"a": [d["x"] + xs[0], None], 3: (xs[1] * 2, "text")}, ({"x": X}, [X, X[0]]), {}),
    "keywords": (lambda x, *, state, gain=None: x * gain - state, (X,), {"gain": X[0], "state": X}),
    "named tuple": (lambda p: Pair(p.low.min(), p.high.max(0)), (Pair(X, X),), {}),
    "scalars": (lambda s, n: (s * 2, n + 1), (mx.array(1.5), mx.array(3)), {}),
    "fixed Python values": (lambda x, axis, name=None: x.sum(axis), (X, 1), {"name": "rows"}),
    "bool": (lambda m, x: (mx.where(m, x, 0), ~m), (X > 0, X), {}),
    "int64": (lambda i: (X[i], i + 1), (mx.array([0, 1], mx.int64),), {}),
    "small integers": (
        lambda i, u: (i * 2, u + 200),
        (mx.array([-3, 9], mx.int8), mx.array([99], mx.uint8)),
        {},
    ),
    "bfloat16": (lambda x: x + x, (X.astype(mx.bfloat16),), {}),
    "float16": (lambda x: -x, (X.astype(mx.float16),), {}),
    "complex": (lambda z: (z.conj() * z[0], z[0, 0], z.real), (X + 1j * X[::-1],), {}),
    "rank 7": (lambda x: mx.exp(x), (X.reshape(1, 3, 2, 1, 2, 2, 1),), {}),
    "unused input": (lambda unused, x: -x, (X, X), {}),
    "repeated, constant and passed outputs": (
        lambda x: (y := -x, y, mx.arange(3), x, mx.ones((40, 40))),
        (X,),
        {},
    ),
    "empty arrays": (lambda x, e: (mx.concatenate([e, x]), e * 2), (X, X[:0]), {}),
    "variadic": (lambda *xs, **more: xs[0] - xs[1] * more["a b"], (X, X), {"a b": X}),
    "built-in": (mx.exp, (X,), {}),
}


def varied(leaf):
    if not isinstance(leaf, mx.array):
        return leaf
    return ~leaf if leaf.dtype == mx.bool_ else leaf + mx.ones_like(leaf)


@pytest.mark.parametrize("name", CALLS)
def test_call(name, tmp_path):
    fn, args, kwargs = CALLS[name]
    mlxbridge.convert(fn, *args, precision="float32", **kwargs).save(tmp_path / "m.mlpackage")
    args, kwargs = tree_map(varied, (args, kwargs))
    result, expected = mlxbridge.load(tmp_path / "m.mlpackage")(*args, **kwargs), fn(*args, **kwargs)
    assert type(result).__name__ == type(expected).__name__
    for (path, y), (expected_path, e) in zip(tree_flatten(result), tree_flatten(expected), strict=True):
        assert path == expected_path
        if isinstance(e, mx.array):
            assert (y.shape, y.dtype) == (e.shape, e.dtype)
            assert mx.allclose(y, e, 1e-5, 1e-5)
        else:
            assert y == e


def test_dataclasses(tmp_path):
    @dataclass(frozen=True)
    class Result:
        logits: mx.array
        cache: object = None

    program = mlxbridge.convert(lambda r: Result(-r.logits), Result(X), precision="float32")
    assert isinstance(program(Result(X)), Result)
    program.save(tmp_path / "m.mlpackage")
    assert mx.array_equal(mlxbridge.load(tmp_path / "m.mlpackage")(Result(2 * X)).logits, -2 * X)


def test_package_keeps_the_functions_order_and_names(tmp_path):
    program = mlxbridge.convert(lambda z, y, x: {"b": z - y, "a": x * 2}, X, x=X, y=X, metadata={"note": "é"})
    program.save(tmp_path / "m.mlpackage")
    function = read_package(tmp_path / "m.mlpackage").function()
    assert [f.name for f in function.inputs + function.outputs] == ["z", "y", "x", "output_b", "output_a"]
    loaded = mlxbridge.load(tmp_path / "m.mlpackage")
    assert loaded.metadata == {"note": "é"}
    assert mx.array_equal(loaded(X, 2 * X, X)["b"], loaded(x=X, y=2 * X, z=X)["b"])


def test_numpy_and_python_values_take_the_inputs_dtype():
    program = mlxbridge.convert(lambda x, s, i: x[i] * s, np.ones(3), mx.array(1.0), mx.array([0]))
    assert program(np.arange(3.0)[::-1], 2, np.array([0], ">i8")).tolist() == [4.0]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X.T, 2.0), ValueError, r"x must have shape \(3, 8\), not \(8, 3\)"),
        ((X.astype(mx.float16), 2.0), TypeError, "x must be float32, not float16"),
        ((np.full((3, 8), "1"), 2.0), TypeError, "x must hold numbers"),
        ((2**70, 2.0), TypeError, "x must hold numbers of up to 64 bits"),
        (([X], 2.0), TypeError, "x must be an array"),
        ((X, 3.0), ValueError, "gain was fixed at 2.0"),
        ((X,), TypeError, r"takes \(x, gain\)"),
    ],
)
def test_a_call_that_does_not_fit(args, error, message):
    with pytest.raises(error, match=message):
        mlxbridge.convert(lambda x, gain: x * gain, X, 2.0)(*args)


def test_wide_integers_are_exact_or_refused():
    small, large = mx.array([5], mx.int64), mx.array([2**40], mx.int64)
    with pytest.raises(ValueError, match="i must hold values from"):
        mlxbridge.convert(lambda i: i + 1, small)(large)
    assert mlxbridge.convert(lambda i: i + 1, large)(large * 2).item() == 2**41 + 1
    assert [y.item() for y in mlxbridge.convert(lambda i: (i, large * 4), large)(large)] == [2**40, 2**42]


def test_random_numbers_from_a_key_follow_the_key():
    def noisy(x, key):
        return x + mx.random.normal(x.shape, key=key)

    program, key = mlxbridge.convert(noisy, X, mx.random.key(0)), mx.random.split(mx.random.key(1))[0]
    assert mx.allclose(program(X, key), noisy(X, key), atol=1e-2)


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])
def test_a_program_refuses_transforms(transform):
    program = mlxbridge.convert(mx.sum, X[0])
    with pytest.raises(MLXBridgeError, match="cannot run under"):
        transform(lambda x: program(x))(X if transform is mx.vmap else X[0])


def test_functions_that_change_their_arguments_or_keep_a_cache_are_refused():
    kept = [X]

    def remembers(x):
        kept.append(kept[-1] + x)
        return kept[-1]

    with pytest.raises(ConversionError, match="changes a list or dict"):
        mlxbridge.convert(lambda xs: xs.append(xs[0] * 2) or xs[0], [X])
    with pytest.raises(ConversionError, match="differs from call to call"):
        mlxbridge.convert(remembers, X)
    with pytest.raises(ConversionError, match="cache is a object"):
        mlxbridge.convert(lambda x, cache: x, X, object())


def test_sizes_share_their_weights(tmp_path):
    layer = nn.Linear(256, 256)
    inputs = {f"rows_{n}": mx.random.normal((n, 256)) for n in (1, 5, 9)}
    program = convert_functions({name: Example(layer, [x]) for name, x in inputs.items()})
    assert program.report.size < 1.2 * layer.weight.size * 2
    program.save(tmp_path / "m.mlpackage")
    loaded = mlxbridge.load(tmp_path / "m.mlpackage")
    for name, x in inputs.items():
        assert mx.allclose(loaded(x), layer(x), atol=1e-2)
        assert mx.array_equal(loaded[name](x), loaded(x))
    with pytest.raises(ValueError, match="fit none of the program's functions"):
        loaded(mx.zeros((2, 256)))


def test_threads_convert_and_call_at_once():
    weight = mx.random.normal((8, 8)) + 8 * mx.eye(8)
    mx.eval(weight, X)
    shared = mlxbridge.convert(lambda x: mx.linalg.solve(weight.T, (x @ weight).T, stream=mx.cpu).T, X)

    def work(i):
        model = nn.Sequential(nn.Linear(8, 4 + i), nn.RMSNorm(4 + i), nn.GELU())
        program = mlxbridge.convert(model, X, precision="float32")
        return bool(
            mx.allclose(program(X + i), model(X + i), atol=1e-4) & mx.allclose(shared(X), X, atol=2e-2)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert mlxbridge.convert(chain, mx.array([0]), verify=False)(mx.array([5])).item() == 3005


def test_weights_that_a_gradient_left_half_evaluated():
    """A CPU kernel evaluates inside the backward pass, which leaves the weight attached to its graph."""
    head, x = nn.Linear(20, 3), mx.random.normal((2, 20))

    def model(x):
        return head(mlxbridge.ssm.linear_scan(mx.full(x.shape, 0.5), x))

    mx.grad(lambda x: model(x).sum())(x)
    assert mx.allclose(mlxbridge.convert(model, x, precision="float32")(x), model(x), atol=1e-3)
