import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import both, noise
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_close, parity

from mlxbridge import signal


@parity(
    [
        both("slope", lambda s, x: s.savgol_filter(x, 8, 3, 1, 0.1, 0), noise((40, 3)), dtype=mx.float16),
        both(
            "long window", lambda s, x: s.savgol_filter(x, 601, 4), noise((2, 3000)), paths=["cpu", "coreml"]
        ),
        both(
            "several tiles", lambda s, x: s.savgol_filter(x, 160, 2), noise((2, 3500)), ops=["savgol_filter"]
        ),
        both("nothing but edges", lambda s, x: s.savgol_filter(x, 2, 1), noise(2), ops=["savgol_filter"]),
        both("one sample", lambda s, x: s.savgol_filter(x, 1, 0), noise(5)),
        both(
            "constant",
            lambda s, x, c: s.savgol_filter(x, 5, 2, mode="constant", cval=c),
            noise(9),
            np.zeros(()),
        ),
    ]
)
def test_parity(case, path):
    case.check(path)


@given(
    data=st.data(),
    window=st.integers(1, 24),
    deriv=st.integers(0, 3),
    mode=st.sampled_from(["interp", "mirror", "constant", "nearest", "wrap"]),
)
def test_any_window_and_mode(data, window, deriv, mode):
    x = noise((2, data.draw(st.integers(window if mode == "interp" else 1, 40))))
    arguments = x, window, data.draw(st.integers(0, min(window - 1, 5))), deriv, 0.5, -1, mode, 2.0
    # A derivative's taps cancel, so its rounding is relative to the input.
    results = [np.append(module.savgol_filter(*arguments), np.abs(x).max()) for module in (signal, scipy)]
    assert_close(*results, 2e-5)


@given(data=st.data(), window=st.integers(2, 24))
def test_the_gradient_is_the_transpose_at_any_length(data, window):
    length, order = data.draw(st.integers(window, 4 * window)), data.draw(st.integers(0, min(window - 1, 4)))
    cotangent = noise(length)
    matrix = scipy.savgol_filter(np.eye(length), window, order)
    _, (gradient,) = mx.vjp(
        lambda x: signal.savgol_filter(x, window, order),
        [mx.zeros(length)],
        [mx.array(cotangent, mx.float32)],
    )
    assert_close(gradient, matrix @ cotangent, 2e-5)


def test_a_polynomial_of_high_degree_passes_a_long_window_unchanged():
    x = np.polynomial.Chebyshev.basis(12)(np.linspace(-1, 1, 3000))
    assert_close(signal.savgol_filter(x, 1001, 12), x, 2e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, 5), "less than window_length"),
        ((11, 2), "size of x"),
        ((5, 2, 1, 0), "delta"),
        ((5, 2, -1), "deriv"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        signal.savgol_filter(noise(9), *arguments)
