"""What the state-space kernels' launches share."""

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.msl import Target

# The shape and dtype of a kernel's output.
Output = tuple[tuple[int, ...], mx.Dtype]

SIMD_WIDTH = 32
THREADS = 128
# With fewer groups than this, a large GPU is part idle.
ENOUGH_GROUPS = 256


def pack_width(target: Target) -> int:
    """Channels per thread, as in custom_kernels/common/pack.h."""
    return 16 if target == "cpu" else 1


def channel_blocks(target: Target, channels: int, threads: int = THREADS) -> int:
    """How many sets of `threads` threads cover the channels; on the CPU a set is one thread."""
    return ceil_div(channels, pack_width(target) if target == "cpu" else threads)
