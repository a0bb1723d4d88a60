import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, both, complex_noise, noise
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity, wide

from mlxbridge import signal
from mlxbridge.signal.extension import MODES

TAPS = scipy.firwin(31, 0.3) + noise(31) / 50


def same_twice(x, taps):
    def same(row):
        return np.convolve(row, taps)[(len(taps) - 1) // 2 :][: len(row)]

    return np.array([same(same(row)[::-1])[::-1] for row in x])


def row(name, call, *inputs, **options):
    return both(name, call, *inputs, ops=["polyphase"], **options)


CASES = [
    row("160/441", lambda s, x: s.resample_poly(x, 160, 441, axis=1), noise((3, 1500))),
    row("partial strips", lambda s, x: s.resample_poly(x, 301, 200), noise(700)),
    row("one sample", lambda s, x: s.resample_poly(x, 3, 2), noise(1)),
    row("eight samples", lambda s, x: s.resample_poly(x, 1, 2), noise(8), dtype=mx.float16),
    row("seven samples", lambda s, x: s.resample_poly(x, 1, 2), noise(7)),
    row("bfloat16", lambda s, x: s.resample_poly(x, 2, 1), noise((7, 3)), dtype=mx.bfloat16),
    row("given window", lambda s, x, h: s.resample_poly(x, 2, 3, window=h, padtype="line"), noise(80), TAPS),
    row("mean removed", lambda s, x: s.resample_poly(x, 2, 3, 1, padtype="mean"), noise((2, 40)) + 9),
    row("taps as an MLX array", lambda s, h, x: s.upfirdn(h, x, 6, 4), noise(7), noise((70, 8))),
    row("complex", lambda s, h, x: s.upfirdn(h, x, 1, 3), *(complex_noise(n) for n in (5, 40))),
    row("long filter", lambda s, h, x: s.upfirdn(h, x), noise(700), noise(90)),
    row("FIR state", lambda s, b, x, z: s.lfilter(b, 2, x, zi=z), TAPS, noise((2, 20)), noise((2, 30))),
    row("FIR filtfilt", lambda s, x: s.filtfilt(TAPS, 2, x, padlen=7), noise((2, 50))),
    row("FIR decimate", lambda s, x: s.decimate(x, 4, ftype="fir", zero_phase=False), noise((2, 99))),
    Case("fir_filtfilt", signal.fir_filtfilt, same_twice, (noise((2, 50)), noise(6)), ops=["polyphase"]),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("path", ["portable", *KERNELS])
@given(
    up=st.integers(1, 40),
    down=st.integers(1, 40),
    count=st.integers(1, 70),
    length=st.integers(2, 120),
    mode=st.sampled_from(MODES),
)
def test_any_rate_and_extension(up, down, count, length, mode, path):
    h, x = np.split(np.random.default_rng(count).standard_normal(count + length), [count])
    with on_path(path):
        y = signal.upfirdn(h, x, up, down, mode=mode, cval=2)
    assert_close(y, scipy.upfirdn(h, x, up, down, mode=mode, cval=2), 2e-5)


@pytest.mark.parametrize("padtype", [*MODES, "mean", "median", "minimum", "maximum"])
def test_padding_longer_than_the_signal(padtype):
    x = noise((6, 2))
    assert_close(
        signal.resample_poly(x, 2, 5, padtype=padtype), scipy.resample_poly(x, 2, 5, padtype=padtype), 2e-5
    )


@pytest.mark.parametrize("path", KERNELS)
def test_the_tail_is_right_where_index_times_down_passes_2_to_the_31(path):
    x = np.random.default_rng(0).standard_normal(6_000_000, np.float32)
    # A whole number of periods from the start, so that the phases agree.
    expected = scipy.resample_poly(np.float64(x[4400 * 1333 :]), 400, 1333)
    with on_path(path):
        y = signal.resample_poly(x, 400, 1333)
    assert y.size == 4400 * 400 + expected.size
    assert_close(y[-30_000:], expected[-30_000:], 2e-5)


@pytest.mark.parametrize("path", ["portable", "emulator", *KERNELS])
@pytest.mark.parametrize(
    "call",
    [
        lambda s, x: s.resample_poly(x, 160, 441),
        lambda s, x: s.upfirdn(TAPS, x, 3, 2, mode="antireflect"),
        lambda s, x: s.lfilter(TAPS, 1, x),
        lambda s, x: s.filtfilt(TAPS, 1, x),
        lambda s, x: s.convolve(x, TAPS),
    ],
)
def test_a_nan_spoils_what_it_spoils_in_scipy(call, path):
    x = noise(1500)
    x[[777, -1]] = np.nan
    with on_path(path):
        assert_close(call(signal, x), call(scipy, x), 2e-5)


@pytest.mark.parametrize("path", KERNELS)
def test_transforms(path):
    x, h = (mx.array(np.float32(noise(shape))) for shape in ((3, 2, 50), (3, 9)))
    each = np.array([scipy.upfirdn(*pair, 2, 3) for pair in zip(wide(h), wide(x), strict=True)])
    with on_path(path):
        assert_close(mx.vmap(lambda *pair: signal.upfirdn(*pair, 2, 3))(h, x), each, 2e-5)
        for transform in (mx.vmap, mx.compile, lambda f: lambda v: mx.jvp(f, [v], [v])[1][0]):
            y = transform(lambda v: signal.resample_poly(v, 2, 3, axis=-1))(x)
            assert_close(y, scipy.resample_poly(wide(x), 2, 3, axis=-1), 2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: signal.resample_poly(x, 1.5, 2), "up must be an integer"),
        (lambda x: signal.resample_poly(x, 1, 2, padtype="mean", cval=1), "cval has no effect"),
        (lambda x: signal.resample_poly(x, 1, 2, padtype="zeros"), "padtype must be"),
        (lambda x: signal.resample_poly(x, 10**9 + 7, 10**9), "limit"),
        (lambda x: signal.upfirdn([1], x, 1 << 30), "limit"),
        (lambda x: signal.upfirdn([1], x, mode="zeros"), "Unknown mode"),
        (lambda x: signal.decimate(x, 2, ftype="sinc"), "invalid ftype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(noise(9))
