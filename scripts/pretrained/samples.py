"""Seeded inputs, from text and photographs in installed packages and from the espeak-ng voice."""

import io
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from skimage import data

RATE = 16_000
_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "moon", "hubble_deep_field")
_TASKS = ("Translate to German: ", "Summarize: ", "Answer the question: ", "", "Is this true? ")


def sentences(count):
    prose = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,160}\.", prose)))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))[:count]]


def prompts(count):
    return [_TASKS[i % len(_TASKS)] + sentence for i, sentence in enumerate(sentences(count))]


def photos(count):
    """Crops of [1, 224, 224, 3] in 0..1, some of them dim."""
    random = np.random.default_rng(0)
    for i in range(count):
        photo = Image.fromarray(getattr(data, _PHOTOS[i % len(_PHOTOS)])()).convert("RGB")
        side = int(min(photo.size) * random.uniform(0.4, 1))
        left, top = (random.integers(size - side + 1) for size in photo.size)
        crop = photo.resize((224, 224), box=(left, top, left + side, top + side))
        yield np.asarray(crop, np.float32)[None] / np.float32(255 / random.choice([1, 1, 0.5, 0.1]))


def speech(count, seconds):
    """[1, samples] in several voices, at levels 40 dB apart, over faint noise."""
    random = np.random.default_rng(0)
    for i, sentence in enumerate(sentences(count)):
        voice = f"en-{('us', 'gb')[i % 2]}+{('m1', 'f2', 'm3', 'f4', 'm7')[i % 5]}"
        command = ["espeak-ng", "--stdout", "--stdin", "-s", "150", "-v", voice]
        spoken = subprocess.run(command, input=sentence.encode(), capture_output=True, check=True).stdout
        rate, samples = wavfile.read(io.BytesIO(spoken))
        audio = resample_poly(samples / 32768, RATE, rate)[: seconds * RATE]
        audio = (audio + 1e-3 * random.standard_normal(audio.size)) * 10 ** (random.uniform(-2, 0) * bool(i))
        yield np.pad(audio, (0, seconds * RATE - audio.size)).astype(np.float32)[None]
