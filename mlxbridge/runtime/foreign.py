"""Packages that other tools made, as MLX functions."""

from mlxbridge.coreml.reader import Package
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import CoreMLSegment, Plan
from mlxbridge.runtime.report import TOLERANCES
from mlxbridge.runtime.signature import Signature
from mlxbridge.runtime.trees import Spec


def foreign_functions(package: Package) -> dict[str, Function]:
    """Inputs go by position or by name, in any real dtype. Several outputs come back as a tuple."""
    names = dict.fromkeys([package.default_function, *package.function_names])
    return {name: _function(package, name) for name in names}


def _function(package: Package, name: str) -> Function:
    parsed = package.function(name)
    parsed.require_arrays()
    parameters = {f.name: Spec(f.name, f.fixed_shape, None) for f in parsed.inputs}
    results = [Spec(f.name, f.fixed_shape, None) for f in parsed.outputs]
    reads = list(range(len(parameters)))
    writes = list(range(len(reads), len(reads) + len(results)))
    ops = [op.type for op in parsed.ops]
    segment = CoreMLSegment(
        ops, "another tool made it", reads, writes, package.path, name, list(parameters.values()), results
    )
    signature = Signature(parameters, len(parameters), results[0] if len(results) == 1 else tuple(results))
    return Function(signature, Plan([segment], writes), None, TOLERANCES["float16"])
