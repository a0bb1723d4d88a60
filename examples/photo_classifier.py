"""ResNet-50 as a Core ML classifier that takes a photo and names what is in it.

The model code is mlx-image's, and the weights are microsoft/resnet-50. The package is converted with one
photo, then loaded again to label others, and its probabilities are checked against the PyTorch original.

pip install '.[examples]' && pip install --no-deps mlx-image   # it pins an old MLX, which it does not need
python examples/photo_classifier.py [PHOTO ...] [-o resnet50.mlpackage]
"""

import argparse
import re
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from mlxim.model.resnet.resnet import Bottleneck, ResNet
from PIL import Image, ImageOps
from skimage import data
from transformers import ResNetForImageClassification

import mlxbridge

SIZE = 224, 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# Where two classes are close, as in a dim photo, float16 moves several hundredths between them.
LARGEST_DIFFERENCE = 0.1
UNSEEN = "chelsea", "coffee", "rocket", "camera", "clock"
# From Hugging Face's names for the weights to mlx-image's, in this order.
RENAMINGS = {
    r"^resnet\.embedder\.embedder\.convolution": "conv1",
    r"^resnet\.embedder\.embedder\.normalization": "bn1",
    r"^resnet\.encoder\.stages\.(\d)": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.layers.0",
    r"shortcut\.normalization": "downsample.layers.1",
    r"^classifier\.1": "fc",
}


def in_mlx(original: ResNetForImageClassification) -> nn.Module:
    weights = []
    for name, tensor in original.state_dict().items():
        for pattern, replacement in RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            weights.append((name, mx.array((tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).numpy())))
    return ResNet(Bottleneck, original.config.depths, original.config.num_labels).load_weights(weights).eval()


def convert(model: nn.Module, labels: list[str], path: str) -> None:
    def probabilities(image: mx.array) -> mx.array:
        return mx.softmax(model((image / 255 - mx.array(MEAN)) / mx.array(DEVIATION)), axis=-1)

    program = mlxbridge.convert(
        mlxbridge.Classifier(probabilities, labels),
        mlxbridge.Image(cropped(Image.fromarray(data.astronaut()))),
        metadata={"description": "Names the main object in a photo, among ImageNet's classes."},
    )
    program.save(path)
    print(program.report)


def cropped(photo: Image.Image) -> Image.Image:
    """Upright, and cut to the middle square, as Vision does for an app."""
    return ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), SIZE)


def in_pytorch(original: ResNetForImageClassification, photo: Image.Image) -> np.ndarray:
    pixels = (np.asarray(photo, np.float32) / 255 - MEAN) / DEVIATION
    with torch.no_grad():
        return original(torch.from_numpy(pixels).movedim(-1, 0)[None]).logits[0].softmax(0).numpy()


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="*", help="image files (default: some from scikit-image)")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a Hugging Face id or a folder")
    parser.add_argument("-o", "--output", default="resnet50.mlpackage")
    options = parser.parse_args(arguments)
    try:
        photos = {path: cropped(Image.open(path)) for path in options.photos}
    except OSError as error:
        parser.error(str(error))
    photos = photos or {name: cropped(Image.fromarray(getattr(data, name)())) for name in UNSEEN}
    original = ResNetForImageClassification.from_pretrained(options.model)
    labels = [original.config.id2label[i] for i in range(original.config.num_labels)]

    convert(in_mlx(original), labels, options.output)
    program, differences = mlxbridge.load(options.output), []
    for name, photo in photos.items():
        label, scores = program(photo)
        expected = in_pytorch(original, photo)
        print(f"{name}: {label} ({scores[label]:.1%})")
        print(f"    PyTorch: {labels[expected.argmax()]} ({expected.max():.1%})")
        differences.append(np.abs(list(scores.values()) - expected).max())
    largest = np.max(differences)
    print(f"Over {len(photos)} photos, no probability differs from PyTorch's by more than {largest:.4f}.")
    return largest <= LARGEST_DIFFERENCE


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
