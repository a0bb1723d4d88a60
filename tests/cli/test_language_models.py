"""The commands, given mlx-lm folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from small_models import save_model

import mlxbridge


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "small.v2", "llama", mx.bfloat16)


def test_several_lengths_agree_with_mlx_on_new_text(run, model):
    assert run("convert", model, "--seq-len", "8,16", "--precision", "float32").status == 0
    Path("text").write_text("\ufeffIt was late, and the café had closed.\r\n", newline="")
    found = run("verify", "small.v2.mlpackage", model, "--text", "text", "--json").json["functions"]
    assert {name: (f["tokens"], f["top1_agreement"]) for name, f in found.items()} == {
        "length_8": (39, 1),
        "length_16": (39, 1),
    }


@pytest.mark.slow
def test_a_range_of_lengths_agrees_with_mlx_on_new_text(run, model):
    assert "length 1:24" in run("convert", model, "--seq-len", "1:24", "--precision", "float32").out
    found = run("verify", "small.v2.mlpackage", model, "--tokens", 31, "--json").json["functions"]["main"]
    assert (found["tokens"], found["top1_agreement"]) == (31, 1)


@pytest.mark.parametrize("form", ["--seq-len", "--context"])
def test_verify_fails_for_another_model(run, model, form):
    run("convert", model, form, 32, "-o", "m.mlpackage", "--no-verify")
    assert run("verify", "m.mlpackage", model, "--min-agreement", 90).status == 0
    result = run("verify", "m.mlpackage", save_model(Path("other"), "llama", rope_theta=2.0))
    assert result.status == 1 and "below the required 97%" in result.out


def test_generate_streams_mlx_lms_text(run, tmp_path):
    model = save_model(tmp_path / "model", "sliding")
    template = "{{ '<user>' + messages[0].content + '<bot>' }}"
    (model / "chat_template.jinja").write_text(template)
    run("convert", model, "--context", 64, "--chunk", 8, "--precision", "float32", "-o", "m.mlpackage")
    reference = mlx_lm.load(str(model))
    shutil.rmtree(model)

    chat = run("generate", "m.mlpackage", "Hello", "--max-tokens", 32)
    assert chat.out == mlx_lm.generate(*reference, "<user>Hello<bot>", max_tokens=32) + "\n"
    raw = run("generate", "m.mlpackage", "x" * 60, "--raw", "--json")
    assert (raw.json["stop"], len(raw.json["tokens"])) == ("context", 5)
    assert "context of 64 is full" in raw.err
    assert "do not fit the context of 64" in run("generate", "m.mlpackage", "x" * 60).error
    assert "prompt is empty" in run("generate", "m.mlpackage", "", "--raw").error
    sampled = [
        run("generate", "m.mlpackage", "a", "--temperature", 2, "--seed", seed).out for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_generate_needs_a_cache_and_its_own_tokenizer(run, model):
    run("convert", model, "--seq-len", 8, "-o", "plain.mlpackage", "--no-verify")
    assert "--context" in run("generate", "plain.mlpackage", "a").error
    run("convert", model, "--context", 8, "-o", "a.mlpackage", "--no-verify")
    run("convert", save_model(Path("other"), "sliding"), "--context", 8, "-o", "b.mlpackage", "--no-verify")
    shutil.rmtree("a.tokenizer")
    assert "is missing" in run("generate", "a.mlpackage", "a").error
    assert run("generate", "a.mlpackage", "a", "--tokenizer", model).status == 0
    Path("b.tokenizer").rename("a.tokenizer")
    assert "belongs to another model" in run("generate", "a.mlpackage", "a").error


def test_a_tokenizer_folder_is_replaced_only_if_it_is_ours(run, model):
    command = "convert", model, "--context", 8, "-o", "m.mlpackage", "--no-verify"
    assert run(*command).status == run(*command).status == 0
    Path("m.tokenizer/notes.txt").write_text("mine")
    assert "did not write" in run(*command).error
    assert Path("m.tokenizer/notes.txt").read_text() == "mine"


def test_only_the_tokenizers_files_ship(run, model):
    (model / "training_data.json").write_text("[]")
    run("convert", model, "--context", 8, "-o", "m.mlpackage", "--no-verify")
    shipped = {file.name for file in Path("m.tokenizer").iterdir()}
    assert shipped == {"config.json", "mlxbridge.json", "tokenizer.json", "tokenizer_config.json"}


def test_a_length_is_held_to_the_models_positions(run):
    model = save_model(Path("short"), "llama", max_position_embeddings=16)
    assert "positions for 16 tokens, not 17" in run("convert", model, "--seq-len", 17).error
    assert "positions for 16 tokens, not 17" in run("convert", model, "--context", 17).error
    run("convert", model, "--no-verify")
    assert run("inspect", "short.mlpackage", "--json").json["metadata"]["mlxbridge.context"] == "16"


@pytest.mark.parametrize(
    ("file", "size"), [("model.safetensors", 5000), ("config.json", 50), ("tokenizer.json", 50)]
)
def test_a_damaged_model_is_named(run, model, file, size):
    os.truncate(model / file, size)
    assert f"cannot load {model}" in run("convert", model).error


def test_generate_names_a_damaged_tokenizer_or_prompt(run):
    model = save_model(Path("mon modèle"), "llama")
    run("convert", model, "--context", 8, "-o", "ça va.mlpackage", "--no-verify")
    assert run("generate", "ça va.mlpackage", "é", "--json").json["prompt_tokens"] == 2
    assert "prompt is not UTF-8" in run("generate", "ça va.mlpackage", os.fsdecode(b"\xff")).error
    os.truncate("ça va.tokenizer/tokenizer.json", 50)
    assert "cannot load the tokenizer in ça va.tokenizer" in run("generate", "ça va.mlpackage", "a").error


@pytest.mark.parametrize("options", [[], ["--trust-remote-code"]])
def test_without_mlx_lm_the_error_says_to_install_it(run, monkeypatch, options):
    for name in ("mlx_lm", "mlx_lm.utils", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install mlx-lm" in run("convert", "nobody/nothing", *options).error


def test_a_missing_model_is_one_line(tmp_path):
    command = [sys.executable, "-m", "mlxbridge", "convert", "nobody/nothing"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("mlxbridge: error: nobody/nothing is not a folder")
    assert done.stderr.count("\n") == 1


def test_converting_does_not_import_transformers(model, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "mlxbridge", "convert", model, "--seq-len", "4"]
    done = subprocess.run([*command, "--no-verify"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "transformers" not in done.stderr


def test_a_models_code_runs_only_on_request(run, model):
    (model / "own.py").write_text(
        "open('ran', 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs"
    )
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    assert "--trust-remote-code" in run("convert", model, "--seq-len", 4).error
    assert not Path("ran").exists()
    assert run("convert", model, "--seq-len", 4, "--trust-remote-code").status == 0
    assert Path("ran").exists()


def test_a_tokenizers_code_runs_only_on_request(run, model, tmp_path):
    run("convert", model, "--context", 8, "-o", "m.mlpackage", "--no-verify")
    (model / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "open('ran', 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    command = ["generate", "m.mlpackage", "a", "--tokenizer", str(model)]
    assert "--trust-remote-code" in run(*command).error
    assert not Path("ran").exists()
    # In a process of its own, since transformers copies the code to a cache that it picks on import.
    cache = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run(
        [sys.executable, "-m", "mlxbridge", *command, "--trust-remote-code"], env=cache, check=True
    )
    assert Path("ran").exists()


@pytest.mark.filterwarnings("ignore::mlxbridge.coreml.runner.SimulatorWarning")
def test_a_quantised_model_keeps_its_size_or_fits_the_neural_engine(run, model):
    mlx_lm.convert(str(model), "four_bits", quantize=True, q_group_size=32)
    sizes, shares = [], []
    for options in ([], ["--compress", "keep"]):
        result = run("convert", "four_bits", "--seq-len", 8, "-o", "m.mlpackage", "--json", *options).json
        assert result["verification"]["error"] < 0.02
        sizes.append(result["weights"][0]["stored_bytes"])
        (segment,) = run("inspect", "m.mlpackage", "--json").json["functions"]["main"]["segments"]
        shares.append(segment["neural_engine_estimate"]["share_of_work"])
    assert sizes[1] < 0.4 * sizes[0]
    assert shares[0] > 0.99 and shares[1] < 0.1
    assert mlxbridge.load("m.mlpackage").outputs[0].name == "logits"


def save_adapter(model_folder, kind):
    """As mlx_lm.lora saves one. Returns the adapted model as mlx-lm runs it."""
    keys = ["self_attn.q_proj", "mlp.down_proj", "model.embed_tokens"]
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.1, "keys": keys}
    model = mlx_lm.utils.load_model(model_folder)[0]
    model.freeze()
    linear_to_lora_layers(model, 1, settings, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    Path("adapter").mkdir()
    mx.save_safetensors(
        "adapter/adapters.safetensors", {k: x + 0.1 * mx.random.normal(x.shape) for k, x in trained}
    )
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": settings}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    adapted = mlx_lm.utils.load_adapters(mlx_lm.utils.load_model(model_folder)[0], "adapter")
    adapted.set_dtype(mx.float32)
    return adapted.eval()


@pytest.mark.parametrize(("kind", "is_quantised"), [("lora", False), ("dora", False), ("lora", True)])
def test_an_adapter_is_part_of_the_package(run, model, kind, is_quantised):
    if is_quantised:
        mlx_lm.convert(str(model), "four_bits", quantize=True, q_group_size=32)
        model = Path("four_bits")
    adapted, ids = save_adapter(model, kind), mx.arange(8)[None]
    options = "--seq-len", 8, "--precision", "float32", "-o", "m.mlpackage"
    assert run("convert", model, "--adapter-path", "adapter", *options).status == 0
    expected = adapted(ids)
    assert mx.abs(mlxbridge.load("m.mlpackage")(ids) - expected).max() < 3e-3 * mx.abs(expected).max()
    assert run("verify", "m.mlpackage", model, "--adapter-path", "adapter", "--tokens", 32).status == 0
    assert run("verify", "m.mlpackage", model, "--tokens", 32).status == 1


def test_an_adapter_that_does_not_fit_is_named(run, model):
    assert "nowhere does not exist" in run("convert", model, "--adapter-path", "nowhere").error
    assert "no adapter_config.json" in run("convert", model, "--adapter-path", model).error
    save_adapter(save_model(Path("other"), "llama", intermediate_size=32), "lora")
    assert "cannot load the adapter in adapter" in run("convert", model, "--adapter-path", "adapter").error
    assert "is for language models" in run("convert", "f.py:f", "--adapter-path", "adapter").error


def test_a_model_too_large_for_an_iphone_is_split_unless_one_package_is_asked_for(run, model, monkeypatch):
    monkeypatch.setattr("mlxbridge.coreml.neural_engine.IPHONE_BYTES", 100_000)
    options = "--context", 32, "--no-verify"
    assert "It is in 2 parts" in run("convert", model, *options).out
    assert "name the output m.mlxbridge" in run("convert", model, *options, "-o", "m.mlpackage").err
    whole, parts = (run("generate", name, "Hello").out for name in ("m.mlpackage", "small.v2.mlxbridge"))
    assert whole == parts and len(whole) > 9
    assert run("inspect", "small.v2.mlxbridge").out.count("position: int32 [1]") == 6


@pytest.mark.slow
@pytest.mark.parametrize("form", ["--seq-len", "--context"])
def test_four_bits_are_calibrated_and_later_held_to_their_loss(run, tmp_path, form):
    model = save_model(tmp_path / "model", "llama", mx.bfloat16, hidden_size=128, tie_word_embeddings=True)
    Path("mine.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    options = (
        form,
        64,
        "--compress",
        "palette4",
        "--example",
        "mine.txt",
        "--tolerance",
        1,
        "-o",
        "m.mlpackage",
    )
    result = run("convert", model, *options)
    assert "text that it was not calibrated on, its KL divergence" in result.out, result.err
    assert "that its compression allows" in run("verify", "m.mlpackage", model).out
    assert run("verify", "m.mlpackage", model).status == 0
    assert run("verify", "m.mlpackage", model, "--min-agreement", 100).status == 1
    other = save_model(Path("other"), "llama", hidden_size=128, tie_word_embeddings=False)
    assert run("verify", "m.mlpackage", other).status == 1
