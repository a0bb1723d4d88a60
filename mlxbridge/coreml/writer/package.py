"""The package itself: its functions, their features, and the files on disk."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from mlxbridge.coreml.rules import check_package, legal_name
from mlxbridge.coreml.tools import schema
from mlxbridge.coreml.writer import features
from mlxbridge.coreml.writer.function import OPSET, FunctionWriter
from mlxbridge.coreml.writer.tensors import WEIGHT_FILE, WeightFile
from mlxbridge.coreml.writer.weights import WeightStore
from mlxbridge.formats import Compression, Entry, WeightReport
from mlxbridge.lowering import expr

# iOS 18 and macOS 15, the first with several functions in a package.
_SPECIFICATION_VERSION = 9
_AUTHOR = "com.apple.CoreML"
_MODEL_FILE = "model.mlmodel"
_DATA = f"Data/{_AUTHOR}"
PROGRAM_PATH = f"{_DATA}/{_MODEL_FILE}"
WEIGHTS_PATH = f"{_DATA}/{WEIGHT_FILE}"


def write_package(
    path: str | PathLike[str], functions: Mapping[str, Entry], compression: Compression | None = None
) -> WeightReport:
    """Write a new package, and check it against Core ML's rules."""
    if any(entry.labels for entry in functions.values()) and list(functions) != ["main"]:
        raise ValueError('a Core ML classifier must be the only function of its package, and be named "main"')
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
            _write_function(model.mlProgram.functions[name], description, function, weights)
        blobs.finish()
    (data / _MODEL_FILE).write_bytes(model.SerializeToString(deterministic=True))
    Path(path, "Manifest.json").write_text(json.dumps(_manifest(), indent=4))
    check_package(path)
    return weights.report()


def _write_function(message: Any, description: Any, entry: Entry, weights: WeightStore) -> None:
    lowered = entry.lowered
    if entry.labels:
        lowered = replace(lowered, outputs=[expr.cast(lowered.outputs[0], "fp32")])
    reserved = (features.LABEL, features.PROBABILITIES) if entry.labels else ()
    inputs, outputs = FunctionWriter(message, weights, reserved).write(
        lowered, entry.input_names, entry.output_names
    )
    features.describe_inputs(description, inputs, lowered)
    if entry.labels:
        features.classify(description, message.block_specializations[OPSET], entry.labels)
    else:
        features.describe_outputs(description, outputs, lowered.outputs)


def relabel_package(path: Path, default_function: str, metadata: Mapping[str, str]) -> None:
    """Replace the metadata and the default function of a package that `write_package` made."""
    file = path / _DATA / _MODEL_FILE
    model = schema().Model_pb2.Model.FromString(file.read_bytes())
    features.set_metadata(model.description.metadata, metadata)
    if model.description.functions:
        model.description.defaultFunctionName = default_function
    file.write_bytes(model.SerializeToString(deterministic=True))


def _description(model: Any, name: str, is_plain: bool) -> Any:
    """Where a function's features go: a lone "main" has the model's own."""
    if is_plain:
        return model.description
    model.description.defaultFunctionName = model.description.defaultFunctionName or name
    return model.description.functions.add(name=name)


def _manifest() -> dict[str, Any]:
    items = {
        _MODEL_FILE: "CoreML Model Specification",
        str(Path(WEIGHT_FILE).parent): "CoreML Model Weights",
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
