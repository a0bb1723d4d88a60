"""`ssm_step` and `fft_butterfly_stage` beside the same maths in plain MLX under `mx.compile`.

Errors are the largest, as a share of the peak, against float64 NumPy. `--quick` times small inputs only.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from unittest import mock

import mlx.core as mx
import numpy as np
from harness import ON_GPU, checked_error, copy_bandwidth, measure, print_table, throughput

from mlxbridge.op import recording
from mlxbridge.ops import fft_butterfly_stage
from mlxbridge.ssm import ssm_step

HEADER = ("Input", "Error", "mlxbridge, ms", "Plain MLX, ms", "Speed-up", "Share of copy bandwidth", "Target")
CALLS = 20 if ON_GPU else 2


def plain_step(xp, x, a, b, c, dt, state):
    state = xp.exp(a * dt)[..., None, None] * state + (dt[..., None] * x)[:, :, None] * b[:, None, :, None]
    return (c[:, None, :, None] * state).sum(2), state


def plain_stage(xp, z, gate, rev, tw_re, tw_im, stage):
    pairs = z.reshape(z.shape[0], -1, 2, 2**stage, 2)
    gate, rev, re, im = (table.reshape(-1, 2**stage, 1) for table in (gate, rev, tw_re, tw_im))
    u, v = pairs[:, :, 0], pairs[:, :, 1]
    t = xp.concatenate([re * v[..., :1] - im * v[..., 1:], re * v[..., 1:] + im * v[..., :1]], axis=-1)
    t = xp.where(rev >= 0.5, -t, t)
    return xp.stack([xp.where(gate != 0, u + t, u), xp.where(gate != 0, u - t, v)], axis=2).reshape(z.shape)


def step_inputs(batch: int, heads: int, p: int, n: int) -> list[mx.array]:
    normal = mx.random.normal
    a, dt = -mx.random.uniform(shape=(heads,)), mx.random.uniform(shape=(batch, heads))
    arrays = [
        normal((batch, heads, p)),
        a,
        normal((batch, n)),
        normal((batch, n)),
        dt,
        normal((batch, heads, n, p)),
    ]
    mx.eval(arrays)
    return arrays


def row(name: str, ours, plain, arrays: list[mx.array], error: float, moved: int, target: str) -> tuple:
    compiled = mx.compile(partial(plain, mx))
    mine, theirs = (throughput(partial(f, *arrays), CALLS) for f in (ours, compiled))
    share = moved / mine / 1e6 / copy_bandwidth()
    return (
        name,
        f"{error:.0e}",
        mine,
        theirs,
        f"{theirs / mine:.1f}×",
        f"{share:.0%}",
        target if ON_GPU else "",
    )


def step_rows(sizes: list[tuple[int, int, int, int]]) -> Iterator[tuple]:
    for size in sizes:
        arrays = step_inputs(*size)
        expected = plain_step(np, *(np.array(x, np.float64) for x in arrays))
        error = max(checked_error(*pair, 1e-5) for pair in zip(ssm_step(*arrays), expected, strict=True))
        name, target = "batch {}, H {}, P {}, N {}".format(*size), "80%" if size == (64, 80, 64, 128) else ""
        yield row(name, ssm_step, plain_step, arrays, error, 2 * arrays[-1].nbytes, target)


def stage_rows(sizes: list[tuple[int, int, int]]) -> Iterator[tuple]:
    for rows, n, stage in sizes:
        z, (gate, rev, *twiddles) = mx.random.normal((rows, 2 * n)), mx.random.uniform(shape=(4, n // 2))
        arrays = [z, mx.where(gate < 0.1, 0, gate), rev, *twiddles]
        mx.eval(arrays)
        ours, plain = partial(fft_butterfly_stage, stage=stage), partial(plain_stage, stage=stage)
        sample = slice(None, None, max(1, rows // 50))
        expected = plain(np, *(np.array(x, np.float64) for x in (z[sample], *arrays[1:])))
        error = checked_error(ours(*arrays)[sample], expected, 1e-6)
        target = "75%" if rows == n == 4096 else ""
        yield row(f"{rows} rows of {n}, stage {stage}", ours, plain, arrays, error, 2 * z.nbytes, target)


def python_overhead() -> tuple:
    """Microseconds to queue a batch-1 step, less those of the bare MLX call that it stands for."""
    arrays = step_inputs(1, 80, 64, 128)
    launch = mx.fast.precompiled_cuda_kernel
    with recording(), mock.patch.object(mx.fast, "precompiled_cuda_kernel", wraps=launch) as spy:
        ssm_step(*arrays)
    calls = partial(ssm_step, *arrays), partial(launch, **spy.call_args.kwargs)
    whole, bare = (measure(lambda call=call: [call() for _ in range(100)]) * 10 for call in calls)
    return whole, bare, whole - bare, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    steps, stages = [(1, 80, 64, 128), (3, 24, 50, 48)], [(8, 1024, 0), (100, 768, 7)]
    if not parser.parse_args().quick:
        steps += [(64, 80, 64, 128), (200, 24, 96, 100)]
        stages += [(4096, 4096, stage) for stage in (range(12) if ON_GPU else (0, 1, 5, 11))]
    print(f"Copy bandwidth: {copy_bandwidth():.0f} GB/s, read plus written")
    print_table("ssm_step", HEADER, step_rows(steps))
    if ON_GPU and mx.cuda.is_available():
        print_table(
            "ssm_step at batch 1, µs", ("Whole call", "MLX's launch", "Ours", "Target"), [python_overhead()]
        )
    print_table("fft_butterfly_stage", HEADER, stage_rows(stages))


if __name__ == "__main__":
    main()
