"""The peers of `mlxbridge.ops`."""

from typing import Any

from workload import ARRAY_LIBRARIES, Peers


def plain_stage(xp: Any, z: Any, gate: Any, rev: Any, tw_re: Any, tw_im: Any, stage: int) -> Any:
    pairs = z.reshape(z.shape[0], -1, 2, 2**stage, 2)
    gate, rev, re, im = (table.reshape(-1, 2**stage, 1) for table in (gate, rev, tw_re, tw_im))
    u, v = pairs[:, :, 0], pairs[:, :, 1]
    t = xp.concatenate([re * v[..., :1] - im * v[..., 1:], re * v[..., 1:] + im * v[..., :1]], axis=-1)
    t = xp.where(rev >= 0.5, -t, t)
    return xp.stack([xp.where(gate != 0, u + t, u), xp.where(gate != 0, u - t, v)], axis=2).reshape(z.shape)


def plain_quantize(m: Any, x: Any) -> Any:
    return x + m.xp.stop_gradient(m.xp.clip(m.xp.round(x * 16), -127, 127) / 16 - x)


def mlx_nearest(m: Any, x: Any, codes: Any) -> Any:
    return codes[m.xp.stop_gradient(((codes * codes).sum(1) / 2 - x @ codes.T).argmin(-1))]


def torch_interpolate(m: Any, x: Any) -> Any:
    return m.nn.interpolate(x[None], 2 * x.shape[1] - 1, mode="linear", align_corners=True)[0]


PEERS = {
    "ops.fft_butterfly_stage": Peers(
        dict.fromkeys(ARRAY_LIBRARIES, lambda m, *arrays: plain_stage(m.xp, *arrays, 5))
    ),
    "ops.vector_quantize, 1024 codes of 64": Peers(
        {"PyTorch": lambda m, x, codes: codes[m.xp.cdist(x, codes).argmin(-1)], "MLX": mlx_nearest}
    ),
    "ops.fake_quantize": Peers(
        {
            "PyTorch": lambda m, x: m.xp.fake_quantize_per_tensor_affine(x, 1 / 16, 0, -127, 127),
            "MLX": plain_quantize,
        },
        inexact=["PyTorch", "MLX"],  # they round ties to even
    ),
    "ops.interpolate1d, to twice the length": Peers({"PyTorch": torch_interpolate}),
    "ops.complex_norm_sq": Peers(
        dict.fromkeys(ARRAY_LIBRARIES, lambda m, z: z.real * z.real + z.imag * z.imag)
        | {"PyTorch, conjugate": lambda m, z: (z * z.conj()).real}
    ),
}
