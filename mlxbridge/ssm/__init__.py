"""State-space recurrences: Mamba-1 and Mamba-2 scans, the linear scan, and Mamba's convolution."""

from mlxbridge.ssm.conv import causal_conv1d
from mlxbridge.ssm.linear import linear_scan
from mlxbridge.ssm.scan import ssm_scan
from mlxbridge.ssm.selective import selective_scan
from mlxbridge.ssm.step import ssm_step
from mlxbridge.ssm.update import ssm_update

__all__ = ["causal_conv1d", "linear_scan", "selective_scan", "ssm_scan", "ssm_step", "ssm_update"]
