"""Judges `palette4` on SmolLM2 beside MLX's own four bits, and on ResNet-18, with inputs that it never saw.

pip install '.[lm,examples]' && python scripts/pretrained/four_bits.py [smollm2] [resnet18]
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import samples
from huggingface_hub import hf_hub_download
from scipy.special import rel_entr, softmax

import mlxbridge
from mlxbridge.files import size_of
from mlxbridge.lm.export import convert_logits
from mlxbridge.lm.loading import load_model
from mlxbridge.lm.samples import FOR_CHECKING

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
CALIBRATION_PHOTOS, UNSEEN_PHOTOS = 16, 200


def smollm2():
    model = load_model(MODEL)
    texts = (
        FOR_CHECKING,
        topics["execmodel"],
        topics["truth"] + topics["objects"],
        " ".join(samples.sentences(30)),
    )
    calls = [mx.array([model.encode(text)[:LENGTH]]) for text in texts]

    def chances(function):
        return softmax(np.concatenate([function(ids)[0] for ids in calls], dtype=np.float64), axis=-1)

    def row(name, function, size):
        found = chances(function)
        divergence = rel_entr(expected, found).sum(-1).mean()
        same = np.mean(found.argmax(-1) == expected.argmax(-1))
        print(
            f"| {name} | {size / 1e6:.1f} MB | KL {divergence:.3f} | {same:.1%} of top-1 tokens |", flush=True
        )
        return divergence

    expected = chances(model)
    with tempfile.TemporaryDirectory() as folder:
        mlx_lm.convert(str(model.folder), f"{folder}/mlx", quantize=True)
        size = Path(folder, "mlx/model.safetensors").stat().st_size
        own = row("MLX's four bits", load_model(f"{folder}/mlx"), size)
        start, cpu_start = time.perf_counter(), time.process_time()
        convert_logits(model, [LENGTH], compression="palette4").save(f"{folder}/m.mlpackage")
        seconds = time.perf_counter() - start
        print(f"Converted and verified in {seconds:.0f} s ({time.process_time() - cpu_start:.0f} s of CPU)")
        size = size_of(Path(folder, "m.mlpackage"))
        ours = row("palette4", mlxbridge.load(f"{folder}/m.mlpackage"), size)
    return size <= 80e6 and ours <= own / 2 and seconds < 600


def timm_resnet18():
    stored = mx.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: mx.contiguous(x.moveaxis(1, -1)) if x.ndim == 4 else x for name, x in stored.items()}
    mx.eval(weights)

    def unit(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        y = mx.conv2d(x, kernel, stride, kernel.shape[1] // 2) - weights[f"{norm}.running_mean"]
        return (
            y * mx.rsqrt(weights[f"{norm}.running_var"] + 1e-5) * weights[f"{norm}.weight"]
            + weights[f"{norm}.bias"]
        )

    def classify(photo):
        x = (photo - mx.array([0.485, 0.456, 0.406])) / mx.array([0.229, 0.224, 0.225])
        x = nn.MaxPool2d(3, 2, 1)(nn.relu(unit(x, "conv1", "bn1", 2)))
        for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in weights else 1
            y = nn.relu(unit(x, f"{block}.conv1", f"{block}.bn1", stride))
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride > 1 else x
            x = nn.relu(x + unit(y, f"{block}.conv2", f"{block}.bn2"))
        return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]

    return classify


def resnet18():
    classify = timm_resnet18()
    first, *photos = map(mx.array, samples.photos(1 + CALIBRATION_PHOTOS + UNSEEN_PHOTOS))
    examples, unseen = [(photo,) for photo in photos[:CALIBRATION_PHOTOS]], photos[CALIBRATION_PHOTOS:]
    program = mlxbridge.convert(classify, first, examples=examples, compression="palette4")
    # Checked against MLX, whose own convolutions are too slow on a Linux CPU for so many photographs.
    exact = mlxbridge.convert(classify, first, precision="float32")
    found, expected = (np.concatenate([function(photo) for photo in unseen]) for function in (program, exact))
    same = found.argmax(-1) == expected.argmax(-1)
    sure = softmax(expected, axis=-1).max(-1) > 0.5
    print(
        f"| ResNet-18 | {program.report.size / 1e6:.1f} MB | {same.sum()} of {same.size} labels | "
        f"{same[sure].sum()} of the {sure.sum()} that it was over 50% sure of |"
    )
    return same.mean() >= 0.9


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    subjects = {subject.__name__: subject for subject in (smollm2, resnet18)}
    if missed := [name for name in sys.argv[1:] or subjects if not subjects[name]()]:
        raise SystemExit(f"Missed a target: {', '.join(missed)}")
