"""Attention's boolean masks are added to the scores in float16, with the results that choosing gives."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from parity import assert_close

import mlxbridge
from mlxbridge.coreml.reader import read_package


def float16_selects(program):
    (segment,) = program.plan.segments
    ops = read_package(segment.package).function().ops
    return [op for op in ops if op.type == "select" and op.outputs[0].dtype == "fp16"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, mx.finfo(mx.float32).min])
@pytest.mark.parametrize("is_constant", [False, True])
def test_rows_that_are_masked_in_part_or_throughout(fill, is_constant):
    mx.random.seed(0)
    project, out = nn.Linear(8, 24), nn.Linear(8, 8)
    x, mask = mx.random.normal((6, 8)), mx.tri(6, 6, -1).astype(mx.bool_)

    def attend(x, visible):
        q, k, v = mx.split(project(x), 3, axis=1)
        return out(mx.softmax(mx.where(mask if is_constant else visible, q @ k.T / 3, fill), axis=-1) @ v)

    program = mlxbridge.convert(attend, x, mx.ones((6, 6), mx.bool_), verify=False)
    assert not float16_selects(program)
    assert_close(program(3 * x, mask), attend(3 * x, mask), 3e-3)


def test_a_choice_that_hides_a_nan_stays_a_choice():
    mx.random.seed(0)
    score, out = nn.Linear(8, 6), nn.Linear(6, 4)
    x, prior = mx.random.normal((2, 8)), mx.array([0, np.nan, 1, 2, np.nan, 0])

    def choose(x, prior):
        return out(mx.softmax(mx.where(prior == prior, score(x) + prior, -1e9), axis=-1))

    program = mlxbridge.convert(choose, x, mx.zeros(6), verify=False)
    assert float16_selects(program)
    assert_close(program(x, prior), choose(x, prior), 3e-3)
