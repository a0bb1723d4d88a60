"""openai/whisper-tiny's encoder with its log-mel front end, as one Core ML package that takes a waveform.

It is checked against the PyTorch original, fed by Hugging Face's own feature extractor. In the
simulator, the search for the ops that need float32 takes a minute or two.

pip install '.[examples]' && python examples/whisper_encoder.py [--audio FILE.wav] [-o whisper.mlpackage]
"""

import argparse

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from scipy.io import wavfile
from transformers import WhisperFeatureExtractor, WhisperModel

import mlxbridge
from mlxbridge import features, signal

MODEL = "openai/whisper-tiny"
RATE, SAMPLES = 16_000, 30 * 16_000
WIDTH, HEADS = 384, 6
LIMIT = 2e-2


def log_mel(waveform: mx.array) -> mx.array:
    decibels = features.mel_spectrogram(waveform, RATE, 400, 160, 80, pad_mode="reflect", log="db")[:, :-1]
    return mx.maximum(decibels, decibels.max(axis=(1, 2), keepdims=True) - 80) / 40 + 1


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.k_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (mx.unflatten(project(x), -1, (HEADS, -1)).swapaxes(1, 2) for project in projections)
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)
        return self.out_proj(y.swapaxes(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x: mx.array) -> mx.array:
        x = x + self.self_attn(self.self_attn_layer_norm(x))
        return x + self.fc2(nn.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    """From 30 seconds at 16 kHz, [batch, 480000], to [batch, 1500, 384]."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(80, WIDTH, 3, 1, 1), nn.Conv1d(WIDTH, WIDTH, 3, 2, 1)
        self.embed_positions = nn.Embedding(1500, WIDTH)
        self.layers = [Block() for _ in range(4)]
        self.layer_norm = nn.LayerNorm(WIDTH)

    def __call__(self, waveform: mx.array) -> mx.array:
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(log_mel(waveform))))) + self.embed_positions.weight
        for block in self.layers:
            x = block(x)
        return self.layer_norm(x)


def ported(original: torch.nn.Module) -> Encoder:
    weights = [
        (name, mx.array((tensor.movedim(1, -1) if tensor.ndim == 3 else tensor).numpy()))
        for name, tensor in original.state_dict().items()
    ]
    return Encoder().load_weights(weights).eval()


def humming(seed: int) -> np.ndarray:
    """Twenty seconds of a gliding, pulsing voice-like tone over faint noise."""
    random, t = np.random.default_rng(seed), np.arange(20 * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(random.uniform(110, 220) + 30 * np.sin(random.uniform(1, 3) * t)) / RATE
    voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(random.uniform(6, 10) * t) ** 2
    return 0.1 * voice + 0.002 * random.standard_normal(t.size)


def recording(path: str) -> np.ndarray:
    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        samples = np.interp(samples, [limits.min, limits.max + 1], [-1, 1])
    return np.asarray(signal.resample_poly(samples.reshape(len(samples), -1).mean(1), RATE, rate))


def thirty_seconds(samples: np.ndarray) -> np.ndarray:
    return np.pad(samples[:SAMPLES], (0, max(0, SAMPLES - len(samples)))).astype(np.float32)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", help="a WAV file to check with (default: a synthetic voice)")
    parser.add_argument("-o", "--output", default="whisper.mlpackage")
    options = parser.parse_args()
    waveform = thirty_seconds(recording(options.audio) if options.audio else humming(seed=1))
    original = WhisperModel.from_pretrained(MODEL).encoder

    # The encoder turns a few frames into huge outliers, so conversion keeps part of it in float32.
    example = mx.array(thirty_seconds(humming(seed=0)))
    program = mlxbridge.convert(ported(original), example, progress=print)
    program.save(options.output)
    print(program.report)

    result = np.asarray(mlxbridge.load(options.output)(waveform))
    mel = WhisperFeatureExtractor.from_pretrained(MODEL)(waveform, sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        expected = original(mel.input_features).last_hidden_state.numpy()
    error = np.abs(result - expected).max() / np.abs(expected).max()
    rms = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    print(f"{options.output} differs from PyTorch by at most {error:.1e} of the peak, and {rms:.1e} in RMS.")
    if not error <= LIMIT:
        raise SystemExit(f"That is more than {LIMIT}.")


if __name__ == "__main__":
    main()
