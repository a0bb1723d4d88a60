"""Whisper from audio to text, as one Core ML package with an encoder and a decoder.

The model code is mlx-audio's. The package is converted with one synthetic sentence, then loaded again to
transcribe other speech, which is checked against the PyTorch original. The synthetic voice is espeak-ng's.

pip install '.[examples]' && python examples/whisper.py [RECORDING.wav ...] [-o whisper.mlpackage]
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import soundfile
import torch
from mlx.utils import tree_flatten
from mlx_audio.stt.models.whisper.audio import N_SAMPLES, SAMPLE_RATE, log_mel_spectrogram, pad_or_trim
from mlx_audio.stt.utils import load
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    logging,
)

import mlxbridge
from mlxbridge import Example, KVCache, signal
from mlxbridge.cache import Entries

# The most tokens for 30 seconds. Whisper itself stops at 224, after its prompt.
SLOTS = 256
# Float16 may turn a near tie between two words.
LEAST_AGREEMENT = 0.9
EXAMPLE = "en-us", "The birch canoe slid on the smooth planks, and we glued the sheet to the blue background."
UNSEEN = [
    ("en-gb", "Please call me back tomorrow morning, because the meeting has been moved."),
    ("en-us+f2", "There are seven days in a week, and twelve months in a year."),
    ("es", "Buenos días. Me gustaría comprar un billete para el tren de las nueve."),
]


def split_heads(attention: nn.Module, x: mx.array) -> mx.array:
    return mx.unflatten(x, -1, (attention.n_head, -1)).swapaxes(1, 2)


def entries(attention: nn.Module, x: mx.array) -> Entries:
    return Entries(split_heads(attention, attention.key(x)), split_heads(attention, attention.value(x)))


def attend(attention: nn.Module, x: mx.array, context: Entries, mask: mx.array | None = None) -> mx.array:
    queries = split_heads(attention, attention.query(x))
    y = mx.fast.scaled_dot_product_attention(queries, *context, scale=queries.shape[-1] ** -0.5, mask=mask)
    return attention.out(y.swapaxes(1, 2).flatten(2))


def encode(model: nn.Module, audio: mx.array) -> list[Entries]:
    """From 30 seconds to the keys and values that each layer of the decoder reads of them."""
    features = model.encoder(log_mel_spectrogram(audio, model.dims.n_mels)[None].astype(model.dtype))
    return [entries(block.cross_attn, features) for block in model.decoder.blocks]


def decode(model: nn.Module, token: mx.array, cache: KVCache, heard: list[Entries]) -> dict:
    """One token through mlx-audio's layers. Its own loop over them needs a cache that grows."""
    decoder, layers = model.decoder, cache.layers()
    x = decoder.token_embedding(token) + decoder.positional_embedding[cache.position]
    for block, layer, context in zip(decoder.blocks, layers, heard, strict=True):
        normed = block.attn_ln(x)
        x += attend(
            block.attn, normed, layer.update_and_fetch(*entries(block.attn, normed)), layer.make_mask(1)
        )
        x += attend(block.cross_attn, block.cross_attn_ln(x), context)
        x += block.mlp2(nn.gelu(block.mlp1(block.mlp_ln(x))))
    logits = decoder.token_embedding.as_linear(decoder.ln(x))[0, 0]
    return {"logits": logits, "new": [layer.new for layer in layers]}


def relative_rms(got: object, want: object) -> float:
    """The largest difference is a poor measure here: any rounding, MLX's too, moves a few outliers."""
    pairs = zip(tree_flatten(got), tree_flatten(want), strict=True)
    arrays = [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for (_, a), (_, b) in pairs]
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in arrays)


