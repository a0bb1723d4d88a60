"""One converted function: its signature and its plan."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.coreml.runner import SimulatorWarning
from mlxbridge.errors import MLXBridgeError
from mlxbridge.internals.tracers import under_transform
from mlxbridge.runtime import trees
from mlxbridge.runtime.plan import CoreMLSegment, MLXSegment, Plan
from mlxbridge.runtime.signature import Signature
from mlxbridge.runtime.trees import Spec


class OutOfBounds(ValueError):
    """An input holds integers that Core ML cannot work with."""


@dataclass(eq=False, repr=False)
class Function:
    """Takes and returns the same trees of MLX arrays as the function that it was converted from.

    Attributes:
        precision: "float16" or "float32"; None for another tool's package.
        tolerance: The largest error, as a share of an output's peak, that verification accepts.
        kept_float32: The ops of a float16 function that run in float32.
        bounds: For each input, the range that its integers must keep to, if any.
    """

    signature: Signature
    plan: Plan
    precision: str | None
    tolerance: float
    kept_float32: list[str] = field(default_factory=list)
    bounds: list[tuple[int, int] | None] = field(default_factory=list)
    # The temporary folder of a function that was just converted, which lasts as long as this does.
    home: object = None

    @property
    def inputs(self) -> list[Spec]:
        return trees.specs(self.signature.parameters)

    @property
    def outputs(self) -> list[Spec]:
        return trees.specs(self.signature.result)

    @property
    def native_segments(self) -> list[CoreMLSegment]:
        return [segment for segment in self.plan.segments if isinstance(segment, CoreMLSegment)]

    @property
    def mlx_segments(self) -> list[MLXSegment]:
        return [segment for segment in self.plan.segments if isinstance(segment, MLXSegment)]

    @property
    def runner(self) -> str:
        """What runs its packages: "coreml" or "simulator". Without any, "mlx"."""
        return next((segment.model().backend for segment in self.native_segments), "mlx")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.signature.flatten(args, kwargs))

    def run(self, inputs: Sequence[mx.array]) -> Any:
        """The result for inputs that `signature.flatten` gave."""
        # MLX would take Core ML's results for constants, and give a gradient of zero.
        if under_transform(inputs):
            raise MLXBridgeError(
                "A program cannot run under mx.grad, mx.vmap or mx.compile: convert the transformed function"
            )
        self.check_bounds(inputs)
        if self.runner == "simulator":
            warnings.warn("There is no Core ML here, so programs run in the simulator", SimulatorWarning, 1)
        return self.signature.unflatten(self.plan.run(inputs))

    def check_bounds(self, inputs: Sequence[mx.array]) -> None:
        for i, bounds in enumerate(self.bounds):
            if bounds and not bounds[0] <= (host := np.asarray(inputs[i])).min() <= host.max() <= bounds[1]:
                raise OutOfBounds(
                    f"{self.inputs[i].name} must hold values from {bounds[0]} to {bounds[1]}, as Core ML's "
                    "integers have 32 bits. For larger ones, convert with an example that has some"
                )

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"({inputs}) -> {', '.join(map(str, self.outputs))}"
