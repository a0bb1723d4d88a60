"""What conversion and loading give: functions that take and return MLX arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import mlx.core as mx

from mlxbridge.formats import ComputeUnits, Opening, WeightReport
from mlxbridge.runtime.bundle import reading, saving
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.options import check_option
from mlxbridge.runtime.plan import Plan
from mlxbridge.runtime.report import Report
from mlxbridge.runtime.trees import Spec


@dataclass(eq=False, repr=False)
class Program:
    """One or more converted functions. Call it as the original was called.

    Attributes:
        functions: By name. A call runs the first that its arguments fit; `program[name]` picks one.
        metadata: The strings that were given to `convert`.
        report: What verification found, if the program was just converted with it.
        weights: For each package of a program that was just converted, how its weights are stored.

    Example:
        >>> import mlxbridge
        >>> program = mlxbridge.convert(lambda x: 2 * x, mx.ones(2))
        >>> program
        Program(main(x: float32[2]) -> float32[2])
        >>> program(mx.array([1.0, 3.0])).tolist()
        [2.0, 6.0]
    """

    functions: dict[str, Function]
    metadata: dict[str, str] = field(default_factory=dict)
    report: Report | None = None
    weights: list[WeightReport] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self._first.plan

    @property
    def inputs(self) -> list[Spec]:
        return self._first.inputs

    @property
    def outputs(self) -> list[Spec]:
        return self._first.outputs

    @property
    def _first(self) -> Function:
        return next(iter(self.functions.values()))

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            raise ValueError(f"the program has no function {name!r}, only {', '.join(self.functions)}")
        return self.functions[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, inputs = self.select(args, kwargs)
        return function.run(inputs)

    def select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Function, list[mx.array]]:
        """The first function that the arguments fit, and their arrays."""
        misfits = []
        for name, function in self.functions.items():
            try:
                return function, function.signature.flatten(args, kwargs)
            except (TypeError, ValueError) as error:
                if len(self.functions) == 1:
                    raise
                misfits.append(f"for {name}, {error}")
        raise ValueError("the arguments fit none of the program's functions: " + "; ".join(misfits))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the program as a folder that `load` opens.

        Args:
            path: An .mlpackage, if everything runs in Core ML, or an .mlxbridge bundle. An earlier save
                there is replaced in one step. Anything else there is left alone, with an error.
        """
        saving.save(self.functions, self.metadata, path)

    def __repr__(self) -> str:
        return f"Program({', '.join(f'{name}{function}' for name, function in self.functions.items())})"


def load(
    path: str | PathLike[str],
    *,
    function: str | None = None,
    allow_kernels: bool = False,
    compute_units: ComputeUnits = "auto",
) -> Program:
    """Open a saved program, or an .mlpackage that another tool made.

    Args:
        path: What `Program.save` wrote, or any Core ML program.
        function: Open only the function of this name.
        allow_kernels: Consent to compile and run the custom kernels in a bundle. They are code.
        compute_units: The hardware that Core ML may use. "auto" tries the Neural Engine first for float16,
            then the GPU and then the CPU, and keeps the first that is right. The simulator ignores this.

    Returns:
        A program that takes and returns MLX arrays.

    Raises:
        MLXBridgeError: The folder is damaged, or is not a program.

    Example:
        >>> import tempfile, mlxbridge
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mlxbridge.convert(mx.square, mx.ones(2)).save(f"{folder}/square.mlpackage")
        ...     mlxbridge.load(f"{folder}/square.mlpackage")(mx.array([2.0, 3.0])).tolist()
        [4.0, 9.0]
    """
    check_option("compute_units", compute_units, ComputeUnits)
    program = Program(*reading.read(path, allow_kernels))
    if function is not None:
        program.functions = {function: program[function]}
    # Open the packages now, so that a damaged one fails here and a later save cannot change them.
    for segment in (s for f in program.functions.values() for s in f.package_segments):
        segment.opening = Opening(compute_units)
        segment.model()
    return program
