"""One function of an .aimodel, as conversion and programs use it."""

from functools import cached_property
from pathlib import Path

from mlxbridge.coreai.asset import Asset
from mlxbridge.coreai.runner import RunningFunction, is_native
from mlxbridge.coreai.watched import WatchedCopy, limited
from mlxbridge.coreai.workload import longest, multiplications
from mlxbridge.formats import Arrays, Opening, Watch, Workload
from mlxbridge.lowering import expr

# The runtime's own float16 matrix product does about 20 million multiplications a second.
_MOST_IN_FLOAT16 = 4_000_000


class CoreAIModel:
    """A call always runs the saved file. So does verification, unless float16 products make that too slow."""

    has_state = False

    def __init__(self, path: Path, function: str, opening: Opening) -> None:
        asset = Asset(path)
        self._saved = RunningFunction(asset, function, opening.compute_units)
        self._workload = asset.workload(function)
        self._opening = opening
        self.inputs = self._saved.inputs
        self.outputs = self._saved.outputs
        self.runner = "coreai"
        # Elsewhere Core AI chooses, and does not tell.
        self.compute_units = "cpu_only" if opening.compute_units == "cpu_only" or not is_native() else None

    def predict(self, inputs: Arrays) -> Arrays:
        self.runner = "coreai"
        return self._saved(inputs)

    def examine(self, inputs: Arrays, watch: Watch | None) -> tuple[Arrays, str | None]:
        """Only a function that was just converted has inner values to show."""
        if self._opening.source is None or not (watch or self._can_overflow):
            return self.predict(inputs), None
        outputs, overflow = self._copy(inputs, watch)
        if not self._is_too_slow:
            return self.predict(inputs), overflow
        self.runner = "coreai_widened"
        return {feature.name: y for feature, y in zip(self.outputs, outputs, strict=True)}, overflow

    def workload(self) -> Workload:
        return self._workload

    @cached_property
    def _can_overflow(self) -> bool:
        assert self._opening.source is not None
        return bool(limited(self._opening.source.lowered))

    @cached_property
    def _is_too_slow(self) -> bool:
        assert self._opening.source is not None
        lowered = self._opening.source.lowered
        products = [x for x in expr.reached(lowered.outputs) if x.op == "matmul" and x.dtype == "fp16"]
        work = sum(multiplications(x, longest(lowered)) for x in products)
        return work > _MOST_IN_FLOAT16 and not is_native()

    @cached_property
    def _copy(self) -> WatchedCopy:
        assert self._opening.source is not None
        names = [feature.name for feature in self.inputs]
        return WatchedCopy(self._opening.source, names, self._opening.compute_units, self._is_too_slow)
