"""How large and how small a graph's values get: as seen in runs, and as the weights allow."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.arrays import HALVES, host_view
from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import MOVEMENT, NORMS, PRODUCTS
from mlxbridge.precision.flow import Flow

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14

# Ordinary inputs that were not tried may give values this much larger.
_HEADROOM = 16
_SAMPLED_ROWS = 63
_CHUNK = 1 << 18
_SQUASHING = frozenset({"ArcTan", "Erf", "Sigmoid", "Softmax", "Tanh"})
_SELECTING = MOVEMENT | {
    "Abs",
    "AsType",
    "LogAddExp",
    "Maximum",
    "Mean",
    "Minimum",
    "Negative",
    "Pool",
    "Select",
}


@dataclass(frozen=True)
class Range:
    """Magnitudes of a value. The defaults say that nothing is known.

    Attributes:
        peak: The largest seen on inputs that have to work.
        reach: The largest worth making room for: with headroom, on extreme inputs, or as the weights allow.
        typical: The RMS of an ordinary row, on the input that has to work where it is least.
        faintest: The same, with the extreme inputs.
    """

    peak: float = 0.0
    reach: float = 0.0
    typical: float = math.inf
    faintest: float = math.inf

    def __or__(self, other: "Range") -> "Range":
        return Range(
            max(self.peak, other.peak),
            max(self.reach, other.reach),
            min(self.typical, other.typical),
            min(self.faintest, other.faintest),
        )

    @property
    def as_extreme(self) -> "Range":
        """For a run on an input that need not work."""
        return Range(reach=2 * self.peak, faintest=self.faintest)


def measured(x: mx.array) -> Range:
    host = on_host(x)
    rows = host.reshape(-1, host.shape[-1] if host.ndim else 1)
    sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    # This runs for every value of every probe, and on so few numbers NumPy's own median is slow.
    energies = [
        e for e in np.einsum("ij,ij->i", sample, sample, dtype=np.float64).tolist() if 0 < e < math.inf
    ]
    typical = math.sqrt(statistics.median(energies) / rows.shape[1]) if energies else math.inf
    largest = max(float(host.max()), -float(host.min()))
    largest = largest if math.isfinite(largest) else peak(x)
    return Range(largest, _HEADROOM * largest, typical, typical)


def merged(runs: Iterable[Mapping[Value, Range]]) -> dict[Value, Range]:
    ranges: dict[Value, Range] = {}
    for run in runs:
        for value, found in run.items():
            ranges[value] = ranges.get(value, found) | found
    return ranges


def peak(x: mx.array) -> float:
    """The largest finite magnitude in a floating-point or complex array."""
    if x.dtype in HALVES:
        # Magnitudes are ordered as their bits are, and this reads a model's weights without copying them.
        bits = np.asarray(x.view(mx.uint16) if _rows_are_contiguous(x) else x.T.view(mx.uint16))
        top = max(int(bits.view(np.int16).max()), int(bits.max()) - 0x8000)
        largest = float(
            np.uint32(top << 16).view(np.float32)
            if x.dtype == mx.bfloat16
            else np.uint16(top).view(np.float16)
        )
    else:
        host = np.abs(np.asarray(x)) if x.dtype == mx.complex64 else np.asarray(x)
        largest = max(float(host.max()), -float(host.min()))
    return largest if np.isfinite(largest) else peak(mx.where(mx.isfinite(x), x, 0))


def _rows_are_contiguous(x: mx.array) -> bool:
    return x.ndim < 2 or memoryview(x).strides[-1] == x.itemsize  # type: ignore[arg-type,index]


@dataclass(frozen=True)
class _Estimate:
    """The most that an element and the norm of a row can be, and a low guess at an element's RMS."""

    bound: float
    norm: float
    typical: float


def from_weights(flow: Flow) -> dict[Value, Range]:
    """What follows from norms, embeddings and weights, for any input. Other values are left out."""
    known: dict[Value, _Estimate] = {}
    needed = {x for node in flow.before(filter(flow.is_layer, flow.graph.nodes)) for x in node.outputs}
    for node in flow.graph.nodes:
        if not needed.isdisjoint(node.outputs) and node.output.is_float:
            found = _estimate(flow, node, known)
            known.update(dict.fromkeys(node.outputs, found) if found else {})
    return {
        value: Range(reach=found.bound, typical=found.typical, faintest=found.typical)
        for value, found in known.items()
        if 0 < found.typical < math.inf and found.bound < math.inf
    }


def _estimate(flow: Flow, node: Node, known: Mapping[Value, _Estimate]) -> _Estimate | None:
    width = (node.output.shape or (1,))[-1]

    def elementwise(bound: float, typical: float) -> _Estimate:
        return _Estimate(bound, bound * math.sqrt(width), typical)

    if node.op in NORMS:
        return _after_norm(flow, node)
    if node.op in _SQUASHING:
        return elementwise(1, 0.25)
    if flow.is_embedding(node):
        rows = _row_norms(flow, node.inputs[0])
        return _Estimate(rows.max(), rows.max(), float(np.median(rows)) / math.sqrt(width))
    if not all(x in known for x in flow.variables(node)) or not flow.variables(node):
        return _beside_inputs(flow, node, known)
    if flow.is_layer(node):
        return _after_layer(flow, node, known)
    operands = [known.get(x) or _of_constant(flow, x) for x in node.inputs if x.is_float]
    bounds = [operand.bound for operand in operands]
    typicals = [operand.typical for operand in operands]
    if node.op in _SELECTING:
        return elementwise(max(bounds), known[flow.variables(node)[0]].typical / (1 + (node.op == "Maximum")))
    if node.op in ("Add", "Subtract"):
        return elementwise(sum(bounds), max(typicals))
    if node.op in ("Multiply", "Square"):
        power = 2 if node.op == "Square" else 1
        return elementwise(math.prod(bounds) ** power, math.prod(typicals) ** power)
    if node.op == "Divide" and node.inputs[1].size == 1 and bounds[1]:
        return elementwise(bounds[0] / bounds[1], typicals[0] / bounds[1])
    if node.op == "Reduce":
        return elementwise(bounds[0] * node.inputs[0].size / node.output.size, typicals[0])
    if node.op in PRODUCTS and len(operands) == 2:
        # Attention weights add up to one.
        terms = 1 if bounds[0] <= 1 else node.inputs[0].shape[-1]
        return elementwise(math.prod(bounds) * terms, math.prod(typicals))
    return None


