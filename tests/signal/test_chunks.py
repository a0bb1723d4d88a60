"""Filtering in chunks through SciPy's `zi` and `zf`."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, noise
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge import signal
from mlxbridge.accuracy import error_of

ECG = scipy.butter(4, [0.5, 40], "band", fs=360, output="sos")
X = np.float32(noise(2400) + 0.5)


def in_chunks(step, state, size):
    pieces = []
    for start in range(0, X.size, size):
        y, state = step(mx.array(X[start : start + size]), state)
        mx.eval(y, state)
        pieces.append(y)
    return mx.concatenate(pieces)


def assert_as_accurate_as_scipy(result, function, *coefficients):
    expected = function(*coefficients, np.float64(X))
    in_float32 = function(*map(np.float32, coefficients), X)
    assert_close(result, expected, max(error_of(in_float32, expected), 2e-6))


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("size", [3, 97])
@pytest.mark.parametrize(
    ("name", "coefficients", "state"),
    [
        ("sosfilt", [scipy.cheby1(4, 1, 0.3, output="sos")], (2, 2)),
        ("sosfilt", [ECG], (4, 2)),
        ("sosfilt", [scipy.butter(3, 20, "high", fs=48000, output="sos")], (2, 2)),
        ("sosfilt", [scipy.ellip(8, 0.5, 70, [0.3, 35], "band", fs=2048, output="sos")], (8, 2)),
        ("sosfilt", [scipy.butter(5, [0.0036, 0.135], "bandstop", output="sos")], (5, 2)),
        ("lfilter", scipy.butter(2, 0.5, "high", fs=360), (2,)),
        ("lfilter", scipy.butter(4, 0.05), (4,)),
        ("lfilter", scipy.bessel(10, 0.34, "high"), (10,)),
        ("lfilter", scipy.butter(2, [5, 15], "band", fs=360), (4,)),
    ],
)
def test_chunks_are_as_accurate_as_scipy_in_float32(name, coefficients, state, size, path):
    with on_path(path):
        y = in_chunks(lambda x, zi: getattr(signal, name)(*coefficients, x, zi=zi), mx.zeros(state), size)
    assert_as_accurate_as_scipy(y, getattr(scipy, name), *coefficients)


def ecg_step(x, zi):
    return signal.sosfilt(ECG, x, zi=zi)


@pytest.mark.parametrize("path", KERNELS)
def test_the_state_is_an_ordinary_array(path, tmp_path):
    expected = scipy.sosfilt(ECG, np.float64(X), zi=np.ones((4, 2)))[1]
    with on_path(path):
        y, zf = ecg_step(X, np.ones((4, 2)))
        mx.eval(y, zf)
        assert zf.dtype == mx.float32
        assert_close(zf[:, :1], expected[:, :1], 2e-5)
        mx.save_safetensors(tmp_path / "state", {"zf": zf})
        assert_close(mx.load(tmp_path / "state.safetensors")["zf"], expected, 2e-5)
        assert_as_accurate_as_scipy(in_chunks(mx.compile(ecg_step), mx.zeros((4, 2)), 8), scipy.sosfilt, ECG)


def test_a_step_runs_from_a_saved_package(tmp_path):
    mlxbridge.convert(ecg_step, mx.array(X[:8]), mx.zeros((4, 2))).save(tmp_path / "step.mlpackage")
    y = in_chunks(mlxbridge.load(tmp_path / "step.mlpackage"), mx.zeros((4, 2)), 8)
    assert_as_accurate_as_scipy(y, scipy.sosfilt, ECG)


@pytest.mark.parametrize("path", KERNELS)
def test_the_state_passes_through_transforms(path):
    def in_halves(x):
        first, state = ecg_step(x[:100], np.zeros((4, 2)))
        return mx.concatenate([first, ecg_step(x[100:], state)[0]])

    x = mx.array(X[:200])
    expected = scipy.sosfilt(ECG, wide(x))
    with on_path(path):
        assert_close(mx.vmap(in_halves)(x[None])[0], expected, 2e-5)
        assert_close(mx.vjp(in_halves, [x], [x[::-1]])[1][0][::-1], expected, 2e-5)


@pytest.mark.parametrize(
    ("function", "state", "remedy"),
    [
        (partial(signal.lfilter, *scipy.butter(3, 0.5, "high", fs=360)), (3,), "use sosfilt"),
        (partial(signal.lfilter, *scipy.butter(4, [0.5, 40], "band", fs=360)), (8,), "use sosfilt"),
        (partial(signal.sosfilt, scipy.butter(2, 0.05, "high", fs=48000, output="sos")), (1, 2), "streaming"),
        (
            partial(signal.sosfilt, scipy.butter(10, [0.003, 0.1], "bandstop", output="sos")),
            (10, 2),
            "streaming",
        ),
        (partial(signal.sosfilt, scipy.butter(16, 1e-3, output="sos")), (8, 2), "streaming"),
    ],
)
def test_a_filter_that_would_drift_is_refused_with_the_remedy(function, state, remedy):
    with pytest.raises(ValueError, match=remedy):
        function(X, zi=mx.zeros(state))
    with pytest.raises((ValueError, mlxbridge.ConversionError), match=remedy):
        mlxbridge.convert(lambda x, zi: function(x, zi=zi), mx.array(X[:8]), mx.zeros(state))


def test_such_a_filter_starts_from_a_float64_state_but_not_from_one_that_it_rounded():
    b, a = scipy.butter(3, 0.5, "high", fs=360)
    steady = scipy.lfilter_zi(b, a) * np.float64(X[0])
    y, zf = signal.lfilter(b, a, X, zi=steady)
    assert_close(y, scipy.lfilter(b, a, np.float64(X), zi=steady)[0], 2e-5)
    with pytest.raises(ValueError, match="use sosfilt"):
        signal.lfilter(b, a, X, zi=np.array(zf, np.float64))
