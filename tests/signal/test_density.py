from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity

from mlxbridge import signal

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 2, 1500))
COMPOSED = ("portable", "cpu", "cuda", "metal", "coreml")


def like_scipy(name, label, *inputs, fused=False, **arguments):
    ours, theirs = (partial(getattr(module, name), **arguments) for module in (signal, scipy.signal))
    where = {"ops": ["frame_spectra"]} if fused else {"paths": COMPOSED}
    return Case(f"{name} {label}", lambda *x: ours(*x)[1], lambda *x: theirs(*x)[1], inputs, **where)


CASES = [
    like_scipy("welch", "defaults", X, fused=True),
    like_scipy("welch", "median", X, fused=True, average="median", fs=100),
    like_scipy("welch", "odd", X.T, nperseg=51, axis=0, detrend="linear", scaling="spectrum"),
    like_scipy("welch", "complex", X + 1j * Y, nperseg=48),
    like_scipy("periodogram", "defaults", X[:, :301]),
    like_scipy("periodogram", "cut", X, fused=True, nfft=256, window="hann"),
    like_scipy("periodogram", "padded", X[0, :50], nfft=70, return_onesided=False),
    like_scipy("csd", "defaults", X, Y, fused=True),
    like_scipy("csd", "broadcast median", X, Y[0], nperseg=90, average="median"),
    like_scipy("csd", "unequal lengths", X[0], Y[0, :1000], nperseg=90),
    like_scipy("coherence", "defaults", X, X + Y, fused=True),
    like_scipy("coherence", "unequal lengths", X, Y[:, :1200], nperseg=30),
    like_scipy("welch", "many segments", X, fused=True, nperseg=64, noverlap=50, detrend=False),
    Case(
        "cross sums",
        lambda x, y: signal.csd(x, y, nperseg=9)[1],
        lambda x, y: scipy.signal.csd(x, y, nperseg=9)[1],
        (X[:, :400], Y[:, :400]),
        ops=["cross_sums"],
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@given(
    nperseg=st.integers(3, 40),
    hop=st.integers(1, 40),
    padding=st.integers(0, 5),
    detrend=st.sampled_from([False, "constant", "linear", lambda segment: segment - segment.max()]),
    average=st.sampled_from(["mean", "median"]),
    one_sided=st.booleans(),
    same=st.booleans(),
)
def test_any_arguments_match_scipy(nperseg, hop, padding, detrend, average, one_sided, same):
    x, y = X[:, :120].T, Y[:, :120].T
    arguments = (
        x,
        x if same else y,
        3.0,
        ("general_cosine", [0.6, 0.4]),
        nperseg,
        nperseg - hop,
        nperseg + padding,
        detrend,
    )
    options = dict(return_onesided=one_sided, axis=0, average=average)
    expected = scipy.signal.csd(*arguments, **options)
    for result, wanted in zip(signal.csd(*arguments, **options), expected, strict=True):
        assert_close(result, wanted, 1e-5)


@pytest.mark.parametrize("path", ["portable", "cpu", "cuda", "metal"])
@pytest.mark.parametrize("name", ["welch", "periodogram"])
def test_a_large_offset_costs_no_accuracy(name, path):
    x = (1e5 + X).astype(np.float32)
    with on_path(path):
        assert_close(getattr(signal, name)(x)[1], getattr(scipy.signal, name)(x.astype(np.float64))[1], 1e-5)


def test_a_mean_over_many_segments_does_not_drift():
    x = np.tile(X[0, :4], 1 << 18).astype(np.float32)
    expected = scipy.signal.periodogram(x[:4].astype(np.float64), window="hann")[1]
    assert_close(signal.welch(x, nperseg=4, noverlap=0)[1], expected, 1e-5)


def test_coherence_of_faint_signals():
    assert_close(signal.coherence(1e-13 * X, 1e-13 * Y)[1], scipy.signal.coherence(X, Y)[1], 1e-5)


@pytest.mark.parametrize("average", ["mean", "median"])
def test_nan_spoils_its_row_unless_no_segment_holds_it(average):
    x = X.copy()
    x[0, 700] = x[1, -1] = np.nan
    assert_close(signal.welch(x, average=average)[1], scipy.signal.welch(x, average=average)[1], 1e-5)


@pytest.mark.parametrize("shapes", [((0,), (0,)), ((3, 0), (3, 5)), ((0, 4), (1, 6))])
def test_empty_input(shapes):
    x, y = map(np.zeros, shapes)
    for name, inputs in (("csd", (x, y)), ("welch", (x,)), ("periodogram", (x,))):
        assert getattr(signal, name)(*inputs)[1].shape == getattr(scipy.signal, name)(*inputs)[1].shape


def test_bad_arguments():
    with pytest.raises(ValueError, match="average"):
        signal.welch(X, average="mode")
    with pytest.raises(ValueError, match="broadcast"):
        signal.csd(X, np.zeros((3, 1500)))
    with pytest.raises(ValueError, match="size of the window"):
        signal.periodogram(X, window=mx.ones(7))
    with pytest.raises(TypeError, match="window must be real"):
        signal.welch(X, window=np.ones(8, complex))
