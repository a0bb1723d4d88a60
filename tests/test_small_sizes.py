"""Functions on 1, 7 and 8 elements, since Metal passes fewer than 8 in another address space."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal

import mlxbridge
from mlxbridge import ops, signal, ssm
from mlxbridge.reference import ops as ops_oracles
from mlxbridge.reference import ssm as ssm_oracles
from mlxbridge.selftest.case import Case, normal

SOS = scipy.signal.butter(2, 0.2, output="sos")


def cases(n):
    def case(ours, oracles, name, *inputs, call=lambda f, *v: f(*v), grad=None):
        function, oracle = (partial(call, getattr(home, name)) for home in (ours, oracles))
        return Case(name, function, oracle, inputs, grad=grad)

    recurrence, small_op = partial(case, ssm, ssm_oracles), partial(case, ops, ops_oracles)
    like_scipy = partial(case, signal, scipy.signal)
    x, y, z = normal(3, n)
    a, dt, framing = -np.ones(1), np.abs(z) / 2, {"window": "boxcar", "nperseg": n, "nfft": 64}
    bins = normal(33, n) + 1j * normal(33, n, seed=1)
    columns = [v[None, :, None] for v in (x, y, z, dt)]
    return [
        recurrence("ssm_scan", columns[0][..., None], a, *columns[1:], normal(1, 1, 1, 1)),
        recurrence("selective_scan", columns[0], columns[3], a[None], *columns[1:3], a, normal(1, 1, 1)),
        recurrence("linear_scan", np.tanh(x), y, normal(1)[0]),
        like_scipy("sosfilt", x, call=lambda f, x: f(SOS, x)),
        like_scipy("upfirdn", x, y, call=lambda f, h, x: f(h, x, 2, 3)),
        like_scipy("stft", x, call=lambda f, x: f(x, **framing, noverlap=0)[2]),
        like_scipy("csd", x, y, call=lambda f, x, y: f(x, y, **framing, detrend=False)[1]),
        like_scipy("istft", bins, call=lambda f, z: f(z, **framing, noverlap=0, boundary=False)[1]),
        like_scipy("hilbert", x),
        like_scipy("resample", x, call=lambda f, x: f(x, 5)),
        small_op("vector_quantize", x[:, None], y[:, None], grad=()),
        small_op("complex_norm_sq", x + 1j * y),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype", "limit"),
    [
        pytest.param(case, dtype, limit, id=f"{case.name}-{n}-{dtype}")
        for n, dtype, limit in [(1, mx.bfloat16, 5e-2), (7, mx.float16, 1e-2), (8, mx.float32, 1e-4)]
        for case in cases(n)
    ],
)
def test_in_the_emulator(case, dtype, limit):
    with mlxbridge.backend("emulator"):
        error, targets = replace(case, dtype=dtype).measure()
    assert targets == {"emulator"} and error <= limit
