import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity import KERNEL_PATHS, Case, assert_close, on_path, parity, wide

from mlxbridge.msl import builtin
from mlxbridge.op import recording
from mlxbridge.reference.ssm import ssm_step as oracle
from mlxbridge.selftest.case import gradient_misses
from mlxbridge.ssm.step import UPDATE_STEP, ssm_step


def mlx_lm_oracle(x, a_log, b, c, dt, state, d, dt_bias):
    dt = np.clip(np.logaddexp(dt + dt_bias, 0), 0.3, 1.5)
    y, state = oracle(x, -np.exp(a_log), b, c, dt, state.swapaxes(-1, -2))
    return y + d[:, None] * x, state.swapaxes(-1, -2)


def inputs(batch, heads, n, p, groups=None, seed=0):
    rng = np.random.default_rng(seed)
    b, c = rng.standard_normal((2, *batch, *([groups] if groups else []), n))
    x, state = rng.standard_normal((*batch, heads, p)), rng.standard_normal((*batch, heads, n, p))
    dt = rng.uniform(0.01, 1, (*batch, heads))
    return x, -rng.uniform(0.1, 2, heads), b, c, dt, state.astype(np.float32)


def case(name, *sizes, dtype=mx.float32):
    return Case(name, ssm_step, oracle, inputs(*sizes), ["ssm_step"], dtype, (dtype, mx.float32))


def mlx_lm_case(name, *sizes, dtype=mx.float32):
    x, a, b, c, dt, state = inputs(*sizes)
    arrays = (x, a, b, c, 4 * dt - 2, state.swapaxes(-1, -2), a[::-1], a / 2)
    return Case(
        name,
        lambda *v: UPDATE_STEP(*v, limits=(0.3, 1.5)),
        mlx_lm_oracle,
        arrays,
        ["ssm_update_step"],
        dtype,
        (dtype, mx.float32),
    )


@parity(
    [
        case("size 1", (), 1, 1, 1),
        case("size 7", (1,), 1, 7, 7),
        case("size 8", (1,), 8, 8, 8),
        case("Mamba-2's sizes", (2,), 4, 128, 64, 2),
        case("awkward, two batch axes", (2, 3), 6, 37, 301, 3),
        case("float16", (2,), 4, 48, 33, 4, dtype=mx.float16),
        case("bfloat16", (2,), 4, 48, 33, 1, dtype=mx.bfloat16),
        case("bfloat16, small", (1,), 1, 7, 1, dtype=mx.bfloat16),
        mlx_lm_case("mlx-lm's layout", (2,), 6, 128, 64, 2),
        mlx_lm_case("mlx-lm's layout, awkward", (3,), 3, 37, 43, 1, dtype=mx.bfloat16),
    ]
)
def test_parity(case, path, specialised_builds):
    case.check(path)


@pytest.mark.parametrize("path", ["portable", *KERNEL_PATHS])
@pytest.mark.parametrize("n", [16, 48])
def test_state_size_need_not_be_a_multiple_of_32(n, path):
    with on_path(path):
        y, _ = ssm_step(np.ones((1, 1)), [-1], np.ones(n), np.ones(n), [1], np.zeros((1, n, 1)))
        assert y.tolist() == [[n]]


@pytest.mark.parametrize("path", KERNEL_PATHS)
def test_any_sizes_run_on_the_generic_build(path, monkeypatch):
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 0)

    @given(st.integers(1, 3), st.integers(3, 5), st.integers(9, 70), st.integers(33, 300), st.integers(0, 99))
    def check(groups, per_group, n, p, seed):
        arrays = [
            mx.array(v.astype(np.float32)) for v in inputs((3,), 3 * groups * per_group, n, p, groups, seed)
        ]
        with on_path(path), recording() as ran:
            results = ssm_step(*arrays)
        assert ran == [("ssm_step", path)]
        for result, expected in zip(results, oracle(*map(wide, arrays)), strict=True):
            assert_close(result, expected, 1e-5)

    with on_path(path):
        check()


def test_bfloat16_inputs_keep_a_float32_state():
    one, state = mx.ones((1, 1), mx.bfloat16), mx.zeros((1, 1, 1))
    a, dt = mx.array([-1.0005], mx.bfloat16), mx.array([0.001], mx.bfloat16)
    for _ in range(2000):
        _, state = ssm_step(one, a, one[0], one[0], dt, state)
    assert state.item() == pytest.approx(0.865, abs=2e-3)


def test_empty_batch():
    y, state = ssm_step(*inputs((0,), 2, 3, 4))
    assert (y.shape, state.shape) == ((0, 2, 4), (0, 2, 3, 4))


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (0, (4,), "x must be"),
        (1, (3,), r"a must have shape \(4,\)"),
        (2, (3, 5), "b must have shape"),
        (2, (2, 3, 5), "3 groups of b must divide the 4 heads"),
        (3, (2, 6), "c must have shape"),
        (4, (4,), "dt must have shape"),
        (5, (2, 4, 6, 5), r"state must have shape \(2, 4, 5, 6\)"),
    ],
)
def test_a_wrong_shape_is_named(position, shape, message):
    arrays = list(inputs((2,), 4, 5, 6))
    arrays[position] = np.ones(shape)
    with pytest.raises(ValueError, match=message):
        ssm_step(*arrays)


def test_gradients_where_every_argument_has_its_own_dtype(target):
    dtypes = mx.float16, mx.float32, mx.bfloat16, mx.float32, mx.float16, mx.bfloat16
    arrays = [mx.array(np.float32(x)).astype(t) for x, t in zip(inputs((2,), 4, 9, 5), dtypes, strict=True)]
    for i, gradient, miss in gradient_misses(ssm_step, oracle, arrays, range(6)):
        assert gradient.dtype == dtypes[i] and miss <= 3e-2 * np.linalg.norm(wide(gradient))
