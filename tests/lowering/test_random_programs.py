"""A sample of what scripts/fuzz_conversion.py runs by the thousand."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::mlxbridge.coreml.runner.SimulatorWarning")
@pytest.mark.parametrize("seed", range(120))
def test_random_program(monkeypatch, validate, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    program = importlib.import_module("fuzz_conversion").run_case(seed)
    for segment in program.plan.segments:
        if segment.backend == "coreml":
            validate(segment.package)


@pytest.mark.parametrize("seed", range(40))
def test_random_program_on_unseen_inputs(monkeypatch, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    outcomes = importlib.import_module("unseen_inputs").run_case(seed)
    assert outcomes["calls right"] or outcomes["programs ill conditioned"]
