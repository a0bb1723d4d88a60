"""Faults that users have met elsewhere, splits, transforms, limits and bad arguments."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
import ssm.samples as samples
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, wide

import mlxbridge
from mlxbridge import ssm
from mlxbridge.op import recording
from mlxbridge.reference import ssm as reference

pytestmark = pytest.mark.usefixtures("generic_builds")

NATIVE = ("portable", "cpu", "cuda", "metal")
everywhere = pytest.mark.parametrize("path", NATIVE)
quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def to_mlx(inputs):
    return [mx.array(np.asarray(v, np.float32)) for v in inputs]


def assert_all_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wide(wanted) if isinstance(wanted, mx.array) else wanted, tolerance)


def one_channel(function, x, a, dt, state, mask=None):
    """h ← exp(a·dt)·h + dt·x for x [batch, L], through either Mamba scan; gives the final h."""
    ones, steps = mx.ones((*x.shape, 1), x.dtype), mx.full((*x.shape, 1), dt, x.dtype)
    if function == "ssm_scan":
        return ssm.ssm_scan(x[..., None, None], [a], ones, ones, steps, state.reshape(-1, 1, 1, 1), mask)[
            1
        ].flatten()
    return ssm.selective_scan(x[..., None], steps, [[a]], ones, ones, None, state.reshape(-1, 1, 1), mask)[
        1
    ].flatten()


both_scans = pytest.mark.parametrize("function", ["ssm_scan", "selective_scan"])


@everywhere
@pytest.mark.parametrize("size", [16, 48])
@pytest.mark.parametrize("length", [1, 2])
def test_state_sizes_that_are_not_multiples_of_32(path, size, length):
    x, mixer, zero = mx.ones((1, length, 1, 1)), mx.ones((1, length, 1, size)), mx.zeros(1)
    with on_path(path):
        y, _ = ssm.ssm_update(x, zero, mixer, mixer, zero, x[..., 0], zero, mx.zeros((1, 1, 1, size)), (1, 1))
        assert y[0, 0].item() == pytest.approx(size, rel=1e-6)


@everywhere
@both_scans
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_slow_decay_does_not_stick_with_narrow_inputs(path, function, dtype):
    with on_path(path):
        h = one_channel(function, mx.full((1, 2000), 0.001, dtype), np.log(0.999), 1, mx.zeros(1))
        assert h.item() == pytest.approx(0.865, abs=1e-3)


@everywhere
def test_slow_decay_does_not_stick_in_a_linear_scan(path):
    with on_path(path):
        assert ssm.linear_scan(0.999, mx.full(2000, 0.001, mx.bfloat16))[-1].item() == pytest.approx(
            0.865, abs=4e-3
        )


@both_scans
def test_slow_decay_does_not_stick_in_a_float16_package(function):
    """The state crosses the package's boundary 125 times, and is rounded at none of them."""
    x, h = mx.full((1, 16), 0.001), mx.zeros(1)
    program = mlxbridge.convert(lambda x, h: one_channel(function, x, np.log(0.999), 1, h), x, h)
    for _ in range(125):
        h = program(x, h)
    assert h.item() == pytest.approx(0.865, abs=1e-3)


@everywhere
@both_scans
@pytest.mark.parametrize("padding", [9, np.nan])
def test_left_and_right_padding_leave_the_state_alone(path, function, padding):
    mask = mx.array([[0, 0, 1, 1], [1, 1, 0, 0]])
    with on_path(path):
        h = one_channel(function, mx.where(mask, 1.0, padding), np.log(0.5), 1, mx.full(2, 8.0), mask)
        assert_close(h, [3.5, 3.5], 1e-6)


@everywhere
def test_lengths_end_each_sequence(path):
    inputs, lengths = samples.update_inputs(4, 9, 4, 5, 2, 7), np.array([9, 4, 0, -3])
    limit = (0, np.inf)
    expected = reference.ssm_update(*inputs, limit, lengths=lengths)
    with on_path(path):
        assert_all_close(ssm.ssm_update(*inputs, limit, lengths=lengths), expected)


@everywhere
def test_small_steps_after_large_ones_keep_their_digits(path):
    x, _, b, c, _, state = samples.scan_inputs((2,), 263, 4, 5, 2, 7)
    a, dt = np.array([-1, -80, -1e3, -1e30]), np.where(samples.random_mask(2, 263, 4), 1e-3, 3.0)
    inputs = to_mlx((x / dt[..., None], a, b, c, dt, state))
    with on_path(path):
        assert_all_close(ssm.ssm_scan(*inputs), reference.ssm_scan(*map(wide, inputs)))


