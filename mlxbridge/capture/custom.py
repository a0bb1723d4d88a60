"""Captures functions from `mx.custom_function`, whose primitive MLX does not export, with their rules.

A first trace finds out which rules the function's transforms use, and so how to trace it:

- none: each custom function is replaced by its body;
- only gradients, of the first order: each also gets a detour for its gradient, which `splice` then cuts
  out and replaces by the rule's own graph;
- any other: the custom functions stay, and capture maps the whole function over a batch of one, which
  makes MLX rebuild the graph with their bodies in their place.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from mlxbridge.capture.recorder import Recorder, arrays_in
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.internals.wrappers import Callee, held_by

Mode = Literal["detect", "body", "detour", "map"]


class NeedsMode(Exception):
    """The function must be traced again, in another mode."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode


class _Detour(NamedTuple):
    """Places among the recorder's arrays. Each tag is a vector of zeros that only this detour reads."""

    routed: slice
    outputs: slice
    output_tags: slice
    input_tags: slice
    gradients: slice


@dataclass
class CustomFunctions:
    """Stands in for the calls of custom functions in one trace."""

    recorder: Recorder
    mode: Mode
    differentiated: bool = False
    detours: list[_Detour] = field(default_factory=list)
    _in_rule: set[int] = field(default_factory=set)

    def call(self, real: Callee, custom: Any, /, *args: Any, **kwargs: Any) -> Any:
        body, *rules = held_by(custom)
        if self.mode == "map":
            return real(custom, *args, **kwargs)
        if rules and self.mode == "detect":
            return real(self._spy(real, body), *args, **kwargs)
        outputs = body(*args, **kwargs)
        if rules and self.mode == "body":
            # As in MLX, no gradient reaches what the body holds in its closure.
            return _mapped(mx.stop_gradient, outputs)
        if not rules or self.mode != "detour" or id(custom) in self._in_rule or not _is_vjp(rules[0], kwargs):
            return outputs
        self._in_rule.add(id(custom))
        try:
            return self._with_detour(rules[0], args, kwargs, outputs)
        finally:
            self._in_rule.remove(id(custom))

    def _spy(self, real: Callee, body: Callee) -> Any:
        def refuse(*_: Any, **__: Any) -> None:
            raise NeedsMode("map")

        def note(primals: Any, cotangents: Any, _: Any, **kwargs: Any) -> Any:
            self.differentiated = True
            # Made-up gradients, which tell if they are transformed in turn.
            watched = mx.custom_function(lambda inputs, _: inputs)
            watched.vjp(refuse)
            watched.jvp(refuse)
            watched.vmap(refuse)
            return real(watched, list(arrays_in((primals, kwargs))), cotangents)

        spy = mx.custom_function(body)
        spy.vjp(note)
        spy.jvp(refuse)
        spy.vmap(refuse)
        return spy

    def _with_detour(self, rule: Callee, args: Any, kwargs: Any, outputs: Any) -> Any:
        """`outputs`, with a gradient that meets each output's tag and then each input's, in products."""
        tags: list[mx.array] = []

        def tagged(y: mx.array) -> mx.array:
            tags.append(_tag(y))
            return tags[-1].reshape(y.shape)

        def routed(y: mx.array) -> mx.array:
            detour = (next(remaining) * total.astype(y.dtype)).reshape(y.shape)
            return mx.stop_gradient(y) + detour if mx.issubdtype(y.dtype, mx.floating) else y

        inputs = list(arrays_in((args, kwargs)))
        if any(x.dtype == mx.complex64 for x in (*inputs, *arrays_in(outputs))):
            raise NeedsMode("map")
        gradients = rule(args[0] if len(args) == 1 else args, _mapped(tagged, outputs), outputs, **kwargs)
        pairs = [
            (x, gradient.astype(x.dtype).flatten())
            for x, gradient in zip(inputs, arrays_in(gradients), strict=False)
            if mx.issubdtype(x.dtype, mx.floating)
        ]
        input_tags = [_tag(x) for x, _ in pairs]
        remaining = iter(tags)
        total = sum(
            ((tag * x.flatten()).sum() for tag, (x, _) in zip(input_tags, pairs, strict=True)), mx.array(0.0)
        )
        results = _mapped(routed, outputs)
        kept = results, outputs, tags, input_tags, [gradient for _, gradient in pairs]
        self.detours.append(_Detour(*map(self.recorder.keep, kept)))
        return results

    def splice(self, graph: Graph, values: Sequence[Value]) -> Graph:
        """`graph`, given with all exported nodes, with the rules in place of the detours."""
        same: dict[Value, Value] = {}
        for detour in self.detours:
            pairs = zip(values[detour.routed], values[detour.outputs], strict=True)
            same.update((routed, y) for routed, y in pairs if routed is not y)
        # With the forward detours gone, only the backward pass reads a tag.
        readers = _rewired(graph, same).consumers()

        def product_with(tag: Value) -> Node | None:
            found = readers.get(tag, [])
            if len(found) > 1 or any(
                node.op != "Multiply" or node.output.shape != tag.shape for node in found
            ):
                raise NeedsMode("map")
            return next(iter(found), None)

        for detour in self.detours:
            for tag in values[detour.output_tags]:
                if product := product_with(tag):
                    same[tag] = next(x for x in product.inputs if x is not tag)
            for tag, gradient in zip(values[detour.input_tags], values[detour.gradients], strict=True):
                if product := product_with(tag):
                    same[product.output] = gradient
        return _rewired(graph, same)


def _is_vjp(first_rule: Callee, kwargs: dict[str, Any]) -> bool:
    """A vjp rule comes first if there is one. It takes three arguments, and the other rules two."""

    def takes(count: int) -> bool:
        try:
            return bool(inspect.signature(first_rule).bind(*range(count), **kwargs))
        except TypeError:
            return False

    if takes(3) == takes(2):
        raise NeedsMode("map")
    return takes(3)


def _tag(like: mx.array) -> mx.array:
    tag = mx.zeros(like.size, like.dtype)
    mx.eval(tag)
    return tag


def _mapped(fn: Callee, tree: Any) -> Any:
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, mx.array) else leaf, tree)


def _rewired(graph: Graph, same: dict[Value, Value]) -> Graph:
    """The nodes that the outputs need once values are replaced as in `same`, in a running order."""

    def resolved(value: Value) -> Value:
        while value in same:
            value = same[value]
        return value

    producers, outputs = graph.producers(), list(map(resolved, graph.outputs))
    done: dict[Node, Node] = {}
    pending = [producers[value] for value in outputs if value in producers]
    while pending:
        node = pending[-1]
        inputs = tuple(map(resolved, node.inputs))
        if waiting := [producers[x] for x in inputs if x in producers and producers[x] not in done]:
            pending += waiting
        else:
            done.setdefault(pending.pop(), replace(node, inputs=inputs))
    return Graph(graph.inputs, list(done.values()), outputs)
