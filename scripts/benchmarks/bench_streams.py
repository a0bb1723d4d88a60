"""A streaming front end beside real time, and learnt and varying filters beside fixed ones.

Each result is checked against float64 SciPy before it is timed.
"""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import numpy as np
import scipy.signal
from harness import ON_GPU, checked_error, latency, measure, print_table
from libraries import OURS

from mlxbridge import signal, streaming
from mlxbridge.reference import features as features_oracles
from mlxbridge.reference import signal as signal_oracles
from mlxbridge.selftest.rows.row import Size, noise
from mlxbridge.selftest.rows.signal import SOS, sweeps

RATE, CHUNK = 48_000, 480
LIMIT = 2e-5
HIGH_PASS = scipy.signal.butter(4, 80, "high", fs=RATE, output="sos")
MEL = 16_000, 400, 160, 80


def stream_lines() -> Iterator[tuple]:
    """A second of audio, in chunks that are each waited for."""
    stage = streaming.chain(
        streaming.sosfilt(HIGH_PASS), streaming.resample_poly(1, 3), streaming.mel_spectrogram(*MEL, log=True)
    )
    for streams in (1, 16):
        x = noise((streams, RATE))
        chunks = [OURS.array(chunk) for chunk in np.split(x, RATE // CHUNK, axis=1)]
        slower = scipy.signal.resample_poly(scipy.signal.sosfilt(HIGH_PASS, np.float64(x)), 1, 3, axis=1)
        expected = np.log(features_oracles.mel_spectrogram(slower, *MEL) + 1e-8)
        for mode, step in (("eager", stage), ("compiled", mx.compile(stage))):
            run = partial(run_stream, step, stage.init(streams), chunks)
            frames, state = run()
            checked_error(
                mx.concatenate([*frames, stage.flush(state)], axis=1)[:, stage.delay :], expected, LIMIT
            )
            ms = measure(run, seconds=1)
            target = "50×" if (streams, mode, ON_GPU) == (1, "compiled", False) else ""
            yield streams, mode, 1e3 * ms / len(chunks), f"{1e3 / ms:.0f}×", target


def run_stream(
    step, state: streaming.State, chunks: list[mx.array]
) -> tuple[list[mx.array], streaming.State]:
    frames = []
    for chunk in chunks:
        y, state = step(chunk, state)
        mx.eval(y, state)
        frames.append(y)
    return frames, state


def filter_lines(size: Size) -> Iterator[tuple]:
    samples, swept = sweeps(size)
    x = OURS.array(samples)
    for sections in (1, 4):
        fixed, varying = SOS[-sections:], swept[:, :, -sections:]
        by_fixed = scipy.signal.sosfilt(fixed, np.float64(samples[0]))
        by_varying = signal_oracles.sosfilt_varying(np.float64(varying[0]), np.float64(samples[0]))
        calls = {
            "fixed": (partial(signal.sosfilt, fixed), [x], by_fixed, ""),
            "learnt": (
                signal.sosfilt,
                [OURS.array(np.float32(fixed)), x],
                by_fixed,
                "compiled as fast as eager",
            ),
            "varying": (signal.sosfilt_varying, [OURS.array(varying), x], by_varying, "3× at most"),
        }
        compiled_ms = {}
        for name, (function, arrays, expected, target) in calls.items():
            compiled = mx.compile(function)
            for call in (function, compiled):
                checked_error(call(*arrays)[0], expected, LIMIT)
            eager_ms = latency(partial(function, *arrays))
            compiled_ms[name] = latency(partial(compiled, *arrays))
            grad_ms = latency(partial(mx.vjp, function, arrays, [x]))
            cost = f"{compiled_ms[name] / compiled_ms['fixed']:.1f}×"
            yield (
                sections,
                name,
                eager_ms,
                compiled_ms[name],
                grad_ms,
                cost,
                target if size == "large" else "",
            )


def main() -> None:
    header = "Streams", "Mode", "µs a chunk", "Faster than real time", "Target"
    print_table("Filter, resampler and log-mel on 10 ms chunks of 48 kHz audio", header, stream_lines())
    header = "Sections", "Filter", "Eager", "Compiled", "Grad", "Compiled, over fixed", "Target"
    for size in ("small", "large", "clips"):
        print_table(f"Milliseconds for a recursive filter, {size}", header, filter_lines(size))


if __name__ == "__main__":
    main()
