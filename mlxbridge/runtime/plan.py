"""A plan: segments that run one after another, each in a package or in MLX."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.arrays import evaluate
from mlxbridge.errors import PackageError
from mlxbridge.formats import Arrays, Feature, Format, Model, Opening, Watch
from mlxbridge.graph import Graph, interpret
from mlxbridge.graph.interpreter import run_checked
from mlxbridge.runtime.trees import Spec


@dataclass(eq=False)
class Segment:
    """Tensors are numbered across a plan: `reads` and `writes` hold those numbers.

    Attributes:
        ops: The names of its ops, in order.
        why: The reason that it runs where it does.
    """

    ops: list[str]
    why: str
    reads: list[int]
    writes: list[int]

    @property
    def backend(self) -> str:
        """ "mlx", or the name of a package's format."""
        return "mlx"

    def to_dict(self) -> dict[str, Any]:
        return {"backend": self.backend, "ops": self.ops, "why": self.why}


@dataclass(eq=False)
class MLXSegment(Segment):
    graph: Graph = field(repr=False)
    package: None = None

    def __post_init__(self) -> None:
        # A lazy array can be evaluated only by the thread that made it.
        read = [value for node in self.graph.nodes for value in node.inputs]
        evaluate([value.data for value in read + self.graph.outputs])

    def run(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        try:
            return interpret(self.graph, inputs, run_checked)
        except IndexError as error:
            raise PackageError(str(error)) from error


@dataclass(eq=False)
class PackageSegment(Segment):
    """One function of a package. `inputs` and `outputs` give its tensors as MLX sees them."""

    format: Format = field(repr=False)
    package: Path
    function: str
    inputs: list[Spec]
    outputs: list[Spec]
    opening: Opening = field(default_factory=Opening, repr=False)
    _model: Model | None = field(default=None, repr=False)
    _identity: list[tuple[int, int, int]] | None = field(default=None, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def backend(self) -> str:
        return self.format.name

    def is_unchanged(self) -> bool:
        """Whether the package on disk is whole, and is still the one that was opened."""
        identity = self._identity_on_disk()
        return len(identity) == len(self.format.files) and self._identity in (None, identity)

    def move_to(self, package: Path) -> None:
        """From now on, save from this copy of the package."""
        self.package = package
        self._identity = self._identity_on_disk()

    def _identity_on_disk(self) -> list[tuple[int, int, int]]:
        statuses = (file.stat() for name in self.format.files if (file := self.package / name).exists())
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]

    def model(self) -> Model:
        with self._lock:
            if self._model is None:
                model = self.format.open(self.package, self.function, self.opening)
                if not (_fit(self.inputs, model.inputs) and _fit(self.outputs, model.outputs)):
                    raise PackageError(f"{self.package} lacks the inputs and outputs that its manifest lists")
                self._model = model
                self._identity = self._identity_on_disk()
            return self._model

    def run(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        model = self.model()
        return self._arrays(model.predict(_to_features(inputs, model.inputs)))

    def run_on_host(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For arrays that have the shapes of its features already."""
        model = self.model()
        outputs = model.predict({feature.name: x for feature, x in zip(model.inputs, inputs, strict=True)})
        return [outputs[feature.name] for feature in model.outputs]

    @cached_property
    def is_plain(self) -> bool:
        """Whether its features are its tensors as they are, in shape and in kind."""
        model = self.model()
        pairs = zip((*self.inputs, *self.outputs), (*model.inputs, *model.outputs), strict=True)
        return all(x.shape == f.shape and x.dtype in (mx.float16, mx.float32, mx.int32) for x, f in pairs)

    def examine(self, inputs: Sequence[mx.array], watch: Watch | None) -> tuple[list[mx.array], str | None]:
        """The results, and why a device would overflow on the way to them, if it would."""
        model = self.model()
        outputs, overflow = model.examine(_to_features(inputs, model.inputs), watch)
        return self._arrays(outputs), overflow

    def _arrays(self, outputs: Arrays) -> list[mx.array]:
        pairs = zip(self.model().outputs, self.outputs, strict=True)
        return [_from_feature(outputs[feature.name], spec) for feature, spec in pairs]


RunPackage = Callable[[PackageSegment, Sequence[mx.array]], list[mx.array]]


@dataclass(frozen=True)
class Plan:
    """The inputs are the tensors numbered from 0, and `outputs` numbers the results."""

    segments: list[MLXSegment | PackageSegment]
    outputs: list[int]

    @property
    def is_hybrid(self) -> bool:
        """Whether any of it runs in MLX."""
        return any(segment.backend == "mlx" for segment in self.segments)

    def run(self, inputs: Sequence[mx.array], run_package: RunPackage = PackageSegment.run) -> list[mx.array]:
        tensors = dict(enumerate(inputs))
        for segment in self.segments:
            operands = [tensors[number] for number in segment.reads]
            results = (
                segment.run(operands) if isinstance(segment, MLXSegment) else run_package(segment, operands)
            )
            tensors.update(zip(segment.writes, results, strict=True))
        return [tensors[number] for number in self.outputs]

    def run_on_host(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`run` for NumPy arrays of any width, which pass from package to package without a copy."""
        tensors = dict(enumerate(inputs))
        for segment in self.segments:
            operands = [tensors[number] for number in segment.reads]
            if isinstance(segment, PackageSegment) and segment.is_plain:
                results = segment.run_on_host(operands)
            else:
                wanted: Sequence[Any] = (
                    segment.graph.inputs if isinstance(segment, MLXSegment) else segment.inputs
                )
                arrays = [mx.array(x, tensor.dtype) for x, tensor in zip(operands, wanted, strict=True)]
                results = list(map(on_host, segment.run(arrays)))
            tensors.update(zip(segment.writes, results, strict=True))
        return [tensors[number] for number in self.outputs]

    def to_dict(self) -> dict[str, Any]:
        return {"segments": [segment.to_dict() for segment in self.segments]}

    def __str__(self) -> str:
        lines = (f"{i}. {s.backend}, {len(s.ops)} ops: {s.why}" for i, s in enumerate(self.segments, 1))
        return "\n".join(lines)


def _fit(specs: Sequence[Spec], features: Sequence[Feature]) -> bool:
    def fits(spec: Spec, feature: Feature) -> bool:
        if spec.shape is None or spec.dtype is None or None in spec.shape:
            return True
        numbers = math.prod(size or 0 for size in spec.shape) * (2 if spec.dtype == mx.complex64 else 1)
        return numbers == math.prod(size or 0 for size in feature.shape or ())

    return len(specs) == len(features) and all(map(fits, specs, features))


def _to_features(arrays: Sequence[mx.array], features: Sequence[Feature]) -> Mapping[str, np.ndarray]:
    return {feature.name: _to_feature(x, feature) for x, feature in zip(arrays, features, strict=True)}


def _to_feature(array: mx.array, feature: Feature) -> np.ndarray:
    """A package has no complex, bfloat16, bool, unsigned or 0-d tensors. The model checks integers' range."""
    host = np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
    if array.dtype == mx.complex64:
        host = np.stack([host.real, host.imag], axis=-1)
    elif array.dtype == mx.uint32:
        host = host.view(np.int32)
    return host.reshape(shape) if (shape := feature.fixed_shape) else host


def _from_feature(host: np.ndarray, spec: Spec) -> mx.array:
    if spec.dtype is None or spec.shape is None:
        return mx.array(host)
    if spec.dtype == mx.complex64:
        host = np.ascontiguousarray(host, np.float32).view(np.complex64)[..., 0]
    elif spec.dtype == mx.uint32:
        host = host.astype(np.int32, copy=False).view(np.uint32)
    return mx.array(host if None in spec.shape else host.reshape([n or 0 for n in spec.shape]), spec.dtype)
