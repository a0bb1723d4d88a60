"""Launch geometry for kernels in which each threadgroup takes one tile of consecutive elements."""

from mlxbridge.arrays import ceil_div

THREADS = 256
TILE = 2048


def groups_for(elements: int, rows: int = 1) -> tuple[int, int, int]:
    """Enough groups for `rows` runs of `elements` each."""
    return ceil_div(elements, TILE), rows, 1