def _beside_inputs(flow: Flow, node: Node, known: Mapping[Value, _Estimate]) -> _Estimate | None:
    """A cache holds what earlier calls made, so it is taken to be like the entries that join it."""
    if node.op not in ("Concatenate", "DynamicSliceUpdate"):
        return None
    return next((known[x] for x in flow.variables(node) if x in known), None)


def _after_norm(flow: Flow, node: Node) -> _Estimate | None:
    x, *parameters = node.inputs
    if not flow.statics.issuperset(parameters):
        return None
    count = math.prod(x.shape[axis] for axis in node.attrs.get("axes", (-1,)))
    factor = node.attrs.get("factor", 1)
    gain, *bias = [_of_constant(flow, p) for p in parameters] or [_Estimate(factor, factor, factor)]
    norm = math.sqrt(count) * gain.bound + sum(b.norm for b in bias)
    return _Estimate(norm, norm, gain.typical)


def _after_layer(flow: Flow, node: Node, known: Mapping[Value, _Estimate]) -> _Estimate:
    x = known[flow.variables(node)[0]]
    rows = _weight_norms(flow, node)
    taps = math.prod(node.inputs[1].shape[1:-1]) if node.op == "Convolution" else 1
    has_bias = node.op in ("Convolution", "Linear") and len(node.inputs) > 2
    bias = _of_constant(flow, node.inputs[2]) if has_bias else _Estimate(0, 0, 0)
    gain = x.norm * math.sqrt(taps)
    return _Estimate(
        gain * rows.max() + bias.bound,
        gain * float(np.linalg.norm(rows)) + bias.norm,
        max(x.typical * float(np.median(rows)), bias.typical),
    )


def _weight_norms(flow: Flow, node: Node) -> np.ndarray:
    """The norm of the weights behind each of a layer's outputs."""
    if node.op in ("GatherQMM", "QuantizedMatmul"):
        tables = node.inputs[1 : 4 if node.attrs["mode"] == "affine" else 3]
        return _packed_norms(flow, tables, node.attrs)
    weight = next(x for x in node.inputs[:2] if x in flow.statics)
    data = _source(flow, weight).data
    if data is None:
        return _row_norms(flow, weight)
    if node.op == "Convolution":
        return _norms(data.reshape(len(data), -1))
    return _norms(data if node.op == "Linear" or weight is node.inputs[0] else data.swapaxes(-1, -2))


def _row_norms(flow: Flow, table: Value) -> np.ndarray:
    source = _source(flow, table)
    if source.data is not None:
        return _norms(source.data)
    node = flow.producers[source]
    return _packed_norms(flow, node.inputs, node.attrs)


def _source(flow: Flow, static: Value) -> Value:
    """The constant, or the dequantised table, of which a static value is a view."""
    while static.data is None and flow.producers[static].op != "Dequantize":
        static = flow.producers[static].inputs[0]
    return static


def _packed_norms(flow: Flow, tables: Iterable[Value], attrs: Mapping[str, object]) -> np.ndarray:
    arrays = [_source(flow, table).array() for table in tables]
    layout: dict = {name: attrs[name] for name in ("group_size", "bits", "mode")}
    pieces = zip(*(_pieces(x, arrays[0].shape[-1]) for x in arrays), strict=True)
    return np.concatenate([_norms(mx.dequantize(*piece, **layout)) for piece in pieces])


def _pieces(x: mx.array, width: int) -> Iterator[mx.array]:
    rows = x.reshape(-1, x.shape[-1])
    step = max(1, _CHUNK // width)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _norms(x: mx.array) -> np.ndarray:
    """Along the last axis, a few rows at a time, so that no weight is ever copied whole."""
    host = np.atleast_2d(host_view(x))
    norms = []
    for matrix in host if host.ndim == 3 else [host.reshape(-1, host.shape[-1])]:
        for rows in np.array_split(matrix, min(len(matrix), 1 + matrix.size // _CHUNK)):
            wide = (rows.astype(np.uint32) << 16).view(np.float32) if x.dtype == mx.bfloat16 else rows
            wide = wide.astype(np.float32, copy=False)
            norms.append(np.sqrt(np.einsum("ij,ij->i", wide, wide), dtype=np.float64))
    return np.concatenate(norms)


def _of_constant(flow: Flow, x: Value) -> _Estimate:
    rows = _row_norms(flow, x)
    data = _source(flow, x).data
    width = (x.shape or (1,))[-1] if data is None else (data.shape or (1,))[-1]
    return _Estimate(
        rows.max() if data is None else peak(data), rows.max(), float(np.median(rows)) / width**0.5
    )
