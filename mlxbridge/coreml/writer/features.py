"""Describes a function's inputs and outputs as coremltools does, so that Vision and Xcode take them."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlxbridge.coreml.reader import METADATA_FIELDS
from mlxbridge.coreml.tools import schema
from mlxbridge.lowering import Lowered
from mlxbridge.lowering.expr import Var

LABEL, PROBABILITIES = "classLabel", "classLabel_probs"

_ARRAY_TYPES = {"fp16": "FLOAT16", "fp32": "FLOAT32", "int32": "INT32"}


def describe_inputs(description: Any, names: Sequence[str], lowered: Lowered) -> None:
    for name, x in zip(names, lowered.inputs, strict=True):
        ranges = lowered.ranges.get(x, ())
        shape = [usual for _, usual, _ in ranges] or list(x.shape)
        bounds = [{"lowerBound": least, "upperBound": most} for least, _, most in ranges]
        if x in lowered.images:
            image = {
                "height": shape[2],
                "width": shape[3],
                "colorSpace": "RGB" if shape[1] == 3 else "GRAYSCALE",
            }
            sizes = {"imageSizeRange": {"heightRange": bounds[2], "widthRange": bounds[3]}} if bounds else {}
            description.input.add(name=name, type={"imageType": image | sizes})
        else:
            array = {"shape": shape, "dataType": _ARRAY_TYPES[x.dtype]}
            sizes = {"shapeRange": {"sizeRanges": bounds}} if bounds else {}  # type: ignore[dict-item]
            description.input.add(name=name, type={"multiArrayType": array | sizes})


def describe_outputs(description: Any, names: Sequence[str], outputs: Sequence[Var]) -> None:
    """An output whose size varies has no shape there."""
    for name, y in zip(names, outputs, strict=True):
        shape = () if None in y.shape else y.shape
        description.output.add(
            name=name, type={"multiArrayType": {"shape": shape, "dataType": _ARRAY_TYPES[y.dtype]}}
        )


def classify(description: Any, block: Any, labels: Sequence[str | int]) -> None:
    """Replace a function's one output, which holds probabilities, by the likeliest label and a dict."""
    is_text = isinstance(labels[0], str)
    key = {"tensorType": {"dataType": "STRING" if is_text else "INT64"}}
    items = [
        {
            "type": key,
            "immediateValue": {"tensor": {"strings" if is_text else "longInts": {"values": [label]}}},
        }
        for label in labels
    ]
    classes = schema().MIL_pb2.Value(
        type={"listType": {"type": key, "length": {"constant": {"size": len(labels)}}}},
        immediateValue={"list": {"values": items}},
    )
    operation = block.operations.add(type="classify")
    operation.inputs["probabilities"].arguments.add(name=block.outputs.pop())
    operation.inputs["classes"].arguments.add(value=classes)
    operation.outputs.add(name=LABEL, type=key)
    table = {"keyType": key, "valueType": {"tensorType": {"dataType": "FLOAT64"}}}
    operation.outputs.add(name=PROBABILITIES, type={"dictionaryType": table})
    operation.attributes["name"].type.tensorType.dataType = schema().MIL_pb2.STRING
    operation.attributes["name"].immediateValue.tensor.strings.values.append("classify")
    block.outputs.extend([LABEL, PROBABILITIES])
    description.output.add(name=LABEL, type={"stringType" if is_text else "int64Type": {}})
    keys = {"stringKeyType" if is_text else "int64KeyType": {}}  # type: ignore[var-annotated]
    description.output.add(name=PROBABILITIES, type={"dictionaryType": keys})
    description.predictedFeatureName = LABEL
    description.predictedProbabilitiesName = PROBABILITIES


def set_metadata(message: Any, metadata: Mapping[str, str]) -> None:
    message.Clear()
    message.userDefined.update(metadata)
    for key, text in metadata.items():
        if field := METADATA_FIELDS.get(key.lower()):
            setattr(message, field, text)
