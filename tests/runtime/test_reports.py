"""A report claims no more than was compared."""

import json
from collections import namedtuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxbridge
from mlxbridge import ConversionError

X = mx.random.normal((4, 32), key=mx.random.key(0))


def network(seed=0, width=64):
    mx.random.seed(seed)
    return nn.Sequential(
        nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 40)
    )


def test_it_names_what_was_compared_and_where_the_work_runs():
    report = mlxbridge.convert(network(), X, examples=[(-X,)]).report
    names = [comparison.name for comparison in report.comparisons]
    assert names[:2] == ["the example", "examples[0]"] and {"silence", "x times 3", "x times 0.1"} < set(
        names
    )
    assert report.error == max(comparison.error for comparison in report.comparisons) > 0
    for part in (
        "agrees with MLX",
        "2 examples",
        f"the worst is {report.worst.name}",
        "kB",
        "100.0% are expected",
    ):
        assert part in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["crossings"] == 2


def test_verify_names_the_first_op_that_diverges(tmp_path):
    model = network()
    mlxbridge.convert(model, X).save(tmp_path / "m.mlpackage")
    program = mlxbridge.load(tmp_path / "m.mlpackage")
    assert mlxbridge.verify(program, model, -X)
    for layer in (4, 2):
        model.layers[layer].weight *= 2
        report = mlxbridge.verify(program, model, X)
        assert not report and f"first op to diverge is Linear in layers.{layer}" in str(report)


