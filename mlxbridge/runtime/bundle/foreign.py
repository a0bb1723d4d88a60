"""Packages that other tools made, as MLX functions."""

from pathlib import Path

from mlxbridge.formats import Feature, Format, Interface
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.plan import PackageSegment, Plan
from mlxbridge.runtime.signature import Signature
from mlxbridge.runtime.trees import Spec

_TOLERANCE = 1e-2


def foreign_functions(format: Format, package: Path) -> dict[str, Function]:
    """Inputs go by position or by name, in any real dtype. Several outputs come back as a tuple."""
    return {
        name: _function(format, package, name, found) for name, found in format.interfaces(package).items()
    }


def _function(format: Format, package: Path, name: str, interface: Interface) -> Function:
    inputs = list(map(_spec, interface.inputs))
    outputs = list(map(_spec, interface.outputs))
    reads = list(range(len(inputs)))
    writes = list(range(len(inputs), len(inputs) + len(outputs)))
    why = "another tool made it"
    segment = PackageSegment(interface.ops, why, reads, writes, format, package, name, inputs, outputs)
    result = outputs[0] if len(outputs) == 1 else tuple(outputs)
    labels = interface.outputs[0].labels if outputs else ()
    signature = Signature({spec.name: spec for spec in inputs}, len(inputs), result, labels)
    return Function(signature, Plan([segment], writes), None, _TOLERANCE)


def _spec(feature: Feature) -> Spec:
    is_image = feature.colours not in (None, "GRAYSCALE_FLOAT16")
    return Spec(feature.name, feature.shape if is_image else feature.fixed_shape, None, is_image=is_image)