def convert(name: str, path: str) -> None:
    model, rules = load(name), GenerationConfig.from_pretrained(name)
    dims = model.dims
    sizes = {
        "layers": dims.n_text_layer,
        "heads": dims.n_text_head,
        "size": dims.n_text_state // dims.n_text_head,
    }
    audio = pad_or_trim(spoken(*EXAMPLE))
    heard = encode(model, audio)

    # The decoder's example is a real step, with the prompt and some words in the cache.
    cache = KVCache.zeros(slots=SLOTS, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(name, language="en", task="transcribe")
    *earlier, last = tokenizer.encode(EXAMPLE[1])[:12]
    for token in earlier:
        cache.append(decode(model, mx.array([[token]]), cache, heard)["new"])

    functions = {
        "encode": Example(partial(encode, model), [audio]),
        "decode": Example(partial(decode, model), [mx.array([[last]]), cache, heard]),
    }
    metadata = {"cache": json.dumps(sizes), "rules": rules.to_json_string()}
    program = mlxbridge.convert_functions(
        functions, metric=relative_rms, tolerance=0.02, metadata=metadata, progress=print
    )
    program.save(path)
    print(program.report)


def transcribe(program: mlxbridge.Program, audio: mx.array) -> list[int]:
    """The likeliest tokens for up to 30 seconds. This loop is all that an app has to write."""
    rules = json.loads(program.metadata["rules"])
    cache = KVCache.zeros(slots=SLOTS, **json.loads(program.metadata["cache"]))
    heard = program["encode"](pad_or_trim(audio))

    def read(token: int) -> np.ndarray:
        result = program["decode"](mx.array([[token]]), cache, heard)
        cache.append(result["new"])
        return np.array(result["logits"])

    logits = read(rules["decoder_start_token_id"])
    if rules["is_multilingual"]:
        read(max(rules["lang_to_id"].values(), key=logits.__getitem__))
        read(rules["task_to_id"]["transcribe"])
    logits = read(rules["no_timestamps_token_id"])
    logits[rules["begin_suppress_tokens"]] = -np.inf
    tokens = []
    while cache.position.item() < SLOTS:
        logits[rules["suppress_tokens"]] = -np.inf
        if (token := int(logits.argmax())) == rules["eos_token_id"]:
            break
        tokens.append(token)
        logits = read(token)
    return tokens


def windows(audio: mx.array) -> Iterator[mx.array]:
    """Pieces of up to 30 seconds, each cut at the quietest tenth of a second among its last ten."""
    tenth = SAMPLE_RATE // 10
    while audio.size > N_SAMPLES:
        start = N_SAMPLES - 100 * tenth
        cut = start + tenth * audio[start:N_SAMPLES].reshape(-1, tenth).square().sum(1).argmin().item()
        yield audio[:cut]
        audio = audio[cut:]
    yield audio


def recording(file: str | io.BytesIO) -> mx.array:
    samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return signal.resample_poly(samples.mean(1), SAMPLE_RATE, rate)


def spoken(voice: str, text: str) -> mx.array:
    command = ["espeak-ng", "--stdout", "--stdin", "-s", "150", "-v", voice]
    return recording(
        io.BytesIO(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    )


def in_pytorch(name: str) -> Callable[[mx.array], list[int]]:
    logging.set_verbosity_error()
    original = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extractor = WhisperFeatureExtractor.from_pretrained(name)

    def run(audio: mx.array) -> list[int]:
        features = extractor(np.asarray(audio), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        return original.generate(features, max_new_tokens=SLOTS - 4)[0].tolist()

    return run


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", nargs="*", help="WAV, FLAC or MP3 files (default: synthetic speech)")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hugging Face id or a folder")
    parser.add_argument("-o", "--output", default="whisper.mlpackage")
    options = parser.parse_args(arguments)
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng speaks the example: `brew install espeak-ng`, or `apt install espeak-ng`")
    try:
        clips = list(map(recording, options.recordings)) or [spoken(*sentence) for sentence in UNSEEN]
    except soundfile.LibsndfileError as error:
        parser.error(str(error))

    convert(options.model, options.output)
    program = mlxbridge.load(options.output)
    tokenizer, original = AutoTokenizer.from_pretrained(options.model), in_pytorch(options.model)
    tokens, expected = [], []
    for audio in (window for clip in clips for window in windows(clip)):
        ours, theirs = transcribe(program, audio), original(audio)
        print(f"Package:{tokenizer.decode(ours, skip_special_tokens=True)}")
        print(f"PyTorch:{tokenizer.decode(theirs, skip_special_tokens=True)}")
        tokens += ours
        expected += theirs
    agreement = SequenceMatcher(a=tokens, b=expected, autojunk=False).ratio()
    print(f"Of PyTorch's {len(expected)} tokens, {agreement:.1%} agree.")
    return agreement >= LEAST_AGREEMENT


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
