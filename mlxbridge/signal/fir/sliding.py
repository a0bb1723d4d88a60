"""The launch of a short FIR filter that keeps the signal's rate."""

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.tables import integers
from mlxbridge.msl import Kernel, Target

MOST_TAPS = 160

_KERNEL = Kernel("signal/fir/sliding", inputs=("x", "taps", "plan", "edges"), outputs=("y",))
_THREADS, _TILE = 128, 1664


def slide(
    target: Target, x: mx.array, taps: mx.array, lead: int, size: int, edges: mx.array | None = None
) -> mx.array:
    """y[i] = Σ taps[k] x[i + k − lead] along each row, for `size` outputs. `lead` may be negative.

    `edges` is [2, samples, outputs]. Its products with a row's first and last samples replace y's two ends.
    """
    # A GPU's threads take an odd number of outputs each, so that they read from different banks.
    each = 32 if target == "cpu" else _TILE // _THREADS
    return _KERNEL(
        target,
        [x, taps, integers(size, lead % 2**32), taps if edges is None else edges],
        [((len(x), size), mx.float32)],
        groups=(len(x) * ceil_div(size, _TILE), 1, 1),
        threads=_THREADS,
        template={"TILE": _TILE, "MOST_TAPS": MOST_TAPS, "EACH": each, "EDGES": edges is not None},
    )[0]
