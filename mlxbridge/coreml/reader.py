"""Reads a saved .mlpackage into plain objects, whichever tool wrote it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from mlxbridge.coreml.stored import DTYPES, DTYPES_BY_NAME, Store, Stored, inside
from mlxbridge.coreml.tools import schema
from mlxbridge.errors import PackageError
from mlxbridge.formats import Feature, fits
from mlxbridge.pixels import pixels_of

Shape = tuple[int | None, ...]  # None is a size chosen at run time

# The keys of a program's metadata that fill fields of Core ML's own.
METADATA_FIELDS = {
    "author": "author",
    "license": "license",
    "licence": "license",
    "description": "shortDescription",
    "short_description": "shortDescription",
    "version": "versionString",
}


@dataclass(slots=True, eq=False)
class MilValue:
    """A tensor in a program. `shape` is None where even its rank is left to run time."""

    name: str
    dtype: str
    shape: Shape | None
    stored: Stored | None = None
    is_constant: bool = False  # stored, or decompressed from what is stored
    is_state: bool = False

    def can_have(self, shape: tuple[int, ...]) -> bool:
        return fits(shape, self.shape)


@dataclass(slots=True, eq=False)
class MilOp:
    type: str
    inputs: dict[str, tuple[MilValue, ...]]
    outputs: tuple[MilValue, ...]
    blocks: tuple["Block", ...] = ()

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.type

    def input(self, parameter: str) -> MilValue:
        return self.inputs[parameter][0]

    def operands(self) -> Iterator[MilValue]:
        return (value for values in self.inputs.values() for value in values)

    def constant(self, parameter: str, default: Any = None) -> Any:
        """The array given for `parameter`, or `default` where it is absent or computed."""
        stored = self.input(parameter).stored if parameter in self.inputs else None
        return default if stored is None else stored.array()


@dataclass(slots=True, eq=False)
class Block:
    """Ops in the order in which they run. Constants are not among them: see `MilValue.stored`."""

    inputs: tuple[MilValue, ...]
    ops: list[MilOp]
    outputs: tuple[MilValue, ...]

    def walk(self) -> Iterator[MilOp]:
        """Every op, those of branches and loops too."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class MilFunction:
    name: str
    opset: int  # 5 for iOS 15, up to 8 for iOS 18 and 9 for iOS 26
    block: Block
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    not_arrays: tuple[str, ...]  # inputs and outputs that are neither arrays, images nor a classifier's
    classifier: MilOp | None = None  # not among the block's ops, which end with the probabilities

    @property
    def ops(self) -> list[MilOp]:
        return self.block.ops

    @property
    def states(self) -> list[MilValue]:
        return [value for value in self.block.inputs if value.is_state]

    def require_arrays(self) -> None:
        if self.not_arrays:
            raise PackageError(
                f"these are not arrays, images or a classifier's results: {', '.join(self.not_arrays)}"
            )

    def checked(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`arrays` in this function's order, if they fit its inputs."""
        names = [feature.name for feature in self.inputs]
        if set(arrays) != set(names):
            raise ValueError(f"the model takes the inputs {names}, not {list(arrays)}")
        return {feature.name: _fitted(feature, arrays[feature.name]) for feature in self.inputs}


def _fitted(feature: Feature, given: Any) -> np.ndarray:
    if feature.colours not in (None, "GRAYSCALE_FLOAT16"):
        given = pixels_of(given, f"input {feature.name!r}", 1 if feature.colours == "GRAYSCALE" else 3)
    return feature.fitted(np.asarray(given))


class Package:
    """A saved ML program. Its functions are parsed when they are first asked for."""

    def __init__(self, path: Path, model: Any, store: Store) -> None:
        self.path, self.specification_version = path, int(model.specificationVersion)
        self._program, self._store = model.mlProgram, store
        description = model.description
        self._descriptions = {f.name: f for f in description.functions} or {"main": description}
        self._parsed: dict[str, MilFunction] = {}
        self.is_multifunction = bool(description.functions)
        self.function_names = tuple(self._descriptions)
        self.default_function: str = description.defaultFunctionName or self.function_names[0]
        self.metadata: dict[str, str] = dict(description.metadata.userDefined)
        named = {METADATA_FIELDS.get(key.lower()) for key in self.metadata}
        for key, field in METADATA_FIELDS.items():
            if field not in named and (text := getattr(description.metadata, field)):
                self.metadata[key] = text
                named.add(field)

    @property
    def functions(self) -> dict[str, MilFunction]:
        return {name: self.function(name) for name in self.function_names}

    def function(self, name: str | None = None) -> MilFunction:
        name = name or self.default_function
        if name not in self._descriptions:
            raise PackageError(f"{self.path} has no function {name!r}, only {', '.join(self.function_names)}")
        if name not in self._parsed:
            try:
                self._parsed[name] = self._parse(name)
            except (PackageError, ValueError, LookupError, AttributeError) as error:
                raise PackageError(f"cannot read {self.path}: {error}") from None
        return self._parsed[name]

    def _parse(self, name: str) -> MilFunction:
        message, description = self._program.functions[name], self._descriptions[name]
        if message.opset not in message.block_specializations:
            raise PackageError(f"function {name!r} has no body")
        block = _Parser(self._store, {}).block(message.block_specializations[message.opset], message.inputs)
        features = [*description.input, *description.output]
        if {v.name for v in block.inputs if not v.is_state} != {f.name for f in description.input}:
            raise PackageError("its description does not list the inputs of its program")
        inputs, outputs = (
            _features(description.input, block.inputs),
            _features(description.output, block.outputs),
        )
        classifier = next((op for op in block.ops if op.type == "classify"), None)
        known = {feature.name for feature in inputs + outputs}
        if classifier:
            labels = tuple(classifier.constant("classes").tolist())
            outputs = (
                Feature(classifier.outputs[1].name, (len(labels),), np.dtype("f4"), labels=labels),
                *outputs,
            )
            known.update(value.name for value in classifier.outputs)
            others = (value for value in block.outputs if value not in classifier.outputs)
            block.ops.remove(classifier)
            block.outputs = tuple(dict.fromkeys([classifier.input("probabilities"), *others]))
        return MilFunction(
            name,
            int(message.opset.removeprefix("CoreML")),
            block,
            inputs,
            outputs,
            tuple(f.name for f in features if f.name not in known),
            classifier,
        )


def _features(descriptions: Iterable[Any], values: Iterable[MilValue]) -> tuple[Feature, ...]:
    """Pair the model's public description with its program, which must agree with it."""
    by_name = {value.name: value for value in values}
    types = schema().FeatureTypes_pb2.ArrayFeatureType
    dtypes = {types.FLOAT16: "fp16", types.FLOAT32: "fp32", types.INT32: "int32", types.INT8: "int8"}
    features = []
    for description in descriptions:
        if description.type.HasField("imageType"):
            features.append(_image(description, by_name.get(description.name)))
        if not description.type.HasField("multiArrayType"):
            continue
        value, array = by_name.get(description.name), description.type.multiArrayType
        if (
            value is None
            or dtypes.get(array.dataType) != value.dtype
            or (array.shape and value.shape and not value.can_have(tuple(array.shape)))
        ):
            raise PackageError(f"its description of {description.name!r} does not match its program")
        features.append(
            Feature(
                value.name,
                value.shape,
                DTYPES_BY_NAME[value.dtype].numpy,
                ranges=_ranges(array.shapeRange.sizeRanges),
            )
        )
    return tuple(features)


def _ranges(sizes: Iterable[Any]) -> tuple[tuple[int, int], ...]:
    return tuple((size.lowerBound, size.upperBound if size.upperBound >= 0 else 2**31 - 1) for size in sizes)


def _image(description: Any, value: MilValue | None) -> Feature:
    image = description.type.imageType
    if value is None or value.shape is None or len(value.shape) != 4:
        raise PackageError(f"its description of {description.name!r} does not match its program")
    _, channels, height, width = value.shape
    ranges = ()
    if image.HasField("imageSizeRange"):
        ranges = (1, 1), *_ranges([image.imageSizeRange.heightRange, image.imageSizeRange.widthRange])  # type: ignore[assignment]
    colours = image.ColorSpace.Name(image.colorSpace)
    return Feature(value.name, (1, height, width, channels), np.dtype("f4"), colours, ranges=ranges)


class _Parser:
    def __init__(self, store: Store, scope: dict[str, MilValue]) -> None:
        self._store, self._scope = store, scope
        self._types: dict[bytes, tuple[str, Shape | None, bool]] = {}

    def block(self, message: Any, inputs: Iterable[Any]) -> Block:
        arguments = tuple(self._define(self._typed(named.name, named.type)) for named in inputs)
        ops = []
        for op in message.operations:
            if op.type == "const" and op.outputs:
                self._define(self._constant(op.outputs[0].name, op.attributes["val"]))
            else:
                ops.append(self._op(op))
        return Block(arguments, ops, tuple(self._named(name) for name in message.outputs))

    def _op(self, message: Any) -> MilOp:
        inputs = {
            parameter: tuple(
                self._named(bound.name) if bound.name else self._constant("", bound.value)
                for bound in argument.arguments
            )
            for parameter, argument in message.inputs.items()
        }
        decompresses = message.type.startswith("constexpr_")
        if decompresses:  # before iOS 18 their operands were attributes
            inputs |= {k: (self._constant("", v),) for k, v in message.attributes.items() if k != "name"}
        blocks = tuple(_Parser(self._store, dict(self._scope)).block(b, b.inputs) for b in message.blocks)
        outputs = tuple(self._define(self._typed(named.name, named.type)) for named in message.outputs)
        for value in outputs:
            value.is_constant = decompresses
        return MilOp(message.type, inputs, outputs, blocks)

    def _define(self, value: MilValue) -> MilValue:
        if value.name in self._scope:
            raise PackageError(f"it defines {value.name!r} twice")
        self._scope[value.name] = value
        return value

    def _named(self, name: str) -> MilValue:
        if name not in self._scope:
            raise PackageError(f"it uses {name!r} before defining it")
        return self._scope[name]

    def _constant(self, name: str, message: Any) -> MilValue:
        value = self._typed(name, message.type)
        if value.dtype == "list":  # a classifier's labels
            tensors = [item.immediateValue.tensor for item in message.immediateValue.list.values]
            labels = np.array(
                [(tensor.strings.values or tensor.longInts.values)[0] for tensor in tensors], object
            )
            value.stored = Stored(DTYPES_BY_NAME["string"], labels.shape, labels)
        elif value.dtype in DTYPES_BY_NAME:
            shape = tuple(size or 0 for size in value.shape or ())
            value.stored = self._store.read(message, DTYPES_BY_NAME[value.dtype], shape)
        value.is_constant = True
        return value

    def _typed(self, name: str, message: Any) -> MilValue:
        key = message.SerializeToString()  # programs repeat a few types, and walking one is slow
        if key not in self._types:
            self._types[key] = _type(message)
        dtype, shape, is_state = self._types[key]
        return MilValue(name, dtype, shape, is_state=is_state)


def _type(message: Any) -> tuple[str, Shape | None, bool]:
    is_state = message.HasField("stateType")
    if is_state:
        message = message.stateType.wrappedType
    if not message.HasField("tensorType"):
        return str(message.WhichOneof("type")).removesuffix("Type"), None, is_state
    tensor = message.tensorType
    if tensor.dataType not in DTYPES:
        raise PackageError(f"it uses an unknown data type, number {tensor.dataType}")
    if tensor.rank < 0 or any(dimension.unknown.variadic for dimension in tensor.dimensions):
        return DTYPES[tensor.dataType].name, None, is_state
    shape = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    return DTYPES[tensor.dataType].name, shape, is_state


def read_package(path: str | PathLike[str]) -> Package:
    """Open an .mlpackage, or raise `PackageError` saying what is wrong with it."""
    path = Path(path)
    if not path.exists():
        raise PackageError(f"{path} does not exist")
    if not (path / "Manifest.json").is_file():
        raise PackageError(f"{path} is not a Core ML package: it has no Manifest.json")
    try:
        manifest = json.loads((path / "Manifest.json").read_bytes())
        file = inside(path / "Data", manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"])
        model = schema().Model_pb2.Model.FromString(file.read_bytes())
    except PackageError as error:
        raise PackageError(f"cannot read {path}: {error}") from None
    except DecodeError:
        raise PackageError(f"cannot read {path}: its program is truncated or damaged") from None
    except (KeyError, RecursionError, TypeError, ValueError):
        raise PackageError(f"cannot read {path}: its Manifest.json is damaged") from None
    if not model.HasField("mlProgram"):
        kind = model.WhichOneof("Type") or "empty or newer model"
        raise PackageError(f"cannot read {path}: only ML programs are supported, and this is: {kind}")
    return Package(path, model, Store(file.parent))
