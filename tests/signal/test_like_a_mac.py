"""Our functions beside imitations of what MLX and an Apple GPU do differently."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import complex_noise, noise
from parity import assert_close, on_path

import mlxbridge
from mlxbridge import features, signal
from mlxbridge.common import device, tables
from mlxbridge.common.matmul import exact_matmul
from mlxbridge.msl import Kernel
from mlxbridge.reference import features as reference
from mlxbridge.signal.spectral import complex_fft, fft


@pytest.fixture
def metal_ffts(monkeypatch):
    """The sizes that Metal is given. It refuses long ones, and pairs the rows of short real ones."""
    sizes_on_metal, real = [], SimpleNamespace(**vars(mx.fft))

    def transform(name, x, sizes, axes, stream=None):
        if stream is None:
            sizes_on_metal.extend(sizes)
            if any(size > (2**24 if size.bit_count() == 1 else 2**23) for size in sizes):
                raise RuntimeError("[FFT] GPU FFT is not supported for this size")
        y = getattr(real, name)(x, sizes, axes)
        if stream is not None or "rfft" not in name or sizes[-1] > 4096:
            return y
        rows = mx.moveaxis(y, axes[-1], -1)
        flat = rows.reshape(-1, rows.shape[-1])
        neighbours = flat[mx.minimum(mx.arange(len(flat)) ^ 1, len(flat) - 1)].reshape(rows.shape)
        return mx.moveaxis(rows + 1e-7 * neighbours, -1, axes[-1])

    for name in ("fft", "ifft", "rfft", "irfft"):
        monkeypatch.setattr(mx.fft, f"{name}n", partial(transform, f"{name}n"))
        monkeypatch.delattr(mx.fft, name)
    monkeypatch.setattr(fft, "on_metal", lambda: True)
    monkeypatch.setattr(complex_fft, "_OWN_FFT_ON", ())
    monkeypatch.setattr(tables, "_tables", type(tables._tables)())
    monkeypatch.setattr(tables, "_held_bytes", 0)
    with on_path("cpu"):
        yield sizes_on_metal


@pytest.mark.parametrize("path", ["cpu", "portable"])
@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.fftconvolve(noise(30_000), noise(17_000)),
        lambda s: s.fftconvolve(noise((2, 5000)), noise((2, 900)), axes=1),
        lambda s: s.oaconvolve(noise((2, 40_000)), noise((2, 900)), axes=1),
        lambda s: s.correlate(complex_noise(9000), complex_noise(1000), "same", "fft"),
        lambda s: s.fftconvolve(noise((5000, 20)), noise((60, 19))),
    ],
)
def test_no_size_that_we_choose_takes_bluesteins_algorithm(call, path, metal_ffts):
    with on_path(path):
        assert_close(call(signal), call(scipy), 2e-5)
    assert max(metal_ffts) > 2048
    assert all(size.bit_count() == 1 for size in metal_ffts if size > 4096)


@pytest.mark.parametrize("length", [2**23 + 1, 2**24 + 2, 2**26])
@pytest.mark.parametrize(
    "call",
    [
        signal.hilbert,
        lambda x: signal.resample(x, 1001),
        lambda x: signal.resample(x + 1j, 1000),
        lambda x: signal.periodogram(x, window=mx.ones(x.size))[1],
        lambda x: signal.fftconvolve(x, mx.ones(20_000)),
        lambda x: features.band_power(x, 1e9, [(1, 2)]),
    ],
)
def test_a_transform_too_long_for_metal_goes_to_the_cpu(call, length, metal_ffts, monkeypatch):
    """Nothing is evaluated, and the long tables are not built."""
    for name in ("fourier._quarter_turn", "real_fft._half_roots", "density.frequencies"):
        monkeypatch.setattr(f"mlxbridge.signal.spectral.{name}", lambda *_: mx.zeros(8, mx.complex64).real)
    monkeypatch.setattr(complex_fft, "_chirps", lambda *_: (mx.zeros(8), mx.zeros(8)))
    assert call(mx.zeros(length)).size
    assert all(size <= 2**23 or size == 2**24 for size in metal_ffts)


def test_the_cpu_gives_what_metal_would_have(metal_ffts, monkeypatch):
    monkeypatch.setattr(fft, "_LARGEST", 64)
    assert_close(signal.hilbert(noise((2, 999))), scipy.hilbert(noise((2, 999))), 2e-5)
    assert metal_ffts == []


@pytest.mark.parametrize("path", ["cpu", "portable"])
@pytest.mark.parametrize("neighbour", [np.nan, 1e5])
@pytest.mark.parametrize(
    "call",
    [
        lambda s, x: s.stft(x, nperseg=42, noverlap=0, boundary=None)[2],
        lambda s, x: s.istft(x.reshape(2, -1, 1) + 0j, nperseg=82, boundary=False, window="boxcar")[1],
        lambda s, x: s.periodogram(x)[1],
        lambda s, x: s.hilbert(x[:, :41]),
        lambda s, x: s.resample(x, 31, axis=1),
        lambda s, x: s.fftconvolve(x, noise((2, 30)), axes=1),
        lambda s, x: s.fftconvolve(x.reshape(2, 1, 42).repeat(3, 1), noise((2, 3, 30)), axes=(1, 2)),
        lambda s, x: (features if s is signal else reference).band_power(x, 10, [(1, 3)]),
    ],
)
def test_nothing_crosses_from_one_row_to_the_next(call, neighbour, path, metal_ffts):
    x = np.float32(noise((2, 42)) * np.array([[neighbour], [1]]))
    with on_path(path):
        assert_close(call(signal, x)[1], call(scipy, np.float64(x))[1], 2e-6)


@pytest.mark.parametrize(
    ("architecture", "products"),
    [
        ("applegpu_g13g", 1),
        ("applegpu_g16s", 1),
        ("applegpu_g17g", 3),
        ("applegpu_g18p", 3),
        ("air64_v27", 3),
    ],
)
def test_products_are_split_only_on_a_gpu_that_rounds_them(architecture, products, monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    monkeypatch.setattr(device, "on_metal", lambda: True)
    monkeypatch.setattr(device, "_has_matrix_units", device._has_matrix_units.__wrapped__)
    monkeypatch.setattr(device, "_TF32_ALLOWED", True)
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
    multiply, calls = mx.array.__matmul__, []

    def like_the_gpu(a, b):
        calls.append(a)
        if products > 1:
            a, b = (x.astype(mx.float16).astype(mx.float32) for x in (a, b))
        with mx.stream(mx.cpu):
            return multiply(a, b)

    monkeypatch.setattr(mx.array, "__matmul__", like_the_gpu)
    a, b = np.float32(noise((2, 64, 64)))
    assert_close(exact_matmul(mx.array(a), mx.array(b)), np.float64(a) @ b, 5e-6)
    assert len(calls) == products


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("polyphase", lambda: signal.resample_poly(noise(99), 2, 3)),
        ("iir_cascade", lambda: signal.sosfilt(scipy.butter(16, 0.2, output="sos"), noise(99))),
        ("varying_section", lambda: signal.sosfilt_varying([[[1, 0, 0, 1, 0.5, 0]]], noise(99))),
    ],
)
def test_a_group_of_32_threads_takes_at_most_5_kb(name, call, monkeypatch):
    """So that a dozen share an Apple core's 64 KB. With 27 KB more, it must still fit Metal's 32."""
    launch, launched = Kernel.__call__, []

    def with_ballast(kernel, *args, **options):
        if kernel.name != name:
            return launch(kernel, *args, **options)
        heavier = Kernel(kernel.path, kernel.inputs, kernel.outputs)
        ballast = "threadgroup float ballast[27 * 256]; ballast[thread_index_in_simdgroup] = 0;\n"
        heavier.definition = replace(kernel.definition, source=ballast + kernel.definition.source)
        launched.append(options["threads"])
        return launch(heavier, *args, **options)

    monkeypatch.setattr(Kernel, "__call__", with_ballast)
    with mlxbridge.backend("emulator"):
        mx.eval(call())
    assert set(launched) == {32}
