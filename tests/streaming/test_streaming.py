from itertools import cycle

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import KERNELS, complex_noise, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import PATHS, Case, assert_close, on_path, parity, wide

import mlxbridge
from mlxbridge import streaming
from mlxbridge.reference import features as reference

ECG = scipy.butter(4, [0.5, 40], "band", fs=360, output="sos")
HIGH = scipy.butter(4, 80, "high", fs=48000, output="sos")
COMB = np.r_[1, np.zeros(99), -0.6]


def streamed(stage, x, blocks=(1,), step=None, bins=False):
    """The output for chunks of these many blocks in turn, and then for what is left over."""
    x = x if isinstance(x, mx.array) else mx.array(x.astype(np.complex64 if bins else np.float32))
    state, pieces, start = stage.init(x.shape[: -2 if bins else -1]), [], 0
    for count in cycle(blocks):
        end = start + count * stage.block
        if end > x.shape[-1]:
            break
        y, state = (step or stage)(x[..., start:end], state)
        assert y.shape[stage.time_axis] == (end - start) * stage.ratio
        pieces.append(y)
        start = end
    pieces.append(stage.flush(state, x[..., start:] if start < x.shape[-1] else None))
    joined = mx.concatenate(pieces, axis=stage.time_axis)
    return joined[..., stage.delay :] if stage.time_axis == -1 else joined[..., stage.delay :, :]


def speech_front_end(**options):
    filters = streaming.sosfilt(HIGH), streaming.resample_poly(1, 3)
    return streaming.chain(*filters, streaming.mel_spectrogram(16000, 400, 160, 80, **options))


def speech_oracle(x):
    return reference.mel_spectrogram(
        scipy.resample_poly(scipy.sosfilt(HIGH, x), 1, 3, axis=-1), 16000, 400, 160, 80
    )


def masked_oracle(x):
    spectra = scipy.stft(x, nperseg=64, noverlap=48, boundary="odd")[2]
    return scipy.lfilter(
        [1], COMB, scipy.istft(spectra * np.linspace(1, 0, 33)[:, None], nperseg=64, noverlap=48)[1]
    )


MASKED = streaming.chain(
    streaming.stft(nperseg=64, noverlap=48, boundary="odd"),
    lambda z: z * mx.linspace(1, 0, 33)[:, None],
    streaming.istft(nperseg=64, noverlap=48),
    streaming.lfilter([1], COMB),
)
CHAINS = {"speech": (speech_front_end(), speech_oracle), "masked": (MASKED, masked_oracle)}
UNEMULATED = [path for path in PATHS if path not in ("emulator", "coreml")]


@parity(
    [
        Case("speech", lambda x: streamed(CHAINS["speech"][0], x), speech_oracle, [noise((2, 1500))]),
        Case(
            "masked", lambda x: streamed(MASKED, x, [5]), masked_oracle, [noise((2, 170))], paths=UNEMULATED
        ),
        Case(
            "learnt taps and window",
            lambda x, taps, window: streamed(
                streaming.chain(streaming.lfilter(taps, [2]), streaming.spectrogram(8, 3, window)), x, [4]
            ),
            lambda x, taps, window: reference.spectrogram(scipy.lfilter(taps, [2], x), 8, 3, window),
            [noise(40), noise(5), noise(8)],
            paths=UNEMULATED,
        ),
    ],
    paths=[path for path in PATHS if path != "coreml"],
)
def test_parity(case, path):
    case.check(path)


BLOCKS = st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any)
PAD_MODES = st.sampled_from(["constant", "reflect", "edge", "symmetric"])


@st.composite
def resamplers(draw):
    up, down = draw(st.integers(1, 5)), draw(st.integers(1, 5))
    window = draw(st.sampled_from([("kaiser", 5.0), noise(1), noise(6)]))
    stage = streaming.resample_poly(up, down, window=window)
    return stage, lambda x: scipy.resample_poly(
        x, up, down, -1, window if isinstance(window, tuple) else window.copy()
    )


@st.composite
def filters(draw):
    long = scipy.firwin(101, 0.3)
    b, a = draw(
        st.sampled_from([scipy.butter(3, 0.2), ([2], [4]), (long, [1]), (long, [2, -1]), ([1, 2], COMB)])
    )
    return streaming.lfilter(b, a), lambda x: scipy.lfilter(b, a, x)


@st.composite
def transforms(draw):
    length = draw(st.integers(2, 21))
    sizes = {
        "nperseg": length,
        "noverlap": draw(st.integers(-3, length - 1)),
        "nfft": length + draw(st.integers(0, 3)),
    }
    return {"fs": 7.0, "window": "hamming", "scaling": draw(st.sampled_from(["spectrum", "psd"])), **sizes}


