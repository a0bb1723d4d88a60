"""One converted function: its signature, its plan, and what conversion learnt about it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.errors import MLXBridgeError
from mlxbridge.internals.tracers import under_transform
from mlxbridge.runtime import trees
from mlxbridge.runtime.limits import Level, Limits
from mlxbridge.runtime.plan import MLXSegment, PackageSegment, Plan
from mlxbridge.runtime.report import joint_runner
from mlxbridge.runtime.signature import Signature
from mlxbridge.runtime.trees import Spec


class OutOfBounds(ValueError):
    """An input holds values on which the program would not be right."""


@dataclass(eq=False, repr=False)
class Function:
    """Takes and returns the same trees of MLX arrays as the function that it was converted from.

    Attributes:
        precision: "float16" or "float32"; None for another tool's package.
        tolerance: The largest error that `verify` accepts.
        kept_float32: The ops of a float16 function that run in float32.
        bounds: For each input, the range that its integers must keep to, if any.
        limits: By the number of an input, the range that its floats must keep to.
        is_lossy: Its weights are compressed with a loss.
        loss: The error that this was measured to cause, if it was.
        float16_share: Where sizes vary, that of the multiplications at the example's, which no package shows.
    """

    signature: Signature
    plan: Plan
    precision: str | None
    tolerance: float
    kept_float32: list[str] = field(default_factory=list)
    bounds: list[tuple[int, int] | None] = field(default_factory=list)
    limits: dict[int, Limits] = field(default_factory=dict)
    is_lossy: bool = False
    loss: float | None = None
    float16_share: float | None = None
    # The temporary folder of a function that was just converted, which lasts as long as this does.
    scratch: object = None

    @property
    def inputs(self) -> list[Spec]:
        return trees.specs(self.signature.parameters)

    @property
    def outputs(self) -> list[Spec]:
        return trees.specs(self.signature.result)

    @property
    def package_segments(self) -> list[PackageSegment]:
        return [segment for segment in self.plan.segments if isinstance(segment, PackageSegment)]

    @property
    def mlx_segments(self) -> list[MLXSegment]:
        return [segment for segment in self.plan.segments if isinstance(segment, MLXSegment)]

    @property
    def runner(self) -> str:
        """What runs its packages: "coreml", "simulator" or "coreai". Without any, "mlx"."""
        return joint_runner(segment.model().runner for segment in self.package_segments)

    @property
    def compute_units(self) -> str | None:
        """Those of Core ML's that gave its last result, such as "cpu_and_ne". None in the simulator."""
        units = dict.fromkeys(segment.model().compute_units for segment in self.package_segments)
        return ", ".join(filter(None, units)) or None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.signature.flatten(args, kwargs))

    def run(self, inputs: Sequence[mx.array]) -> Any:
        """The result for inputs that `signature.flatten` gave."""
        # MLX would take a package's results for constants, and give a gradient of zero.
        if under_transform(inputs):
            raise MLXBridgeError(
                "A program cannot run under mx.grad, mx.vmap or mx.compile: convert the transformed function"
            )
        self.check_bounds(inputs)
        if breach := self.breach(inputs):
            raise OutOfBounds(breach)
        return self.signature.unflatten(self.plan.run(inputs))

    def check_bounds(self, inputs: Sequence[mx.array]) -> None:
        for i, bounds in enumerate(self.bounds):
            if bounds and not bounds[0] <= (host := np.asarray(inputs[i])).min() <= host.max() <= bounds[1]:
                spec = self.inputs[i]
                why = (
                    ", as a package's integers have 32 bits. For larger ones, convert with an example that "
                    "has some"
                )
                raise OutOfBounds(
                    f"{spec.name} must hold values from {bounds[0]} to {bounds[1]}"
                    + ("" if spec.dtype == mx.int32 else why)
                )

    def breach(self, inputs: Sequence[mx.array]) -> str | None:
        """Why float16 cannot be trusted with these inputs, if it cannot."""
        for i, limits in self.limits.items():
            if found := limits.breach(Level(inputs[i])):
                return (
                    f"in float16, {self.inputs[i].name} must have {limits}, but {found}. "
                    'Convert with such an input among examples=, or with precision="float32"'
                )
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function":
        """The copy shares the packages, which nothing changes."""
        if any(segment.model().has_state for segment in self.package_segments):
            raise TypeError("a model with a Core ML state cannot be copied: load it again")
        twin = copy.copy(self)
        twin.kept_float32, twin.bounds, twin.limits = (
            list(self.kept_float32),
            list(self.bounds),
            dict(self.limits),
        )
        return twin

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"({inputs}) -> {', '.join(map(str, self.outputs))}"
