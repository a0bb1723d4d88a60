"""LoRA steps through mlx-lm's trainer, patched and not, on random weights shaped like Qwen3.5-0.8B.

Unpatched, each trained layer needs several GB and seconds. On a CPU the model is cut down.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
from harness import ON_GPU, checked_error, print_table
from mlx.optimizers import Adam
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.models import qwen3_5
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxbridge

QWEN = dict(
    model_type="qwen3_5", vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24,
    num_attention_heads=8, num_key_value_heads=2, head_dim=256, linear_num_key_heads=16,
    linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128, tie_word_embeddings=True,
)  # fmt: skip
CUT_DOWN = dict(vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=4)
# Between the losses of two runs in bfloat16.
AGREEMENT = 1e-2


class Reports(list, TrainingCallback):
    def on_train_loss_report(self, report):
        self.append(report)


def run(tokens, layers, steps):
    """The losses, the seconds of a step after the first, and the peak in GB. Every step has the same text."""
    config = QWEN if ON_GPU else QWEN | CUT_DOWN
    mx.random.seed(0)
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    model.freeze()
    linear_to_lora_layers(model, layers, CONFIG_DEFAULTS["lora_parameters"])
    mx.eval(model.parameters())
    mx.clear_cache()
    mx.reset_peak_memory()

    text = np.random.default_rng(0).integers(config["vocab_size"], size=tokens + 1).tolist()
    reports = Reports()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        adapters = Path(folder, "adapters.safetensors")
        options = TrainingArgs(1, steps, steps_per_report=1, max_seq_length=len(text), adapter_file=adapters)
        train(model, Adam(1e-4), [(text, 0)], args=options, training_callback=reports)
    seconds = statistics.median(1 / report["iterations_per_second"] for report in reports[1:])
    return [report["train_loss"] for report in reports], seconds, reports[-1]["peak_memory"]


def rows(tokens, layers, steps, eager_peer):
    with mlxbridge.patch_mlx_lm():
        losses, seconds, memory = run(tokens, layers, steps + 4)
    yield "patched", seconds, memory, ", ".join(f"{loss:.4f}" for loss in losses[:steps])
    # What mlx-lm compiled as it was imported, such as the recurrence's own step, stays compiled.
    uncompiled = mock.patch.object(mx, "compile", lambda function, **_: function)
    with uncompiled if eager_peer else contextlib.nullcontext():
        peer_losses, peer_seconds, peer_memory = run(tokens, layers, steps)
    yield "mlx-lm", peer_seconds, peer_memory, ", ".join(f"{loss:.4f}" for loss in peer_losses)
    checked_error(losses[:steps], peer_losses, AGREEMENT)
    yield "ratio; the targets are 20 and 10", peer_seconds / seconds, peer_memory / memory, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048 if ON_GPU else 64)
    parser.add_argument("--steps", type=int, default=3, help="at least 2, since the first compiles")
    parser.add_argument("--layers", type=int, default=CONFIG_DEFAULTS["num_layers"], help="how many to train")
    parser.add_argument(
        "--eager-peer", action="store_true", help="do not compile mlx-lm's whole step, which takes minutes"
    )
    options = parser.parse_args()
    title = f"A LoRA step on {options.tokens} tokens, training the last {options.layers} layers"
    print_table(title, ["", "Seconds", "Peak GB", "Losses"], rows(**vars(options)))


if __name__ == "__main__":
    main()
