"""Whole-process time and memory of conversion, beside coremltools' PyTorch route.

    python scripts/benchmarks/bench_convert.py [--peer-python PATH] [--scaling]

coremltools 9.0 converts this model only with NumPy below 2.4: `--peer-python` names the interpreter of an
environment that has that, coremltools, torch and transformers. `--scaling` measures growth instead.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import checked_error, print_table

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128

PEER = """
import sys
import coremltools as ct, numpy as np, torch
from transformers import AutoModelForCausalLM

name, tokens, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]

class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        settings = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(name, **settings)
        self.mask = torch.full((tokens, tokens), -1e4).triu(1)[None, None]

    def forward(self, ids):
        return self.model(ids, attention_mask=self.mask, use_cache=False).logits

with torch.no_grad():
    traced = torch.jit.trace(Logits().eval(), torch.zeros((1, tokens), dtype=torch.int32), check_trace=False)
inputs = [ct.TensorType("input_ids", (1, tokens), np.int32)]
model = ct.convert(traced, inputs=inputs, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
model.save(output)
"""

STACK = """
import mlx.core as mx, mlx.nn as nn

def build():
    mx.random.seed(0)
    layers = [nn.Linear({width}, {width}) for _ in range({depth})]
    for layer in layers:
        layer.weight = layer.weight.astype(mx.float16)
        layer.bias = layer.bias.astype(mx.float16)
        mx.eval(layer.parameters())
    stack = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
    return stack, mx.ones((1, {width}), mx.float16)
"""


def whole_process(*command: object) -> tuple[float, float]:
    """Seconds and peak gigabytes. A child inherits its parent's peak, so this one must still be small."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            raise ChildProcessError(log.read().strip().rpartition("\n")[2])
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def convert(*arguments: object) -> tuple[float, float]:
    return whole_process(sys.executable, "-m", "mlxbridge", "convert", *arguments)


def agreements(packages: list[Path]) -> list[float]:
    """Each package's share of MLX's top-1 tokens, on text that it was not converted with."""
    import mlx.core as mx
    import numpy as np

    from mlxbridge.coreml.runner import open_model
    from mlxbridge.lm.loading import load_model
    from mlxbridge.lm.samples import FOR_CHECKING, sample_ids

    model = load_model(MODEL)
    ids = np.int32([sample_ids(model, TOKENS, FOR_CHECKING)])
    expected, shares = np.asarray(model(mx.array(ids))), []
    for package in packages:
        (logits,) = open_model(package, quiet=True).predict({"input_ids": ids}).values()
        if package.stem != "peer":
            checked_error(logits, expected, 1e-2)
        shares.append(float(np.mean(logits.argmax(-1) == expected.argmax(-1))))
    return shares


def language_model(folder: Path, peer_python: str) -> None:
    from mlxbridge.lm.loading import model_folder

    model_folder(MODEL, with_code=False)  # downloaded before the clock starts
    packages = [folder / f"{name}.mlpackage" for name in ("quick", "verified", "peer")]
    routes = {
        "mlxbridge, --no-verify": convert(MODEL, "--seq-len", TOKENS, "-o", packages[0], "--no-verify"),
        "mlxbridge, verified": convert(MODEL, "--seq-len", TOKENS, "-o", packages[1]),
    }
    try:
        peer = routes["coremltools from PyTorch"] = whole_process(
            peer_python, "-c", PEER, MODEL, TOKENS, packages[2]
        )
    except ChildProcessError as error:
        print(f"The PyTorch route failed, so see --peer-python: {error}")
        peer = None
    targets = ("4×, under 0.75 GB", "1×", "")
    rows = [
        (route, seconds, gigabytes, peer[0] / seconds if peer else "", target, f"{share:.1%}")
        for (route, (seconds, gigabytes)), target, share in zip(
            routes.items(), targets, agreements(packages[: len(routes)]), strict=False
        )
    ]
    header = ("route", "seconds", "peak GB", "speed-up", "target", "top-1 as MLX")
    print_table(f"Converting {MODEL}, {TOKENS} tokens, float16", header, rows)


def scaling(folder: Path) -> None:
    rows = []
    for name, width, depths in (("weights", 2048, (16, 160)), ("nodes", 8, (2_000, 20_000))):
        first = None
        for depth in depths:
            (folder / "stack.py").write_text(STACK.format(width=width, depth=depth))
            # Stand-in weights take longer to draw than to convert, which is not the converter's time.
            drawing = whole_process(sys.executable, "-c", STACK.format(width=width, depth=depth) + "build()")[
                0
            ]
            seconds, gigabytes = convert(
                f"{folder}/stack.py:build", "-o", folder / "m.mlpackage", "--no-verify"
            )
            seconds -= drawing
            first = first or seconds
            rows.append(
                (name, 2 * depth, 2 * width * width * depth / 1e9, seconds, seconds / first, gigabytes)
            )
    header = ("ten times the", "nodes", "weights GB", "seconds", "growth (target 10)", "peak GB")
    print_table("Converting a stack of linear layers, less the time to build it", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--scaling", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.scaling:
            scaling(Path(scratch))
        else:
            language_model(Path(scratch), options.peer_python)
