"""Filtering, resampling and convolution beside the fastest peer, on float32 rows of noise.

On a GPU the peers are CuPy, PyTorch and torchaudio, and on the CPU SciPy. `--rival` times
mlx-signal-processing's Metal kernels on the same GPU instead.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mlx.core as mx
import numpy as np
import scipy.signal
from harness import ON_GPU, checked_error, latency, print_table
from peers import SHAPES, fastest, optional

import mlxbridge

SOS = scipy.signal.butter(8, 0.2, output="sos")
B, A = scipy.signal.butter(4, 0.2)
B2, A2 = scipy.signal.butter(2, 0.2)
SHORT, LONG = scipy.signal.firwin(101, 0.2), scipy.signal.firwin(4097, 0.2)
# SciPy needs seconds for each call at the GPU's sizes.
CPU_SHAPES = ((16, 1 << 17), (1, 1 << 21), (512, 4096), (8, 4000))


@dataclass(frozen=True)
class Work:
    """`call(signal module, x, convert)`, where `convert` makes coefficients the module's kind of array."""

    name: str
    call: Callable[..., Any]
    gpu_target: float = 1
    cpu_target: float = 1
    by_torch: Callable[..., Any] | None = None  # by_torch(torchaudio.functional, x, convert)


def _fir_filtfilt(signal: Any, x: Any, convert: Callable[..., Any]) -> Any:
    if hasattr(signal, "fir_filtfilt"):
        return signal.fir_filtfilt(x, SHORT)
    taps = convert(SHORT[None])
    return signal.oaconvolve(signal.oaconvolve(x, taps, "same", 1), taps, "same", 1)


def _biquad(signal: Any, x: Any, convert: Callable[..., Any]) -> Any:
    if hasattr(signal, "biquad"):
        return signal.biquad(x, B2, A2)
    return signal.lfilter(convert(B2), convert(A2), x)


def _torch_fftconvolve(taps: np.ndarray) -> Callable[..., Any]:
    return lambda audio, x, c: audio.fftconvolve(x, c(taps[None]))


@cache
def _torch_resampler() -> Any:
    """The transform keeps its filter between calls."""
    return optional("torchaudio").transforms.Resample(441, 160).cuda()


WORK = (
    Work("sosfilt, 4 sections", lambda s, x, c: s.sosfilt(c(SOS), x), 10, 2),
    Work("sosfiltfilt", lambda s, x, c: s.sosfiltfilt(c(SOS), x), 10, 2),
    Work(
        "resample_poly 160/441",
        lambda s, x, c: s.resample_poly(x, 160, 441, axis=1),
        4,
        2,
        lambda audio, x, c: _torch_resampler()(x),
    ),
    Work("lfilter, order 4", lambda s, x, c: s.lfilter(c(B), c(A), x), 1, 2),
    Work("filtfilt, order 4", lambda s, x, c: s.filtfilt(c(B), c(A), x), 1, 2),
    Work("biquad", _biquad, 1, 2),
    Work("upfirdn 3/2, 101 taps", lambda s, x, c: s.upfirdn(c(SHORT), x, 3, 2), 1, 2),
    Work("decimate by 10", lambda s, x, c: s.decimate(x, 10), 1, 2),
    Work("decimate by 10, FIR", lambda s, x, c: s.decimate(x, 10, ftype="fir"), 1, 2),
    Work("fir_filtfilt, 101 taps", _fir_filtfilt),
    Work(
        "convolve, 101 taps, rows joined",
        lambda s, x, c: s.convolve(x.reshape(-1), c(SHORT)),
        by_torch=_torch_fftconvolve(SHORT),
    ),
    Work(
        "correlate, 101 taps, rows joined",
        lambda s, x, c: s.correlate(x.reshape(-1), c(SHORT)),
        by_torch=_torch_fftconvolve(SHORT),
    ),
    Work(
        "fftconvolve, 4097 taps",
        lambda s, x, c: s.fftconvolve(x, c(LONG[None]), axes=1),
        by_torch=_torch_fftconvolve(LONG),
    ),
    Work(
        "oaconvolve, 4097 taps",
        lambda s, x, c: s.oaconvolve(x, c(LONG[None]), axes=1),
        by_torch=_torch_fftconvolve(LONG),
    ),
)


def converter(make: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """Peers get float32 coefficients that are already on their device."""
    made: dict[object, Any] = {}

    def convert(values: np.ndarray) -> Any:
        key = (values.shape, values.tobytes())
        return made[key] if key in made else made.setdefault(key, make(values.astype(np.float32)))

    return convert


def peers_for(x: np.ndarray, rival: Any) -> Callable[[Work], dict[str, Callable[[], Any]]]:
    if rival:
        ours = mx.array(x)
        return lambda work: {"mlx-signal-processing": lambda: mx.eval(work.call(rival, ours, np.float32))}
    cupy, torch = (optional(name) if ON_GPU else None for name in ("cupy", "torch"))
    if cupy is None:
        return lambda work: {"SciPy": partial(work.call, scipy.signal, x, converter(np.asarray))}
    on_cupy = (optional("cupyx.scipy.signal"), cupy.asarray(x), converter(cupy.asarray))
    audio = optional("torchaudio.functional")
    on_torch = audio and (audio, torch.from_numpy(x).cuda(), converter(lambda c: torch.from_numpy(c).cuda()))
    return lambda work: (
        {"CuPy": partial(work.call, *on_cupy)}
        | ({"torchaudio": partial(work.by_torch, *on_torch)} if on_torch and work.by_torch else {})
    )


def rows(works: list[Work], shape: tuple[int, int], rival: Any) -> Iterator[list[object]]:
    host = np.random.default_rng(0).standard_normal(shape, np.float32)
    x, peers = mx.array(host) + 0, peers_for(host, rival)
    for work in works:
        call = partial(work.call, mlxbridge.signal, x, np.asarray)
        # The last row, but for a start that joining the rows would change.
        expected = work.call(scipy.signal, np.float64(host[-1:]), np.asarray).ravel()[len(SHORT) :]
        error = checked_error(call().reshape(-1)[-expected.size :], expected, 2e-5)
        ours, (peer, theirs) = latency(call), fastest(peers(work))
        target = 2 if rival else work.gpu_target if ON_GPU else work.cpu_target
        # Only the first shape has a GPU target beyond "no slower".
        target = 1 if ON_GPU and not rival and shape != SHAPES[0] else target
        yield [work.name, ours, peer, theirs, theirs / ours, f"{target}×", error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="time only these, such as sosfilt")
    parser.add_argument("--shapes", type=int, nargs="+", default=range(4), choices=range(4))
    parser.add_argument("--full", action="store_true", help="use the GPU's sizes on the CPU too")
    parser.add_argument("--rival", action="store_true")
    arguments = parser.parse_args()
    works = [
        w for w in WORK if not arguments.functions or w.name.split()[0].strip(",") in arguments.functions
    ]
    rival = None
    if arguments.rival:
        mlxbridge.patch_metal_kernel()
        rival = optional("mlx_signal_processing")
        rival.set_config(gpu_min_size=0)
    for shape in (SHAPES[i] if ON_GPU or arguments.full else CPU_SHAPES[i] for i in arguments.shapes):
        header = ["Work", "mlxbridge, ms", "Peer", "Peer, ms", "Speed-up", "Target", "Error"]
        print_table(f"Filters on {list(shape)}", header, rows(works, shape, rival))


if __name__ == "__main__":
    main()
