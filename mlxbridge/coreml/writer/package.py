"""The package itself: its functions, their features, and the files on disk."""

import json
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from mlxbridge.coreml.rules import check_package, legal_name
from mlxbridge.coreml.tools import schema
from mlxbridge.coreml.writer.compression import COMPRESSIONS
from mlxbridge.coreml.writer.function import FunctionWriter
from mlxbridge.coreml.writer.tensors import WEIGHT_FILE, WeightFile
from mlxbridge.coreml.writer.weights import WeightReport, Weights
from mlxbridge.graph import Graph
from mlxbridge.lowering import lower
from mlxbridge.lowering.expr import Var

# iOS 18 and macOS 15, the first with several functions in a package.
_SPECIFICATION_VERSION = 9
_AUTHOR = "com.apple.CoreML"
_MODEL_FILE = "model.mlmodel"
_DATA = f"Data/{_AUTHOR}"
PACKAGE_FILES = ("Manifest.json", f"{_DATA}/{_MODEL_FILE}", f"{_DATA}/{WEIGHT_FILE}")
_FEATURE_TYPES = {"fp16": "FLOAT16", "fp32": "FLOAT32", "int32": "INT32"}


@dataclass(frozen=True)
class Function:
    """A graph, with the names wanted for its features. Those that Core ML forbids are changed."""

    graph: Graph
    input_names: Sequence[str]
    output_names: Sequence[str]


def write_package(
    path: str | PathLike[str],
    functions: Mapping[str, Function],
    *,
    precision: str,
    metadata: Mapping[str, str],
    compression: str | None = None,
) -> WeightReport:
    """Write a new package, and check it against Core ML's rules.

    The first function is the default, and all share one copy of the weights. Each input and output is one
    feature, in order, with its elements in C order: integers and booleans as int32, float16 as it is, other
    floats as float32, and complex values with a last axis of two.
    """
    if compression is not None and compression not in COMPRESSIONS:
        raise ValueError(f"compression must be None or one of {', '.join(COMPRESSIONS)}, not {compression!r}")
    for name in functions:
        if legal_name(name) != name:
            raise ValueError(
                f"Core ML does not allow a function named {name!r}; {legal_name(name)!r} would do"
            )
    model = schema().Model_pb2.Model(specificationVersion=_SPECIFICATION_VERSION)
    model.mlProgram.version = 1
    model.description.metadata.userDefined.update(metadata)
    data = Path(path, _DATA)
    (data / WEIGHT_FILE).parent.mkdir(parents=True)
    with (data / WEIGHT_FILE).open("wb") as file:
        blobs = WeightFile(file)
        weights = Weights(blobs, compression)
        for name, function in functions.items():
            description = _description(model, name, is_plain=list(functions) == ["main"])
            lowered = lower(function.graph, precision)
            writer = FunctionWriter(model.mlProgram.functions[name], weights)
            inputs, outputs = writer.write(lowered, function.input_names, function.output_names)
            _describe(description.input, inputs, lowered.inputs)
            _describe(description.output, outputs, lowered.outputs)
        blobs.finish()
    (data / _MODEL_FILE).write_bytes(model.SerializeToString(deterministic=True))
    Path(path, "Manifest.json").write_text(json.dumps(_manifest(), indent=4))
    check_package(path)
    return weights.report()


def copy_package(source: Path, target: Path) -> None:
    """Copy a package that `write_package` made, without its permissions or anything added to it."""
    for name in PACKAGE_FILES:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def relabel_package(path: Path, default_function: str, metadata: Mapping[str, str]) -> None:
    """Replace the metadata and the default function of a package that `write_package` made."""
    file = path / _DATA / _MODEL_FILE
    model = schema().Model_pb2.Model.FromString(file.read_bytes())
    model.description.metadata.userDefined.clear()
    model.description.metadata.userDefined.update(metadata)
    if model.description.functions:
        model.description.defaultFunctionName = default_function
    file.write_bytes(model.SerializeToString(deterministic=True))


def _description(model: Any, name: str, is_plain: bool) -> Any:
    """Where a function's features go: a lone "main" has the model's own."""
    if is_plain:
        return model.description
    model.description.defaultFunctionName = model.description.defaultFunctionName or name
    return model.description.functions.add(name=name)


def _describe(features: Any, names: Sequence[str], tensors: Sequence[Var]) -> None:
    for name, x in zip(names, tensors, strict=True):
        features.add(
            name=name, type={"multiArrayType": {"shape": x.shape, "dataType": _FEATURE_TYPES[x.dtype]}}
        )


def _manifest() -> dict[str, Any]:
    items = {_MODEL_FILE: "CoreML Model Specification", str(Path(WEIGHT_FILE).parent): "CoreML Model Weights"}
    entries = {
        str(uuid.uuid4()): {"author": _AUTHOR, "description": text, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, text in items.items()
    }
    return {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": next(iter(entries)),
    }
