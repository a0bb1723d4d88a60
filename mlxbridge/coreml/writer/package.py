"""The package itself: its functions, their features, and the files on disk."""

import json
import uuid
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from mlxbridge.coreml.rules import check_package, legal_name
from mlxbridge.coreml.tools import schema
from mlxbridge.coreml.writer.function import FunctionWriter
from mlxbridge.coreml.writer.tensors import WEIGHT_FILE, WeightFile
from mlxbridge.coreml.writer.weights import WeightStore
from mlxbridge.formats import Compression, Entry, WeightReport
from mlxbridge.lowering.expr import Var

# iOS 18 and macOS 15, the first with several functions in a package.
_SPECIFICATION_VERSION = 9
_AUTHOR = "com.apple.CoreML"
_MODEL_FILE = "model.mlmodel"
_DATA = f"Data/{_AUTHOR}"
PROGRAM_PATH = f"{_DATA}/{_MODEL_FILE}"
WEIGHTS_PATH = f"{_DATA}/{WEIGHT_FILE}"
_FEATURE_TYPES = {"fp16": "FLOAT16", "fp32": "FLOAT32", "int32": "INT32"}


def write_package(
    path: str | PathLike[str], functions: Mapping[str, Entry], compression: Compression | None = None
) -> WeightReport:
    """Write a new package, and check it against Core ML's rules."""
    for name in functions:
        if legal_name(name) != name:
            raise ValueError(
                f"Core ML does not allow a function named {name!r}; {legal_name(name)!r} would do"
            )
    model = schema().Model_pb2.Model(specificationVersion=_SPECIFICATION_VERSION)
    model.mlProgram.version = 1
    data = Path(path, _DATA)
    (data / WEIGHT_FILE).parent.mkdir(parents=True)
    with (data / WEIGHT_FILE).open("wb") as file:
        blobs = WeightFile(file)
        weights = WeightStore(blobs, compression)
        for name, function in functions.items():
            description = _description(model, name, is_plain=list(functions) == ["main"])
            lowered = function.lowered
            writer = FunctionWriter(model.mlProgram.functions[name], weights)
            inputs, outputs = writer.write(lowered, function.input_names, function.output_names)
            _describe(description.input, inputs, lowered.inputs)
            _describe(description.output, outputs, lowered.outputs)
        blobs.finish()
    (data / _MODEL_FILE).write_bytes(model.SerializeToString(deterministic=True))
    Path(path, "Manifest.json").write_text(json.dumps(_manifest(), indent=4))
    check_package(path)
    return weights.report()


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
    items = {
        _MODEL_FILE: "CoreML Model Specification",
        str(Path(WEIGHT_FILE).parent): "CoreML Model WeightStore",
    }
    entries = {
        str(uuid.uuid4()): {"author": _AUTHOR, "description": text, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, text in items.items()
    }
    return {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": next(iter(entries)),
    }
