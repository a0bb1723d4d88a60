import warnings
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity, wide

from mlxbridge import signal

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 700))
Z = X + 1j * X[::-1]
COMPOSED = ("portable", "cpu", "cuda", "metal", "coreml")


def like_scipy(name, label, x, *, options=(), **arguments):
    ours, theirs = (partial(getattr(module, name), **arguments) for module in (signal, scipy.signal))
    return Case(f"{name} {label}", lambda x: ours(x)[-1], lambda x: theirs(x)[-1], (x,), **dict(options))


FUSED = {"ops": ["frame_spectra"]}
PLAIN = {"paths": COMPOSED}
INVERSE = {"ops": ["unwindow"]}
SPECTRA = RNG.standard_normal((2, 17, 9)) + 1j * RNG.standard_normal((2, 17, 9))
CASES = [
    like_scipy("spectrogram", "defaults", X, options=FUSED),
    like_scipy("spectrogram", "linear", X.T, options=FUSED, nperseg=75, nfft=80, detrend="linear", axis=0),
    like_scipy("spectrogram", "odd", X, options=PLAIN, nperseg=33, scaling="spectrum", fs=50),
    like_scipy("spectrogram", "gaps", X, options=PLAIN, nperseg=20, noverlap=-7, mode="magnitude"),
    like_scipy("spectrogram", "complex", Z, options=PLAIN, nperseg=32, return_onesided=False),
    like_scipy("spectrogram", "half", X, options={**FUSED, "dtype": mx.bfloat16, "out_dtypes": [mx.float32]}),
    like_scipy("stft", "defaults", X, options=FUSED),
    like_scipy("stft", "trend", X, options=FUSED, detrend="constant"),
    like_scipy("stft", "odd boundary", X, options=PLAIN, nperseg=30, noverlap=23, boundary="odd"),
    like_scipy("stft", "two-sided", X, options=PLAIN, nperseg=16, return_onesided=False, scaling="psd"),
    like_scipy("istft", "defaults", SPECTRA, options=INVERSE),
    like_scipy(
        "istft", "short window", SPECTRA, options=INVERSE, nperseg=25, noverlap=18, scaling="psd", fs=3
    ),
    like_scipy("istft", "two-sided", SPECTRA, options=INVERSE, input_onesided=False),
    like_scipy("istft", "axes", SPECTRA.T, options=INVERSE, time_axis=0, freq_axis=1),
    like_scipy("istft", "untrimmed", SPECTRA, options=INVERSE, window="hamming", boundary=False),
    Case(
        "window gradient",
        lambda x, w: signal.spectrogram(x, window=w)[2],
        lambda x, w: scipy.signal.spectrogram(x, window=w)[2],
        (X, RNG.uniform(0.5, 1, 256)),
        **FUSED,
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@given(
    name=st.sampled_from(["stft", "spectrogram"]),
    shape=st.lists(st.integers(1, 3), max_size=2),
    axis=st.integers(-3, 2),
    nperseg=st.integers(3, 40),
    hop=st.integers(1, 50),
    padding=st.integers(0, 9),
    detrend=st.sampled_from([False, "constant", "linear"]),
    boundary=st.sampled_from(["even", "odd", "constant", "zeros", None]),
    flag=st.booleans(),
)
def test_any_arguments_match_scipy(name, shape, axis, nperseg, hop, padding, detrend, boundary, flag):
    axis = axis % (len(shape) + 1) - (len(shape) + 1) * (axis < 0)
    x = np.moveaxis(np.random.default_rng(hop).standard_normal((*shape, 97), np.float32), -1, axis)
    arguments = dict(fs=7.5, window="hamming", nperseg=nperseg, noverlap=nperseg - hop, axis=axis)
    arguments |= dict(nfft=nperseg + padding, detrend=detrend)
    arguments |= dict(boundary=boundary, padded=flag) if name == "stft" else dict(return_onesided=flag)
    expected = getattr(scipy.signal, name)(x.astype(np.float64), **arguments)
    for result, wanted in zip(getattr(signal, name)(x, **arguments), expected, strict=True):
        assert_close(result, wanted, 1e-5)


@pytest.mark.parametrize("mode", ["angle", "phase"])
@pytest.mark.parametrize("nperseg", [30, 256])
def test_angles(mode, nperseg):
    arguments = dict(nperseg=nperseg, mode=mode, detrend=False)
    assert_close(signal.spectrogram(X, **arguments)[2], scipy.signal.spectrogram(X, **arguments)[2], 2e-5)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_detrending_function_sees_what_it_sees_in_scipy(axis):
    x = np.moveaxis(X, -1, axis)
    arguments = dict(nperseg=20, axis=axis, detrend=lambda s: s - s.max(axis=axis, keepdims=True))
    assert_close(signal.stft(x, **arguments)[2], scipy.signal.stft(x, **arguments)[2], 1e-5)


@pytest.mark.parametrize(("nperseg", "nfft"), [(200, 256), (25, 41), (400, 512)])
def test_round_trip_with_a_window_shorter_than_the_fft(nperseg, nfft):
    def round_trip(x):
        sizes = dict(nperseg=nperseg, nfft=nfft)
        return signal.istft(signal.stft(x, **sizes)[2], **sizes)[1][:, : x.shape[1]]

    x = mx.array(X, mx.float32)
    assert_close(round_trip(x), X, 1e-6)
    assert_close(mx.grad(lambda x: round_trip(x).sum())(x), np.ones(X.shape), 1e-5)


@pytest.mark.parametrize("path", ["portable", "cpu", "cuda", "metal"])
def test_nan_spoils_only_its_segments(path):
    x = RNG.standard_normal((2, 3000))
    x[0, 1000] = np.nan
    with on_path(path):
        assert_close(
            signal.spectrogram(x, detrend=False)[2], scipy.signal.spectrogram(x, detrend=False)[2], 1e-5
        )
        ours = wide(signal.istft(signal.stft(x)[2])[1])
    assert (np.isnan(ours) == np.isnan(scipy.signal.istft(scipy.signal.stft(x)[2])[1])).all()


@given(length=st.integers(2, 12), hop=st.integers(1, 14), count=st.integers(1, 30), boundary=st.booleans())
def test_istft_warns_exactly_where_scipy_does(length, hop, count, boundary):
    window = np.random.default_rng(count).integers(0, 2, length) + np.eye(length)[length // 2]
    arguments = dict(window=window, noverlap=length - hop, input_onesided=False, boundary=boundary)
    z, outcomes = np.ones((length, count), np.complex64), []
    for module in (signal, scipy.signal):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append((module.istft(z, **arguments)[1], len(caught)))
    assert outcomes[0][1] == outcomes[1][1]
    np.testing.assert_allclose(wide(outcomes[0][0]), outcomes[1][0], atol=1e-5)


def test_short_and_empty_input():
    with pytest.warns(UserWarning, match="greater than input length") as caught:
        assert signal.stft(X[0, :10])[2].shape == (6, 3)
    assert caught[0].filename == __file__
    for function in (signal.stft, signal.spectrogram):
        assert [part.shape for part in function(np.zeros((3, 0)))] == [(3, 0)] * 3


def test_results_are_not_shared_between_calls():
    f, t, _ = signal.spectrogram(X)
    f *= 0
    t[0] = -1
    for result, expected in zip(signal.spectrogram(X), scipy.signal.spectrogram(X), strict=True):
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nperseg": 0}, "positive integer"),
        ({"noverlap": 256}, "noverlap"),
        ({"nfft": 100}, "nfft"),
        ({"window": np.ones(5)}, "different from length"),
        ({"window": np.ones(701), "nperseg": None}, "longer than input"),
        ({"window": np.ones((2, 2))}, "1-D"),
        ({"detrend": "cubic"}, "Trend type"),
        ({"detrend": lambda s: s[..., 1:]}, "turned shape"),
        ({"boundary": "wrap"}, "boundary"),
        ({"scaling": "density"}, "scaling"),
        ({"fs": 0}, "sampling frequency"),
        ({"axis": 2}, "axis"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        signal.stft(X, **arguments)
