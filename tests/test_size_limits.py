"""A size argument past its limit is refused at once, and takes no memory first."""

import json
import subprocess
import sys

import pytest

CALLS = [
    *(f"signal.{name}(x, nfft=HUGE)" for name in ("stft", "spectrogram", "welch", "periodogram")),
    *(f"signal.{name}(x, -x, nfft=HUGE)" for name in ("csd", "coherence")),
    "signal.stft(x, noverlap=-HUGE)",
    "signal.welch(x, noverlap=-HUGE)",
    "signal.stft(x, nfft=2**24, noverlap=255)",
    "signal.istft(z, nfft=HUGE)",
    "signal.istft(z, noverlap=-HUGE)",
    "signal.istft(z, noverlap=-2**23)",
    "signal.istft(z, nfft=2**24)",
    "signal.hilbert(x, HUGE)",
    "signal.resample(x, HUGE)",
    "signal.resample(mx.ones((9, 999)), 2**27)",
    "signal.resample_poly(x, HUGE, 1)",
    "signal.resample_poly(x, 1, HUGE, window=[1.0])",
    "signal.resample_poly(x, 2**20, 1)",
    "signal.upfirdn([1], x, HUGE)",
    "signal.upfirdn([1], x, 2**20)",
    "signal.upfirdn([1], x, 1, HUGE)",
    "signal.decimate(x, HUGE, ftype='fir')",
    "signal.decimate(x, 2, HUGE)",
    "signal.decimate(x, 2, HUGE, 'fir')",
    "signal.savgol_filter(x, HUGE, 2, mode='wrap')",
    "signal.savgol_filter(x, 4001, 4000)",
    "features.spectrogram(x, HUGE, 4, center=True)",
    "features.spectrogram(x, 16, HUGE)",
    "features.spectrogram(x, 2**24, 1, center=True)",
    "features.mel_spectrogram(x, 16000, 400, 160, HUGE)",
    "features.mel_spectrogram(mx.ones(2**20), 16000, 4, 1, 2**14)",
    "features.mel_filters(16000, HUGE)",
    "features.mel_filters(16000, 400, HUGE)",
    "features.mfcc(x, n_mels=HUGE)",
    "features.mfcc(x, n_fft=HUGE)",
    "features.fbank(x, num_mel_bins=HUGE)",
    "features.fbank(x, frame_length=HUGE)",
    "features.fbank(x, frame_shift=HUGE)",
    "ops.interpolate1d(x, HUGE)",
    "streaming.resample_poly(HUGE, 1)",
    "streaming.resample_poly(2**20, 1, window=[1.0])(x, [mx.zeros(1)])",
    "streaming.resample_poly(1, 3).init(HUGE)",
    "streaming.stft(nperseg=HUGE)",
    "streaming.stft(nfft=HUGE)",
    "streaming.istft(nperseg=HUGE)",
    "streaming.istft(noverlap=-HUGE)",
    "streaming.spectrogram(HUGE, 4)",
    "streaming.mel_spectrogram(16000, 400, HUGE, 80)",
    "streaming.chain(*[streaming.resample_poly(999, 1)] * 4)",
]
# These are cut to the signal, or refused for being longer than something else.
HARMLESS = [
    "signal.istft(z, nperseg=HUGE)",
    "signal.welch(x, nperseg=HUGE)",
    "signal.filtfilt([1], [1, 0.5], x, padlen=HUGE)",
    "signal.filtfilt([1], [1, 0.5], x, method='gust', irlen=HUGE)",
    "signal.savgol_filter(x, 5, 2, HUGE)",
    "features.spectrogram(x, 16, 4, win_length=HUGE)",
    "features.mfcc(x, n_mfcc=HUGE)",
    "ops.fake_quantize(x, bits=HUGE)",
    "ops.fft_butterfly_stage(x, *mx.ones((4, 1024)), HUGE)",
]
PROGRAM = """
import json, resource, sys
import mlx.core as mx
import scipy.signal
from mlxbridge import features, ops, signal, streaming

mx.set_default_device(mx.cpu)
x, z = mx.ones(4096), mx.ones((129, 999), mx.complex64)
if sys.platform == "linux":
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**31, -1))
found = {}
for call in sys.argv[1:]:
    for HUGE in (2**30, 2**31, 2**70):
        try:
            mx.eval(eval(call))
            outcome = "accepted"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        found.setdefault(call, []).append(outcome)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def outcomes():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *CALLS, *HARMLESS], capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


@pytest.mark.parametrize("call", CALLS)
def test_it_is_refused_with_its_limit(call, outcomes):
    assert all(text.startswith("ValueError") and "limit" in text for text in outcomes[call]), outcomes[call]


@pytest.mark.parametrize("call", HARMLESS)
def test_it_takes_no_memory(call, outcomes):
    assert all(text.startswith(("accepted", "ValueError")) for text in outcomes[call]), outcomes[call]
