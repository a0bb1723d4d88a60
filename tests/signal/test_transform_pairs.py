"""Every pair of MLX's transforms composes through the functions and the plain ops in them."""

from itertools import product

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import noise
from parity import assert_close

from mlxbridge import features, ops, signal, streaming
from mlxbridge.reference import features as features_oracles
from mlxbridge.reference import ops as ops_oracles
from mlxbridge.reference import signal as signal_oracles

X = np.float32(noise(48) / 9)
SOS = scipy.butter(4, 0.3, output="sos")
B, A = scipy.butter(3, 0.3)


def chunked(stage, x):
    first, state = stage(x[:24], stage.init())
    return mx.concatenate([first, stage.flush(state, x[24:])])[stage.delay :]


def both(call):
    return lambda x: call(signal, x, mx.array), lambda x: call(signal_oracles, x, np.asarray)


def monic(sos):
    return sos / sos[:, 3:4]


CALLS = {
    "resample_poly": both(lambda s, x, array: s.resample_poly(x, 2, 3, padtype="reflect")),
    "learnt taps": both(lambda s, x, array: s.upfirdn(x[:7], x, 3, 2)),
    "decimate": both(lambda s, x, array: s.decimate(x, 2, 2)),
    "learnt sections": both(
        lambda s, x, array: s.sosfiltfilt(monic(array(SOS) + x[:12].reshape(2, 6) / 9), x)
    ),
    "learnt polynomials": both(lambda s, x, array: s.lfilter(array(B) + x[:4], array(A) + x[4:8] / 9, x)),
    "with a state": both(lambda s, x, array: s.lfilter(B, A, x, zi=x[:3])[1]),
    "sosfilt_varying": both(lambda s, x, array: s.sosfilt_varying(array(SOS[:, None]) + x[:6] / 9, x)),
    "savgol_filter": both(lambda s, x, array: s.savgol_filter(x, 7, 2)),
    "istft": both(lambda s, x, array: s.istft(s.stft(x, nperseg=8, boundary="even")[2], window="hamming")[1]),
    "median": both(lambda s, x, array: s.welch(x, nperseg=16, average="median")[1]),
    "least padding": both(lambda s, x, array: s.resample_poly(x, 2, 3, padtype="minimum")),
    "median padding": both(lambda s, x, array: s.resample_poly(x, 2, 3, padtype="median")),
    "mfcc": [
        lambda x, f=f: f.mfcc(x, 800, 3, n_fft=16, hop_length=8, n_mels=4) / 99
        for f in (features, features_oracles)
    ],
    "codes": [
        lambda x, f=f: f.vector_quantize(x[:8].reshape(4, 2), x.reshape(-1, 2))[1] for f in (ops, ops_oracles)
    ],
    "stream": (
        lambda x: chunked(
            streaming.chain(
                streaming.resample_poly(2, 3), streaming.spectrogram(8, 4, center=True, pad_mode="reflect")
            ),
            x,
        ),
        lambda x: features_oracles.spectrogram(
            scipy.resample_poly(x, 2, 3), 8, 4, center=True, pad_mode="reflect"
        ),
    ),
}
DIRECTION = np.float32(noise(49)[1:])


def slope(f):
    return lambda x: (f(x + 1e-5 * DIRECTION.astype(float)) - f(x - 1e-5 * DIRECTION.astype(float))) / 2e-5


# Each takes a scalar function to another, and its oracle to the other's.
TRANSFORMS = {
    "grad": (lambda f: lambda x: (mx.grad(f)(x) * mx.array(DIRECTION)).sum(), slope),
    "jvp": (lambda f: lambda x: mx.jvp(f, [x], [mx.array(DIRECTION)])[1][0], slope),
    "vmap": (lambda f: lambda x: mx.vmap(f, in_axes=1)(mx.stack([x / 2, x], axis=1))[1], lambda f: f),
    "compile": (mx.compile, lambda f: f),
    "checkpoint": (mx.checkpoint, lambda f: f),
}


# On the CPU, fusing each run of elementwise ops takes a second.
if mx.default_device() == mx.cpu:
    del TRANSFORMS["compile"]


@pytest.mark.parametrize("name", CALLS)
def test_every_pair(name):
    function, oracle = CALLS[name]
    failures = {}
    for outer, inner in product(TRANSFORMS, repeat=2):
        ours, theirs = (
            (lambda x: mx.square(function(x) + 1).sum()),
            (lambda x: np.square(oracle(x) + 1).sum()),
        )
        for transform, of_oracle in (TRANSFORMS[inner], TRANSFORMS[outer]):
            ours, theirs = transform(ours), of_oracle(theirs)
        try:
            assert_close(ours(mx.array(X)), theirs(np.float64(X)), 1e-3)
        except Exception as error:
            failures[outer, inner] = str(error)[:90]
    assert not failures, "\n".join(map(str, failures.items()))
