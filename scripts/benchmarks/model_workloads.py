"""The peers of `mlxbridge.ssm`."""

from importlib import import_module
from typing import Any

from workload import ARRAY_LIBRARIES, Peers


def plain_step(xp: Any, x: Any, a: Any, b: Any, c: Any, dt: Any, state: Any) -> tuple[Any, Any]:
    state = xp.exp(a * dt)[..., None, None] * state + (dt[..., None] * x)[:, :, None] * b[:, None, :, None]
    return (c[:, None, :, None] * state).sum(2), state


def lm_scan(m: Any, x: Any, a: Any, b: Any, c: Any, dt: Any) -> tuple[Any, Any]:
    xp = m.ssm.mx
    return m.ssm.ssm_attn(x, xp.log(-a), b, c, 0 * a, xp.log(xp.expm1(dt)), 0 * a, None, (0.0, 100.0))


def lm_step(m: Any, *arrays: Any) -> tuple[Any, Any]:
    m.ssm._ssm_kernel = m.ssm._ssm_kernel or m.ssm.make_ssm_kernel()
    return m.ssm.ssm_update(*arrays)


def lm_delta_kernel(m: Any, *arrays: Any) -> tuple[Any, Any]:
    lm = import_module("mlx_lm.models.gated_delta")
    lm._gated_delta_kernel_packed = lm._gated_delta_kernel_packed or lm._make_gated_delta_packed_kernel()
    lm._gated_delta_kernel_vec = lm._gated_delta_kernel_vec or lm._make_gated_delta_kernel(vectorized=True)
    return lm.gated_delta_kernel(*arrays)


def lm_rwkv7_kernel(m: Any, *arrays: Any) -> tuple[Any, Any]:
    lm = import_module("mlx_lm.models.rwkv7")
    lm._wkv7_kernel = lm._wkv7_kernel or lm._make_wkv7_kernel()
    return lm.wkv7_kernel(*arrays)


def lm_rwkv7(m: Any, *arrays: Any) -> tuple[Any, Any]:
    y, state = import_module("mlx_lm.models.rwkv7").Rwkv7TimeMixing._wkv7(None, *arrays)
    return y.reshape(arrays[0].shape), state


def looped_scan(m: Any, a: Any, b: Any) -> Any:
    states = [0]
    for factor, term in zip(a.swapaxes(0, 1), b.swapaxes(0, 1), strict=True):
        states.append(factor * states[-1] + term)
    return m.xp.stack(states[1:], 1)


def mlx_conv(m: Any, x: Any, weight: Any, bias: Any) -> Any:
    y = m.xp.conv1d(m.xp.pad(x, [(0, 0), (3, 0), (0, 0)]), weight[..., None], groups=x.shape[2]) + bias
    return y * m.xp.sigmoid(y)


def torch_conv(m: Any, x: Any, weight: Any, bias: Any) -> Any:
    return m.nn.silu(m.nn.conv1d(x.mT, weight[:, None], bias, padding=3, groups=x.shape[2])[..., :-3]).mT


DELTA_PEERS = Peers(
    {"mlx-lm, kernel": lm_delta_kernel, "MLX": lambda m, *arrays: m.xp.fast.gated_delta_update(*arrays)}
)

PEERS = {
    "ssm.ssm_step": Peers(dict.fromkeys(ARRAY_LIBRARIES, lambda m, *arrays: plain_step(m.xp, *arrays))),
    "ssm.ssm_update, one token": Peers(
        {"mlx-lm, kernel": lm_step, "mlx-lm": lambda m, *arrays: m.ssm.ssm_attn(*arrays)}
    ),
    "ssm.ssm_scan": Peers({"mlx-lm": lm_scan}),
    "ssm.gated_delta_scan, a gate per head": DELTA_PEERS,
    "ssm.gated_delta_scan, one token, a gate per channel": DELTA_PEERS,
    "ssm.rwkv7_scan": Peers({"mlx-lm, kernel": lm_rwkv7_kernel, "mlx-lm": lm_rwkv7}),
    "ssm.selective_scan": Peers(
        {
            "mlx-recurrence, kernel": lambda m, x, dt, a, b, c: m.ssm.selective_scan_metal(x, dt, b, c, a),
            "mlx-recurrence": lambda m, x, dt, a, b, c: m.ssm.selective_scan_chunked(x, dt, b, c, a),
        }
    ),
    "ssm.linear_scan": Peers(
        {
            "mlx-recurrence": lambda m, a, b: m.ssm.rglru_scan(a, b),
            "SciPy": looped_scan,
            "PyTorch": looped_scan,
        }
    ),
    "ssm.causal_conv1d, 4 taps, SiLU": Peers({"MLX": mlx_conv, "PyTorch": torch_conv}),
}
