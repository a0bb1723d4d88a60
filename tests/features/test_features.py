from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity, wide

import mlxbridge
from mlxbridge import features
from mlxbridge.reference import features as reference

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 1700))
PLAIN = ("portable", "cpu", "cuda", "metal", "coreml")


def hugging_face_filters(sample_rate, n_fft, n_mels, fmin=0, fmax=None, htk=False, norm="slaney"):
    """Hugging Face's filter bank, which follows librosa's."""
    audio = pytest.importorskip("transformers.audio_utils")
    scale = "htk" if htk else "slaney"
    return audio.mel_filter_bank(
        n_fft // 2 + 1, n_mels, fmin, fmax or sample_rate / 2, sample_rate, norm, scale
    )


def defined(label, name, x, *arguments, ops=(), **options):
    ours, theirs = getattr(features, name), getattr(reference, name)
    calls = [lambda x, f=f: f(x, *arguments, **options) for f in (ours, theirs)]
    return Case(label, *calls, (x,), ops, paths=None if ops else PLAIN)


HTK = dict(fmin=50, fmax=3000, htk=True, norm=None)
BANDS = [(0.3, 0.7), (0, np.inf), (1.01, 1.02), (1.07, 1.09), (90, 99)]
CASES = [
    defined("power", "spectrogram", X, 400, 160, ops=["frame_spectra"]),
    defined("short window", "spectrogram", X, 50, 17, power=1, center=True, win_length=31),
    defined("reflected", "spectrogram", X, 51, 60, center=True, pad_mode="reflect"),
    defined("mel", "mel_spectrogram", X, 16000, 400, 160, 80, ops=["frame_spectra", "sparse_map"]),
    defined("band_power", "band_power", X, 170, BANDS, ops=["rfft", "sparse_map"]),
    defined("wide bands", "band_power", RNG.standard_normal(9001), 170, BANDS, ops=["sparse_map"]),
    defined("envelope", "envelope", X[:, :99].T, axis=0, ops=["complex_norm_sq"]),
    Case(
        "logarithm, given window",
        lambda x, w: features.spectrogram(x, 9, 40, w, power=0.5, log=True),
        lambda x, w: reference.spectrogram(x, 9, 40, w, power=0.5, log=True),
        (X, RNG.uniform(0.5, 1, 9)),
        paths=PLAIN,
        tolerance=1e-4,
    ),
    Case(
        "mel, HTK",
        partial(features.mel_spectrogram, sample_rate=8000, n_fft=120, hop_length=50, n_mels=12, **HTK),
        lambda x: reference.spectrogram(x, 120, 50, center=True) @ hugging_face_filters(8000, 120, 12, **HTK),
        (X,),
        dtype=mx.float16,
        out_dtypes=[mx.float32],
        paths=PLAIN,
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@given(length=st.integers(2, 300), fs=st.floats(0.1, 1e5), ends=st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_band_edges_on_bins_are_included(length, fs, ends):
    first, last = sorted(round(end * (length // 2)) for end in ends)
    band = np.fft.rfftfreq(length, 1 / fs)[[first, last]]
    result = features.band_power(np.eye(1, length), fs, [band])
    assert_close(result, [[last - first + 1]], 1e-5)


def test_hann_is_periodic():
    assert_close(features.spectrogram(np.eye(4), 4, 1, power=1)[:, 0, 0], [0, 0.5, 1, 0.5], 1e-7)


def whisper_front_end(x):
    db = features.mel_spectrogram(x, 16000, 400, 160, 80, pad_mode="reflect", log="db")[..., :-1, :]
    return mx.maximum(db, db.max() - 80) / 40 + 1


def test_whisper_front_end_also_in_a_float16_package():
    whisper = pytest.importorskip("transformers.models.whisper.feature_extraction_whisper")
    x = (0.3 * scipy.signal.chirp(np.arange(16000) / 16000, 100, 1, 7000)).astype(np.float32)
    x[12000:] = 0
    expected = whisper.WhisperFeatureExtractor(chunk_length=1)(x, sampling_rate=16000).input_features[0].T
    assert_close(whisper_front_end(mx.array(x)), expected, 1e-4)
    program = mlxbridge.convert(whisper_front_end, mx.array(RNG.standard_normal(16000), mx.float32))
    assert_close(program(mx.array(x)), expected, 3e-3)


@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_silence_has_a_finite_gradient(power):
    gradient = mx.grad(lambda x: features.spectrogram(x, 10, 4, power=power, log=True).sum())(mx.zeros(30))
    assert_close(gradient, np.zeros(30), 0)


def test_vmap_and_compile():
    def mel(x):
        return features.mel_spectrogram(x, 16000, 400, 160, 80)

    x = mx.array(X, mx.float32)
    expected = reference.spectrogram(wide(x), 400, 160, center=True) @ hugging_face_filters(16000, 400, 80)
    assert_close(mx.vmap(mel)(x), expected, 1e-5)
    assert_close(mx.compile(mel)(x), expected, 1e-5)


@pytest.mark.parametrize("path", ["cpu", "cuda", "metal"])
@pytest.mark.parametrize("scale", [1e-28, 1, 1e28])
def test_compiled_magnitudes_whose_squares_are_out_of_range(scale, path):
    x = mx.array(X[:, :200] * scale, mx.float32)
    for name, options in (("envelope", {}), ("spectrogram", {"n_fft": 64, "hop_length": 9, "power": 1})):
        ours, expected = (
            partial(getattr(features, name), **options),
            getattr(reference, name)(wide(x), **options),
        )
        with on_path(path):
            assert_close(ours(x), expected, 1e-5)
            assert_close(mx.compile(ours)(x), expected, 1e-5)


def test_an_empty_batch():
    assert features.mel_spectrogram(np.zeros((0, 800)), 16000, 400, 160, 80).shape == (0, 6, 80)
    assert features.band_power(np.zeros((0, 8)), 8, [(1, 2)]).shape == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: features.spectrogram(X, 2000, 10), "too short"),
        (lambda: features.spectrogram(X, 16, 0), "hop_length"),
        (lambda: features.spectrogram(X, 16, 4, np.ones(17)), "more than n_fft"),
        (lambda: features.spectrogram(X, 16, 4, power=0), "power"),
        (lambda: features.spectrogram(X, 16, 4, log="bel"), "log"),
        (lambda: features.spectrogram(X, 16, 4, pad_mode="mean"), "pad_mode"),
        (lambda: features.mel_spectrogram(X, 100, 16, 4, 4, fmin=60), "fmin"),
        (lambda: features.mel_spectrogram(X, 100, 16, 4, 4, norm="l2"), "norm"),
        (lambda: features.band_power(X, 100, [(5, 4)]), "low <= high"),
        (lambda: features.band_power(X, 100, (4, 5)), "pairs"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
