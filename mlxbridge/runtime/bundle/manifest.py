"""The description of a program that a bundle holds as manifest.json, and a package in its metadata."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxbridge.errors import PackageError
from mlxbridge.graph import storage
from mlxbridge.runtime import trees
from mlxbridge.runtime.formats import FORMATS
from mlxbridge.runtime.function import Function
from mlxbridge.runtime.limits import Limits
from mlxbridge.runtime.plan import MLXSegment, PackageSegment, Plan
from mlxbridge.runtime.signature import Signature

FORMAT = "mlxbridge"
VERSION = 2
# Version 1 gave this tolerance, unless told otherwise, to the functions that it compressed with a loss.
_LOSSY_IN_VERSION_1 = 0.5


def describe(
    functions: Mapping[str, Function],
    metadata: Mapping[str, str],
    package_name: Callable[[Path], str],
    digests: Mapping[str, str],
    arrays: dict[str, mx.array],
) -> dict[str, Any]:
    """The manifest. The constants of MLX segments are added to `arrays`."""

    def segment_entry(segment: MLXSegment | PackageSegment) -> dict[str, Any]:
        entry = {**segment.to_dict(), "reads": segment.reads, "writes": segment.writes}
        if isinstance(segment, MLXSegment):
            return {**entry, "graph": storage.to_json(segment.graph, arrays)}
        location = {"package": package_name(segment.package), "function": segment.function}
        return {
            **entry,
            **location,
            "inputs": trees.to_json(segment.inputs),
            "outputs": trees.to_json(segment.outputs),
        }

    entries = {
        name: {
            "signature": function.signature.to_json(),
            "precision": function.precision,
            "tolerance": function.tolerance,
            "kept_float32": function.kept_float32,
            "bounds": function.bounds,
            "limits": {str(i): asdict(limits) for i, limits in function.limits.items()},
            "is_lossy": function.is_lossy,
            "loss": function.loss,
            "float16_share": function.float16_share,
            "segments": list(map(segment_entry, function.plan.segments)),
            "outputs": function.plan.outputs,
        }
        for name, function in functions.items()
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "metadata": dict(metadata),
        "digests": dict(digests),
        "functions": entries,
    }


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever a malformed manifest makes the block trip over becomes one clear error."""
    try:
        yield
    except PackageError as error:
        raise PackageError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise PackageError(f"cannot load {path}: its manifest is damaged ({cause})") from None


def parse(text: str | bytes) -> dict[str, Any]:
    manifest = json.loads(text)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise PackageError("its manifest was not written by mlxbridge")
    if manifest["version"] > VERSION:
        raise PackageError(
            f"it has format version {manifest['version']}, and needs a newer mlxbridge than this"
        )
    return _from_version_1(manifest) if manifest["version"] == 1 else manifest


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    unknown: dict[str, Any] = {"limits": {}, "loss": None, "float16_share": None}
    functions = {
        name: {**entry, **unknown, "is_lossy": entry["tolerance"] == _LOSSY_IN_VERSION_1}
        for name, entry in manifest["functions"].items()
    }
    return {**manifest, "version": 2, "digests": {}, "functions": functions}


def functions_of(
    manifest: Any, package_path: Callable[[str], Path], arrays: dict[str, mx.array]
) -> dict[str, Function]:
    def segment_from(entry: Any) -> MLXSegment | PackageSegment:
        shared = list(map(str, entry["ops"])), str(entry["why"]), list(entry["reads"]), list(entry["writes"])
        if entry["backend"] == "mlx":
            return MLXSegment(*shared, storage.from_json(entry["graph"], arrays))
        inputs, outputs = (trees.specs(trees.from_json(entry[side])) for side in ("inputs", "outputs"))
        place = FORMATS[entry["backend"]], package_path(entry["package"]), str(entry["function"])
        return PackageSegment(*shared, *place, inputs, outputs)

    functions = {}
    for name, entry in manifest["functions"].items():
        functions[name] = Function(
            Signature.from_json(entry["signature"]),
            Plan(list(map(segment_from, entry["segments"])), list(entry["outputs"])),
            str(entry["precision"]),
            float(entry["tolerance"]),
            list(map(str, entry["kept_float32"])),
            [pair and (int(pair[0]), int(pair[1])) for pair in entry["bounds"]],
            {int(i): _limits_from(limits) for i, limits in entry["limits"].items()},
            bool(entry["is_lossy"]),
            *(None if entry[key] is None else float(entry[key]) for key in ("loss", "float16_share")),
        )
        _check_wiring(functions[name])
    if not functions:
        raise ValueError("it lists no function")
    return functions


def _limits_from(entry: Any) -> Limits:
    numbers: Any = {name: None if value is None else float(value) for name, value in entry.items()}
    return Limits(**numbers)


def _check_wiring(function: Function) -> None:
    """Every tensor is written before it is read, with the shape and dtype that its reader expects."""

    def types(tensors: Any) -> list[Any]:
        return [(tensor.shape, tensor.dtype) for tensor in tensors]

    known = dict(zip(range(len(function.bounds)), types(function.inputs), strict=True))
    for segment in function.plan.segments:
        ends = segment.graph if isinstance(segment, MLXSegment) else segment
        if [known[number] for number in segment.reads] != types(ends.inputs):
            raise ValueError("a segment does not fit its inputs")
        known.update(zip(segment.writes, types(ends.outputs), strict=True))
    if [known[number] for number in function.plan.outputs] != types(function.outputs):
        raise ValueError("the segments do not give the function's outputs")
    if not function.limits.keys() <= set(range(len(function.bounds))):
        raise ValueError("it limits an input that the function lacks")