BRANCHING = {
    "float16": (lambda y: y, X.astype(mx.float16)),
    "bfloat16": (lambda y: y, X.astype(mx.bfloat16)),
    "partition": (lambda y: mx.partition(y, 3), X),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_a_function_that_takes_another_branch_while_captured_is_refused(name, monkeypatch):
    after, x = BRANCHING[name]
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    with pytest.raises(ConversionError, match="disagrees with MLX"):
        mlxbridge.convert(lambda x: after(x * (1.1 if mx.metal.is_available() else 1.0)), x)


def test_the_open_order_of_a_partition_is_accepted_and_the_reference_named():
    program = mlxbridge.convert(lambda x: mx.topk(x, 9), X, precision="float32")
    assert mx.array_equal(mx.sort(program(-X)), mx.sort(-X)[:, -9:])
    assert mx.default_device() != mx.cpu or "agrees with its graph in float32" in str(program.report)


@pytest.mark.parametrize("lost", [[19104.0, 0, 0], [19100, 0.0143, 0]])
def test_a_large_element_does_not_hide_the_loss_of_small_ones(lost):
    program = mlxbridge.convert(lambda x: x * mx.array(lost), mx.ones(3))
    assert not mlxbridge.verify(program, lambda x: x * mx.array([19100, 0.0143, -0.0056]), mx.ones(3))


def test_small_elements_that_are_rounding_noise_may_differ():
    tone = mx.sin(2 * np.pi * mx.arange(1024) / 16)
    assert mlxbridge.convert(lambda x: mx.abs(mx.fft.rfft(x)), tone, precision="float32").report


def test_masked_outputs_do_not_hide_an_error_in_the_others():
    program = mlxbridge.convert(lambda x: mx.where(x > 0, x, -1e30), X)
    assert not mlxbridge.verify(program, lambda x: mx.where(x > 0, 2 * x, -1e30), X)


@pytest.mark.parametrize("seed", range(5))
def test_an_output_that_cancels_to_noise_is_accepted(seed):
    x = mx.random.normal((8, 32), key=mx.random.key(seed)) + 1
    assert abs(mlxbridge.convert(lambda x: (x - x.mean()).mean(), x)(x).item()) < 1e-4


def test_results_that_are_all_nan_compare_nothing():
    def fn(x):
        return mx.log(x).mean()

    program = mlxbridge.convert(fn, X)
    for report in (program.report, mlxbridge.verify(program, fn, X)):
        assert not report and "nothing was compared" in str(report) and "agrees" not in str(report)
    assert mlxbridge.verify(program, fn, mx.abs(X))


def test_a_compressed_program_is_held_to_its_measured_loss(tmp_path):
    model = network(width=256)
    plain, program = (mlxbridge.convert(model, X, compression=how) for how in (None, "int8"))
    assert program.report.size < 0.6 * plain.report.size and "agrees" not in str(program.report)
    measured = mx.abs(program(X) - model(X)).max() / mx.abs(model(X)).max()
    assert program.report.loss.error == pytest.approx(measured.item(), rel=1e-3)
    program.save(tmp_path / "m.mlpackage")
    loaded = mlxbridge.load(tmp_path / "m.mlpackage")
    again = mlxbridge.verify(loaded, model, -X)
    assert again and "agrees" not in str(again)
    model.layers[4].weight *= 1.2
    assert not mlxbridge.verify(loaded, model, X)


def test_compression_counts_the_labels_that_it_changed():
    model, x = network(width=256), mx.random.normal((200, 32), key=mx.random.key(1))
    program = mlxbridge.convert(model, x, compression="palette4")
    changed = (program(x).argmax(-1) != model(x).argmax(-1)).sum().item()
    assert changed and f"{changed} of 200 labels" in str(program.report)


@pytest.mark.parametrize("compression", ["int8", "keep"])
def test_compression_that_changes_nothing_says_so(compression):
    with pytest.warns(UserWarning, match="changed nothing"):
        report = mlxbridge.convert(nn.Linear(32, 8), X, compression=compression).report
    assert "changed nothing" in str(report) and report.loss is None


@pytest.mark.parametrize(("first", "second"), [("sum", "gap"), ("左", "右"), ("a b", "a_b")])
def test_verify_pairs_a_dicts_arrays_by_key(first, second):
    def fn(d):
        return {first: d[first] + d[second], second: d[first] - d[second]}

    program = mlxbridge.convert(fn, {first: X, second: -X})
    given = {second: X, first: 3 * X}
    assert mlxbridge.verify(program, lambda d: dict(reversed(fn(d).items())), given)
    assert not mlxbridge.verify(
        program, lambda d: dict(zip((second, first), fn(d).values(), strict=True)), given
    )


def test_feature_names_stay_readable():
    program = mlxbridge.convert(lambda größe: {"左": größe, "右": -größe}, X)
    assert [spec.name for spec in program.inputs + program.outputs] == ["grosse", "output_Zuo", "output_You"]
    assert mx.array_equal(program(größe=X)["右"], -X)


def test_a_named_tuple_is_read_by_name():
    forward, backward, other = (namedtuple("Pair", names) for names in ("a b", "b a", "b c"))
    program = mlxbridge.convert(lambda pair: pair.a - 2 * pair.b, forward(X, X))
    assert mx.allclose(program(backward(a=3 * X, b=X)), X, atol=1e-6)
    with pytest.raises(ValueError, match="must have the fields"):
        program(other(X, X))


def test_verify_refuses_what_a_call_would():
    program = mlxbridge.convert(lambda i: i + 1, mx.array([1, 2], mx.int64))
    with pytest.raises(ValueError, match=r"i must have shape \(2,\)"):
        mlxbridge.verify(program["main"], lambda i: i + 1, mx.array([[1, 2]], mx.int64))
    with pytest.raises(ValueError, match="i must hold values from"):
        mlxbridge.verify(program, lambda i: i + 1, mx.array([1, 2**40], mx.int64))
    with pytest.raises(TypeError, match="a program and then its function"):
        mlxbridge.verify(mx.negative, program, X)


def test_a_float16_model_need_be_no_better_than_it_is_in_mlx():
    mx.random.seed(0)
    layers = [nn.Linear(32, 32) for _ in range(2)]
    layers[0].bias = mx.full(32, 70.0)
    model = nn.Sequential(layers[0], nn.LayerNorm(32), layers[1])
    model.set_dtype(mx.float16)
    x = X.astype(mx.float16)
    report = mlxbridge.convert(model, x).report
    assert 0.01 < report.tolerance < 0.1 and "MLX's own float16 results" in str(report)
    assert mlxbridge.convert(model, x, tolerance=0.01).report.tolerance == 0.01


def test_a_threshold_that_flips_after_many_steps_is_no_failure():
    def step(x, state):
        state = mx.sin(3 * state + x) / 4
        return state * 3 / 3 < state, state

    assert mlxbridge.convert(step, mx.zeros(1), mx.zeros(1)).report.ok
