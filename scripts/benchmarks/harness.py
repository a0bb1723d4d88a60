"""What every benchmark shares: timing, the check that comes before it, and the table."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from os import cpu_count
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of, on_host
from mlxbridge.common.device import on_gpu
from mlxbridge.msl import CannotLaunch, node

ON_GPU = on_gpu()


def machine() -> str:
    """The name of the device that MLX runs on."""
    if ON_GPU:
        return str(mx.device_info()["device_name"])
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{names[0] if names else platform.processor()}, {cpu_count()} cores"


class WrongResult(Exception):
    pass


def time_once(run: Callable[[], object]) -> float:
    """Milliseconds of `run`, which must wait for its own work."""
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def measure(
    run: Callable[[], object],
    seconds: float = 0.25,
    summary: Callable[[list[float]], float] = statistics.median,
) -> float:
    """A summary of `time_once`, after two warm-up calls."""
    with suppress(CannotLaunch):  # on a GPU it would load in the background, during the timing
        node.load_library()
    run(), run()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1e3 * seconds and len(times) < 500):
        times.append(time_once(run))
    return summary(times)


def latency(call: Callable[[], Any]) -> float:
    """Milliseconds for one MLX call, waited for."""
    return measure(lambda: mx.eval(call()))


def throughput(call: Callable[[], Any], calls: int = 20) -> float:
    """Milliseconds per call in a steady stream: each batch of `calls` is queued while the last one runs."""

    batches = 8 if ON_GPU else 1

    def stream() -> None:
        running: list[Any] = []
        for _ in range(batches):
            queued = [call() for _ in range(calls)]
            mx.async_eval(queued)
            mx.eval(running)  # so that no more than two batches hold memory
            running = queued
        mx.eval(running)

    return measure(stream) / (batches * calls)


def peak_memory(call: Callable[[], Any]) -> float:
    """Gigabytes that one MLX call allocates at its peak, results included."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(call())
    return (mx.get_peak_memory() - before) / 1e9


@cache
def copy_bandwidth() -> float:
    """Gigabytes per second, read plus written, of the fastest large copy: MLX's, NumPy's or CUDA's."""
    x = mx.random.normal((1 << (28 if ON_GPU else 25),))
    mx.eval(x)
    if not ON_GPU:
        return 2 * x.nbytes / measure(partial(np.copyto, np.array(x), np.asarray(x))) / 1e6
    times = [throughput(lambda: -x, calls=4)]
    if mx.cuda.is_available():
        import cupy

        source, target = cupy.random.random((2, x.size), "float32")

        def copies() -> None:
            for _ in range(20):
                target.data.copy_from_device_async(source.data, x.nbytes)
            target.device.synchronize()

        times.append(measure(copies) / 20)
    return 2 * x.nbytes / min(times) / 1e6


def checked_error(result: Any, expected: Any, limit: float) -> float:
    """Largest error as a share of the expected peak. Past `limit` it raises."""
    result, expected = (on_host(x) if isinstance(x, mx.array) else np.asarray(x) for x in (result, expected))
    if result.shape != expected.shape:
        raise WrongResult(f"shape {result.shape}, expected {expected.shape}")
    error = error_of(result, expected)
    if not error <= limit:
        raise WrongResult(f"error {error:.1e} of peak, limit {limit:.0e}")
    return error


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n{title} ({machine()}, MLX {mx.__version__})\n")
    print_row(header)
    print("|---" * len(header) + "|", flush=True)
    for row in rows:
        print_row(row)


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
