import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, both, complex_noise, noise
from hypothesis import given
from hypothesis import strategies as st
from parity import PATHS, assert_close, on_path, parity, wide

from mlxbridge import signal

DIRECT = {"ops": ["polyphase"]}
PARTITIONED = {"ops": ["convolve_blocks"]}
FFT = {"paths": ("portable", "coreml")}
BLOCKS = {"ops": ["join_blocks"], "paths": [path for path in PATHS if path != "cpu"]}

CASES = [
    both("short first", lambda s, a, b: s.convolve(a, b, "same"), noise(6), noise(41), **DIRECT),
    both("image", lambda s, a, b: s.convolve(a, b, "same"), noise((9, 12)), noise((4, 3)), **DIRECT),
    both(
        "complex correlation",
        lambda s, a, b: s.correlate(a, b, "valid"),
        *(complex_noise(n) for n in (30, 8)),
        **DIRECT,
    ),
    both(
        "float16",
        lambda s, a, b: s.fftconvolve(a, b),
        noise((2, 30)),
        noise((1, 5)),
        dtype=mx.float16,
        **DIRECT,
    ),
    both(
        "a filter per row", lambda s, a, b: s.fftconvolve(a, b, axes=1), noise((2, 50)), noise((2, 14)), **FFT
    ),
    both(
        "one long filter",
        lambda s, a, b: s.fftconvolve(a, b, "same", 0),
        *(noise((2100, 3)), noise((801, 1))),
        **PARTITIONED,
    ),
    both(
        "a fixed filter",
        lambda s, a: s.oaconvolve(a, noise(200), "valid"),
        complex_noise(1900),
        **PARTITIONED,
    ),
    both(
        "two whole partitions",
        lambda s, a: s.fftconvolve(a, noise((1, 4097))),
        noise((5, 1000)),
        **PARTITIONED,
    ),
    both(
        "three partitions", lambda s, a, b: s.correlate(a, b, "same"), noise(9000), noise(4098), **PARTITIONED
    ),
    both(
        "two long signals",
        lambda s, a, b: s.fftconvolve(a, b),
        *(noise(17_000), noise(16_500)),
        ops=["reweigh"],
        paths=KERNELS,
    ),
    both(
        "a long fixed signal",
        lambda s, a: s.fftconvolve(a, noise(16_500)),
        noise(17_000),
        ops=["reweigh"],
        paths=KERNELS,
    ),
    both("image by FFT", lambda s, a, b: s.convolve(a, b, "valid"), noise((30, 31)), noise((20, 21)), **FFT),
    both(
        "blocks",
        lambda s, a, b: s.oaconvolve(a, b, "same", 0),
        noise((500, 2)),
        noise((9, 2)),
        **BLOCKS,
    ),
    both(
        "complex blocks on two axes",
        lambda s, a, b: s.oaconvolve(a, b, axes=(0, 2)),
        complex_noise((40, 2, 4)),
        noise((3, 2, 50)),
        **FFT,
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 5)), min_size=1, max_size=3),
    swap=st.booleans(),
    mode=st.sampled_from(["full", "same", "valid"]),
    name=st.sampled_from(["convolve", "correlate", "fftconvolve", "oaconvolve"]),
)
def test_any_shapes(sizes, swap, mode, name):
    shapes = list(zip(*sizes, strict=True))[:: -1 if swap else 1]
    a, b = (np.random.default_rng(shape).standard_normal(shape) for shape in shapes)
    try:
        expected = getattr(scipy, name)(a, b, mode)
    except ValueError:
        with pytest.raises(ValueError, match="at least as large"):
            getattr(signal, name)(a, b, mode)
    else:
        assert_close(getattr(signal, name)(a, b, mode), expected, 2e-5)


@pytest.mark.parametrize("name", ["convolve", "correlate", "fftconvolve", "oaconvolve"])
@pytest.mark.parametrize("length", [9, 3000])
def test_same_mode_keeps_the_shape_of_a_smaller_first_array(name, length):
    a, b = noise((1, length)), noise((3, length + 1))
    assert_close(getattr(signal, name)(a, b, "same"), getattr(scipy, name)(a, b, "same"), 2e-5)


def test_a_nan_stays_in_its_block():
    x, taps = noise(60_000), noise(1000)
    x[30_000] = np.nan
    with on_path("portable"):
        assert_close(signal.oaconvolve(x, taps), scipy.oaconvolve(x, taps), 2e-5)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_on_the_kernel_a_fault_reaches_only_the_outputs_that_depend_on_it(fault, target):
    x, taps = noise(5000), noise(300)
    x[3000] = fault
    assert_close(signal.oaconvolve(x, taps), np.convolve(x, taps), 2e-5)


@given(
    lengths=st.tuples(st.integers(160, 7000), st.integers(160, 7000)),
    rows=st.integers(1, 9),
    mode=st.sampled_from(["full", "same", "valid"]),
    swap=st.booleans(),
)
def test_any_long_filter(lengths, rows, mode, swap):
    a, b = (noise((rows, lengths[0])), noise((1, lengths[1])))[:: -1 if swap else 1]
    assert_close(signal.fftconvolve(a, b, mode, 1), scipy.fftconvolve(a, b, mode, 1), 2e-5)


def test_integers_give_whole_numbers_by_fft():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 2000))
    assert_close(signal.convolve(a, b, method="fft"), np.convolve(a, b), 0)


@pytest.mark.parametrize("transform", [mx.vmap, mx.compile])
def test_transforms(transform):
    a, b = (mx.array(np.float32(noise((3, 2, n)))) for n in (300, 8))
    y = transform(lambda *pair: signal.oaconvolve(*pair, axes=-1))(a, b)
    assert_close(y, scipy.oaconvolve(wide(a), wide(b), axes=-1), 2e-5)
