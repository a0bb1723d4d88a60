from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity import KERNEL_PATHS, Case, assert_close, on_path, parity

from mlxbridge.ops.butterfly import fft_butterfly_stage
from mlxbridge.reference.ops import fft_butterfly_stage as oracle

MLX_PATHS = ("portable", *KERNEL_PATHS)


def inputs(batch, n, seed=0):
    rng = np.random.default_rng(seed)
    gate, rev = rng.choice([0, 1, -2.5], n // 2, p=[0.2, 0.6, 0.2]), rng.choice([0, 0.49, 0.5, 1], n // 2)
    return rng.standard_normal((*batch, 2 * n)), gate, rev, *rng.standard_normal((2, n // 2))


def case(batch, n, stage, dtype=mx.float32):
    fn, reference = partial(fft_butterfly_stage, stage=stage), partial(oracle, stage=stage)
    name = f"{batch} rows of {n}, stage {stage}, {dtype}"
    return Case(name, fn, reference, inputs(batch, n), ["fft_butterfly_stage"], dtype, grad=(0, 3, 4))


@parity(
    [
        case((), 2, 0),
        case((1,), 14, 0),
        case((7,), 16, 3),
        case((37,), 12, 1),
        case((2, 3), 2100, 1),
        case((5,), 4096 * 3, 11),
        case((3,), 24, 2, mx.float16),
        case((3,), 24, 2, mx.bfloat16),
        case((), 2, 0, mx.bfloat16),
    ]
)
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("path", ["portable", "cpu", "cuda", "metal"])
def test_the_stages_make_an_fft(path):
    signal = np.random.default_rng(0).standard_normal((3, 16, 2)) @ [1, 1j]
    z = signal[:, [int(f"{i:04b}"[::-1], 2) for i in range(16)]].copy().view(np.float64)
    with on_path(path):
        for stage in range(4):
            twiddles = np.exp(-1j * np.pi * (np.arange(8) % 2**stage) / 2**stage)
            z = fft_butterfly_stage(
                z, np.ones(8, bool), np.zeros(8, int), twiddles.real, twiddles.imag, stage
            )
    assert_close(z, np.fft.fft(signal).view(np.float64), 1e-6)


@given(st.integers(0, 3), st.integers(1, 400), st.integers(1, 9), st.integers(0, 99))
def test_any_size(stage, runs, rows, seed):
    arrays = inputs((rows,), runs * 2 ** (stage + 1), seed)
    assert_close(fft_butterfly_stage(*arrays, stage), oracle(*arrays, stage), 1e-6)


@pytest.mark.parametrize("path", MLX_PATHS)
def test_a_closed_gate_passes_anything(path):
    z, nan = mx.array([1, np.inf, -3, 4]), mx.array([np.nan])
    with on_path(path):
        (out,), (grad,) = mx.vjp(lambda z: fft_butterfly_stage(z, [0], [1], nan, nan, 0), [z], [mx.ones(4)])
    assert (out.tolist(), grad.tolist()) == (z.tolist(), [1] * 4)


@pytest.mark.parametrize("path", MLX_PATHS)
def test_a_view_that_starts_off_alignment(path):
    z, *tables = inputs((3,), 16)
    with on_path(path):
        shifted = (mx.array([0.0, *z.ravel()]) + 0)[1:].reshape(z.shape)
        assert_close(fft_butterfly_stage(shifted, *tables, 3), oracle(z, *tables, 3), 1e-6)


@pytest.mark.parametrize(
    ("length", "tables", "stage", "message"),
    [
        (6, 1, 0, "n even"),
        (24, 6, 2, "stage 2 does not fit n = 12"),
        (8, 2, -1, "stage -1"),
        (8, 3, 0, "gate must"),
    ],
)
def test_bad_sizes_are_named(length, tables, stage, message):
    with pytest.raises(ValueError, match=message):
        fft_butterfly_stage(np.ones(length), *np.ones((4, tables)), stage)
