"""The delta rule and RWKV-7 on the inputs that are hard for chunked forms, and beside MLX and mlx-lm."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import ssm.samples as samples
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import rwkv7
from parity import Case, assert_close, on_path, parity, wide

from mlxbridge import ssm
from mlxbridge.msl import CannotLaunch
from mlxbridge.op import recording
from mlxbridge.reference import ssm as reference
from mlxbridge.selftest.case import narrow
from mlxbridge.ssm import chunked, delta

pytestmark = pytest.mark.usefixtures("generic_builds")

NATIVE = ("portable", "cpu", "cuda", "metal")
both_gates = pytest.mark.parametrize("per_channel", [False, True])


def inputs(length=150, per_channel=False):
    return list(samples.delta_inputs((2,), length, 2, 4, 7, 5, per_channel))


def hard_cases(per_channel):
    def case(name, *arrays, tolerance=1e-5):
        name += ", a gate per channel" * per_channel
        oracle = reference.gated_delta_scan
        return Case(name, ssm.gated_delta_scan, oracle, arrays, ["gated_delta_scan"], tolerance=tolerance)

    q, k, v, gamma, beta, state = inputs(per_channel=per_channel)
    one_key = np.broadcast_to(k[:, :1], k.shape)
    extremes = np.random.default_rng(0).choice([0, 1e-38, 1e-20, 1e-7, 1e-3, 1, 1, 1, 1, 1], gamma.shape)
    # A reflection forgets no rounding, so even a float32 loop over the tokens is off by about 1e-5.
    yield case("one key, beta near 2", q, one_key, v, 0 * gamma + 1, 0 * beta + 1.999, state, tolerance=1e-4)
    yield case("one key, beta of 1", q, one_key, v, gamma, 0 * beta + 1, state)
    yield case("gates of 0 and near it", q, k, v, gamma * extremes, beta, state)
    yield case("every gate 0", q, k, v, 0 * gamma, beta, state)
    yield case("negative gates, and some beta 0", q, k, v, -gamma, beta * (beta > 1), state)


def rwkv7_with_zero_gates():
    r, w, *rest = samples.rwkv7_inputs((2,), 150, 2, 7, 5)
    arrays = r, w * samples.random_mask(*w.shape), *rest
    return Case("RWKV-7 with gates of 0", ssm.rwkv7_scan, reference.rwkv7_scan, arrays, ["rwkv7_scan"])


@parity([*hard_cases(False), *hard_cases(True), rwkv7_with_zero_gates()], paths=[*NATIVE, "coreml"])
def test_values_and_gradients(case, path):
    case.check(path)


@pytest.mark.parametrize("path", NATIVE)
@both_gates
def test_the_gradient_of_a_gate_of_zero(path, per_channel):
    """The result is linear in any one gate, so its gradient is the difference that a gate of 1 makes."""
    q, k, v, gamma, beta, state = inputs(per_channel=per_channel)
    at = (1, 100, 3, 2)[: gamma.ndim]
    totals = []
    for gamma[at] in (1, 0):
        totals.append(reference.gated_delta_scan(q, k, v, gamma, beta, state)[0].sum())
    with on_path(path):
        gradient = mx.grad(lambda g: ssm.gated_delta_scan(q, k, v, g, beta, state)[0].sum())(narrow(gamma))
        assert gradient[at].item() == pytest.approx(totals[0] - totals[1], rel=1e-4)


@settings(max_examples=12)
@given(
    length=st.sampled_from([1, 2, 5, 16, 17, 63, 64, 65, 130]),
    sharing=st.integers(1, 3),
    size=st.integers(1, 16),
    width=st.integers(1, 40),
    per_channel=st.booleans(),
    masked=st.booleans(),
)
def test_any_sizes_give_the_results_of_mlx(length, sharing, size, width, per_channel, masked):
    arrays = list(map(narrow, samples.delta_inputs((2,), length, 2, 2 * sharing, size, width, per_channel)))
    mask = mx.array(samples.random_mask(2, length)) if masked else None
    expected = mx.fast.gated_delta_update(*arrays, mask, stream=mx.cpu)
    for result, wanted in zip(ssm.gated_delta_scan(*arrays, mask), expected, strict=True):
        assert_close(result, wide(wanted), 2e-5)


def test_rwkv7_gives_the_results_of_mlx_lm():
    arrays = list(map(narrow, samples.rwkv7_inputs((2,), 20, 2, 7, 7)))
    with on_path("cpu"):
        y, state = rwkv7.Rwkv7TimeMixing._wkv7(None, *arrays)
    for result, wanted in zip(ssm.rwkv7_scan(*arrays), (y[..., 0], state), strict=True):
        assert_close(result, wide(wanted), 2e-5)


@pytest.mark.parametrize("path", NATIVE)
@pytest.mark.parametrize("function", ["gated_delta_scan", "rwkv7_scan"])
def test_padding_that_is_nan_reaches_no_result_and_no_gradient(path, function):
    arrays = inputs(40) if function == "gated_delta_scan" else samples.rwkv7_inputs((2,), 40, 2, 7, 5)
    *sequences, state = map(narrow, arrays)
    mask = samples.random_mask(2, 40)
    padded = [mx.where(mx.array(mask).reshape(2, 40, *[1] * (x.ndim - 2)), x, mx.nan) for x in sequences]
    expected = getattr(reference, function)(*arrays, mask)
    with on_path(path):
        cotangents = [mx.ones(y.shape) for y in expected]
        results, gradients = mx.vjp(lambda *x: getattr(ssm, function)(*x, state, mask), padded, cotangents)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted, 1e-5)
        assert all(np.isfinite(wide(dx)).all() and not wide(dx)[~mask].any() for dx in gradients)


def test_float16_inputs_may_meet_a_state_beyond_their_range(target):
    q, k, v, gamma, beta, state = inputs(20)
    arrays = [*(narrow(x, mx.float16) for x in (q / 1e3, k, v, gamma, beta)), mx.array(1e6 * state)]
    expected = reference.gated_delta_scan(*map(wide, arrays))
    for result, wanted in zip(ssm.gated_delta_scan(*arrays), expected, strict=True):
        assert_close(result, wanted, 1e-3)


def test_views_that_start_at_any_element(target):
    arrays = list(map(narrow, samples.delta_inputs((2,), 20, 2, 4, 7, 16)))
    views = [mx.pad(x.flatten(), (1, 0))[1:].reshape(x.shape) for x in arrays]
    expected = reference.gated_delta_scan(*map(wide, arrays))
    for result, wanted in zip(ssm.gated_delta_scan(*views), expected, strict=True):
        assert_close(result, wanted, 1e-5)


def test_an_nvidia_gpu_without_the_tensor_cores_gets_the_portable_form(monkeypatch):
    monkeypatch.setattr(chunked, "_has_tensor_cores", lambda: False)
    with pytest.raises(CannotLaunch, match="Ampere"):
        delta.GATED_DELTA.kernel("cuda", *map(narrow, inputs(9)))


def test_keys_too_long_for_the_kernels():
    arrays = samples.delta_inputs((1,), 9, 1, 1, 513, 2)
    with recording() as ran:
        assert_close(ssm.gated_delta_scan(*arrays)[0], reference.gated_delta_scan(*arrays)[0], 1e-5)
    assert ran == [("gated_delta_scan", "portable")]


@pytest.mark.parametrize("sizes", [((0,), 9, 1, 2, 7, 5), ((2,), 0, 1, 2, 7, 5), ((2,), 9, 1, 2, 7, 0)])
def test_empty_arrays(sizes):
    arrays = samples.delta_inputs(*sizes)
    y, state = ssm.gated_delta_scan(*arrays)
    assert y.shape == arrays[2].shape and np.array_equal(state, arrays[5])


@pytest.mark.parametrize(("heads", "size", "calls"), [(16, 128, 1), (8, 128, 0), (16, 64, 0)])
def test_metal_gets_the_op_of_mlx_where_that_has_a_kernel(heads, size, calls):
    arrays = list(map(narrow, samples.delta_inputs((1,), 5, heads, heads, size, size)))
    with (
        mock.patch.object(mx.fast, "gated_delta_update", wraps=mx.fast.gated_delta_update) as theirs,
        mock.patch.object(delta, "_forward") as ours,
    ):
        results = delta.GATED_DELTA.kernel("metal", *arrays)
    assert (theirs.call_count, ours.call_count) == (calls, 1 - calls)
    if calls:
        assert_close(results[0], reference.gated_delta_scan(*map(wide, arrays))[0], 1e-4)