@st.composite
def analyses(draw):
    if draw(st.booleans()):
        options = draw(transforms()) | {
            "boundary": draw(st.sampled_from(["zeros", "even", "odd", "constant", None])),
            "padded": draw(st.booleans()),
            "detrend": draw(st.sampled_from([False, "constant"])),
            "return_onesided": draw(st.booleans()),
        }
        return streaming.stft(**options), lambda x: scipy.stft(x, **options)[2]
    sizes = draw(st.integers(2, 21)), draw(st.integers(1, 25))
    options = {
        "center": draw(st.booleans()),
        "pad_mode": draw(PAD_MODES),
        "power": draw(st.sampled_from([None, 2])),
    }
    return streaming.spectrogram(*sizes, **options), lambda x: reference.spectrogram(x, *sizes, **options)


@st.composite
def round_trips(draw):
    options = draw(transforms().filter(lambda options: options["noverlap"] >= 0))
    boundary = draw(st.sampled_from(["zeros", "even", None]))
    forward, back = options | {"boundary": boundary}, options | {"boundary": boundary is not None}
    stage = streaming.chain(streaming.stft(**forward), lambda z: z.real + 1, streaming.istft(**back))
    return stage, lambda x: scipy.istft(scipy.stft(x, **forward)[2].real + 1, **back)[1]


@settings(max_examples=150)
@given(
    parts=st.lists(st.one_of(resamplers(), filters(), round_trips()), max_size=2),
    last=st.one_of(resamplers(), round_trips(), analyses()),
    blocks=BLOCKS,
    extra=st.integers(0, 60),
)
def test_any_chain_in_any_chunks_equals_one_call(parts, last, blocks, extra):
    stages, oracles = zip(*parts, last, strict=True)
    stage = streaming.chain(*stages)
    slowest = min(
        streaming.chain(*stages[:count]).ratio
        for count in range(1, len(stages) + 1)
        if count < len(stages) or count == 1
    )
    x = expected = np.float64(np.float32(noise((2, int(40 / min(slowest, 1)) + extra))))
    for oracle in oracles:
        expected = oracle(expected)
    assert_close(streamed(stage, x, blocks), expected, 2e-5)


