"""The fused kernel and the framing under every short-time function, and those functions under transforms."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from parity import Case, assert_close, on_path, parity, wide

import mlxbridge
from mlxbridge import features, signal
from mlxbridge.signal.spectral.frames import frame
from mlxbridge.signal.spectral.half_spectrum import inverse_rfft
from mlxbridge.signal.spectral.spectra import Transform
from mlxbridge.signal.spectral.tile_fft import SIZES

RNG = np.random.default_rng(0)


def spectra_case(nfft, paths):
    hop, window = nfft // 3, RNG.uniform(0.5, 1, nfft).astype(np.float32)
    return Case(
        f"{nfft} points",
        lambda x: Transform(hop, nfft)(x, mx.array(window), "complex"),
        lambda x: np.fft.rfft(sliding_window_view(x, nfft, axis=1)[:, ::hop] * window),
        (RNG.standard_normal((2, 4 * nfft + 5)),),
        ops=["frame_spectra"],
        tolerance=1e-6,
        grad=(),
        paths=paths,
    )


def inverse_case(size, paths):
    spectra = RNG.standard_normal((3, 7, size // 2 + 1, 2)) @ [1, 1j]
    ours, theirs = partial(inverse_rfft, size=size), partial(np.fft.irfft, n=size)
    return Case(f"inverse of {size}", ours, theirs, (spectra,), ["inverse_rfft"], tolerance=1e-6, paths=paths)


# Host builds are slow, so they take only enough sizes to meet each kind of radix and the largest tile.
ON_HOST = (96, 1000, 4096)
GPUS = ("cuda", "metal")


@parity([spectra_case(n, ("cpu", "emulator", *GPUS) if n in ON_HOST else GPUS) for n in sorted(SIZES)])
def test_fused_sizes(case, path):
    case.check(path)


@parity([inverse_case(size, None) for size in (1, 7, 14, 250, 1024, 4098)])
def test_inverse(case, path):
    case.check(path)


@parity(
    [
        Case(
            f"{length} by {hop}",
            lambda x, length=length, hop=hop: frame(x, length, hop),
            lambda x, length=length, hop=hop: sliding_window_view(x, length, axis=1)[:, ::hop],
            (RNG.standard_normal((1, samples)),),
            ops=["frame"] if samples > length else [],
        )
        for samples, length, hop in ((1, 1, 1), (7, 3, 2), (8, 2, 5), (2500, 23, 5))
    ]
)
def test_frames(case, path):
    case.check(path)


@given(length=st.integers(1, 70), hop=st.integers(1, 20), extra=st.integers(0, 50))
def test_portable_frames(length, hop, extra):
    x = np.arange(2 * (length + extra), dtype=np.float32).reshape(2, -1)
    with mlxbridge.backend("portable"):
        assert_close(frame(mx.array(x), length, hop), sliding_window_view(x, length, axis=1)[:, ::hop], 0)


@pytest.mark.parametrize("path", ["portable", "cpu", "cuda", "metal"])
def test_a_2048_point_dft_matrix(path):
    impulses = np.arange(0, 2048, 89)
    expected = np.exp(-2j * np.pi * (np.outer(impulses, np.arange(1025)) % 2048) / 2048)
    with on_path(path):
        result = signal.stft(np.eye(2048)[impulses], window="boxcar", nperseg=2048, boundary=None)[2]
        assert_close(2048 * result[..., 0], expected, 1e-6)


def test_a_converted_2048_point_dft():
    x = mx.array(RNG.standard_normal((1, 2048)), mx.float32)
    program = mlxbridge.convert(
        lambda x: features.spectrogram(x, 2048, 1, "boxcar", 1), x, precision="float32"
    )
    assert_close(program(x)[:, 0], np.abs(np.fft.rfft(wide(x))), 1e-6)


FUNCTIONS = {
    "stft": lambda m, x: m.stft(x)[2],
    "istft": lambda m, x: m.istft(m.stft(x, nperseg=21)[2], nperseg=21)[1],
    "spectrogram": lambda m, x: m.spectrogram(x)[2],
    "welch": lambda m, x: m.welch(x, nperseg=50, average="median")[1],
    "periodogram": lambda m, x: m.periodogram(x)[1],
    "coherence": lambda m, x: m.coherence(x, x[..., ::-1], nperseg=40)[1],
    "hilbert": lambda m, x: m.hilbert(x),
    "resample": lambda m, x: m.resample(x, 200, axis=-1),
    "detrend": lambda m, x: m.detrend(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms(name):
    x, direction = mx.array(RNG.standard_normal((2, 3, 601)), mx.float32)

    def ours(x):
        return FUNCTIONS[name](signal, x)

    def energy(x):
        return mx.square(mx.abs(ours(x))).sum()

    expected = FUNCTIONS[name](scipy.signal, wide(x))
    assert_close(mx.vmap(ours, in_axes=1)(x.T), expected, 2e-5)
    assert_close(mx.compile(ours)(x), expected, 2e-5)
    nearby = [FUNCTIONS[name](scipy.signal, wide(x) + step * wide(direction)) for step in (1e-7, -1e-7)]
    slope = (nearby[0] - nearby[1]) / 2e-7
    assert_close(mx.jvp(ours, [x], [direction])[1][0], slope, 1e-4)
    per_row = (mx.vmap(mx.grad(energy))(x) * direction).sum(1)
    assert_close(per_row, 2 * (expected.conj() * slope).real.reshape(3, -1).sum(1), 1e-3)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("loudness", [1e-4, 3e3])
def test_a_float16_package_keeps_its_range(name, loudness):
    traced, fresh = mx.array(RNG.standard_normal((2, 601)), mx.float32)
    program = mlxbridge.convert(lambda x: FUNCTIONS[name](signal, x), traced, verify=False)
    assert_close(program(loudness * fresh), FUNCTIONS[name](scipy.signal, wide(loudness * fresh)), 1e-3)


@pytest.mark.parametrize("path", GPUS)
def test_offsets_past_2_to_the_31(path):
    rows, samples = 9, 1 << 28
    with on_path(path):
        if mx.device_info().get("total_memory", mx.device_info().get("memory_size", 0)) < 64e9:
            pytest.skip("needs 64 GB")
        tail = mx.random.normal((1024,), key=mx.random.key(0)).astype(mx.float16)
        x = mx.pad(tail[None], [(rows - 1, 0), (samples - 1024, 0)])
        result = features.spectrogram(x, 512, 512, "boxcar")[-1, -2:]
        assert_close(result, np.abs(np.fft.rfft(wide(tail).reshape(2, 512))) ** 2, 1e-5)
