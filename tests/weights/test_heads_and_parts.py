import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxbridge
from mlxbridge import Example, convert_functions
from mlxbridge.coreml.reader import read_package
from mlxbridge.files import size_of

VOCABULARY = 40_000
IDS = mx.array([0, 16_383, 16_384, 32_767, 32_768, VOCABULARY - 1, -1, -VOCABULARY, -20_000])


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


def widths(program, function):
    ops = read_package(program.plan.segments[0].package).function(function).ops
    return [op.outputs[0].shape[-1] for op in ops if op.type == "linear"]


@pytest.mark.parametrize(
    ("is_quantised", "compression", "bits", "tolerance"),
    [
        (False, None, 16, 2e-3),
        (False, "int8", 9, 0.02),
        (False, "palette4", 6, 0.2),
        (True, "keep", 5, 5e-3),
    ],
)
def test_a_tied_head_is_split_and_stored_once(is_quantised, compression, bits, tolerance):
    table = nn.Embedding(VOCABULARY, 32)
    table = table.to_quantized(32, 4) if is_quantised else table

    def logits(ids):
        return table.as_linear(table(ids))

    def embed(ids):
        return table(ids) @ mx.eye(32)

    functions = {"logits": Example(logits, [IDS]), "embed": Example(embed, [IDS])}
    program = convert_functions(functions, compression=compression, verify=False)
    assert widths(program, "logits") == [16_384, 16_384, 7_232]
    assert program.weights[0].stored_bytes < VOCABULARY * 32 * bits / 8 + 60_000
    for name, fn in (("logits", logits), ("embed", embed)):
        np.testing.assert_allclose(program[name](IDS), fn(IDS), atol=tolerance * fn(IDS).max().item())
    for outside in (VOCABULARY, -VOCABULARY - 1):
        with pytest.raises(mlxbridge.MLXBridgeError, match="out of bounds"):
            program["embed"](mx.full(IDS.shape, outside))


def test_a_head_keeps_its_bias():
    head = nn.Linear(8, 17_000)
    program = mlxbridge.convert(head, mx.random.normal((2, 3, 8)))
    assert program.report.ok and program.report.neural_engine_share == 1
    assert widths(program, "main") == [16_384, 616]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(4, 64, 2, 256)

    def __call__(self, x, length):
        mask = mx.where(mx.arange(x.shape[1]) < length, 0.0, -1e4)
        y = self.encoder(x, mask)
        return {"y": y, "again": y, "mask": mask, "x": x, "one": mx.ones(2)}


@pytest.mark.parametrize(("compression", "limit"), [(None, 260_000), ("palette6", 130_000)])
def test_a_large_program_is_split_into_parts_that_its_functions_share(tmp_path, compression, limit):
    model, length = Encoder().eval(), mx.array([3])
    sizes = {f"size_{n}": Example(model, [mx.random.normal((1, n, 64)), length]) for n in (4, 6)}
    program = convert_functions(sizes, part_size=limit, compression=compression, verify=False)
    whole = convert_functions(sizes, compression=compression, verify=False)
    assert len(program.weights) == 2 and all(weights.stored_bytes < limit for weights in program.weights)
    assert sum(weights.stored_bytes for weights in program.weights) < 1.02 * whole.weights[0].stored_bytes
    # Only the residual stream crosses; each part makes its own mask.
    assert [spec.shape for spec in program.plan.segments[0].outputs] == [(1, 4, 64)]

    with pytest.raises(mlxbridge.ConversionError, match="cannot hold a program in several parts"):
        program.save(tmp_path / "m.mlpackage")
    program.save(tmp_path / "m.mlxbridge")
    assert size_of(tmp_path / "m.mlxbridge" / "segment1.mlpackage")
    x = mx.random.normal((1, 6, 64))
    got, want = mlxbridge.load(tmp_path / "m.mlxbridge")(x, mx.array([5])), model(x, mx.array([5]))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=0.15 if compression else 0.02)


def test_a_program_that_fits_or_cannot_be_cut_stays_whole():
    layer, x = nn.Linear(64, 64), mx.ones((1, 64))
    for limit in (1, 10**9):
        assert len(convert_functions({"main": Example(layer, [x])}, part_size=limit).plan.segments) == 1
    with pytest.raises(ValueError, match="part_size must be"):
        convert_functions({"main": Example(layer, [x])}, part_size=0)
