"""Converts pretrained models on one input each, and judges the saved packages on 50 others against PyTorch.

pip install '.[lm,examples]' && python scripts/pretrained/sweep.py [NAME ...]

The speech models need the espeak-ng program.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import mlx.core as mx
import numpy as np
import ports
import samples
import torch
import transformers
from torch.overrides import TorchFunctionMode

import mlxbridge
from mlxbridge import features
from mlxbridge.accuracy import error_of, scales_of
from mlxbridge.lm.loading import load_model

# Twice the tolerance that conversion held its own inputs to.
LIMIT = 2e-2
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Subject:
    """`original` takes and gives PyTorch tensors. `read` turns a result into its transcript."""

    function: Callable
    original: Callable
    calls: list
    least_share: float = 0.95
    read: Callable | None = None
    options: dict = field(default_factory=dict)
    sizes: dict | None = None


def token_windows(name, count, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = (tokenizer(" ".join(3 * [prompt])).input_ids for prompt in samples.prompts(count))
    return [(np.resize(np.int32(row), (1, length)),) for row in ids]


def language_model(name, count):
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Subject(load_model(name), lambda ids: original(ids).logits, token_windows(name, count, 32))


def minilm(count):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    original = transformers.AutoModel.from_pretrained(name)
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenize(samples.sentences(count), padding="max_length", max_length=48, truncation=True)
    calls = [
        (np.int32([i]), np.int32([m])) for i, m in zip(batch.input_ids, batch.attention_mask, strict=True)
    ]
    return Subject(ports.bert(original), lambda *call: original(*call).last_hidden_state, calls)


def flan_t5(count):
    name = "google/flan-t5-small"
    original = transformers.T5EncoderModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = ["Translate to German: The house is wonderful.", *samples.prompts(count - 1)]
    calls = [(np.int32([tokenizer(prompt).input_ids[:8]]),) for prompt in prompts]
    return Subject(ports.t5_encoder(original, 8), lambda ids: original(ids).last_hidden_state, calls)


def vit(count):
    original = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    calls = [(photo,) for photo in samples.photos(count)]
    return Subject(ports.vit(original), lambda x: original(2 * x.movedim(-1, 1) - 1).logits, calls)


def resnet(count):
    original = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    mean, spread = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

    def classify(x):
        return original(((x - torch.tensor(mean)) / torch.tensor(spread)).movedim(-1, 1)).logits

    return Subject(ports.resnet(original, mean, spread), classify, [(x,) for x in samples.photos(count)])


def wav2vec2(count, by_transcript=False):
    original = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")

    def logits(x):
        return original((x - x.mean()) / (x.var(correction=0) + 1e-7).sqrt()).logits

    def read(logits):
        return [letter for letter, _ in itertools.groupby(np.asarray(logits)[0].argmax(-1)) if letter]

    calls = [(audio,) for audio in samples.speech(count, 1)]
    return speech_subject(ports.wav2vec2(original), logits, calls, read if by_transcript else None)


def whisper(count, by_transcript=False):
    name = "openai/whisper-tiny"
    original = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)

    def log_mel(audio):
        mel = features.mel_spectrogram(audio, samples.RATE, 400, 160, 80, pad_mode="reflect", log="db")[
            :, :-1
        ]
        return mx.maximum(mel, mel.max() - 80) / 40 + 1

    def encode(audio):
        mel = extract(audio.numpy(), sampling_rate=samples.RATE, return_tensors="pt").input_features
        return original.model.encoder(mel).last_hidden_state

    def read(states):
        encoded = transformers.modeling_outputs.BaseModelOutput(torch.from_numpy(np.array(states)))
        return original.generate(encoder_outputs=encoded, language="en", max_new_tokens=48)[0].tolist()

    function = ports.whisper_encoder(original.model.encoder, log_mel)
    calls = [(audio,) for audio in samples.speech(count, 30)]
    return speech_subject(function, encode, calls, read if by_transcript else None)


def speech_subject(function, original, calls, read):
    if read is None:
        return Subject(function, original, calls, 0.8)
    options = {"metric": lambda got, want: read(got) != read(want), "tolerance": 0}
    return Subject(function, original, calls, 0.95, read, options)


def flexible(make, sizes, count):
    """One package for the ranges in `sizes`. Every call but the first is cropped or repeated at random."""
    subject, random = make(count), np.random.default_rng(0)
    for i, call in enumerate(subject.calls[1:], 1):
        for axis, (least, most, _) in sizes.items():
            places = np.arange(int(least * (most / least) ** random.uniform()))
            call = subject.calls[i] = tuple(x.take(places, axis, mode="wrap") for x in call)
    return replace(subject, sizes=sizes, least_share=0)


SUBJECTS = {
    "smollm2": partial(language_model, SMOLLM2),
    "gpt2": partial(language_model, "openai-community/gpt2"),
    "minilm": minilm,
    "flan-t5": flan_t5,
    "vit": vit,
    "resnet": resnet,
    "wav2vec2": wav2vec2,
    "wav2vec2-transcript": partial(wav2vec2, by_transcript=True),
    "whisper": whisper,
    "whisper-transcript": partial(whisper, by_transcript=True),
    "smollm2-flexible": partial(flexible, partial(language_model, SMOLLM2), {1: (1, 512, "length")}),
    "minilm-flexible": partial(flexible, minilm, {1: (1, 512, "length")}),
    "resnet-flexible": partial(flexible, resnet, {1: (32, 640, "height"), 2: (32, 640, "width")}),
    "wav2vec2-flexible": partial(flexible, wav2vec2, {1: (400, 480_000, "samples")}),
}


class Rounded(TorchFunctionMode):
    """PyTorch with the operands and results of its layers rounded to float16, and nothing else."""

    LAYERS = frozenset({"addmm", "conv1d", "conv2d", "layer_norm", "linear"})

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in self.LAYERS:
            return function(*args, **kwargs or {})
        operands = (x.half().float() if torch.is_tensor(x) else x for x in args)
        return function(*operands, **kwargs or {}).half().float()


def judge(name, count):
    """Prints one row, and returns whether the model met its targets."""
    subject = SUBJECTS[name](count + 1)
    example, *others = subject.calls
    example = [mlxbridge.Flexible(x, subject.sizes) if subject.sizes else x for x in example]
    start = time.perf_counter()
    program = mlxbridge.convert(subject.function, *example, **subject.options)
    seconds, report = time.perf_counter() - start, program.report
    print(report)
    errors, rounded_errors, changed = [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/model.mlpackage")
        loaded = mlxbridge.load(f"{folder}/model.mlpackage")
        for call in others:
            got, want = np.asarray(loaded(*call)), subject.original(*map(torch.from_numpy, call)).numpy()
            errors.append(error_of(got, want, scales_of(want)))
            with Rounded():
                rounded = subject.original(*map(torch.from_numpy, call)).numpy()
            rounded_errors.append(error_of(rounded, want, scales_of(want)))
            changed += bool(subject.read and subject.read(got) != subject.read(want))
    transcripts = f"{changed} of {count} transcripts changed" if subject.read else ""
    print(
        f"| {name} | {report.float16_share or 0:.1%} | {report.crossings} | {np.median(errors):.1e} | "
        f"{max(errors):.1e} | {sum(error > LIMIT for error in errors)} | {np.median(rounded_errors):.1e}, "
        f"{max(rounded_errors):.1e} | {seconds:.0f} | {transcripts}\n",
        flush=True,
    )
    is_right = np.isfinite(errors).all() if subject.read else max(errors) <= LIMIT
    return is_right and (report.float16_share or 0) >= subject.least_share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SUBJECTS))
    parser.add_argument("--inputs", type=int, default=50)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Float16 | Crossings | Median | Worst | Past the limit | PyTorch, rounded | Seconds |")
    with torch.no_grad():
        missed = [name for name in options.names or SUBJECTS if not judge(name, options.inputs)]
    if missed:
        raise SystemExit(f"Missed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
