"""mlx-audio."""

import mlx.core as mx
import numpy as np

from foreign_kernels.lm import gated_delta_rows, ssm_row
from foreign_kernels.row import Row, integers, normal, unit

MOSSFORMER = "mlx_audio.sts.models.mossformer2_se"
Q, K, V = normal(3, 2, 2, 20, 8)


def lstm(module):
    layer = module.LSTM(6, 64)
    layer.Wx, layer.Wh, layer.bias = normal(256, 6), normal(256, 64) / 8, normal(256)
    return layer(normal(1, 3, 6))


def first_scan(module):
    b, c = normal(2, 2, 5, 2, 32)
    return module.ssm_update(
        normal(2, 5, 4, 8), normal(4), b, c, normal(4, seed=1), normal(2, 5, 4), normal(4)
    )


def base5_planes(module):
    # Ten digits of base five in every three bytes.
    words = np.array(integers(5**10, 3, 4, dtype=np.uint32))
    return module.unpack_base5_codes(
        mx.array(words.view(np.uint8).reshape(3, 4, 4)[..., :3].reshape(3, 12)), 32
    )


def multiply_add(module):
    """The package never calls this one."""
    launch = {"grid": (Q.size, 1, 1), "threadgroup": (64, 1, 1), "output_dtypes": [Q.dtype]}
    return module.fused_multiply_add(inputs=[Q, K, mx.array([3.0])], output_shapes=[Q.shape], **launch)


def flash_row(name):
    return Row(
        f"{MOSSFORMER}.flash_attention_kernels",
        lambda m: getattr(m.FlashAttentionImplementations, name)(Q, K, V),
        lambda m: m.FlashAttentionImplementations.standard(Q, K, V),
    )


ROWS = [
    Row("mlx_audio.codec.models.encodec.encodec", lstm),
    *gated_delta_rows("mlx_audio.lm.models.gated_delta"),
    ssm_row("mlx_audio.lm.models.ssm"),
    Row("mlx_audio.lm.models.ssm", first_scan),
    Row("mlx_audio.stt.models.phonon.packed", base5_planes, tolerance=0),
    flash_row("simple_kernel"),
    flash_row("fused_kernel"),
    Row(f"{MOSSFORMER}.flash_attention_kernels", multiply_add, lambda _: 3 * Q * K),
    Row(
        f"{MOSSFORMER}.depthwise_conv1d_kernel",
        lambda m: m.depthwise_conv1d(normal(2, 30, 12), normal(12, 5, 1), padding=2, groups=12),
    ),
    Row(
        "mlx_audio.sts.models.nemotron_reuse.mamba",
        lambda m: m.selective_scan(
            normal(2, 7, 12), unit(2, 7, 12), -unit(12, 16), *normal(2, 2, 7, 16), normal(12)
        ),
    ),
]
