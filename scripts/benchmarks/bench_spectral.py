"""Times the spectral functions beside CuPy, PyTorch and torchaudio on a GPU, or SciPy on the CPU.

python scripts/benchmarks/bench_spectral.py [signal] [features] [ops] [metal]
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
import scipy.signal
from harness import ON_GPU, checked_error, measure, print_table
from peers import SHAPES, fastest, optional

import mlxbridge
from mlxbridge import features, ops, signal

HEADER = ("Work", "Shape", "Ours, ms", "Fastest peer", "Peer, ms", "Speed-up", "Target", "Error")
# SciPy needs minutes for the full shapes.
SIZES = SHAPES if ON_GPU else ((4, 1 << 18), (1, 1 << 20), (256, 4096), (8, 4000))
CHECKED_SAMPLES = 1 << 20
SEGMENTS = {"window": "hann", "nperseg": 512, "noverlap": 384}

cupy = optional("cupy") if ON_GPU else None
cusignal = cupy and optional("cupyx.scipy.signal")
torch = optional("torch")
if torch and ON_GPU and not torch.cuda.is_available():
    torch = None
torchaudio = torch and optional("torchaudio")
DEVICE = "cuda" if ON_GPU else "cpu"

# Each takes a module with SciPy's interface and two signals. The target is the speed-up on a GPU.
SIGNAL: dict[str, tuple[Callable[..., Any], int]] = {
    "spectrogram 512, hop 128": (lambda m, x, y: m.spectrogram(x, detrend=False, **SEGMENTS)[2], 3),
    "welch 512": (lambda m, x, y: m.welch(x, nperseg=512)[1], 5),
    "spectrogram, defaults": (lambda m, x, y: m.spectrogram(x)[2], 1),
    "spectrogram 441, not fused": (lambda m, x, y: m.spectrogram(x, nperseg=441)[2], 1),
    "stft 512, hop 128": (lambda m, x, y: m.stft(x, **SEGMENTS)[2], 1),
    "istft 512, hop 128": (lambda m, z, y: m.istft(z, **SEGMENTS)[1], 1),
    "periodogram": (lambda m, x, y: m.periodogram(x)[1], 1),
    "csd 512": (lambda m, x, y: m.csd(x, y, nperseg=512)[1], 1),
    "coherence 512": (lambda m, x, y: m.coherence(x, y, nperseg=512)[1], 1),
    "hilbert": (lambda m, x, y: m.hilbert(x), 1),
    "resample to 3/4": (lambda m, x, y: m.resample(x, x.shape[1] * 3 // 4, axis=1), 1),
    "detrend": (lambda m, x, y: m.detrend(x), 1),
}


@cache
def noise(shape: tuple[int, ...], seed: int = 0) -> SimpleNamespace:
    return everywhere(np.random.default_rng(seed).standard_normal(shape, np.float32))


def everywhere(x: np.ndarray) -> SimpleNamespace:
    """The same values in each library, on the device."""
    ours = mx.array(x) * 1
    mx.eval(ours)
    return SimpleNamespace(
        numpy=x, mlx=ours, cupy=cupy and cupy.asarray(x), torch=torch and torch.as_tensor(x, device=DEVICE)
    )


@cache
def torch_hann(length: int) -> Any:
    return torch.hann_window(length, device=DEVICE)


def torch_stft(x: Any, center: bool = False) -> Any:
    return torch.stft(x, 512, 128, window=torch_hann(512), center=center, return_complex=True)


def torch_power(x: Any) -> Any:
    return torch_stft(x).abs().square()


TORCH_PEERS = {
    "spectrogram 512, hop 128": torch_power,
    "stft 512, hop 128": partial(torch_stft, center=True),
    "istft 512, hop 128": lambda z: torch.istft(z, 512, 128, window=torch_hann(512)),
}


def row(name: str, shape: object, ours: Callable, peers: dict, target: object, error: float) -> tuple:
    ms, (peer, peer_ms) = measure(lambda: mx.eval(ours()), 0.06), fastest(peers)
    return name, shape, ms, peer, peer_ms, peer_ms / ms, f"{target}×", f"{error:.0e}"


def prepare(name: str, module: Any, x: Any, y: Any) -> Callable[[], Any]:
    x = module.stft(x, **SEGMENTS)[2] if name.startswith("istft") else x
    return partial(SIGNAL[name][0], module, x, y)


def first_samples(count: int) -> list[np.ndarray]:
    """The start of each signal's first row, which is the same at every shape."""
    return [noise((1, count), seed).numpy.astype(np.float64) for seed in (0, 1)]


@cache
def exact(name: str, count: int) -> np.ndarray:
    return prepare(name, scipy.signal, *first_samples(count))()


