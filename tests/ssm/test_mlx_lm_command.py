"""`mlxbridge mlx-lm`, on a small Qwen3.5."""

import json
import sys

import pytest
from mlx_lm import cli as mlx_lm_cli
from small_models import save_model
from ssm.small_recurrent_models import configuration

from mlxbridge.cli import main
from mlxbridge.op import recording

pytestmark = pytest.mark.usefixtures("generic_builds", "uncompiled")


def run(*arguments):
    with recording() as ran:
        assert main(["mlx-lm", *map(str, arguments)]) == 0
    return {op for op, _ in ran}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", "llama", **configuration("qwen3_5") | {"vocab_size": 256})


def test_generate_prints_what_mlx_lm_does(model, capsys, monkeypatch):
    arguments = ["generate", "--model", str(model), "--prompt", "A short prompt", "-m", "8", "--verbose", "F"]
    monkeypatch.setattr(sys, "argv", ["mlx_lm", *arguments])
    mlx_lm_cli.main()
    expected = capsys.readouterr().out
    assert "gated_delta_scan" in run(*arguments)
    assert capsys.readouterr().out == expected and expected.strip()


def test_lora_trains_on_the_kernels(model, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "Some text to learn."}))
    options = ["--data", tmp_path, "--adapter-path", tmp_path, "--iters", 1, "--batch-size", 1]
    ran = run("lora", "--train", "--model", model, "--num-layers", 2, *options)
    assert "gated_delta_scan.backward" in ran and (tmp_path / "adapters.safetensors").exists()


def test_help_is_that_of_mlx_lm(capsys):
    own_arguments = sys.argv
    with pytest.raises(SystemExit, match="0"):
        run("server", "--help")
    assert "usage: mlxbridge mlx-lm server" in capsys.readouterr().out and sys.argv is own_arguments
