"""Offsets past 2^31 elements. Each case needs about 20 GB, so only a large GPU runs them."""

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal as scipy
from against_scipy import noise
from parity import assert_close, on_path

from mlxbridge import signal

SOS = scipy.butter(4, 0.2, output="sos")
TAIL = 6000


@pytest.mark.parametrize("path", ["cuda", "metal"])
@pytest.mark.parametrize("shape", [(1400, 6 << 18), (1, 2**31 - 2)], ids=["many rows", "longest row"])
@pytest.mark.parametrize(
    "call", [lambda s, x: s.sosfilt(SOS, x), lambda s, x: s.resample_poly(x, 2, 3, -1)], ids=["iir", "fir"]
)
def test_the_last_samples(call, shape, path):
    tail = np.float32(noise(TAIL))
    with on_path(path):
        if mx.device_info().get("total_memory", 0) < 64e9 > mx.device_info().get("memory_size", 0):
            pytest.skip("needs more memory")
        row = mx.concatenate([mx.zeros(shape[1] - TAIL), mx.array(tail)])
        last = call(signal, mx.broadcast_to(row, shape))[-1:, -1000:]
        assert_close(last, call(scipy, np.float64(tail))[None, -1000:], 2e-5)
    mx.clear_cache()
