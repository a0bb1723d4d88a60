"""Finds the trunk: the products with learnt weights and what lies between them, less what float16 spoils.

These rules read the graph alone, so they hold whatever the example is, and without verification.
"""

from collections.abc import Iterator, Set

import mlx.core as mx

from mlxbridge.arrays import HALVES
from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import COMPARISONS, MOVEMENT, NORMS, PRODUCTS, RANKINGS
from mlxbridge.precision.flow import Flow
from mlxbridge.precision.masks import constant_masks
from mlxbridge.precision.ranges import LARGEST, SMALLEST_NORMAL, peak

_ADDITIVE = MOVEMENT | {"Add", "AsType", "Negative", "Subtract"}
# Float16 does these to within its rounding, given values that are in range. No other op runs in it.
_SAFE = frozenset(
    {*_ADDITIVE, *PRODUCTS, *NORMS}
    | {"Abs", "ArcTan", "Erf", "Hadamard", "LogAddExp", "Maximum", "Mean", "Minimum", "Multiply", "Partition"}
    | {"Pool", "Select", "Sigmoid", "Softmax", "Sort", "Square", "Tanh"}
    | {"MaskedScatter", "Scatter", "ScatterAxis", "SliceUpdate"}
)
# A rounding before one of these can become a whole step.
_STEPS = frozenset(
    {
        "Ceil",
        "DivMod",
        "Floor",
        "FloorDivide",
        "Quantize",
        "Remainder",
        "Round",
        "SearchSorted",
        "Sign",
        "View",
    }
)
_PHASES = frozenset({"Cos", "Sin", "Tan"})
# What lies between a signal and its power spectrum.
_SPECTRAL = _ADDITIVE | {"Abs", "Divide", "FFT", "Imag", "Maximum", "Mean", "Multiply", "Power", "Real"}
_SPECTRAL |= {"Reduce", "Sqrt", "Square"}
# Their results can be smaller than float16 holds, and a logarithm shows that.
_VANISHING = frozenset({"LogAddExp", "Sigmoid", "Softmax"})
# A Fourier transform and a bank of filters.
_SPECTRAL_PRODUCTS = 2


def trunk(flow: Flow, excluded: Set[Node]) -> list[Node]:
    """The layers, and the nodes on paths from one layer or embedding to another that avoid `excluded`."""
    nodes = [node for node in flow.graph.nodes if node not in excluded]
    after: set[Value] = set()
    for node in nodes:
        if flow.is_layer(node) or flow.is_embedding(node) or not after.isdisjoint(node.inputs):
            after.update(y for y in node.outputs if y.is_float)
    before: set[Value] = set()
    found = []
    for node in reversed(nodes):
        if flow.is_layer(node) or (node.output in after and not before.isdisjoint(node.outputs)):
            found.append(node)
            before.update(node.inputs)
    return found[::-1]


def in_float16(flow: Flow, excluded: Set[Node]) -> frozenset[Value]:
    """The trunk, and beside it the nodes to which float32 would add nothing but casts."""
    chosen = set(trunk(flow, excluded))
    halves = {x for x in flow.graph.inputs if x.dtype == mx.float16}
    for node in flow.graph.nodes:
        only_moves = node.op in MOVEMENT or (node.op == "AsType" and node.output.is_float)
        is_exact = only_moves and all(x in halves for x in node.inputs if x.is_inexact)
        is_exact |= node.op in COMPARISONS and all(x in halves or _is_zero(x) for x in node.inputs)
        if is_exact and flow.variables(node) and node not in excluded:
            chosen.add(node)
        if node in chosen:
            halves.update(node.outputs)
    for node in reversed(flow.graph.nodes):
        if node.output in flow.statics and chosen.issuperset(flow.readers(node) or [node]):
            chosen.add(node)
    return frozenset(node.output for node in chosen)


def needs_float32(flow: Flow) -> set[Node]:
    """The nodes that must stay out of the trunk."""
    nodes = flow.graph.nodes
    found = {node for node in nodes if node.float32}
    candidates = trunk(flow, found)
    if not candidates:
        return found
    masks = constant_masks(flow.graph)
    fragile = [node for node in candidates if not _is_safe(flow, node) or _misfits(node, masks)]
    # Their results, such as a reciprocal root, may be out of range until the next op has used them.
    found.update(fragile, (r for node in fragile for r in flow.readers(node) if r.op not in PRODUCTS))
    found.update(r for node in fragile if _is_safe(flow, node) for r in flow.readers(node))
    found |= flow.before(filter(_is_step, nodes))
    sensitive = [node for node in nodes if node.op in _PHASES | RANKINGS or _is_complex_phase(node)]
    found |= flow.before(sensitive, lambda node: node.op not in PRODUCTS and not flow.is_embedding(node))
    found |= _spectra(flow)
    found.update(_upcast(flow, candidates))
    found.update(node for output in flow.graph.outputs for node in _state_update(flow, output))
    return found


def _is_zero(x: Value) -> bool:
    return x.data is not None and x.size == 1 and not x.data.any()


