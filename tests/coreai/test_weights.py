"""Compressed weights in an .aimodel."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxbridge
from mlxbridge import ConversionError


def size_of(program):
    return (program.plan.segments[0].package / "main.mlirb").stat().st_size


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("compression", ["int8", "palette8"])
def test_eight_bits_are_stored_and_read_as_core_ml_reads_them(compression, precision):
    model = nn.Sequential(
        nn.Embedding(300, 128),
        nn.ConvTranspose1d(128, 96, 3, stride=2),
        nn.Conv1d(96, 128, 3),
        nn.Linear(128, 200),
    )
    ids = mx.arange(6)[None] * 40
    ours, theirs = (
        mlxbridge.convert(model, ids, compression=compression, precision=precision, verify=False, format=name)
        for name in ("coreai", "coreml")
    )
    peak = mx.abs(model(ids)).max()
    assert mx.abs(ours(ids) - theirs(ids)).max() < peak * (3e-3 if precision == "float16" else 1e-5)
    assert mx.abs(ours(ids) - model(ids)).max() < peak * 0.05
    (weights,) = ours.weights
    assert weights.error == theirs.weights[0].error > 0
    assert weights.stored_bytes <= size_of(ours) < 0.6 * weights.dense_bytes


def test_the_loss_is_measured_in_the_runtime():
    report = mlxbridge.convert(
        nn.Linear(64, 64), mx.random.normal((4, 64)), compression="int8", format="coreai"
    ).report
    assert report.runner == "coreai" and 1e-3 < report.loss.error < 0.02


@pytest.mark.parametrize(("mode", "bits", "group"), [("affine", 8, 64), ("affine", 6, 32), ("mxfp8", 8, 32)])
def test_mlx_codes_that_fill_a_byte_are_kept(mode, bits, group):
    layer, x = (
        nn.QuantizedLinear(256, 128, group_size=group, bits=bits, mode=mode),
        mx.random.normal((2, 256)),
    )
    program = mlxbridge.convert(layer, x, compression="keep", precision="float32", format="coreai")
    assert program.report.error < 1e-5 and size_of(program) < 1.5 * 256 * 128


@pytest.mark.parametrize("compression", ["keep", "palette4", "palette6"])
def test_narrower_codes_are_refused_and_can_be_expanded(compression):
    layer, x = nn.QuantizedLinear(64, 64), mx.random.normal((2, 64))
    with pytest.raises(ConversionError, match="cannot pack codes of under eight bits"):
        mlxbridge.convert(layer, x, compression=compression, format="coreai")
    assert mlxbridge.convert(layer, x, precision="float32", format="coreai").report.error < 1e-5
