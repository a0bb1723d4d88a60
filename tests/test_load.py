"""Many threads at once, many calls over many shapes, and many nodes in one graph."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import scipy.signal
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge import features, ops, signal, ssm
from mlxbridge.msl import Kernel, builtin
from mlxbridge.op import recording

SOS = scipy.signal.butter(4, 0.2, output="sos")


def call_ops(seed):
    rng = np.random.default_rng(seed)
    for length in rng.integers(600, 5000, 12):
        x = rng.standard_normal((3, length)).astype(np.float32)
        with recording() as ran:
            assert_close(signal.sosfilt(SOS, x), scipy.signal.sosfilt(SOS, x), 2e-5)
            assert_close(signal.welch(x)[1], scipy.signal.welch(x.astype(float))[1], 2e-5)
            assert_close(
                ssm.linear_scan(mx.full(x.shape, 0.5), x), scipy.signal.lfilter([1], [1, -0.5], x), 2e-5
            )
        # Another thread's tracing must not push this one onto the portable form.
        assert [path for name, path in ran if name == "linear_scan"] in (["cpu"], ["cuda"], ["metal"])


def convert_models(seed):
    for width in range(8 + seed, 11 + seed):
        layers = nn.Sequential(nn.Linear(width, 16), nn.RMSNorm(16), nn.GELU()).eval()

        def model(x, layers=layers):
            return signal.sosfilt(SOS, layers(x))

        x = mx.random.normal((4, width), key=mx.random.key(seed))
        assert_close(mlxbridge.convert(model, x, precision="float32")(2 * x), wide(model(2 * x)), 1e-4)


def test_eight_threads_call_ops_and_convert():
    with ThreadPoolExecutor(8) as pool:
        for job in [pool.submit(convert_models if seed % 2 else call_ops, seed) for seed in range(8)]:
            job.result()


def builds():
    return sum(len(kernel._builds) for kernel in gc.get_objects() if type(kernel) is Kernel)


@pytest.mark.slow
def test_ten_thousand_calls_over_a_thousand_shapes(monkeypatch):
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 2)  # the same bound, in fewer seconds

    def calls(n):
        x, one = mx.ones((1, 600 + n)), mx.ones((1, 1))
        return [
            ssm.ssm_step(x[None], -one[0], x[:, :9], x[:, :9], one, mx.ones((1, 1, 9, x.size))),
            ssm.linear_scan(x / 2, x),
            signal.sosfilt(SOS, x),
            features.spectrogram(x, 64, 32),
            ops.fake_quantize(x),
        ]

    def held_after(shapes):
        for n in shapes:
            mx.eval(calls(n), calls(n))
        gc.collect()
        return builds(), mx.get_active_memory() + tracemalloc.get_traced_memory()[0]

    with on_path("cpu"):
        start = builds()
        held_after(range(0, 1000, 50))
        held_after(range(800))
        tracemalloc.start()
        try:
            (compiled, memory), (compiled_later, memory_later) = map(
                held_after, (range(800, 900), range(900, 1000))
            )
        finally:
            tracemalloc.stop()
    assert compiled - start <= 16 and compiled_later == compiled
    assert memory_later - memory < 1 << 20


@pytest.mark.slow
def test_a_chain_of_a_hundred_thousand_nodes_converts_and_runs():
    def chain(x):
        for _ in range(50_000):
            x = mx.abs(x + 1)
        return x

    program = mlxbridge.convert(chain, mx.ones(4), precision="float32")
    assert program.report.ok and len(program.plan.segments[0].ops) == 100_000
    assert program(mx.arange(4.0)).tolist() == [50_000, 50_001, 50_002, 50_003]
