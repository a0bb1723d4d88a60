"""The examples that convert published models, run whole. They download from Hugging Face."""

import runpy
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

import mlxbridge

pytestmark = pytest.mark.slow


def example(name, *needs):
    for module in ("torch", "transformers", *needs):
        pytest.importorskip(module)
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_sentence_embeddings(tmp_path, capsys):
    main = example("sentence_embeddings", "mlx_vlm")["main"]
    assert main(["Which planet is the biggest?", "", "word " * 400, "-o", str(tmp_path / "m.mlpackage")])
    assert "Jupiter" in capsys.readouterr().out.partition("biggest?\n")[2].splitlines()[0]


def test_photo_classifier(tmp_path, capsys):
    main = example("photo_classifier", "mlxim", "skimage")["main"]
    # As a phone saves it: on its side, with a tag that says so.
    tags = Image.Exif()
    tags[0x0112] = 6
    cup = Image.fromarray(pytest.importorskip("skimage.data").coffee())
    cup.rotate(90, expand=True).save(tmp_path / "cup.jpg", exif=tags)
    assert main([str(tmp_path / "cup.jpg"), "-o", str(tmp_path / "r.mlpackage")])
    assert "cup.jpg: espresso" in capsys.readouterr().out


def small_whisper(folder):
    """Random weights, with the real tokenizer and rules."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name = "openai/whisper-tiny"
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in layers.items()}
    config = transformers.WhisperConfig.from_pretrained(name, d_model=32, init_std=0.2, **sizes)
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    model.half().save_pretrained(folder)
    transformers.WhisperProcessor.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="no espeak-ng")
def test_whisper(tmp_path, capsys):
    whisper = example("whisper", "mlx_audio", "soundfile")
    model, package = small_whisper(tmp_path / "whisper"), str(tmp_path / "w.mlpackage")
    speech = np.asarray(whisper["spoken"]("en-gb", "This was not in the example."))
    wavfile.write(tmp_path / "stereo.wav", 22_050, np.int16(np.stack([speech, speech / 2], 1) * 30_000))
    whisper["main"]([str(tmp_path / "stereo.wav"), "--model", model, "-o", package])

    # Random weights have near ties, after one of which two transcripts part for good.
    ours, theirs = (capsys.readouterr().out.partition("Package:")[2]).split("PyTorch:")
    assert len(set(ours[:60].split())) > 3 and ours[:60] == theirs[:60]
    assert list(mlxbridge.load(package).functions) == ["encode", "decode"]


def test_a_long_recording_is_cut_in_its_pauses():
    audio = mx.ones(70 * 16_000)
    for second in (24, 51):
        audio[second * 16_000 : (second + 1) * 16_000] = 0
    windows = example("whisper", "mlx_audio", "soundfile")["windows"](audio)
    assert [window.size / 16_000 for window in windows] == [24, 27, 19]
