"""rwkv-metal."""

from unittest import mock

import mlx.core as mx
import numpy as np

from foreign_kernels.row import Row, integers, normal, unit, with_gradients

R, K, V, A, B = normal(5, 1, 32, 1, 64) / 8
INPUTS = (R, 0.7 + unit(1, 32, 1, 64) / 4, K, V, A, B, normal(1, 1, 64, 64))

BLOCKS = np.array(integers(2**32, 4, 8, 6, dtype=np.uint32))
CODES = np.array(integers(256, 4, 8, 2, dtype=np.uint8))
SCALES = np.array(normal(4, 2, 2) / 99, np.float16)


def recurrence(r, w, k, v, a, b, state):
    outputs = []
    for t in range(r.shape[1]):
        removed = (state * a[:, t, :, None]).sum(-1, keepdims=True)
        state = state * w[:, t, :, None] + removed * b[:, t, :, None] + v[:, t, ..., None] * k[:, t, :, None]
        outputs.append((state * r[:, t, :, None]).sum(-1))
    return mx.stack(outputs, 1), state


def training_row(second_version):
    def run(module):
        with mock.patch.object(module, "BWD_V2", second_version):
            scan = module.make_wkv7_checkpoint_with_state(1, 32, 1)
            return with_gradients(lambda *inputs: scan(*inputs)[0], *INPUTS)

    return Row(
        "rwkv_metal.kernel.wkv7_checkpoint",
        run,
        lambda _: with_gradients(lambda *inputs: recurrence(*inputs)[0], *INPUTS),
        1e-3,  # it recovers earlier states by division
    )


def dequantized(_):
    """Blocks of 32 six-bit weights: four words of nibbles, then a word for each higher bit."""
    nibbles = BLOCKS[..., :4].copy().view(np.uint8)
    high_bits = BLOCKS[..., 4:, None] >> np.arange(32) & 1
    weights = (
        np.concatenate([nibbles & 15, nibbles >> 4], -1)
        + 16 * high_bits[..., 0, :]
        + 32 * high_bits[..., 1, :]
    )
    step, least = np.float32(SCALES).repeat(4, 1).transpose(2, 0, 1)
    scale, offset = np.float16(CODES[..., 0] * step), np.float16(CODES[..., 1].view(np.int8) * least)
    return (weights * scale[..., None] + offset[..., None]).reshape(4, 256)


ROWS = [
    Row("rwkv_metal.kernel.wkv7", lambda m: m.wkv7_infer(*INPUTS), lambda _: recurrence(*INPUTS)),
    training_row(second_version=False),
    training_row(second_version=True),
    Row(
        "rwkv_metal.lora.rwkvq_kernel",
        lambda m: m.dequant_dense(
            mx.array(BLOCKS.view(np.uint8)), mx.array(CODES), mx.array(SCALES), 4, 256, 4, 2
        ),
        dequantized,
    ),
]
