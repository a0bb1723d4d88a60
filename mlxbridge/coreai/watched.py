"""A copy of a function that also returns inner values, which the runtime's public API does not show."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxbridge.coreai.asset import Asset
from mlxbridge.coreai.ops import OPS, Value, ai
from mlxbridge.coreai.runner import RunningFunction
from mlxbridge.coreai.workload import elements, longest
from mlxbridge.coreai.writer import write_asset
from mlxbridge.formats import Arrays, ComputeUnits, Entry, Source, Watch, overflow_limit, overflow_reason
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var
from mlxbridge.weights.blobs import NUMPY_TYPES

# A function whose nodes have more results than this shows only its choices.
_MOST_SHOWN = 1 << 26


def _widened_matmul(result: Var, x: Value, y: Value, **params: Any) -> Value:
    """Operands and results are rounded as before, but the sums are float32."""
    product = OPS["matmul"](result, ai.cast(x, np.float32), ai.cast(y, np.float32), **params)
    return ai.cast(product, NUMPY_TYPES[result.dtype])


def _peak(result: Var, x: Value) -> Value:
    """The largest size among the finite values."""
    sizes = ai.abs_(ai.reshape(x, [-1]))
    is_finite = ai.broadcasting_greater(np.array(np.inf, np.float16), sizes)
    return ai.reduce_max(ai.broadcasting_where(is_finite, sizes, np.array(0, np.float16)), [0])


def limited(lowered: Lowered) -> dict[Var, int]:
    """The results that overflow on a Neural Engine before float16 does, each with its limit."""
    halves = (x for x in expr.reached(lowered.outputs) if x.dtype == "fp16")
    return {x: limit for x in halves if (limit := overflow_limit(x.op, x.params.get("begin", [0])[-1]))}


class WatchedCopy:
    def __init__(
        self, source: Source, input_names: list[str], compute_units: ComputeUnits, is_widened: bool
    ) -> None:
        lowered = source.lowered
        shown = [x for x in expr.reached(lowered.outputs) if x in lowered.origins and not x.is_constant]
        varying = longest(lowered)
        if sum(elements(x.shape, varying) for x in shown) > _MOST_SHOWN:
            shown = [x for x in shown if x.op == "identity"]
        self._origins = [lowered.origins[x] for x in shown]
        self._limits = limited(lowered)
        self._count = len(lowered.outputs)
        peaks = [Var("peak", (1,), x.dtype, {"x": x}) for x in self._limits]
        outputs = [*lowered.outputs, *shown, *peaks]
        entry = Entry(replace(lowered, outputs=outputs), input_names, [f"y{i}" for i in range(len(outputs))])
        ops = {**OPS, "peak": _peak, "matmul": _widened_matmul if is_widened else OPS["matmul"]}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "watched.aimodel")
            write_asset(path, {"main": entry}, source.compression, ops)
            self._function = RunningFunction(Asset(path), "main", compute_units)

    def __call__(self, inputs: Arrays, watch: Watch | None) -> tuple[list[np.ndarray], str | None]:
        """The function's own results, and why a device would overflow on the way to them, if it would."""
        results = iter(self._function(inputs).values())
        outputs = [next(results) for _ in range(self._count)]
        for origin, result in zip(self._origins, results, strict=False):
            if watch:
                watch(origin, result)
        for (x, limit), peak in zip(self._limits.items(), results, strict=True):
            if peak.item() > limit:
                return outputs, overflow_reason(x.op, peak.item())
        return outputs, None
