"""The commands, on an .aimodel."""

from pathlib import Path

import mlx_lm
import pytest
from small_models import save_model

pytest.importorskip("coreai")


def test_a_language_model_converts_verifies_and_generates(run, tmp_path):
    model = save_model(tmp_path / "model", "llama")
    converted = run(
        "convert", model, "--context", 32, "--chunk", 8, "--precision", "float32", "-o", "m.aimodel"
    )
    assert "Run by Core AI in float32" in converted.out
    assert "Run by Core AI" in run("verify", "m.aimodel", model, "--tokens", 24).out
    generated = run("generate", "m.aimodel", "Hello there", "--raw", "--max-tokens", 8)
    assert generated.out == mlx_lm.generate(*mlx_lm.load(str(model)), "Hello there", max_tokens=8) + "\n"
    inspected = run("inspect", "m.aimodel").out
    assert "Segment 1 runs in Core AI" in inspected and "input_ids: int32 [1, 8]" in inspected


def test_the_format_names_the_output_and_must_suit_it(run):
    Path("f.py").write_text("import mlx.core as mx\nf = lambda: mx.sin\n")
    convert = "convert", "f.py:f", "--inputs", "3", "--format", "coreai"
    assert run(*convert, "--json").json["output"] == "f.aimodel"
    assert run(*convert, "-o", "f.mlxbridge", "--json").json["functions"] == {"main": ["coreai"]}
    assert "is saved as .aimodel" in run(*convert, "-o", "f.mlpackage").error
    (segment,) = run("inspect", "f.mlxbridge", "--json").json["functions"]["main"]["segments"]
    assert segment["ops"] == {"sin": 1}