def signal_row(name: str, shape: tuple[int, int]) -> tuple:
    x, y, prepared = noise(shape), noise(shape, 1), partial(prepare, name)
    ours = prepared(signal, x.mlx, y.mlx)
    # Check one row, and no more of it than SciPy can take quickly.
    count = min(shape[1], CHECKED_SAMPLES)
    result = ours()[:1] if count == shape[1] else prepared(signal, *first_samples(count))()
    error = checked_error(result, exact(name, count), 2e-5)
    if cusignal:
        peers = {"CuPy": prepared(cusignal, x.cupy, y.cupy)}
    else:
        peers = {"SciPy": prepared(scipy.signal, x.numpy, y.numpy)}
    if ON_GPU and torch and name in TORCH_PEERS:
        peers["PyTorch"] = partial(
            TORCH_PEERS[name], torch_stft(x.torch, center=True) if name.startswith("istft") else x.torch
        )
    return row(name, list(shape), ours, peers, SIGNAL[name][1] if ON_GPU else 1, error)


def signal_rows() -> Iterator[tuple]:
    return (signal_row(name, shape) for shape in SIZES for name in SIGNAL)


def against_torch(
    name: str, x: SimpleNamespace, ours: Callable, theirs: Callable, limit: float = 2e-5
) -> tuple:
    error = checked_error(ours(x.mlx)[-1], theirs(x.torch)[-1].cpu(), limit)
    return row(
        name, list(x.numpy.shape), partial(ours, x.mlx), {"PyTorch": partial(theirs, x.torch)}, 1, error
    )


def feature_rows() -> Iterator[tuple]:
    def torch_gradient(x: Any) -> Any:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch_power(x).sum(), x)[0]

    for x in map(noise, (SIZES[0], SIZES[-1])):
        power = partial(features.spectrogram, n_fft=512, hop_length=128)
        yield against_torch("spectrogram 512, hop 128", x, power, lambda x: torch_power(x).mT)
        yield against_torch("its gradient", x, mx.grad(lambda x, f=power: f(x).sum()), torch_gradient)
        if torchaudio:
            slaney = {"norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}
            mel = torchaudio.transforms.MelSpectrogram(16000, 400, hop_length=160, n_mels=80, **slaney).to(
                DEVICE
            )
            ours = partial(features.mel_spectrogram, sample_rate=16000, n_fft=400, hop_length=160, n_mels=80)
            yield against_torch("mel 400, hop 160 (torchaudio)", x, ours, lambda x, mel=mel: mel(x).mT)


def op_rows() -> Iterator[tuple]:
    x, codes = noise(SIZES[0]), noise((1024, 64), 1)
    size = SIZES[0][1] * 2 - 1
    yield against_torch(
        "interpolate1d to twice the length",
        x,
        lambda x: ops.interpolate1d(x, size),
        lambda x: torch.nn.functional.interpolate(x[None], size, mode="linear", align_corners=True)[0],
    )
    yield against_torch(
        "fake_quantize",
        x,
        lambda x: ops.fake_quantize(x, 1 / 32),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 1 / 32, 0, -127, 127),
        limit=1e-2,  # PyTorch rounds ties to even
    )
    z = everywhere(x.numpy.view(np.complex64))
    yield against_torch("complex_norm_sq", z, ops.complex_norm_sq, lambda z: (z * z.conj()).real)
    yield against_torch(
        "vector_quantize, 1024 codes",
        noise((65536 if ON_GPU else 4096, 64)),
        lambda x: ops.vector_quantize(x, codes.mlx)[1],
        lambda x: codes.torch[torch.cdist(x, codes.torch).argmin(1)],
    )


def metal_rows() -> Iterator[tuple]:
    """mlx-signal-processing's own Metal kernels, on this GPU."""
    with mlxbridge.patch_metal_kernel():
        import mlx_signal_processing as rival

        rival.set_config(gpu_min_size=0)
        for shape in SIZES:
            x, y = noise(shape).mlx, noise(shape, 1).mlx
            for name in ("spectrogram 512, hop 128", "welch 512", "stft 512, hop 128", "coherence 512"):
                ours, theirs = (partial(SIGNAL[name][0], module, x, y) for module in (signal, rival))
                error = checked_error(ours()[-1], theirs()[-1], 2e-5)
                peer = {"mlx-signal-processing": lambda theirs=theirs: mx.eval(theirs())}
                yield row(name, list(shape), ours, peer, 2, error)


TABLES = {
    "signal": ("Spectral functions of mlxbridge.signal", signal_rows, True),
    "features": ("mlxbridge.features", feature_rows, torch),
    "ops": ("mlxbridge.ops", op_rows, torch),
    "metal": ("Beside another library's Metal kernels", metal_rows, ON_GPU),
}

if __name__ == "__main__":
    for key in sys.argv[1:] or TABLES:
        title, rows, available = TABLES[key]
        if available:
            print_table(title, HEADER, rows())