@everywhere
def test_gradient_of_a_fast_decay_is_not_lost_in_rounding(path):
    x, _, b, c, dt, state = samples.scan_inputs((2,), 263, 4, 5, 2, 7)
    a, dt = np.full(4, -12.0), 1 + dt / 10

    def loss(scan, x, a, *rest):
        return (scan(x, a, *rest)[0] * x).sum()

    slopes = [
        (
            loss(reference.ssm_scan, x, a + e, b, c, dt, state)
            - loss(reference.ssm_scan, x, a - e, b, c, dt, state)
        )
        / 2e-3
        for e in 1e-3 * np.eye(4)
    ]
    with on_path(path):
        assert_close(
            mx.grad(lambda *v: loss(ssm.ssm_scan, *v), 1)(*to_mlx((x, a, b, c, dt, state))), slopes, 1e-4
        )


@everywhere
@pytest.mark.parametrize("rate", [1e4, 1e5])
def test_gradient_in_the_logarithm_of_a_large_rate(path, rate):
    """A fifth of the steps forget everything, and the others keep about a third."""
    x, _, b, c, dt, state = samples.scan_inputs((2,), 263, 4, 5, 2, 7)
    random = np.random.default_rng(0)
    dt = np.where(random.random(dt.shape) < 0.2, random.uniform(1, 20, dt.shape), (1 + dt) / rate)
    x, a_log, *rest = to_mlx((x, np.full(4, np.log(rate)), b, c, dt, state))

    def loss(scan, exp, x, a_log, *rest):
        return (scan(x, -exp(a_log), *rest)[0] * x).sum()

    def oracle(change):
        return loss(reference.ssm_scan, np.exp, wide(x), wide(a_log) + change, *map(wide, rest))

    with on_path(path):
        slopes = mx.grad(lambda a_log: loss(ssm.ssm_scan, mx.exp, x, a_log, *rest))(a_log)
        assert_close(slopes, [(oracle(e) - oracle(-e)) / 2e-4 for e in 1e-4 * np.eye(4)], 1e-4)


@everywhere
def test_a_very_slow_decay_gathers_no_rounding(path):
    rates = -np.geomspace(1e-6, 1e-4, 4, dtype=np.float32)
    x, b, dt = mx.zeros((2, 100_000, 4, 5)), mx.zeros((2, 100_000, 2, 7)), mx.ones((2, 100_000, 4))
    with on_path(path):
        _, state = ssm.ssm_scan(x, rates, b, b, dt, mx.ones((2, 4, 7, 5)))
        assert_close(state[0, :, 0, 0], np.exp(1e5 * np.float64(rates)), 5e-5 if path == "portable" else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["emulator", "cuda", "metal"])
def test_a_long_narrow_scan_takes_spans_of_time_side_by_side(path, monkeypatch):
    monkeypatch.setattr("mlxbridge.ssm.scan._SPAN", 8)
    inputs = samples.scan_inputs((2,), 67, 4, 5, 2, 7)
    with on_path(path):
        Case("spans", ssm.ssm_scan, reference.ssm_scan, inputs, ["ssm_scan", "linear_scan"]).check(path)


