"""How channels are shared out in the kernels built on custom_kernels/pack.h."""

from mlxbridge.msl import Target

THREADS = 128


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pack_width(target: Target) -> int:
    """Channels per thread."""
    return 16 if target == "cpu" else 1


def channel_blocks(target: Target, channels: int, threads: int = THREADS) -> int:
    """How many sets of `threads` threads cover the channels; on the CPU a set is one thread."""
    return ceil_div(channels, pack_width(target) if target == "cpu" else threads)
