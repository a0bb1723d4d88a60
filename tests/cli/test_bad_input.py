"""Sources, sizes and prompts that the commands must refuse in one line, or read as the clean ones."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from small_models import save_model

from mlxbridge.cli import main

LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert"},
        {"model_type": "t5"},
        {"model_type": "whisper"},
        {"architecture": "resnet18"},
        None,
    ],
)
def test_a_hub_id_of_another_kind_points_to_the_examples(run, monkeypatch, tmp_path, config):
    asked = []

    def download(source, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path

    if config:
        Path("config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    line = run("convert", "someone/model").error
    assert "mlxbridge.convert" in line and "someone/model" in line and len(line) < 400
    assert asked == ["*.json"]
    named = [word.rstrip(",") for word in line.split() if word.startswith("examples/")]
    assert len(named) == 3 and all((Path(__file__).parents[2] / name).is_file() for name in named)


def test_weights_under_other_names_are_counted_not_listed(run):
    file = save_model(Path("model"), "llama") / "model.safetensors"
    weights = mx.load(file)
    mx.eval(weights)
    mx.save_safetensors(file, {f"transformer.{name}": x for name, x in weights.items()})
    line = run("convert", "model").error
    assert "21 of its weights, such as transformer.lm_head.weight," in line
    assert "examples/whisper.py" in line and len(line) < 500


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_position_embeddings": 512.0}, '"max_position_embeddings" must be a whole number, not 512.0'),
        ({"max_position_embeddings": "2048"}, '"max_position_embeddings" must be a whole number, not "2048"'),
        ({"hidden_size": 64.0}, '"hidden_size" must be a whole number'),
        ({"num_key_value_heads": "2"}, '"num_key_value_heads" must be a whole number'),
        ({"num_hidden_layers": [2]}, '"num_hidden_layers" must be a whole number'),
        ({"rms_norm_eps": "1e-5"}, '"rms_norm_eps" must be a number'),
        ({"rope_traditional": "false"}, '"rope_traditional" must be true or false'),
        ({"rope_scaling": "linear"}, '"rope_scaling" must be an object'),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, '"rope_scaling.factor" must be a number'),
        ({"quantization": {"bits": 4.0, "group_size": 64}}, '"quantization.bits" must be a whole number'),
        ({"vocab_size": None}, '"vocab_size" must be a whole number, not null'),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(run, changes, message):
    assert message in run("convert", with_config(save_model(Path("model"), "llama"), **changes)).error


def test_settings_as_published_models_give_them_are_taken(run):
    changes = {"rope_theta": 500, "head_dim": None, "rope_scaling": None, "attention_bias": 0, "unknown": "1"}
    model = with_config(save_model(Path("model"), "llama"), **changes)
    assert run("convert", model, "--seq-len", 4, "--no-verify").status == 0


@pytest.mark.parametrize("text", ["[]", "\ufeff{}", ""])
def test_a_config_that_is_no_object_is_named(run, text):
    (save_model(Path("model"), "llama") / "config.json").write_text(text, encoding="utf-8")
    assert "config.json" in run("convert", "model").error


_CAPPED = """
import contextlib, io, json, resource, sys
import mlx_lm
from mlxbridge.cli import main

if sys.platform == "linux":
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**31, -1))
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(command.split())
"""


@pytest.mark.slow
def test_every_size_has_a_limit_that_takes_no_memory(tmp_path):
    save_model(tmp_path / "m", "llama", rope_scaling=LLAMA_3, max_position_embeddings=10**10)
    forms = [
        *(f"convert m {option} N" for option in ("--context", "--seq-len", "--chunk")),
        "convert m --seq-len 4,N",
        "convert f.py:f --inputs 1xN",
        "convert f.py:f --inputs 0xN:int32",
        "convert f.py:f --example NxN",
        "verify p.mlpackage m --tokens N",
        "verify p.mlpackage f.py:f --inputs N",
        "generate p.mlpackage hello --max-tokens N0",
    ]
    commands = [form.replace("N", str(size)) for form in forms for size in (10**9, 2**31, 10**400)]
    commands.append("convert m --seq-len " + ",".join(map(str, range(1, 200))))
    done = subprocess.run(
        [sys.executable, "-c", _CAPPED, *commands], cwd=tmp_path, capture_output=True, text=True
    )
    lines = done.stderr.splitlines()
    assert done.returncode == 0 and len(lines) == len(commands)
    assert all("the limit of" in line for line in lines), lines


def test_stretched_positions_have_an_end_too(run):
    model = save_model(
        Path("m"), "llama", rope_scaling={"type": "linear", "factor": 4}, max_position_embeddings=8
    )
    assert "positions for 32 tokens, not 33" in run("convert", model, "--context", 33).error


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model = save_model(folder / "model", "llama")
    (model / "chat_template.jinja").write_text("{{ '<é>' + messages[0].content }}", encoding="utf-8")
    assert main(["convert", str(model), "--context", "64", "--no-verify", "-o", f"{folder}/m.mlpackage"]) == 0
    return folder / "m.mlpackage"


@pytest.fixture
def piped(run, chat, monkeypatch):
    def command(data, encoding="utf-8"):
        stdin = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape", newline="\n")
        monkeypatch.setattr(sys, "stdin", stdin)
        return run("generate", chat, "-", "--json", "--max-tokens", 4)

    return command


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        ("\ufeffça\nva", "utf-8"),
        ("ça\r\nva", "utf-8"),
        ("ça\rva", "utf-8"),
        ("ça\nva", "ascii"),
        ("ça\nva", "cp1252"),
    ],
)
def test_a_piped_prompt_reads_as_the_clean_one(run, chat, piped, data, encoding):
    clean = run("generate", chat, "ça\nva", "--json", "--max-tokens", 4).json
    found = piped(data.encode(), encoding).json
    assert (found["prompt_tokens"], found["tokens"]) == (10, clean["tokens"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((data, "the prompt is empty") for data in (b"", b"\r\n", "\ufeff".encode())),
        ("ça".encode("utf-16"), "not UTF-8"),
        ("ça".encode("cp1252"), "not UTF-8"),
        (b"a" * 10**6, "do not fit the context of 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_piped_prompt_that_is_no_text_is_refused(piped, data, message):
    assert message in piped(data).error


@pytest.mark.slow
def test_an_ascii_locale_changes_nothing(run, chat):
    expected = run("generate", chat, "ça", "--max-tokens", 8).out
    assert not expected.isascii()
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "mlxbridge", "generate", chat, "ça", "--max-tokens", "8"]
    assert subprocess.run(command, env=locale, capture_output=True, check=True).stdout == expected.encode()
