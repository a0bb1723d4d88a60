"""microsoft/resnet-50 in MLX, saved as a Core ML package and checked against the PyTorch original.

pip install '.[examples]' && python examples/resnet50.py [--image FILE] [-o resnet50.mlpackage]
"""

import argparse
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

import mlxbridge

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LIMIT = 1e-2


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        return self.normalization(self.convolution(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        narrow = outputs // 4
        self.layer = [
            ConvNorm(inputs, narrow),
            ConvNorm(narrow, narrow, 3, stride),
            ConvNorm(narrow, outputs),
        ]
        self.shortcut = nn.Identity() if inputs == outputs else ConvNorm(inputs, outputs, 1, stride)

    def __call__(self, x: mx.array) -> mx.array:
        first, second, third = self.layer
        return nn.relu(third(nn.relu(second(nn.relu(first(x))))) + self.shortcut(x))


def stage(inputs: int, outputs: int, depth: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(outputs, outputs) for _ in range(depth - 1))
    return nn.Sequential(Bottleneck(inputs, outputs, stride), *rest)


class ResNet50(nn.Module):
    """From RGB values in 0..1, [batch, 224, 224, 3], to logits for ImageNet's classes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedder, self.pool = ConvNorm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)
        self.stages = [
            stage(64, 256, 3, 1),
            stage(256, 512, 4, 2),
            stage(512, 1024, 6, 2),
            stage(1024, 2048, 3, 2),
        ]
        self.classifier = nn.Linear(2048, 1000)

    def __call__(self, image: mx.array) -> mx.array:
        x = self.pool(nn.relu(self.embedder((image - mx.array(MEAN)) / mx.array(SPREAD))))
        for blocks in self.stages:
            x = blocks(x)
        return self.classifier(x.mean(axis=(1, 2)))


def ported(original: torch.nn.Module) -> ResNet50:
    weights = []
    for name, tensor in original.state_dict().items():
        name = re.sub(r"^resnet\.(embedder|encoder)\.", "", name).replace("classifier.1", "classifier")
        if not name.endswith("num_batches_tracked"):
            weights.append((name, mx.array((tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).numpy())))
    return ResNet50().load_weights(weights).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("-o", "--output", default="resnet50.mlpackage")
    options = parser.parse_args()
    original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    photo = ImageOps.fit(ImageOps.exif_transpose(Image.open(options.image)).convert("RGB"), (224, 224))
    image = np.asarray(photo, np.float32)[None] / 255

    # Converted with the mirror image, so that the check below is on input that conversion has not seen.
    program = mlxbridge.convert(ported(original), mx.array(image)[:, :, ::-1])
    program.save(options.output)
    print(program.report)

    logits = np.asarray(mlxbridge.load(options.output)(image))[0]
    with torch.no_grad():
        expected = original(torch.from_numpy((image - MEAN) / SPREAD).movedim(-1, 1)).logits[0].numpy()
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    for name, scores in ((options.output, logits), ("PyTorch", expected)):
        print(f"{name}: {'; '.join(original.config.id2label[int(i)] for i in np.argsort(-scores)[:3])}")
    print(f"The logits differ by {error:.1e} of their peak.")
    if not error <= LIMIT:
        raise SystemExit(f"That is more than {LIMIT}.")


if __name__ == "__main__":
    main()
