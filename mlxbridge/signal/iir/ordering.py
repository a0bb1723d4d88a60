"""The order in which to run sections that are an MLX array, one by one."""

from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlxbridge.common.gather import take_rows
from mlxbridge.msl import CannotLaunch, Kernel, Target
from mlxbridge.op import Arrays, Op
from mlxbridge.signal.coefficients import Frozen, known
from mlxbridge.signal.iir.design import MAX_NOISE_GAIN
from mlxbridge.signal.iir.factoring import GRID, noise_gain, quietest_order

_KERNEL = Kernel("signal/iir/section_order", inputs=("biquads",), outputs=("order", "gains"))
_MOST_SECTIONS = 64


def quietly_ordered(biquads: mx.array, stateful: bool) -> mx.array | None:
    """Real biquads, reordered unless a state belongs to them. None if they are known to round too much."""
    if len(biquads) == 1:
        return biquads
    values = known(biquads)
    if values is not None and _is_noisy(Frozen.of(values), stateful):
        return None
    return biquads if stateful else take_rows(biquads, _OP(mx.stop_gradient(biquads))[0])


@lru_cache(maxsize=256)
def _is_noisy(biquads: Frozen, stateful: bool) -> bool:
    values = biquads.thaw()
    if not np.isfinite(values).all():
        return False
    return noise_gain(values if stateful else values[quietest_order(values)]) > MAX_NOISE_GAIN


def _launch(target: Target, biquads: mx.array) -> Arrays:
    count = len(biquads)
    if count > _MOST_SECTIONS:
        raise CannotLaunch("the kernel marks the sections in 64 bits")
    outputs = [((count,), mx.uint32), ((count + 2, GRID + count), mx.float32)]
    return (_KERNEL(target, [biquads], outputs, groups=(1, 1, 1), threads=32)[0],)


_OP = Op("section_order", lambda biquads: (quietest_order(biquads),), _launch, replay=True)