@pytest.mark.filterwarnings("ignore:NOLA")
@given(options=transforms(), boundary=st.booleans(), frames=st.integers(2, 12), blocks=BLOCKS)
def test_the_inverse_of_any_spectra(options, boundary, frames, blocks):
    z = complex_noise((2, options["nfft"] // 2 + 1, frames))
    expected = scipy.istft(z, **options, boundary=boundary)[1]
    assert_close(
        streamed(streaming.istft(**options, boundary=boundary), z, blocks, bins=True), expected, 2e-5
    )


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize(
    ("sos", "size", "length"),
    [
        (scipy.butter(3, 30, "high", fs=48000, output="sos"), 1, 2500),
        (scipy.butter(2, 20, fs=48000, output="sos"), 1, 2500),
        (scipy.butter(2, 0.5, "high", fs=48000, output="sos"), 64, 100_000),
        (scipy.tf2sos(*scipy.iirpeak(0.37, 1e4)), 7, 10_000),
        (scipy.cheby1(20, 1, 0.2, output="sos"), 33, 3000),
        (scipy.cheby1(8, 1, [0.0006, 0.012], "bandstop", output="sos"), 100, 20_000),
        (scipy.butter(16, 1e-3, output="sos"), 480, 50_000),
        (np.array([[1.0, 0, 0, 1, -1, 0]]), 1, 1000),
    ],
    ids=[
        "high-pass",
        "low-pass",
        "drift",
        "resonator",
        "two launches",
        "band-stop",
        "faint gain",
        "integrator",
    ],
)
def test_narrow_filters_in_short_chunks(sos, size, length, path):
    x = np.float32(noise(length) / 10 + 1)
    with on_path(path):
        assert_close(streamed(streaming.sosfilt(sos), x, [size]), scipy.sosfilt(sos, np.float64(x)), 5e-6)


def test_a_transfer_function_that_zi_cannot_carry():
    x = np.float32(noise(4000) + 1)
    expected = scipy.sosfilt(scipy.butter(3, 0.5, "high", fs=360, output="sos"), np.float64(x))
    assert_close(streamed(streaming.lfilter(*scipy.butter(3, 0.5, "high", fs=360)), x, [8]), expected, 2e-5)


@pytest.mark.parametrize("path", KERNELS)
def test_an_hour_of_ecg_a_second_at_a_time(path):
    x = np.float32(noise(3600 * 360) + np.cumsum(noise(3600 * 360)) / 100)
    stage = streaming.chain(streaming.sosfilt(ECG), streaming.resample_poly(25, 36))
    with on_path(path):
        y = streamed(stage, x, [10], mx.compile(stage))
        assert_close(y, scipy.resample_poly(scipy.sosfilt(ECG, np.float64(x)), 25, 36), 2e-5)


@pytest.mark.parametrize(
    ("name", "coefficients", "zi"),
    [
        ("sosfilt", [ECG], scipy.sosfilt_zi(ECG)[:, None] * np.array([[3.0], [-1]])),
        ("lfilter", scipy.butter(1, 0.3), noise((2, 1))),
        ("lfilter", scipy.butter(3, 0.3), noise((2, 3))),
        ("lfilter", [noise(4), [2]], noise((2, 3))),
    ],
)
def test_a_filter_starts_from_scipys_state(name, coefficients, zi):
    x = noise((2, 99))
    expected = getattr(scipy, name)(*coefficients, x, zi=zi)[0]
    assert_close(streamed(getattr(streaming, name)(*coefficients, zi=zi), x, [7]), expected, 2e-5)


def test_trained_sections_need_not_be_monic():
    sos, x = 3 * mx.array(ECG), noise(99)
    assert_close(streamed(streaming.sosfilt(sos), x), scipy.sosfilt(wide(sos) / wide(sos)[:, 3:4], x), 2e-5)


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("name", CHAINS)
def test_compiled_and_mapped(name, path):
    (stage, oracle), x = CHAINS[name], noise((3, 2000))
    with on_path(path):
        for step in (mx.compile(stage), mx.vmap(stage)):
            assert_close(streamed(stage, x, [2], step), oracle(x), 2e-5)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_saved_package_is_one_segment_and_streams(name, precision, tmp_path):
    (stage, oracle), x = CHAINS[name], noise((2, 5000))
    program = mlxbridge.convert(stage, mx.array(np.float32(x[:, :480])), stage.init(2), precision=precision)
    assert [segment.backend for segment in program.plan.segments] == ["coreml"]
    program.save(tmp_path / "stage.mlpackage")
    y = streamed(stage, x, [480 // stage.block], mlxbridge.load(tmp_path / "stage.mlpackage"))
    assert_close(y, oracle(x), 2e-5)


def test_one_stream_of_a_batch_restarts_when_its_rows_are_reset():
    stage, x = speech_front_end(pad_mode="reflect"), mx.array(np.float32(noise((2, 4800))))
    _, state = stage(x, stage.init(2))
    assert {part.dtype for part in state} == {mx.float32}
    restarted = [part * mx.array([[1], [0]]) for part in state]
    y = stage(x, restarted)[0]
    assert_close(y[0], wide(stage(x, state)[0][0]), 0)
    assert_close(y[1], wide(stage(x[1], stage.init())[0]), 1e-6)


RESAMPLER = streaming.resample_poly(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RESAMPLER(mx.ones(4), RESAMPLER.init()), ValueError, "multiple of 3"),
        (lambda: RESAMPLER(mx.ones((2, 3)), RESAMPLER.init()), ValueError, "give that to init"),
        (lambda: RESAMPLER(mx.ones(3), MASKED.init()), ValueError, "not this stage's"),
        (lambda: RESAMPLER(mx.ones(3), None), TypeError, "tuple that init"),
        (lambda: RESAMPLER(mx.ones(3), [RESAMPLER.init()[0].astype(mx.float16)]), TypeError, "float32"),
        (lambda: RESAMPLER(mx.ones(3) * 1j, RESAMPLER.init()), TypeError, "real"),
        (lambda: streaming.istft()(mx.ones((9, 1)), streaming.istft().init()), ValueError, "9 bins"),
        (lambda: streaming.chain(streaming.stft(), RESAMPLER), ValueError, "stage 1 takes"),
        (lambda: streaming.chain(mx.abs), ValueError, "at least one stage"),
        (
            lambda: streamed(streaming.chain(RESAMPLER, lambda x: x[:1]), noise(9)),
            ValueError,
            "keep the batch",
        ),
        (
            lambda: streaming.chain(RESAMPLER, streaming.sosfilt(ECG, zi=np.ones((4, 2)))),
            ValueError,
            "zi cannot",
        ),
        (lambda: streaming.sosfilt(ECG, zi=np.ones((4, 3, 2))).init(2), ValueError, "do not broadcast"),
        (lambda: streaming.lfilter([1j], [1, 0.5]), TypeError, "real"),
        (
            lambda: mx.grad(lambda s: streaming.sosfilt(s).init()[0].sum())(mx.array(ECG)),
            TypeError,
            "on the host",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
