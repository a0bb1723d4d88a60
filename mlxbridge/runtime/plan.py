"""A plan: segments that run one after another, each in Core ML or in MLX."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import evaluate
from mlxbridge.coreml.reader import Feature
from mlxbridge.coreml.runner import CoreMLModel, open_model
from mlxbridge.coreml.simulator import Observer, Simulator
from mlxbridge.coreml.stored import PackageError
from mlxbridge.coreml.writer import PACKAGE_FILES
from mlxbridge.graph import Graph, interpret
from mlxbridge.runtime.trees import Spec


@dataclass(eq=False)
class Segment:
    """Tensors are numbered across a plan: `reads` and `writes` hold those numbers.

    Attributes:
        backend: "coreml" or "mlx".
        ops: The names of its ops, in order.
        why: The reason that it runs where it does.
    """

    backend: ClassVar[str]
    ops: list[str]
    why: str
    reads: list[int]
    writes: list[int]

    def to_dict(self) -> dict[str, Any]:
        return {"backend": self.backend, "ops": self.ops, "why": self.why}


@dataclass(eq=False)
class MLXSegment(Segment):
    backend: ClassVar[str] = "mlx"
    package: ClassVar[None] = None
    graph: Graph = field(repr=False)

    def __post_init__(self) -> None:
        # A lazy array can be evaluated only by the thread that made it.
        read = [value for node in self.graph.nodes for value in node.inputs]
        evaluate([value.data for value in read + self.graph.outputs])

    def run(self, inputs: Sequence[mx.array], observe: Observer | None = None) -> list[mx.array]:
        return interpret(self.graph, inputs)


@dataclass(eq=False)
class CoreMLSegment(Segment):
    """One function of a package. `inputs` and `outputs` give its tensors as MLX sees them.

    `is_cached` says whether its compiled model is kept for later runs.
    """

    backend: ClassVar[str] = "coreml"
    package: Path
    function: str
    inputs: list[Spec]
    outputs: list[Spec]
    is_cached: bool = field(default=True, repr=False)
    _model: CoreMLModel | Simulator | None = field(default=None, repr=False)
    _identity: list[tuple[int, int, int]] | None = field(default=None, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def is_unchanged(self) -> bool:
        """Whether the package on disk is whole, and is still the one that was opened."""
        identity = _identity(self.package)
        return len(identity) == len(PACKAGE_FILES) and self._identity in (None, identity)

    def model(self) -> CoreMLModel | Simulator:
        with self._lock:
            if self._model is None:
                model = open_model(self.package, self.function, cached=self.is_cached)
                if not (_fit(self.inputs, model.inputs) and _fit(self.outputs, model.outputs)):
                    raise PackageError(f"{self.package} lacks the inputs and outputs that its manifest lists")
                self._model, self._identity = model, _identity(self.package)
            return self._model

    def run(self, inputs: Sequence[mx.array], observe: Observer | None = None) -> list[mx.array]:
        model = self.model()
        outputs = model.predict(to_features(inputs, model.inputs), observe)
        return [
            _from_feature(outputs[f.name], spec) for f, spec in zip(model.outputs, self.outputs, strict=True)
        ]


@dataclass(frozen=True)
class Plan:
    """The inputs are the tensors numbered from 0, and `outputs` numbers the results."""

    segments: list[MLXSegment | CoreMLSegment]
    outputs: list[int]

    @property
    def is_hybrid(self) -> bool:
        """Whether any of it runs in MLX."""
        return any(segment.backend == "mlx" for segment in self.segments)

    def run(self, inputs: Sequence[mx.array], observe: Observer | None = None) -> list[mx.array]:
        """`observe` sees the values inside its packages."""
        tensors = dict(enumerate(inputs))
        for segment in self.segments:
            results = segment.run([tensors[number] for number in segment.reads], observe)
            tensors.update(zip(segment.writes, results, strict=True))
        return [tensors[number] for number in self.outputs]

    def to_dict(self) -> dict[str, Any]:
        return {"segments": [segment.to_dict() for segment in self.segments]}

    def __str__(self) -> str:
        lines = (f"{i}. {s.backend}, {len(s.ops)} ops: {s.why}" for i, s in enumerate(self.segments, 1))
        return "\n".join(lines)


def _fit(specs: Sequence[Spec], features: Sequence[Feature]) -> bool:
    def fits(spec: Spec, feature: Feature) -> bool:
        if spec.shape is None or spec.dtype is None:
            return True
        numbers = math.prod(spec.shape) * (2 if spec.dtype == mx.complex64 else 1)
        return numbers == math.prod(size or 0 for size in feature.shape or ())

    return len(specs) == len(features) and all(map(fits, specs, features))


def _identity(package: Path) -> list[tuple[int, int, int]]:
    statuses = (file.stat() for name in PACKAGE_FILES if (file := package / name).exists())
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def to_features(arrays: Sequence[mx.array], features: Sequence[Feature]) -> Mapping[str, np.ndarray]:
    return {feature.name: _to_feature(x, feature) for x, feature in zip(arrays, features, strict=True)}


def _to_feature(array: mx.array, feature: Feature) -> np.ndarray:
    """Core ML has no complex, bfloat16, bool, unsigned or 0-d tensors. The model checks integers' range."""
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
        host = np.ascontiguousarray(host, np.float32).reshape(-1).view(np.complex64)
    elif spec.dtype == mx.uint32:
        host = host.astype(np.int32, copy=False).view(np.uint32)
    return mx.array(host.reshape(spec.shape), spec.dtype)
