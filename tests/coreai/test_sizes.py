"""Sizes that vary, in Apple's runtime."""

import importlib
import runpy
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxbridge
from mlxbridge import ConversionError, Flexible

TESTS = Path(__file__).parents[1]
SHARED = runpy.run_path(str(TESTS / "flexible/test_ranges.py"))
normal, assert_close = SHARED["normal"], SHARED["assert_close"]
pytestmark = SHARED["pytestmark"]


def saved(fn, example, folder, **options):
    mlxbridge.convert(fn, example, format="coreai", **options).save(folder / "m.aimodel")
    return mlxbridge.load(folder / "m.aimodel")


@pytest.mark.parametrize("name", SHARED["VECTORS"])
def test_is_right_at_sizes_that_were_not_tried(name, tmp_path):
    fn = SHARED["VECTORS"][name]
    program = saved(fn, Flexible(normal(100), {0: (2, 5000)}), tmp_path)
    for size in (2, 47, 48, 49, 1234, 2401, 5000):
        assert_close(program(normal(size)), fn(normal(size)))
    with pytest.raises(ValueError, match="2:5000"):
        program(normal(5001))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-2), ("float32", 1e-4)])
def test_attention_at_any_batch_and_length(precision, tolerance, tmp_path):
    fn = SHARED["attention"](lambda length: "causal" if length > 1 else None)
    program = saved(fn, Flexible(normal(2, 12, 16), {0: (1, 3), 1: (1, 200)}), tmp_path, precision=precision)
    for shape in [(1, 1, 16), (3, 1, 16), (2, 20, 16), (3, 133, 16), (1, 200, 16)]:
        assert_close(program(normal(*shape)), fn(normal(*shape)), tolerance)


def test_a_range_starts_above_sizes_that_would_end_the_process(tmp_path):
    mx.random.seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 10, 5), nn.GELU(), nn.Conv1d(8, 8, 3, 2), nn.Conv1d(8, 8, 3, 2))
    program = saved(model, Flexible(normal(1, 400, 1), {1: (1, 4800)}), tmp_path)
    for size in (40, 59, 60, 4800):
        assert_close(program(normal(1, size, 1)), model(normal(1, size, 1)), 1e-2)
    with pytest.raises(ValueError, match="40:4800"):
        program(normal(1, 39, 1))


def test_a_recurrent_layer_cannot_vary_in_length():
    with pytest.raises(ConversionError, match="Convert fixed sizes"):
        mlxbridge.convert(nn.GRU(3, 4), Flexible(normal(1, 6, 3), {1: (1, 40)}), format="coreai")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 20))
def test_random_programs(seed, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    assert importlib.import_module("flexible_programs").run_case(seed, "coreai").total() == 1
