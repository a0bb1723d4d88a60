"""The speech features against librosa, kaldi-native-fbank and torchaudio."""

import warnings

import kaldi_native_fbank
import librosa
import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity

from mlxbridge import features
from mlxbridge.reference import features as reference

NOISE = np.random.default_rng(0).standard_normal((2, 6000))
# Like a vowel in a quiet room, with an offset, and then silence.
VOICED = scipy.signal.lfilter([1], [1, -1.6, 0.95], np.arange(6000) % 131 == 0) / 8 + NOISE / 300 + 0.01
SPEECH = np.float32(VOICED * (np.arange(6000) < 5000))


@given(
    rate=st.sampled_from([8000, 22050, 44100.5]),
    n_fft=st.integers(8, 700),
    n_mels=st.integers(1, 130),
    edges=st.sampled_from([(0, None), (55, 3900), (300, 30000)]),
    htk=st.booleans(),
    norm=st.sampled_from(["slaney", None]),
)
def test_mel_filters_and_their_warning(rate, n_fft, n_mels, edges, htk, norm):
    options = {"n_fft": n_fft, "n_mels": n_mels, "fmin": edges[0], "fmax": edges[1], "htk": htk, "norm": norm}
    with warnings.catch_warnings(action="ignore"):
        expected = librosa.filters.mel(sr=rate, **options, dtype=np.float64)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_close(features.mel_filters(rate, **options), expected, 1e-6)
    empty = np.count_nonzero(~expected.any(axis=1))
    assert [str(warning.message).split()[0] for warning in caught] == [str(empty)] * bool(empty)


def test_a_mel_spectrogram_warns_of_empty_bands_from_the_callers_line():
    with pytest.warns(UserWarning, match="4 of the mel bands are empty") as caught:
        features.mel_spectrogram(NOISE, 16000, 400, 200, 128, htk=True)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_mfcc": 13, "n_fft": 400, "hop_length": 160, "n_mels": 40, "lifter": 22, "pad_mode": "reflect"},
        {"n_mfcc": 99, "n_fft": 333, "n_mels": 24, "dct_type": 3, "htk": True, "mel_norm": None},
        {
            "dct_type": 1,
            "norm": None,
            "fmin": 60,
            "fmax": 7000,
            "win_length": 999,
            "power": 1,
            "center": False,
        },
    ],
)
def test_mfcc_treats_each_signal_as_librosa_does(options):
    x = SPEECH * np.float32([[1], [1e-3]])
    expected = [librosa.feature.mfcc(y=np.float64(row), sr=16000, **options).T for row in x]
    assert_close(features.mfcc(x, 16000, **options), expected, 1e-4)


def test_the_complex_spectrum_is_librosas():
    result = features.spectrogram(SPEECH, 400, 160, power=None, center=True, pad_mode="reflect")
    expected = librosa.stft(np.float64(SPEECH), n_fft=400, hop_length=160, pad_mode="reflect")
    assert result.dtype == mx.complex64
    assert_close(result, expected.swapaxes(1, 2), 1e-6)


def test_a_floor_lets_a_microvolt_show():
    x = np.float32(1e-6 * NOISE)
    power = reference.spectrogram(np.float64(x), 256, 128)
    assert_close(features.spectrogram(x, 256, 128, log=True, floor=1e-16), np.log(power + 1e-16), 1e-4)
    decibels = 10 * np.log10(reference.mel_spectrogram(np.float64(x), 250, 256, 128, 20))
    assert_close(features.mel_spectrogram(x, 250, 256, 128, 20, log="db", floor=0), decibels, 1e-5)


def kaldi_fbank(x, **options):
    settings = kaldi_native_fbank.FbankOptions()
    defaults = {"dither": 0, "num_mel_bins": 23, "energy_floor": 1.0, "sample_frequency": 16000}
    names = {
        "num_mel_bins": "num_bins",
        "sample_frequency": "samp_freq",
        "frame_length": "frame_length_ms",
        "frame_shift": "frame_shift_ms",
        "preemphasis_coefficient": "preemph_coeff",
    }
    for option, value in (defaults | options).items():
        name = names.get(option, option)
        (home,) = (part for part in (settings, settings.frame_opts, settings.mel_opts) if hasattr(part, name))
        setattr(home, name, value)
    bank = kaldi_native_fbank.OnlineFbank(settings)
    bank.accept_waveform(settings.frame_opts.samp_freq, x.tolist())
    bank.input_finished()
    return np.array([bank.get_frame(i) for i in range(bank.num_frames_ready)])


