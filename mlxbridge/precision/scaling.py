"""Gives float16 values headroom by dividing them by powers of two, which is exact.

A value with the exponent e is held as its true value over 2^e. Values that are added, joined or compared
share an exponent, so a residual stream has one from end to end, however its outliers move between layers.
Products pass exponents on, norms absorb them, and every other op gets its operands at their true size.
Weights are never changed, so functions still share them, and tied or quantised ones stay so.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import mlx.core as mx

from mlxbridge.graph import Graph, Node, Value
from mlxbridge.graph.primitives import COMPARISONS, MOVEMENT, NORMS, PRODUCTS
from mlxbridge.precision.flow import Flow
from mlxbridge.precision.ranges import Range

# The Neural Engine is reported to overflow a product at half of float16's range, and some slices at a
# sixteenth.
_CEILING = 2.0**15 - 16
_SLICED = 8
# Scaling for headroom stops where ordinary values get down to this, well above the subnormal numbers.
_COMFORTABLE = 2.0**-8
# Below this, values are scaled up.
_TOLERABLE = 2.0**-11
# Here a subnormal number still has eight bits.
_FAINTEST = 2.0**-17
_LARGEST_STEP = 14

# Scaling all their operands scales their results.
_HOMOGENEOUS = MOVEMENT | {
    *("Abs", "Add", "AsType", "Hadamard", "Maximum", "Mean", "Minimum", "Negative", "Partition", "Pool"),
    *("Select", "Sort", "Subtract", "MaskedScatter", "Reduce", "Scatter", "ScatterAxis", "SliceUpdate"),
}


def scaled(
    graph: Graph, ranges: Mapping[Value, Range], unscaled: Iterable[Value]
) -> tuple[Graph, dict[Value, int]]:
    """The same function, and the exponents other than zero of the values inside it."""
    scaler = _Scaler(Flow(graph), ranges, unscaled)
    for node in graph.nodes:
        scaler.add(node)
    outputs = [scaler.held_at(y, 0, in_float32=True) for y in graph.outputs]
    return Graph(graph.inputs, scaler.nodes, outputs), {y: e for y, e in scaler.exponents.items() if e}


def fits_unscaled(found: Range) -> bool:
    return found.reach <= _CEILING and found.faintest >= _TOLERABLE


def _at_least(largest: float) -> float:
    """The least exponent under which `largest` fits."""
    return math.ceil(math.log2(largest / _CEILING)) if largest else -math.inf


def _at_most(smallest: float, floor: float) -> float:
    """The greatest exponent under which `smallest` stays above `floor`."""
    return math.floor(math.log2(smallest / floor)) if smallest < math.inf else math.inf


def _suitable(found: Range, natural: int) -> int:
    """The exponent for values in a range: the one that they come with, if it will do."""
    if found.typical == math.inf:
        return int(max(0, _at_least(2 * found.peak)))
    comfortable = _at_most(found.typical, _COMFORTABLE)
    wanted = min(_at_least(found.reach), comfortable)
    audible = _at_most(found.faintest, _FAINTEST)
    if wanted > audible:
        wanted = audible = (wanted + audible) // 2
    least = max(_at_least(2 * found.peak), wanted)
    tolerable = _at_most(found.typical, _TOLERABLE)
    most = min(max(comfortable, min(tolerable, 0)), audible)
    return int(max(least, min(natural, most)))


def _is_homogeneous(node: Node) -> bool:
    return node.op in _HOMOGENEOUS and node.attrs.get("kind") != "prod" and node.output.is_float


class _Scaler:
    """Takes nodes in order, and gives each its operands at exponents that suit it."""

    def __init__(self, flow: Flow, ranges: Mapping[Value, Range], unscaled: Iterable[Value]) -> None:
        self.nodes: list[Node] = []
        self.exponents: dict[Value, int] = {}
        self._flow = flow
        self._ranges = ranges
        self._outputs = set(flow.graph.outputs)
        self._halves = {y for node in flow.graph.nodes if not node.float32 for y in node.outputs}
        self._halves -= flow.statics
        self._rescaled: dict[tuple[Value, int, bool], Value] = {}
        self._leaders = {y: y for y in self._halves}
        self._tie_streams()
        self._stream_ranges = self._ranges_of_streams()
        self._chosen = {self._leader(y): 0 for y in unscaled if y in self._halves}

    def _tie_streams(self) -> None:
        for node in self._flow.graph.nodes:
            if node.output in self._halves and _is_homogeneous(node):
                for value in (*node.inputs, *node.outputs):
                    if value in self._halves and value.is_float:
                        self._leaders[self._leader(value)] = self._leader(node.output)

    def _leader(self, value: Value) -> Value:
        """The value that stands for all that share its exponent."""
        while (above := self._leaders[value]) is not value:
            self._leaders[value] = self._leaders[above]
            value = above
        return value

    def _ranges_of_streams(self) -> dict[Value, Range]:
        found: dict[Value, Range] = {}
        for value in self._halves & self._ranges.keys():
            own, readers = self._ranges[value], self._flow.consumers.get(value, [])
            if any(reader.op in ("Slice", "Split") for reader in readers):
                own = replace(own, peak=own.peak * _SLICED, reach=own.reach * _SLICED)
            # A small term of a sum may lose digits that the sum would not show.
            if self._is_term(value):
                own = Range(own.peak, own.reach)
            leader = self._leader(value)
            found[leader] = found.get(leader, own) | own
        return found

    def _is_term(self, value: Value) -> bool:
        """Whether only ops of its own stream read it."""
        readers = self._flow.consumers.get(value, [])
        return value not in self._outputs and all(not r.float32 and _is_homogeneous(r) for r in readers)

    def _is_summand(self, value: Value) -> bool:
        return self._is_term(value) and all(r.op == "Add" for r in self._flow.consumers.get(value, []))

    def _target(self, y: Value, natural: int) -> int:
        leader = self._leader(y)
        if leader not in self._chosen:
            self._chosen[leader] = _suitable(self._stream_ranges.get(leader, Range()), natural)
        return self._chosen[leader]

    def _entering(self, x: Value) -> int:
        """The exponent that a value has or, if it comes from float32, would best be given."""
        return self.exponents[x] if x in self._halves else _suitable(self._ranges.get(x, Range()), 0)

    def add(self, node: Node) -> None:
        variables = self._flow.variables(node)
        if node.float32:
            inputs = tuple(self.held_at(x, 0, in_float32=True) for x in node.inputs)
            self.nodes.append(replace(node, inputs=inputs))
        elif node.output in self._flow.statics:
            self.nodes.append(node)
        elif not variables:
            self._add_lookup(node)
        elif node.op in COMPARISONS:
            self.nodes.append(self._with_operands_at(node, self._entering(variables[0])))
        elif _is_homogeneous(node):
            exponent = self._target(node.output, max(map(self._entering, variables)))
            self.nodes.append(self._with_operands_at(node, exponent))
            self.exponents.update(dict.fromkeys(node.outputs, exponent))
        elif node.op in NORMS:
            self._add_norm(node)
        elif factors := _as_product(node, variables):
            self._add_product(factors)
        else:
            self._finish(self._with_operands_at(node, 0), 0)

    def _add_lookup(self, node: Node) -> None:
        if node.output.is_float:
            self._finish(node, 0)
        else:
            self.nodes.append(node)

    def _add_norm(self, node: Node) -> None:
        x, *parameters = node.inputs
        exponent = self._entering(x)
        inputs = self.held_at(x, exponent), *(self.held_at(p, 0) for p in parameters)
        self._finish(
            replace(node, inputs=inputs, attrs={**node.attrs, "eps": node.attrs["eps"] / 4**exponent}), 0
        )

    def _add_product(self, node: Node) -> None:
        """An operand is scaled, and not the result, where the result would otherwise not fit."""
        places = [i for i, x in enumerate(node.inputs[:2]) if x.is_float and x not in self._flow.statics]
        exponents = {i: self._entering(node.inputs[i]) for i in places}
        natural = sum(exponents.values())
        target = self._target(node.output, natural)
        result = self._ranges.get(node.output, Range())
        has_float32 = not self._halves.issuperset(node.inputs[i] for i in places)
        if has_float32 or _at_least(result.reach) > natural or _suitable(result, natural) != natural:
            wish = target - natural
            room = {i: self._room(node.inputs[i], exponents[i], wish) for i in places}
            roomiest = max(room, key=lambda i: abs(room[i]))
            # What an operand loses to subnormal numbers does not show in a sum that bears the same exponent.
            change = wish if wish > 0 and self._is_summand(node.output) else room[roomiest]
            exponents[roomiest] += int(max(change, _at_least(2 * result.peak) - natural))
        inner = sum(exponents.values())
        inputs = [self.held_at(x, exponents[i]) if i in places else x for i, x in enumerate(node.inputs)]
        if node.op in ("Convolution", "Linear") and len(inputs) > 2:
            inputs[2] = self.held_at(inputs[2], inner)
        self._finish(replace(node, inputs=tuple(inputs)), inner)

    def _room(self, x: Value, exponent: int, wish: int) -> int:
        """As much of a change in its exponent as `x` can bear."""
        found = self._ranges.get(x, Range())
        if wish > 0:
            return int(max(0, min(wish, _at_most(found.typical, _TOLERABLE) - exponent)))
        return int(min(0, max(wish, _at_least(found.reach) - exponent)))

    def _with_operands_at(self, node: Node, exponent: int) -> Node:
        return replace(node, inputs=tuple(self.held_at(x, exponent) for x in node.inputs))

    def _finish(self, node: Node, natural: int) -> None:
        """Add a node whose result comes at the exponent `natural`, and bring that to its stream's."""
        y = node.output
        self.exponents[y] = self._target(y, natural)
        if self.exponents[y] == natural:
            self.nodes.append(node)
            return
        raw = Value(y.shape, y.dtype)
        self.nodes.append(replace(node, outputs=(raw,)))
        self._multiply(raw, natural - self.exponents[y], y, node.path, in_float32=False)

    def held_at(self, x: Value, exponent: int, in_float32: bool = False) -> Value:
        """`x` under another exponent. Float32 does the scaling if the maker or the reader is float32."""
        change = self.exponents.get(x, 0) - exponent
        if not change or not x.is_float:
            return x
        is_half_input = x.dtype == mx.float16 and x in self._flow.graph.inputs
        in_float32 |= x not in self._halves and not is_half_input
        key = x, exponent, in_float32
        if key not in self._rescaled:
            if x.data is None:
                maker = self._flow.producers.get(x)
                self._rescaled[key] = Value(x.shape, x.dtype)
                self._multiply(x, change, self._rescaled[key], maker.path if maker else "", in_float32)
            else:
                self._rescaled[key] = Value(x.shape, x.dtype, x.data.astype(mx.float32) * 2.0**change)
        return self._rescaled[key]

    def _multiply(self, x: Value, power: int, result: Value, path: str, in_float32: bool) -> None:
        """By 2^power, in steps whose factors are normal numbers."""
        while power:
            step = power if in_float32 else max(-_LARGEST_STEP, min(power, _LARGEST_STEP))
            power -= step
            y = Value(x.shape, x.dtype) if power else result
            factor = Value((), x.dtype, mx.array(2.0**step))
            self.nodes.append(Node("Multiply", (x, factor), (y,), {}, path, in_float32))
            x = y


def _as_product(node: Node, variables: list[Value]) -> Node | None:
    """The node as one that is linear in each of its variables, which are among its first two operands."""
    x = node.inputs[0]
    is_square = node.op == "Square" or (node.op == "Power" and node.inputs[1].array().item() == 2)
    if is_square:
        return replace(node, op="Multiply", inputs=(x, x))
    is_linear = node.op in PRODUCTS | {"Multiply"} or (node.op == "Divide" and variables == [x])
    return node if is_linear and set(variables) <= set(node.inputs[:2]) else None
