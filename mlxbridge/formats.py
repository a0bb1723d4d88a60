"""What conversion needs of a file format: what it refuses, how it is written, and how it is opened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, cast

import numpy as np

from mlxbridge.lowering import Lowered, Origin, Vocabulary

Compression = Literal["keep", "int8", "palette8", "palette6", "palette4"]
ComputeUnits = Literal["auto", "all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"]
Arrays = Mapping[str, np.ndarray]
# Sees a node's result, with its axes in some order. It may raise to stop the run.
Watch = Callable[[Origin, np.ndarray], None]

# Products overflow at half of float16's range. On the M1 and A14, so does a slice that starts part way along
# the last axis, at a sixteenth of it.
LARGEST_PRODUCT = 32752
LARGEST_SLICED = 4094


def overflow_limit(op: str, last_begin: int) -> int | None:
    """What a float16 result may reach on a Neural Engine. A slice starts its last axis at `last_begin`."""
    if op in ("conv", "conv_transpose", "linear", "matmul"):
        return LARGEST_PRODUCT
    return LARGEST_SLICED if op == "slice_by_index" and last_begin else None


def overflow_reason(op: str, largest: float) -> str:
    limit, chips = (LARGEST_SLICED, " of an M1 or A14") if op == "slice_by_index" else (LARGEST_PRODUCT, "")
    return f"a {op} gives {largest:.0f}, and past {limit} overflows on the Neural Engine{chips}"


@dataclass(frozen=True)
class Feature:
    """An input or output as a caller sees it.

    Attributes:
        colours: For an image, which is [1, height, width, channels]: "RGB", "BGR", "GRAYSCALE" or
            "GRAYSCALE_FLOAT16". A `Model` takes and gives colours as RGB, whatever the package has.
        labels: For a classifier's probabilities.
        ranges: For an input whose sizes vary, the least and the most along each axis.
    """

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype
    colours: str | None = None
    labels: tuple[str | int, ...] = ()
    ranges: tuple[tuple[int, int], ...] = ()

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """None if any of it is chosen at run time."""
        return None if self.shape is None or None in self.shape else cast("tuple[int, ...]", self.shape)

    def fitted(self, array: np.ndarray) -> np.ndarray:
        """`array`, if this input can take it."""
        if not fits(array.shape, self.shape):
            raise ValueError(f"input {self.name!r} must have shape {self.shape}, not {array.shape}")
        if not all(
            least <= size <= most for size, (least, most) in zip(array.shape, self.ranges, strict=False)
        ):
            raise ValueError(f"input {self.name!r} must have sizes within {self.ranges}, not {array.shape}")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"input {self.name!r} must hold real numbers, not {array.dtype}")
        if self.dtype.kind == "i" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if not np.array_equal(array.astype(self.dtype), array):
                    raise ValueError(f"input {self.name!r} holds values that {self.dtype} cannot")
        return array


def fits(shape: tuple[int, ...], declared: tuple[int | None, ...] | None) -> bool:
    if declared is None or shape == declared:
        return True
    return len(shape) == len(declared) and all(d in (None, s) for s, d in zip(shape, declared, strict=True))


@dataclass(frozen=True)
class WeightReport:
    """What a package's weight file holds.

    Attributes:
        dense_bytes: What `stored_bytes` would be without compression.
        error: The largest error that compression gave a tensor: root mean square, relative to the tensor's.
    """

    compression: str | None
    stored_bytes: int
    dense_bytes: int
    error: float


@dataclass(frozen=True)
class Entry:
    """A lowered function, with the names wanted for its features. Those that the format forbids change.

    With `labels`, its one output holds their probabilities.
    """

    lowered: Lowered
    input_names: Sequence[str]
    output_names: Sequence[str]
    labels: Sequence[str | int] = ()


class Interface(NamedTuple):
    """One function of a saved package."""

    inputs: Sequence[Feature]
    outputs: Sequence[Feature]
    ops: list[str]


class Workload(NamedTuple):
    """Multiplications in a function's matrix products and convolutions, and how it mixes precisions.

    `crossings` is the most changes between float16 and float32 on any path from an input to an output.
    """

    multiplications: int = 0
    in_float16: int = 0
    on_neural_engine: int = 0
    crossings: int = 0


class Source(NamedTuple):
    """What a function of a package was written from."""

    lowered: Lowered
    compression: Compression | None


@dataclass(frozen=True)
class Opening:
    """How a package is to run. One that `is_trial` is soon deleted, and belongs in no cache.

    Only a format that is not `is_readable` is given a `source`, and only for a package that was just written.
    """

    compute_units: ComputeUnits = "auto"
    is_trial: bool = False
    source: Source | None = None


class Model(Protocol):
    """One function of a package, ready to run. Features are in the order in which they were written."""

    has_state: bool

    @property
    def inputs(self) -> Sequence[Feature]: ...

    @property
    def outputs(self) -> Sequence[Feature]: ...

    @property
    def runner(self) -> str:
        """What runs it, as a key of `report.RUNNERS`."""

    @property
    def compute_units(self) -> str | None:
        """The hardware that gave its last result, if it has run on any."""

    def predict(self, inputs: Arrays) -> Arrays: ...

    def examine(self, inputs: Arrays, watch: Watch | None) -> tuple[Arrays, str | None]:
        """The results, and why a device would overflow on the way to them, if it would."""

    def workload(self) -> Workload: ...


class Format(Protocol):
    name: str
    suffix: str
    vocabulary: Vocabulary
    # Its packages can be read op by op: to simulate them, and to estimate where they run.
    is_readable: bool

    @property
    def files(self) -> Sequence[str]:
        """Those of a package that `write` made, as paths inside it."""

    @property
    def weight_files(self) -> Sequence[str]:
        """Those that hold weights, which `relabel` leaves as they are."""

    @property
    def program_files(self) -> Sequence[str]:
        """Those that hold its ops."""

    def is_native(self) -> bool:
        """Whether packages run on this machine's accelerators."""

    def require(self, compression: Compression | None) -> None:
        """Raise, before any work is done, if such a package cannot be written here."""

    def write(
        self, path: Path, functions: Mapping[str, Entry], compression: Compression | None
    ) -> WeightReport:
        """Write a new package. The first function is the default, and all share one copy of the weights."""

    def relabel(self, path: Path, default_function: str, metadata: Mapping[str, str]) -> None:
        """Replace the metadata and the default function of a package that `write` made."""

    def metadata(self, path: Path) -> dict[str, str]:
        """Raises PackageError for a folder that is not a package, as `interfaces` and `open` do."""

    def interfaces(self, path: Path) -> dict[str, Interface]:
        """The functions of a package from any tool, the default first."""

    def open(self, path: Path, function: str, opening: Opening) -> Model: ...