FBANK_OPTIONS = [
    {},
    {"num_mel_bins": 80, "window_type": "hamming", "snip_edges": False, "high_freq": -400},
    {"window_type": "blackman", "blackman_coeff": 0.43, "use_energy": True, "remove_dc_offset": False},
    {"window_type": "hanning", "use_energy": True, "raw_energy": False, "round_to_power_of_two": False},
    {"window_type": "rectangular", "use_power": False, "use_energy": True, "raw_energy": False},
    {"use_log_fbank": False, "preemphasis_coefficient": 0, "low_freq": 0},
    {"sample_frequency": 8000, "frame_length": 20, "frame_shift": 31, "snip_edges": False},
    {"sample_frequency": 44100, "frame_length": 110, "use_energy": True, "energy_floor": 0},
]


@pytest.mark.parametrize("options", FBANK_OPTIONS)
def test_fbank_is_kaldis(options):
    x = 32768 * SPEECH
    assert_close(features.fbank(x, **options), [kaldi_fbank(row, **options) for row in x], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *FBANK_OPTIONS,
        {"vtln_warp": 0.9, "subtract_mean": True},
        {"vtln_warp": 1.15, "vtln_low": 200, "vtln_high": 7000, "use_energy": True, "htk_compat": True},
    ],
)
def test_fbank_is_torchaudios(options):
    kaldi = pytest.importorskip("torchaudio.compliance.kaldi")
    rows = pytest.importorskip("torch").tensor(SPEECH).double()
    expected = [kaldi.fbank(row[None], **options).numpy() for row in rows]
    assert_close(features.fbank(SPEECH, **options), expected, 1e-4)


def test_fbank_moves_the_energy_and_subtracts_the_mean():
    expected = np.roll(kaldi_fbank(SPEECH[0], use_energy=True), -1, axis=1)
    result = features.fbank(SPEECH[0], use_energy=True, htk_compat=True, subtract_mean=True)
    assert_close(result, expected - expected.mean(axis=0), 1e-4)


def test_warping_moves_a_tone_to_the_band_of_a_higher_one():
    def tone(hz):
        return np.sin(2 * np.pi * hz / 16000 * np.arange(800))

    warped = features.fbank(tone(2000), num_mel_bins=60, vtln_warp=1.2)
    assert warped.argmax(axis=1).tolist() == kaldi_fbank(tone(2400), num_mel_bins=60).argmax(axis=1).tolist()


def emphasised_power(x):
    frames = np.lib.stride_tricks.sliding_window_view(x, 400, axis=-1)[:, ::160]
    frames = frames - 0.5 * np.concatenate([frames[..., :1], frames[..., :-1]], axis=-1)
    return np.log(np.square(frames).sum(axis=-1))


@parity(
    [
        Case(
            "emphasis without a trend",
            lambda x: features.fbank(
                x,
                remove_dc_offset=False,
                preemphasis_coefficient=0.5,
                window_type="rectangular",
                use_energy=True,
                raw_energy=False,
            )[..., 0],
            emphasised_power,
            [NOISE[:, :900]],
            ops=["frame_spectra"],
        )
    ]
)
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("path", ["portable", "cpu", "cuda", "metal"])
def test_an_offset_costs_fbank_nothing(path):
    x = np.float32(NOISE + 3000)
    with on_path(path):
        assert_close(features.fbank(x), reference.fbank(np.float64(x)), 1e-5)


def test_an_empty_batch():
    assert features.fbank(np.zeros((0, 800))).shape == (0, 3, 23)
    assert features.mfcc(np.zeros((0, 800))).shape == (0, 2, 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: features.fbank(NOISE[:, :399]), "waveform's 399"),
        (lambda: features.fbank(NOISE, dither=1), "add noise"),
        (lambda: features.fbank(NOISE, window_type="hann"), "window_type"),
        (lambda: features.fbank(NOISE, high_freq=9000), "high_freq"),
        (lambda: features.fbank(NOISE, vtln_warp=1.1, vtln_low=5), "vtln_low"),
        (lambda: features.fbank(NOISE, frame_shift=0), "frame_shift"),
        (lambda: features.mfcc(NOISE, lifter=-1), "lifter"),
        (lambda: features.mfcc(NOISE, dct_type=4), "dct_type"),
        (lambda: features.spectrogram(NOISE, 16, 4, power=None, log=True), "complex"),
        (lambda: features.spectrogram(NOISE, 16, 4, floor=1e-9), "without log"),
        (lambda: features.spectrogram(NOISE, 16, 4, log=True, floor=1e-50), "float32's range"),
        (lambda: features.mel_spectrogram(NOISE, 100, 16, 4, 2, power=None), "cannot be None"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