def test_limits_that_are_arrays_keep_their_gradient():
    inputs = to_mlx(samples.update_inputs(2, 9, 4, 5, 2, 7))

    def oracle(low):
        return reference.ssm_update(*map(wide, inputs), (low, 1.0))[0].sum()

    slope = mx.grad(lambda low: ssm.ssm_update(*inputs, (low, 1.0))[0].sum())(mx.array(0.125))
    assert slope.item() == pytest.approx((oracle(0.125 + 1e-6) - oracle(0.125 - 1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.parametrize("path", [*NATIVE, "emulator"])
@pytest.mark.parametrize(("shape", "reverse"), [(20_011, True), ((8300, 8), False)])
def test_a_long_linear_scan_and_its_gradient(path, shape, reverse):
    a, b, weights = samples.normal(*[shape] * 3)
    a = 1 - np.abs(a) / 1000
    a32, b32, weights32 = to_mlx((a, b, weights))
    h = reference.linear_scan(wide(a32), b, 3.0, 0, reverse)
    db = reference.linear_scan(np.roll(wide(a32), 1 if reverse else -1, 0), weights, 0, 0, not reverse)
    with on_path(path):
        found = mx.vjp(lambda b: ssm.linear_scan(a32, b, 3.0, 0, reverse), [b32], [weights32])
        assert_all_close(found[0] + found[1], (h, db))


@pytest.mark.parametrize("path", [*NATIVE, "emulator"])
def test_linear_scan_is_finite_until_its_state_is_not(path):
    a, b = np.full(3000, 2.0), np.eye(1, 3000, 2980)[0]
    a[2992] = np.nan
    with on_path(path):
        assert_close(ssm.linear_scan(a, b), reference.linear_scan(a, b), 1e-6)


# Each function, its inputs for a length, the positions of those that have a time axis, and of its state.
RECURRENCES = {
    "ssm_scan": (lambda n: samples.scan_inputs((2,), n, 4, 5, 2, 7), (0, 2, 3, 4)),
    "ssm_update": (lambda n: samples.update_inputs(2, n, 4, 5, 2, 7), (0, 2, 3, 5)),
    "selective_scan": (lambda n: samples.selective_inputs((2,), n, 37, 5), (0, 1, 3, 4)),
    "gated_delta_scan": (lambda n: samples.delta_inputs((2,), n, 2, 4, 7, 5), range(5)),
    "rwkv7_scan": (lambda n: samples.rwkv7_inputs((2,), n, 2, 7, 5), range(6)),
    "causal_conv1d": (lambda n: samples.conv_inputs((2,), n, 19, 4), (0,)),
}
each_recurrence = pytest.mark.parametrize("function", RECURRENCES)


@each_recurrence
@quick
@given(
    pieces=st.lists(st.sampled_from([0, 1, 1, 2, 15, 33, 127, 128, 129]), min_size=2, max_size=4).filter(any)
)
def test_a_split_anywhere_gives_the_same_result(function, pieces):
    make, timed = RECURRENCES[function]
    inputs = make(sum(pieces))
    state, outputs = inputs[-1], []
    for end, count in zip(np.cumsum(pieces), pieces, strict=True):
        piece = [v[:, end - count : end] if i in timed else v for i, v in enumerate(inputs[:-1])]
        y, state = getattr(ssm, function)(*piece, state)
        outputs.append(y)
    assert_all_close((mx.concatenate(outputs, axis=1), state), getattr(reference, function)(*inputs))


@quick
@given(
    shape=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    shared=st.sets(st.integers(0, 2)),
    axis=st.integers(-1, 0),
    reverse=st.booleans(),
)
def test_linear_scan_broadcasts_its_factor(shape, shared, axis, reverse):
    a, b = samples.normal([1 if i in shared else size for i, size in enumerate(shape)], shape)
    arguments = np.tanh(a), b, 0.5, axis, reverse
    assert_close(ssm.linear_scan(*arguments), reference.linear_scan(*arguments), 1e-5)


@each_recurrence
def test_strided_inputs_under_compile_and_vmap(function):
    make, timed = RECURRENCES[function]
    inputs, ours = make(2), getattr(ssm, function)
    expected = getattr(reference, function)(*inputs)
    strided = [mx.stack([v, v], axis=-1)[..., 1] for v in to_mlx(inputs)]
    axes = tuple(0 if i in (*timed, len(inputs) - 1) else None for i in range(len(inputs)))
    assert_all_close(ours(*strided), expected)
    assert_all_close(mx.compile(ours)(*strided), expected)
    assert_all_close(mx.vmap(ours, axes)(*strided), expected)
    assert_all_close([v[1] for v in mx.vmap(ours)(*(mx.stack([0 * v, v]) for v in strided))], expected)


@pytest.mark.parametrize("path", [*NATIVE, "emulator", "coreml"])
@pytest.mark.parametrize("function", ["ssm_scan", "gated_delta_scan", "rwkv7_scan"])
def test_what_is_not_finite_reaches_no_earlier_token(function, path):
    make, timed = RECURRENCES[function]
    inputs, ours = make(27 if path == "emulator" else 260), getattr(ssm, function)
    token = inputs[0].shape[1] - 6
    expected = getattr(reference, function)(*inputs)[0]
    if path == "coreml":
        ours = mlxbridge.convert(ours, *to_mlx(inputs), precision="float32", verify=False)
    for position, value in itertools.product(timed, [np.nan, np.inf]):
        spoilt = to_mlx(inputs)
        spoilt[position][0, token] = value
        with on_path(path):
            y = wide(ours(*spoilt)[0])
        assert_all_close([y[0, :token], y[1]], [expected[0, :token], expected[1]])
        assert not np.isfinite(y[0, token]).any()


@each_recurrence
def test_the_state_is_zero_by_default(function):
    inputs = RECURRENCES[function][0](9)[:-1]
    assert_all_close(getattr(ssm, function)(*inputs), getattr(reference, function)(*inputs))


@pytest.mark.parametrize("length", [1, 9])
def test_ssm_update_takes_one_group_without_its_axis(length):
    x, a_log, b, c, *rest = samples.update_inputs(2, length, 4, 5, 1, 7)
    assert_all_close(
        ssm.ssm_update(x, a_log, b[:, :, 0], c[:, :, 0], *rest), reference.ssm_update(x, a_log, b, c, *rest)
    )


@pytest.mark.parametrize("taps", [1, 17])
def test_convolutions_outside_the_kernels_range(taps):
    inputs = samples.conv_inputs((2,), 9, 3, taps)
    assert_all_close(ssm.causal_conv1d(*inputs), reference.causal_conv1d(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "inputs", "states"),
    [
        ("ssm_scan", lambda: samples.scan_inputs((1,), 1024, 2, 64, 1, 128), 1024 * 2 * 64 * 128),
        ("gated_delta_scan", lambda: samples.delta_inputs((1,), 1024, 2, 2, 128, 64), 1024 * 2 * 64 * 128),
        ("selective_scan", lambda: samples.selective_inputs((1,), 1024, 64, 128), 1024 * 64 * 128),
    ],
)
def test_the_gradient_stores_no_state_per_token(function, inputs, states):
    arrays = to_mlx(inputs())
    mx.eval(arrays)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with recording() as ran:
        mx.eval(mx.grad(lambda v: getattr(ssm, function)(*v)[0].sum())(arrays))
    assert "portable" not in dict(ran).values()
    # A GPU frees temporaries only after each batch of launches.
    assert mx.get_peak_memory() - before < 4 * states * (0.5 if mx.default_device() == mx.cpu else 0.75)


@pytest.mark.parametrize("function", [*RECURRENCES, "linear_scan"])
def test_converted_graphs_do_not_grow_per_token(function):
    def nodes(length):
        inputs = (
            RECURRENCES[function][0](length) if function in RECURRENCES else samples.normal(length, length)
        )
        (segment,) = mlxbridge.convert(getattr(ssm, function), *to_mlx(inputs), verify=False).plan.segments
        assert segment.backend == "coreml"
        return len(segment.ops)

    assert nodes(2048) < 2 * nodes(256)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        ("ssm_scan", {0: np.ones(3)}, r"x must have shape \[..., L, H, P\]"),
        ("ssm_scan", {1: np.ones(3)}, r"a must have shape \(4,\)"),
        ("ssm_scan", {2: np.ones((2, 9, 3, 7)), 3: np.ones((2, 9, 3, 7))}, "3 groups .* divide the 4 heads"),
        ("ssm_scan", {2: np.ones((2, 8, 2, 7))}, "b must have shape"),
        ("ssm_scan", {5: np.ones((2, 4, 5, 7))}, r"state must have shape \(2, 4, 7, 5\)"),
        ("ssm_scan", {6: np.ones((2, 8))}, r"mask must have shape \(2, 9\)"),
        ("ssm_update", {7: np.ones((2, 4, 7, 5))}, r"state must have shape \(2, 4, 5, 7\)"),
        ("ssm_update", {8: (0, 1), 9: None, 10: [9]}, r"lengths must have shape \(2,\)"),
        ("gated_delta_scan", {0: np.ones(3)}, r"q must have shape \[..., L, Hk, Dk\]"),
        ("gated_delta_scan", {1: np.ones((2, 9, 2, 8))}, r"k must have shape \(2, 9, 2, 7\)"),
        ("gated_delta_scan", {2: np.ones((2, 8, 4, 5))}, r"v must have shape \(2, 9\) followed by"),
        ("gated_delta_scan", {2: np.ones((2, 9, 3, 5))}, "2 heads of q and k must divide the 3 heads"),
        ("gated_delta_scan", {3: np.ones((2, 9, 4, 5))}, r"gamma must have shape \(2, 9, 4\) or"),
        ("gated_delta_scan", {4: np.ones((2, 9))}, "beta must have shape"),
        ("gated_delta_scan", {5: np.ones((2, 4, 7, 5))}, r"state must have shape \(2, 4, 5, 7\)"),
        ("rwkv7_scan", {1: np.ones((2, 9, 2))}, r"w must have shape \(2, 9, 2, 7\)"),
        ("rwkv7_scan", {3: np.ones((2, 9, 3, 5))}, "v must have shape"),
        ("rwkv7_scan", {7: np.ones(8)}, "mask must have shape"),
        ("selective_scan", {2: np.ones((5, 37))}, "a must have shape"),
        ("causal_conv1d", {1: np.ones((4, 19))}, r"weight must have shape \(19, K\)"),
        ("causal_conv1d", {4: "relu"}, "activation must be"),
    ],
)
def test_bad_arguments_are_named(function, change, message):
    arguments = dict(enumerate(RECURRENCES[function][0](9))) | change
    with pytest.raises(ValueError, match=message):
        getattr(ssm, function)(*arguments.values())


def test_bad_linear_scans_are_named():
    with pytest.raises(ValueError, match="initial must broadcast"):
        ssm.linear_scan(0.5, np.ones((2, 3)), np.ones(3))
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        ssm.linear_scan(0.5, np.ones((2, 3)), axis=2)
