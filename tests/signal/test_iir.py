import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, both, complex_noise, noise
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity, wide

import mlxbridge
from mlxbridge import signal
from mlxbridge.op import recording
from mlxbridge.signal.iir.design import design

SOS = scipy.cheby1(4, 1, 0.3, output="sos")
B, A = scipy.butter(3, 0.2)
ROTATED = scipy.butter(3, 0.2) * np.exp(0.7j * np.arange(4))
COMB = np.r_[1, np.zeros(99), -0.6]
PLAIN = ("portable", "coreml")


def row(name, call, *inputs, ops=("iir",), **options):
    return both(name, call, *inputs, ops=ops, **options)


def monic(sos):
    return sos / sos[:, 3:4]


CASES = [
    row("sosfilt with a state", lambda s, x, z: s.sosfilt(SOS, x, zi=z), noise((3, 1061)), noise((2, 3, 2))),
    row("sosfilt in spans", lambda s, x, z: s.sosfilt(SOS, x, zi=z), noise(40_001), noise((2, 2))),
    row("one sample", lambda s, x, z: s.sosfilt(SOS, x, zi=z), noise(1), noise((2, 2))),
    row("eight samples", lambda s, x, z: s.sosfilt(SOS, x, zi=z), noise((4, 2)), noise((2, 4, 2))),
    row("seven samples", lambda s, x: s.sosfilt(SOS, x), noise(7)),
    row("middle axis", lambda s, x, z: s.sosfilt(SOS, x, 1, z), noise((2, 7, 3)), noise((2, 2, 2, 3))),
    row("bfloat16", lambda s, x: s.sosfilt(SOS, x), noise((2, 1024)), dtype=mx.bfloat16),
    row("complex signal", lambda s, x: s.sosfilt(SOS, x), complex_noise((2, 70))),
    row("lfilter with a state", lambda s, x, z: s.lfilter(B, A, x, zi=z), noise((2, 99)), noise((2, 3))),
    row("sosfiltfilt", lambda s, x: s.sosfiltfilt(SOS, x), noise((2, 1100))),
    row("float16 filtfilt", lambda s, x: s.filtfilt(B, A, x, 0, "even"), noise((50, 2)), dtype=mx.float16),
    row("gust", lambda s, x: s.filtfilt(B, A, x, method="gust"), noise((2, 60))),
    row("gust with irlen", lambda s, x: s.filtfilt(B, A, x, method="gust", irlen=40), noise(200)),
    row("decimate", lambda s, x: s.decimate(x, 3, n=4), noise((2, 100))),
    row(
        "complex filter",
        lambda s, x, z: s.lfilter(*ROTATED, x, zi=z),
        *(complex_noise((2, n)) for n in (150, 3)),
        ops=["iir_dense"],
        paths=PLAIN,
    ),
    row(
        "comb with a state",
        lambda s, x, z: s.lfilter([1, 0.5], COMB, x, zi=z),
        noise(333),
        noise(100),
        ops=["polyphase"],
        paths=(*PLAIN, *KERNELS),
    ),
    Case(
        "sections as an MLX array",
        lambda sos, x, z: signal.sosfilt(sos, x, zi=z),
        lambda sos, x, z: scipy.sosfilt(monic(sos), x, zi=z),
        (SOS, noise((2, 150)), noise((2, 2, 2))),
        ops=["iir_section"],
        paths=(*KERNELS, "emulator", "coreml"),
    ),
    Case(
        "sosfiltfilt by an MLX array",
        signal.sosfiltfilt,
        lambda sos, x: scipy.sosfiltfilt(monic(sos), x),
        (SOS, noise((2, 150))),
        ops=["iir_section"],
        paths=KERNELS,
    ),
    row(
        "fewer samples than MLX coefficients",
        lambda s, b, a, x: s.lfilter(b, a, x),
        *(2 * B, 2 * A, noise((3, 2))),
        ops=["iir_adaptive"],
        paths=KERNELS,
    ),
    row(
        "b and a as MLX arrays",
        lambda s, b, a, x, z: s.lfilter(b, a, x, zi=z),
        *(2 * B, 2 * A, noise((2, 150)), noise((2, 3))),
        ops=["iir_adaptive"],
    ),
    row(
        "filtfilt by MLX arrays",
        lambda s, b, a, x: s.filtfilt(b, a, x),
        *(B, A, noise(90)),
        ops=["iir_adaptive"],
        paths=(*PLAIN, *KERNELS),
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


HARD = {
    "band": scipy.butter(4, [0.5, 4], "band", fs=1000, output="sos"),
    "elliptic": scipy.ellip(8, 0.5, 70, [0.3, 35], "band", fs=2048, output="sos"),
    "drift": scipy.butter(2, 0.05, "high", fs=500, output="sos"),
    "resonator": scipy.tf2sos(*scipy.iirpeak(0.37, 1e5)),
    "near Nyquist": scipy.butter(4, 0.9995, "high", output="sos"),
    "gain below float32": scipy.butter(16, 1e-3, output="sos"),
    "two launches": scipy.cheby1(20, 1, 0.2, output="sos"),
    "wide band-stop": scipy.cheby1(8, 1, [0.0006, 0.012], "bandstop", output="sos"),
    "integrator": np.array([[1.0, 0, 0, 1, -1, 0]]),
    "poles at both ones": np.array([[1.0, 0, 0, 1, 0, -1]]),
    "double integrator": np.array([[1.0, 0, 0, 1, -2, 1]]),
    "oscillator": np.array([[1.0, 0, 0, 1, -1.2, 1]]),
    "slowly unstable": np.array([[1.0, 0, 0, 1, -1.0001, 0]]),
}


@pytest.mark.parametrize("path", ["portable", *KERNELS])
@pytest.mark.parametrize("name", HARD)
def test_hard_filters_match_float64(name, path):
    x = np.random.default_rng(1).standard_normal(200_000, np.float32)
    with on_path(path):
        assert_close(signal.sosfilt(HARD[name], x), scipy.sosfilt(HARD[name], np.float64(x)), 2e-5)


@pytest.mark.parametrize("path", ["portable", *KERNELS])
def test_an_unstable_filter_keeps_silence_silent(path):
    x = np.r_[np.zeros(30_000), noise(40)]
    with on_path(path):
        assert_close(signal.lfilter([1], [1, -2.5, 1], x), scipy.lfilter([1], [1, -2.5, 1], x), 2e-5)


@pytest.mark.parametrize(
    ("function", "coefficients"),
    [
        ("sosfilt", [scipy.butter(8, 0.001, output="sos")]),
        ("sosfilt", [scipy.butter(8, [0.1, 0.95], "bandstop", output="sos")]),
        ("lfilter", scipy.butter(4, [0.12, 0.16], "band")),
        ("lfilter", ([1, 0, 0, 0], [1, -1.002, 0.2, -0.2])),
    ],
)
def test_hard_filters_as_mlx_arrays_in_the_form_that_is_differentiated(function, coefficients):
    x, arrays = np.float32(noise(5000)), [mx.array(np.float32(values)) for values in coefficients]
    with on_path("portable"):
        y = getattr(signal, function)(*arrays, x)
    assert_close(y, getattr(scipy, function)(*map(wide, arrays), np.float64(x)), 2e-5)


def random_designs(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        family = random.choice(["butter", "cheby1", "cheby2", "ellip", "bessel"])
        kind = random.choice(["lowpass", "highpass", "bandpass", "bandstop"])
        edges = (
            np.sort(10 ** random.uniform(-3, -0.05, 2)) if "band" in kind else 10 ** random.uniform(-3, -0.05)
        )
        # Past this order, SciPy's own float64 loses the digits that would be compared.
        yield scipy.iirfilter(random.integers(1, 7), edges, 1, 60, kind, ftype=family, output="sos")


@pytest.mark.parametrize("path", KERNELS)
def test_random_designs_forwards_and_backwards(path):
    x = np.float32(noise((2, 20_000)) + np.array([[0], [3]]))
    with on_path(path):
        for sos in random_designs(200):
            y, expected = signal.sosfiltfilt(sos, x), scipy.sosfiltfilt(sos, np.float64(x))
            assert_close(y, expected, 2e-5, str(sos))


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("band", [[0.00703, 0.0077], [0.003, 0.0075], [0.00012, 0.04]])
def test_a_fast_real_pole_does_not_spoil_a_slow_one(band, path):
    sos, x = scipy.cheby2(1, 60, band, "bandstop", output="sos"), np.float32(noise(50_000))
    x[0] = 3
    with on_path(path):
        assert_close(signal.sosfiltfilt(sos, x), scipy.sosfiltfilt(sos, np.float64(x)), 5e-6)


@pytest.mark.parametrize("path", KERNELS)
def test_random_designs_whose_coefficients_are_traced(path):
    x = np.float32(noise(20_000))
    with on_path(path):
        compiled = mx.compile(lambda sos: signal.sosfilt(sos, x))
        for sos in map(np.float32, random_designs(60)):
            mapped = mx.vmap(lambda sos: signal.sosfilt(sos, x))(mx.array(sos[None]))[0]
            for y in (compiled(mx.array(sos)), mapped):
                assert_close(y, scipy.sosfilt(np.float64(sos), np.float64(x)), 2e-5, str(sos))


def test_a_transfer_function_that_float32_would_make_unstable():
    x = np.sin(2 * np.pi * 440 / 16000 * np.arange(16000))
    expected = scipy.sosfilt(scipy.butter(5, 48, "high", fs=16000, output="sos"), x)
    assert_close(signal.lfilter(*scipy.butter(5, 48, "high", fs=16000), x), expected, 2e-5)


def test_a_numpy_denominator_is_not_rounded_for_an_mlx_numerator():
    (b, a), x = scipy.butter(5, 48, fs=16000), noise(4000)
    assert_close(signal.lfilter(mx.array(b), a, x), scipy.lfilter(b, a, x), 2e-5)


def test_filtfilt_of_a_constant_and_its_shortest_input():
    assert_close(signal.filtfilt(B, A, np.ones(20)), np.ones(20), 1e-6)
    assert_close(signal.filtfilt(B, A, np.ones(13)), np.ones(13), 1e-6)
    with pytest.raises(ValueError, match="greater than padlen, which is 12"):
        signal.filtfilt(B, A, np.ones(12))


def test_a_large_offset_costs_zero_phase_filters_no_precision():
    x = np.float32(noise(20_000) + 1000)
    expected = scipy.sosfiltfilt(HARD["band"], np.float64(x))
    assert_close(signal.sosfiltfilt(HARD["band"], x), expected, 2e-5)


ROOT = st.sampled_from([0, 0.5, -0.5, 0.9, 1, -1, 0.6 + 0.6j, 0.95j, -0.3 + 0.2j])


def polynomial(roots):
    return np.atleast_1d(np.poly([*roots, *(np.conj(r) for r in roots if np.iscomplex(r))]))


@given(
    zeros=st.lists(ROOT, max_size=3),
    poles=st.lists(ROOT, max_size=2),
    delay=st.integers(0, 2),
    length=st.integers(1, 90),
)
def test_any_transfer_function_with_any_state(zeros, poles, delay, length):
    b, a = np.r_[np.zeros(delay), 3 * polynomial(zeros)], 2 * polynomial(poles)
    x, zi = np.split(
        np.random.default_rng(length).standard_normal(length + max(len(b), len(a)) - 1), [length]
    )
    results, expected = signal.lfilter(b, a, x, zi=zi), scipy.lfilter(b, a, x, zi=zi)
    assert_close(mx.concatenate(results), np.hstack(expected), 2e-5)


@pytest.mark.parametrize(
    ("b", "a"),
    [
        (polynomial([0.5] * 4), polynomial([0.5] * 4)),
        (np.zeros(4), A),
        (scipy.firwin(41, 0.5), [1, -0.9]),
        (scipy.firwin(301, 0.3), A),
        ([1], np.r_[1, np.zeros(38), -0.498, -0.498]),
        ([1], np.r_[1, np.zeros(198), -0.498, -0.498]),
    ],
    ids=["all cancel", "zero", "taps ending near zero", "long numerator", "short string", "long string"],
)
def test_awkward_transfer_functions(b, a):
    x, zi = noise(1000), noise(max(len(a), len(b)) - 1)
    for result, expected in zip(signal.lfilter(b, a, x, zi=zi), scipy.lfilter(b, a, x, zi=zi), strict=True):
        assert_close(mx.concatenate([result, mx.ones(1)]), np.r_[expected, 1], 2e-5)
    assert_close(signal.filtfilt(b, a, x), scipy.filtfilt(b, a, x), 2e-5)


@pytest.mark.parametrize("path", ["portable", "emulator", *KERNELS])
def test_a_nan_spoils_only_later_samples_of_its_row(path):
    x = noise((2, 20_000))
    x[0, 5003] = np.nan
    with on_path(path):
        assert_close(signal.sosfilt(SOS, x), scipy.sosfilt(SOS, x), 2e-5)
        assert_close(signal.lfilter([1], COMB, x[:, :6000]), scipy.lfilter([1], COMB, x[:, :6000]), 2e-5)


@pytest.mark.parametrize("path", KERNELS)
def test_transforms(path):
    x = mx.array(np.float32(noise((3, 2, 200))))
    sos = mx.array(np.float32([scipy.butter(4, cutoff, output="sos") for cutoff in (0.003, 0.2, 0.7)]))
    each = [scipy.sosfiltfilt(s, row) for s, row in zip(wide(sos), wide(x), strict=True)]
    with on_path(path):
        for transform in (mx.vmap, mx.compile, lambda f: lambda v: mx.jvp(f, [v], [v])[1][0]):
            y = transform(lambda v: signal.sosfiltfilt(SOS, v))(x)
            assert_close(y, scipy.sosfiltfilt(SOS, wide(x)), 2e-5)
        assert_close(mx.vmap(signal.sosfiltfilt)(sos, x), np.array(each), 2e-5)


@pytest.mark.parametrize("path", KERNELS)
def test_a_compiled_gradient_fits_a_filter(path):
    x = mx.array(np.float32(noise(300)))
    wanted = mx.array(np.float32(scipy.lfilter([0.5, 0, 0], [1, -0.5, 0.2], wide(x))))
    with on_path(path):
        gradient = mx.compile(mx.grad(lambda a: mx.square(signal.biquad(x, [0.5, 0, 0], a) - wanted).mean()))
        a = mx.array([1.0, 0.0, 0.0])
        for _ in range(100):
            mx.eval(a := a - 0.2 * gradient(a))
    assert_close(a, [1, -0.5, 0.2], 1e-2)


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("compiled", [False, True])
def test_sections_train_as_a_modules_parameter(compiled, path):
    x = mx.array(np.float32(noise(500)))
    wanted = mx.array(np.float32(scipy.sosfilt(scipy.butter(2, 0.3, output="sos"), wide(x))))
    model, optimizer = nn.Module(), optimizers.Adam(0.01)
    model.sos = mx.array(scipy.butter(2, 0.5, output="sos"))

    def step():
        loss, gradients = nn.value_and_grad(
            model, lambda: mx.square(signal.sosfilt(model.sos, x) - wanted).mean()
        )()
        optimizer.update(model, gradients)
        return loss

    optimizer.init(model.parameters())
    state = [model.state, optimizer.state]
    with on_path(path), recording() as ran:
        run = mx.compile(step, state, state) if compiled else step
        losses = [run().item() for _ in range(120)]
    assert losses[-1] < losses[0] / 100 and model.sos[0, 3] != 1
    assert set(ran) == {("iir_section", path), ("iir_section.backward", path)}


def test_a_narrow_filter_held_by_a_model_converts_accurately():
    sos, x = mx.array(np.float32(HARD["band"])), mx.array(np.float32(noise(5000)))
    program = mlxbridge.convert(lambda v: signal.sosfilt(sos, v), x, precision="float32", verify=False)
    assert [segment.backend for segment in program.plan.segments] == ["coreml"]
    assert_close(program(x), scipy.sosfilt(wide(sos), wide(x)), 2e-5)


def test_a_float16_package_keeps_its_filters_accurate():
    def front_end(module, x):
        return module.resample_poly(module.sosfiltfilt(HARD["band"], x), 2, 3)

    x = np.float32(noise(5000) + 1000)
    program = mlxbridge.convert(lambda v: front_end(signal, v), mx.array(x))
    assert_close(program(mx.array(x)), front_end(scipy, np.float64(x)), 2e-5)


def test_a_filter_is_designed_once():
    signal.lfilter(B, A, noise(9))
    misses = design.cache_info().misses
    with recording() as ran:
        signal.lfilter(B.copy(), list(A), noise((2, 50)))
    assert design.cache_info().misses == misses
    assert [name for name, _ in ran] == ["iir"]


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 50)])
@pytest.mark.parametrize(
    "call",
    [
        lambda s, x: s.sosfilt(SOS, x),
        lambda s, x: s.lfilter(B, A, x),
        lambda s, x: s.lfilter(B, 1, x),
        lambda s, x: s.filtfilt(B, A, x),
        lambda s, x: s.sosfiltfilt(SOS, x),
        lambda s, x: s.decimate(x, 2),
        lambda s, x: s.decimate(x, 2, ftype="fir"),
        lambda s, x: s.upfirdn(B, x, 2, 1),
        lambda s, x: s.resample_poly(x, 2, 3, axis=-1),
        lambda s, x: s.fftconvolve(x, np.ones((2,) * x.ndim)),
    ],
)
def test_empty_input_is_treated_as_in_scipy(call, shape):
    try:
        expected = call(scipy, np.zeros(shape))
    except ValueError:
        with pytest.raises(ValueError, match=r"empty|padlen"):
            call(signal, np.zeros(shape))
    else:
        assert_close(call(signal, np.zeros(shape)), expected, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: signal.sosfilt(2 * SOS, noise(9)), ValueError, "should be all ones"),
        (lambda: signal.sosfilt(mx.array(0 * SOS), noise(9)), ValueError, "must not be zero"),
        (lambda: signal.sosfilt(SOS, noise(9), axis=1), ValueError, "out of bounds"),
        (lambda: signal.sosfilt(SOS, 1.0), ValueError, "at least 1-D"),
        (lambda: signal.lfilter(B, [0, 1], noise(9)), ValueError, "must not be zero"),
        (lambda: signal.lfilter(B, mx.ones(99), noise(9)), ValueError, "limit of order 64"),
        (lambda: signal.biquad(noise(9), B, A), ValueError, "three coefficients"),
        (lambda: signal.filtfilt([1], [1, -1], noise(9)), np.linalg.LinAlgError, "pole at 1"),
        (lambda: signal.filtfilt(B, A, noise(50), padtype="zeros"), ValueError, "padtype"),
        (lambda: signal.filtfilt(mx.array(B), A, noise(50), method="gust"), TypeError, "MLX arrays"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("path", ["portable", *KERNELS])
def test_gradients_to_a_narrow_filters_coefficients(path):
    sos = np.float32(scipy.butter(4, [0.5, 4], "band", fs=1000, output="sos"))
    x, weights = np.float32(noise((2, 20_000)))
    with on_path(path):
        gradient = mx.grad(lambda sos: (signal.sosfilt(sos, x) * mx.array(weights)).sum())(mx.array(sos))
    for section in range(len(sos)):
        for side in ([0, 1, 2], [4, 5]):
            # An imaginary step gives the derivative without the cancellation of a difference.
            stepped = [sos + 1e-60j * np.outer(np.eye(4)[section], np.eye(6)[k]) for k in side]
            expected = [1e60 * scipy.sosfilt(s, np.float64(x)).imag @ weights for s in stepped]
            assert_close(gradient[section, mx.array(side)], expected, 2e-5)


LOW_PASS = np.float64(np.float32(scipy.butter(4, 0.2, output="sos")))


@pytest.mark.parametrize("path", ["portable", *KERNELS])
@pytest.mark.parametrize(
    "call",
    [
        lambda s, x, learnt: s.sosfiltfilt(scipy.butter(2, 0.01, "high", output="sos"), x),
        lambda s, x, learnt: s.sosfiltfilt(learnt(LOW_PASS), x),
        lambda s, x, learnt: s.filtfilt(B, A, x, padtype=None),
        lambda s, x, learnt: s.filtfilt(learnt(np.array([0.5, 0.25])), A, x),
        lambda s, x, learnt: s.resample_poly(x, 3, 2, padtype="maximum"),
    ],
)
def test_gradients_of_the_samples_that_set_an_offset_stay_accurate_on_long_rows(call, path):
    x = np.zeros(200_000)
    x[1000] = 1
    y = call(scipy, x, np.asarray)
    weights = np.float32(1 + noise(y.size) / 3)
    with on_path(path):
        gradient = mx.grad(lambda x: (call(signal, x, mx.array) * mx.array(weights)).sum())(mx.array(x))
    places = [0, 1000, x.size - 1]
    expected = [weights @ (call(scipy, x + np.eye(1, x.size, i)[0] / 2, np.asarray) - y) * 2 for i in places]
    assert_close(gradient[mx.array(places)], expected, 1e-4)
