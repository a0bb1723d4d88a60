"""What `mlxbridge inspect` shows of an .aimodel. Nothing is compiled or run."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxbridge.coreai.asset import Asset
from mlxbridge.errors import PackageError
from mlxbridge.files import size_of


def facts_of(package: Path, function: str) -> dict[str, Any]:
    asset = Asset(package)
    interfaces = asset.interfaces()
    if function not in interfaces:
        raise PackageError(f"{package} has no function {function!r}")
    inputs, outputs, ops = interfaces[function]
    work = asset.workload(function)
    return {
        "bytes": size_of(package),
        **{
            side: [{"name": x.name, "dtype": x.dtype.name, "shape": x.shape} for x in features]
            for side, features in (("inputs", inputs), ("outputs", outputs))
        },
        "ops": Counter(ops),
        "ops_are_those_of": list(interfaces),
        "float16_share": work.in_float16 / work.multiplications if work.multiplications else None,
    }


def lines_of(facts: dict[str, Any]) -> Iterator[str]:
    """What follows the line that counts the ops."""
    functions = ", ".join(facts["ops_are_those_of"])
    yield f"That is Core AI's own count, for the whole file ({functions}), with the steps inside its ops"
    if facts["float16_share"] is not None:
        yield f"{facts['float16_share']:.1%} of the multiplications are in float16"
