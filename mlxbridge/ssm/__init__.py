"""The recurrences of Mamba, the delta rule and RWKV-7, with the linear scan and their short convolution."""

from mlxbridge.ssm.conv import causal_conv1d
from mlxbridge.ssm.delta import gated_delta_scan, rwkv7_scan
from mlxbridge.ssm.linear import linear_scan
from mlxbridge.ssm.scan import ssm_scan
from mlxbridge.ssm.selective import selective_scan
from mlxbridge.ssm.step import ssm_step
from mlxbridge.ssm.update import ssm_update

__all__ = [
    "causal_conv1d",
    "gated_delta_scan",
    "linear_scan",
    "rwkv7_scan",
    "selective_scan",
    "ssm_scan",
    "ssm_step",
    "ssm_update",
]


def __dir__() -> list[str]:
    return __all__
