"""Time and peak memory of whole conversions, beside coremltools' PyTorch route, and how they scale.

Each is a process of its own, imports included. The peer needs the `bench` extra.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128
# Layers and width: as many weights as MODEL and ten times that, then a deep stack and ten times its nodes.
STACKS = {
    "270 MB of weights": (20, 2598),
    "2.7 GB of weights": (200, 2598),
    "3,000 nodes": (1000, 8),
    "30,000 nodes": (10_000, 8),
}
# Llama 3.2's smallest, with 1.24 billion weights.
LARGE = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
CONVERT = Path(__file__).parents[1] / "convert_model.py"


def through_pytorch(output: str) -> None:
    import coremltools as ct
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            self.register_buffer("mask", torch.full((1, 1, LENGTH, LENGTH), -1e4).triu(1))
            self.register_buffer("positions", torch.arange(LENGTH)[None])

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.model(ids, self.mask, self.positions, use_cache=False).logits

    # coremltools 9.0 calls int() on arrays of one element, which NumPy refuses from 2.4.
    mil, cast = ct.converters.mil, ct.converters.mil.frontend.torch.ops._cast

    def cast_of_one_element(context: Any, node: Any, kind: type, name: str) -> None:
        if (value := context[node.inputs[0]].val) is None:
            return cast(context, node, kind, name)
        context.add(mil.Builder.const(val=kind(np.asarray(value).item()), name=node.name))

    mil.frontend.torch.ops._cast = cast_of_one_element
    with torch.no_grad():
        traced = torch.jit.trace(Logits().eval(), torch.zeros((1, LENGTH), dtype=torch.int32))
    inputs = [ct.TensorType("ids", (1, LENGTH), np.int32)]
    ct.convert(traced, inputs=inputs, minimum_deployment_target=ct.target.iOS18, skip_model_load=True).save(
        output
    )


def stack_of_layers(name: str, output: str) -> None:
    """Prints the seconds that converting and saving took."""
    import mlx.core as mx
    import numpy as np

    import mlxbridge.runtime

    (layers, width), numbers = STACKS[name], np.random.default_rng(0)
    # The bits of float16 values near 0.01, which are quicker to draw than floats.
    bits = (numbers.integers(0x2000, 0x2400, (width, width), np.uint16) for _ in range(layers))
    weights = [mx.array(table.view(np.float16)) for table in bits]

    def stack(x: mx.array) -> mx.array:
        for weight in weights:
            x = x + mx.tanh(x @ weight.T)
        return x

    start = time.perf_counter()
    mlxbridge.convert(stack, mx.zeros((1, width), mx.float16), verify=False).save(output)
    print(time.perf_counter() - start)


def large_model(folder: str) -> None:
    """Saves one with random weights in bfloat16."""
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm.models import llama

    def drawn(shape: tuple[int, ...]) -> mx.array:
        values = 0.02 * numbers.standard_normal(shape, np.float32) if len(shape) > 1 else np.ones(shape)
        weight = mx.array(values, mx.bfloat16)
        mx.eval(weight)
        return weight

    numbers = np.random.default_rng(0)
    shapes = tree_flatten(llama.Model(llama.ModelArgs.from_dict(LARGE)).parameters())
    Path(folder).mkdir()
    mx.save_safetensors(f"{folder}/model.safetensors", {name: drawn(x.shape) for name, x in shapes})
    Path(folder, "config.json").write_text(json.dumps(LARGE))


def run(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output of a Python process."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        log.seek(0), errors.seek(0)
        if status:
            raise SystemExit(f"{arguments} failed:\n{errors.read()[-2000:]}")
        return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, log.read()


def language_model_rows(folder: Path) -> Iterator[list[object]]:
    convert = CONVERT, MODEL, "--seq-len", LENGTH, "-o"
    # This also checks the result, and brings the model into the cache for the others.
    verified = run(*convert, folder / "verified.mlpackage")
    plain = run(*convert, folder / "plain.mlpackage", "--no-verify")
    peer = run(__file__, "through_pytorch", folder / "peer.mlpackage")
    yield ["coremltools, from PyTorch", *peer[:2], "", ""]
    yield ["mlxbridge convert --no-verify", *plain[:2], peer[0] / plain[0], "4x, under 0.75 GB"]
    yield ["mlxbridge convert", *verified[:2], peer[0] / verified[0], "2x"]


def memory_rows(folder: Path) -> Iterator[list[object]]:
    run(__file__, "large_model", folder / "large")
    for options in (["--no-verify"], []):
        output = folder / "large.mlpackage"
        seconds, gigabytes, report = run(CONVERT, folder / "large", "-o", output, "--json", *options)
        size = json.loads(report)["bytes"] / 1e9
        yield [" ".join(["mlxbridge convert", *options]), seconds, gigabytes, size, gigabytes / size]


def scaling_rows(folder: Path) -> Iterator[list[object]]:
    for name in STACKS:
        _, gigabytes, seconds = run(__file__, "stack_of_layers", name, folder / "stack.mlpackage")
        yield [name, float(seconds), gigabytes]


def main() -> None:
    from harness import print_table

    with tempfile.TemporaryDirectory() as folder:
        header = ["Whole process", "Seconds", "Peak GB", "Speed-up", "Target"]
        print_table(f"Converting {MODEL} at {LENGTH} tokens", header, language_model_rows(Path(folder)))
        title = "Converting 1.24 billion weights, with a cache. Target: under twice the package in memory"
        header = ["Whole process", "Seconds", "Peak GB", "Package GB", "Ratio"]
        print_table(title, header, memory_rows(Path(folder)))
        title = "Converting stacks of layers. Target: linear time, and memory under twice the weights"
        print_table(title, ["Model", "Seconds", "Peak GB"], scaling_rows(Path(folder)))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (main, large_model, stack_of_layers, through_pytorch)}
    jobs[sys.argv[1] if sys.argv[1:] else "main"](*sys.argv[2:])
