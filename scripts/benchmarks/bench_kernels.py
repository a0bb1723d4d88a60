"""`ssm_step` and `fft_butterfly_stage` beside the same maths in plain MLX under `mx.compile`.

Errors are the largest, as a share of the peak, against float64 NumPy. `--quick` times small inputs only.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import numpy as np
from harness import ON_GPU, checked_error, copy_bandwidth, measure, print_table, throughput
from libraries import OURS
from model_workloads import plain_step
from ops_workloads import plain_stage

from mlxbridge.ops import fft_butterfly_stage
from mlxbridge.selftest.rows.ops import stage_inputs
from mlxbridge.selftest.rows.ssm import step_inputs
from mlxbridge.ssm import ssm_step

HEADER = ("Input", "Error", "mlxbridge, ms", "Plain MLX, ms", "Speed-up", "Share of copy bandwidth", "Target")
# The share of bandwidth is given where a call moves this many bytes. Fewer may stay in a cache.
BEYOND_CACHES = 1 << 27
CALLS = 20 if ON_GPU else 2


def row(name: str, ours, plain, arrays: list[mx.array], error: float, moved: int, target: str) -> tuple:
    compiled = mx.compile(partial(plain, mx))
    mine, theirs = (throughput(partial(f, *arrays), CALLS) for f in (ours, compiled))
    share = f"{moved / mine / 1e6 / copy_bandwidth():.0%}" if moved > BEYOND_CACHES else ""
    return (
        name,
        f"{error:.0e}",
        mine,
        theirs,
        f"{theirs / mine:.1f}×",
        share,
        target if ON_GPU else "",
    )


def step_rows(sizes: list[tuple[int, int, int, int]]) -> Iterator[tuple]:
    for size in sizes:
        arrays = [OURS.array(x) for x in step_inputs(*size)]
        expected = plain_step(np, *(np.array(x, np.float64) for x in arrays))
        error = max(checked_error(*pair, 1e-5) for pair in zip(ssm_step(*arrays), expected, strict=True))
        name, target = "batch {}, H {}, P {}, N {}".format(*size), "80%" if size == (64, 80, 64, 128) else ""
        yield row(name, ssm_step, plain_step, arrays, error, 2 * arrays[-1].nbytes, target)


def stage_rows(sizes: list[tuple[int, int, int]]) -> Iterator[tuple]:
    for rows, n, stage in sizes:
        z, *_ = arrays = [OURS.array(x) for x in stage_inputs(rows, n)]
        ours, plain = partial(fft_butterfly_stage, stage=stage), partial(plain_stage, stage=stage)
        sample = slice(None, None, max(1, rows // 50))
        expected = plain(np, *(np.array(x, np.float64) for x in (z[sample], *arrays[1:])))
        error = checked_error(ours(*arrays)[sample], expected, 1e-6)
        target = "75%" if rows == n == 4096 else ""
        yield row(f"{rows} rows of {n}, stage {stage}", ours, plain, arrays, error, 2 * z.nbytes, target)


def queuing_time() -> float:
    """Microseconds of the host's time to add a batch-1 step to MLX's graph."""
    arrays = [OURS.array(x) for x in step_inputs(1, 80)]
    return measure(lambda: [ssm_step(*arrays) for _ in range(100)]) * 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    steps, stages = [(1, 80, 64, 128), (3, 24, 50, 48)], [(8, 1024, 0), (100, 768, 7)]
    if not parser.parse_args().quick:
        steps += [(64, 80, 64, 128), (200, 24, 96, 100)]
        stages += [(4096, 4096, stage) for stage in (range(12) if ON_GPU else (0, 1, 5, 11))]
        print(f"Copy bandwidth: {copy_bandwidth():.0f} GB/s, read plus written")
    print_table("ssm_step", HEADER, step_rows(steps))
    print(f"\nQueuing a batch-1 step takes {queuing_time():.1f} µs; the target is 20.")
    print_table("fft_butterfly_stage", HEADER, stage_rows(stages))


if __name__ == "__main__":
    main()
