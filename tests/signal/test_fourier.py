"""hilbert, resample and detrend: the functions that take a signal whole."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, parity, wide

from mlxbridge import signal

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 60))
Z = X + 1j * X[::-1]


def like_scipy(name, label, x, dtype=mx.float32, **arguments):
    ours, theirs = (partial(getattr(module, name), **arguments) for module in (signal, scipy.signal))
    real = name == "resample" and not np.iscomplexobj(x)
    ops = {"hilbert": ["reweigh", "interleave"], "resample": ["reweigh"] * real, "detrend": ["remove_trend"]}[
        name
    ]
    paths = None if ops else ("portable", "cuda", "metal", "coreml")
    return Case(f"{name} {label}", ours, theirs, (x,), ops, dtype, paths=paths)


CASES = [
    like_scipy("hilbert", "even", X),
    like_scipy("hilbert", "padded", X.T, N=77, axis=0),
    like_scipy("hilbert", "padded to an even length", X[:, :59], N=64),
    like_scipy("hilbert", "cut", X, mx.float16, N=20),
    like_scipy("resample", "down", X.T, num=32),
    like_scipy("resample", "down from a power of two", RNG.standard_normal((4096, 2)), num=2048),
    like_scipy("resample", "up to an even length", RNG.standard_normal((5, 1030)), num=2052, axis=1),
    like_scipy("resample", "up", X, num=75, axis=-1, window=("kaiser", 5)),
    like_scipy("resample", "complex", Z, num=24, axis=1),
    like_scipy("resample", "spectrum", Z, num=90, axis=1, domain="freq", window="hann"),
    like_scipy("resample", "half", X.T, mx.bfloat16, num=31),
    like_scipy("detrend", "linear", X),
    like_scipy("detrend", "constant", X, mx.float16, type="constant", axis=0),
    like_scipy("detrend", "pieces", Z, bp=[1, 20, 45]),
    like_scipy("detrend", "long", RNG.standard_normal(1000)),
    like_scipy("detrend", "several tiles", RNG.standard_normal((2, 2500)) + np.arange(2500) / 500),
    like_scipy("detrend", "summed apart", RNG.standard_normal((2, 5003)) + np.arange(5003) / 500),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("x", [X[0], Z[0]], ids=["real", "complex"])
def test_resample_between_all_small_lengths(x):
    for length in range(1, 11):
        for num in range(1, 11):
            assert_close(signal.resample(x[:length], num), scipy.signal.resample(x[:length], num), 1e-5)


@given(
    length=st.integers(2, 60),
    num=st.integers(2, 90),
    window=st.sampled_from(["hamming", 3.0, ("tukey", 0.5), lambda f: 1 + f, None]),
)
def test_resample_windows_and_times(length, num, window):
    arguments = (X[0, :length], num, 5 + np.arange(length) / 4, 0, window)
    for result, expected in zip(signal.resample(*arguments), scipy.signal.resample(*arguments), strict=True):
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("kind", ["constant", "linear"])
def test_detrend_of_a_long_signal_far_from_zero(kind):
    x = (1e4 + RNG.standard_normal(1_000_003)).astype(np.float32)
    assert_close(signal.detrend(x, type=kind), scipy.signal.detrend(x.astype(np.float64), type=kind), 1e-5)


def test_nan_stays_in_its_row_or_piece():
    x = X.copy()
    x[1, 30] = np.nan
    assert_close(signal.resample(x, 40, axis=1), scipy.signal.resample(x, 40, axis=1), 1e-5)
    assert_close(signal.hilbert(x), scipy.signal.hilbert(x), 1e-5)
    assert np.isnan(wide(signal.detrend(x, bp=[20, 40]))).sum() == 20


def test_empty_input():
    assert signal.hilbert(np.zeros((0, 8))).shape == (0, 8)
    assert signal.resample(np.zeros((8, 0)), 4).shape == (4, 0)
    assert signal.detrend(np.zeros((2, 0)), type="constant").shape == (2, 0)
    assert_close(signal.hilbert(np.zeros(0), N=4), np.zeros(4), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.hilbert(Z), "must be real"),
        (lambda: signal.hilbert(np.zeros(0)), "must be positive"),
        (lambda: signal.resample(X, 0), "must be positive"),
        (lambda: signal.resample(X, 4, domain="space"), "domain"),
        (lambda: signal.resample(X, 4, window=np.ones(4)), "window.shape"),
        (lambda: signal.detrend(X, type="cubic"), "Trend type"),
        (lambda: signal.detrend(X, bp=[61]), "Breakpoints"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.hilbert(x),
        lambda m, x: m.resample(x, 50),
        lambda m, x: m.periodogram(x, detrend=False)[1],
        lambda m, x: m.fftconvolve(x, np.ones(1), "valid"),
    ],
)
def test_a_view_that_starts_at_an_odd_element(call):
    x = np.random.default_rng(0).standard_normal(91, np.float32)
    assert_close(call(signal, (mx.array(x) + 0)[1:]), call(scipy.signal, np.float64(x[1:])), 2e-5)