def _is_safe(flow: Flow, node: Node) -> bool:
    if not all(x.dtype not in (mx.complex64, mx.float64) for x in node.inputs + node.outputs):
        return False
    if node.op == "Divide":
        return node.inputs[1] in flow.statics
    if node.op == "Power":
        exponent = node.inputs[1].data
        return exponent is not None and exponent.size == 1 and exponent.item() in (2, 3)
    if node.op in ("Exp", "Expm1"):
        return _is_exponential_unit(flow, node)
    if node.op == "Reduce":
        return node.attrs["kind"] != "prod"
    return node.op in _SAFE


def _is_exponential_unit(flow: Flow, node: Node) -> bool:
    """As in ELU and its kin, where an exponential is taken, or kept, for negative values only."""
    earlier, later = [node], [node]
    for _ in range(3):
        earlier = [maker for step in earlier for maker in flow.makers(step) if len(flow.variables(step)) == 1]
        later = [reader for step in later for reader in flow.readers(step)]
        if any(step.op == "Minimum" and any(map(_is_zero, step.inputs)) for step in earlier):
            return True
        if len(later) == 1 and later[0].op == "Select" and node.inputs[0] in later[0].inputs:
            return True
    return False


def _misfits(node: Node, masks: Set[tuple[Node, Value]]) -> bool:
    """Whether it reads a constant that float16 cannot hold. A bias may vanish beside what it is added to."""
    for position, x in enumerate(node.inputs):
        if x.data is None or not x.is_float or x.data.dtype == mx.float16 or (node, x) in masks:
            continue
        largest = peak(x.data)
        is_bias = position > 1 and node.op in PRODUCTS | NORMS
        if largest > LARGEST or (0 < largest < SMALLEST_NORMAL and not is_bias):
            return True
    return False


def _is_step(node: Node) -> bool:
    return node.op in _STEPS or (node.op == "AsType" and mx.issubdtype(node.output.dtype, mx.integer))


def _is_complex_phase(node: Node) -> bool:
    return node.op == "Exp" and node.output.dtype == mx.complex64


def _spectra(flow: Flow) -> set[Node]:
    """What leads to a logarithm or a high root, which shows errors that are a millionth of the peak.

    That is everything before a power, unless the powers are first summed along an axis.
    """
    found: set[Node] = set()
    starts = {node for node in flow.graph.nodes if node.op in ("Log", "Log1p") or _is_high_root(node)}
    for _ in range(_SPECTRAL_PRODUCTS):
        steps = flow.before(starts, lambda node: node.op in _SPECTRAL and not _is_rectifier(node))
        unsummed = flow.before(starts, {n for n in steps if n.op not in ("Mean", "Reduce")}.__contains__)
        sources = {maker for node in starts | steps for maker in flow.makers(node)}
        starts = {node for node in sources if node.op in PRODUCTS}
        found |= steps | starts | {node for node in sources if node.op in _VANISHING}
        found |= flow.before(node for node in unsummed if node.op in ("Abs", "Power", "Square"))
    return found


def _is_high_root(node: Node) -> bool:
    exponent = node.inputs[1].data if node.op == "Power" else None
    return exponent is not None and exponent.size == 1 and 0 < abs(exponent.item()) < 0.5


def _is_rectifier(node: Node) -> bool:
    return node.op == "Maximum" and any(map(_is_zero, node.inputs))


def _upcast(flow: Flow, candidates: list[Node]) -> Iterator[Node]:
    """The non-linear steps that a half-precision function itself takes in float32."""
    learnt = {y for node in candidates for y in node.outputs}
    raised: set[Value] = set()
    for node in candidates:
        is_upcast = node.op == "AsType" and node.inputs[0].dtype in HALVES
        if is_upcast or not raised.isdisjoint(node.inputs):
            raised.update(y for y in node.outputs if y.dtype == mx.float32)
    lowered: set[Value] = set()
    for node in reversed(candidates):
        is_inside = not lowered.isdisjoint(node.outputs)
        if is_inside or (node.op == "AsType" and node.output.dtype in HALVES):
            lowered.update(raised.intersection(node.inputs))
        is_linear = node.op in _ADDITIVE or (node.op == "Multiply" and not learnt.issuperset(node.inputs))
        # Norms and softmax have forms that are safe in float16, and weights are not worth doubling.
        if is_inside and not is_linear and node.op not in PRODUCTS | NORMS | {"Mean", "Softmax"}:
            yield node


def _state_update(flow: Flow, output: Value) -> list[Node]:
    """The nodes of `decay * state + input`, for a float32 input state, when the sum is returned."""

    def made_by(value: Value, *ops: str) -> list[Node]:
        node = flow.producers.get(value)
        if node and node.op == "Reshape":
            node = flow.producers.get(node.inputs[0])
        return [node] if node and node.op in ops else []

    def is_state(x: Value) -> bool:
        return x in flow.graph.inputs and (x.shape, x.dtype) == (output.shape, output.dtype)

    def is_decay(x: Value) -> bool:
        return x in flow.producers if x.data is None else 0.9 <= peak(x.data) <= 1

    def decays_state(node: Node) -> bool:
        a, b = node.inputs
        return (is_state(a) and is_decay(b)) or (is_state(b) and is_decay(a))

    for total in made_by(output, "Add") if output.dtype == mx.float32 else ():
        products = [node for x in total.inputs for node in made_by(x, "Multiply")]
        if any(map(decays_state, products)):
            decays = [node for p in products for x in p.inputs for node in made_by(x, "Exp", "Sigmoid")]
            return [total, *products, *decays]
    return []
