"""Ranges of sizes on the command line."""

from pathlib import Path

import mlx.core as mx
import pytest

import mlxbridge


def test_a_function_with_tied_inputs(run):
    Path("net.py").write_text("def build():\n    return lambda x, on: (x * on[..., None]).mean(1)\n")
    inputs = ["--inputs", "1x1:480x3", "1x1:480:int32"]
    assert "off the Neural Engine" in run("convert", "net.py:build", *inputs).out
    assert mlxbridge.load("net.mlpackage")(mx.full((1, 77, 3), 2.0), mx.ones((1, 77), mx.int32))[0, 0] == 2
    assert "[1, 1 to 480, 3]" in run("inspect", "net.mlpackage").out
    assert run("verify", "net.mlpackage", "net.py:build", *inputs).status == 0


@pytest.mark.parametrize("text", ["5:5", "0:9", "1:", "1:2:3"])
def test_bad_ranges_of_tokens(run, text):
    assert run("convert", "model", "--seq-len", text).status == 2
