import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, complex_noise, noise
from hypothesis import given
from hypothesis import strategies as st
from parity import KERNEL_PATHS, PATHS, Case, assert_close, on_path, parity, wide

from mlxbridge import signal
from mlxbridge.reference import signal as reference

UNEMULATED = [path for path in PATHS if path != "emulator"]


def wandering(*shape):
    """Stable sections with real or complex poles, all different, and not monic."""
    random = np.random.default_rng(shape)
    a2 = random.uniform(-0.3, 0.5, shape)
    a = np.stack([np.ones(shape), random.uniform(-0.6, 0.6, shape) * (1 + a2), a2], axis=-1)
    return np.concatenate([random.normal(size=(*shape, 3)), a], axis=-1) * random.uniform(1, 2, (*shape, 1))


def case(name, sos, x, zi=None, **options):
    def call(home):
        return lambda sos, x, *zi: home.sosfilt_varying(sos, x, **dict(zip(["zi"], zi, strict=False)))

    inputs = (sos, x) if zi is None else (sos, x, zi)
    return Case(name, call(signal), call(reference), inputs, ["iir_section"], **options)


@parity(
    [
        case("frames in pieces", wandering(3, 13, 2), noise((3, 13 * 300)), noise((2, 3, 2))),
        case("every sample", wandering(1100, 1), noise(1100), noise((1, 2))),
        case("several groups of segments", wandering(2, 9001, 1), noise((2, 9001)), noise((1, 2, 2))),
        case("one sample", wandering(1, 1), noise(1), noise((1, 2))),
        case("a filter for each row", wandering(5, 1, 1, 2), noise((2, 77))),
        case("complex", wandering(2, 1), complex_noise((2, 60)), complex_noise((1, 2, 2)), paths=UNEMULATED),
        case("bfloat16", wandering(2, 3, 1), noise((2, 120)), dtype=mx.bfloat16, paths=UNEMULATED),
    ]
)
def test_parity(case, path):
    case.check(path)


@given(rows=st.integers(1, 20), frames=st.integers(1, 9), hold=st.integers(17, 400))
def test_any_sizes(rows, frames, hold):
    sos, x = wandering(rows, frames, 1), noise((rows, frames * hold))
    assert_close(signal.sosfilt_varying(sos, x), reference.sosfilt_varying(sos, x), 1e-5)


@pytest.mark.parametrize("path", ["portable", *KERNELS])
@pytest.mark.parametrize("kind", ["low", "high"])
@pytest.mark.parametrize("given_as", [np.asarray, mx.array])
def test_a_sweep_of_low_audio_frequencies(given_as, kind, path):
    sos = given_as(
        np.array([scipy.butter(3, hz, kind, fs=48000, output="sos") for hz in np.geomspace(20, 60, 100)])
    )
    x = np.float32(noise(48000) + 0.5)
    with on_path(path):
        y = signal.sosfilt_varying(sos, x)
    assert_close(y, reference.sosfilt_varying(np.float64(sos), np.float64(x)), 2e-5)


@pytest.mark.parametrize("path", ["portable", *KERNELS])
def test_a_nan_spoils_only_later_samples_and_silence_stays_silent(path):
    sos, x = wandering(2, 4, 1), noise((2, 4000))
    x[0, 2345] = np.nan
    quiet, unstable = np.r_[np.zeros(30_000), noise(40)], np.array([[[1, 0, 0, 1, -2.5, 1]]])
    with on_path(path):
        assert_close(signal.sosfilt_varying(sos, x), reference.sosfilt_varying(sos, x), 2e-5)
        assert_close(
            signal.sosfilt_varying(unstable, quiet), reference.sosfilt_varying(unstable, quiet), 2e-5
        )


@pytest.mark.parametrize("path", KERNELS)
def test_transforms(path):
    sos, x = (mx.array(values, mx.float32) for values in (wandering(3, 2, 4, 2), noise((3, 2, 200))))
    expected = reference.sosfilt_varying(wide(sos), wide(x))
    with on_path(path):
        assert_close(mx.compile(signal.sosfilt_varying)(sos, x), expected, 1e-5)
        assert_close(mx.vmap(signal.sosfilt_varying)(sos, x), expected, 1e-5)
        assert_close(mx.vmap(signal.sosfilt_varying, (0, None))(sos, x[0])[0], expected[0], 1e-5)


@pytest.mark.parametrize("path", KERNEL_PATHS)
def test_a_slow_pole_remembers_across_groups_of_segments(path):
    frames, x = 20_001, noise(20_001)
    sos = np.float32([[1, 0, 0, 1, -0.9999, 0]])
    with on_path(path):
        y = signal.sosfilt_varying(np.broadcast_to(sos, (frames, 1, 6)), x)
        assert_close(y, scipy.sosfilt(np.float64(sos), x), 2e-5)


def test_an_empty_batch():
    assert signal.sosfilt_varying(wandering(2, 1), np.zeros((0, 8))).shape == (0, 8)


@pytest.mark.parametrize(
    ("sos", "options", "error", "message"),
    [
        (wandering(2), {}, ValueError, "frames, sections, 6"),
        (wandering(3, 1), {}, ValueError, "3 frames of sos must divide"),
        (wandering(3, 2, 1), {}, ValueError, "do not broadcast"),
        (0 * wandering(2, 1), {}, ValueError, "must not be zero"),
        (1j * wandering(2, 1), {}, TypeError, "real"),
        (wandering(2, 1), {"zi": np.zeros((1, 2))}, ValueError, r"shape \(1, 2, 2\)"),
    ],
)
def test_bad_arguments(sos, options, error, message):
    with pytest.raises(error, match=message):
        signal.sosfilt_varying(sos, noise((2, 8)), **options)
