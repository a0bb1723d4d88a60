"""How a call's arguments become a program's flat inputs, and its flat outputs the function's result."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import mlx.core as mx

from mlxbridge.capture import trace
from mlxbridge.capture.intercept import stand_in_for
from mlxbridge.capture.tracing import NotStatic, run_guarded
from mlxbridge.graph import Graph
from mlxbridge.runtime import trees
from mlxbridge.runtime.trees import Spec
from mlxbridge.runtime.wrappers import Classifier, Label, labelled


@dataclass(frozen=True)
class Example:
    """A function, and arguments like those that it will be called with, for `convert_functions`.

    Args:
        fn: A function or a module.
        args: Its positional arguments. Arrays among them become inputs.
        kwargs: Its keyword arguments, likewise.
        output_names: Names for the result's arrays, in order.
        examples: More calls of the same shapes. Each is a tuple in place of `args`, or a dict that replaces
            arguments by name.

    Example:
        >>> Example(mx.exp, [mx.zeros(3)], output_names=["growth"]).output_names
        ['growth']
    """

    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    output_names: Sequence[str] | None = None
    examples: Sequence[Sequence[Any] | Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Signature:
    """Layouts of the parameters, in the function's order, and of the result.

    The first `positional` parameters may be given by position, and all by name. With `labels`, the first
    output holds their probabilities.
    """

    parameters: dict[str, Any]
    positional: int
    result: Any = None
    labels: tuple[Label, ...] = ()

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[mx.array]:
        """The call's arrays, or a TypeError or ValueError that says how it does not fit."""
        given = dict(zip(self.parameters, args, strict=False))
        if len(args) > self.positional or sorted([*given, *kwargs]) != sorted(self.parameters):
            called = ", ".join(["_"] * len(args) + [f"{name}=" for name in kwargs])
            raise TypeError(f"the program takes ({', '.join(self.parameters)}), not ({called})")
        given.update(kwargs)
        arrays = [
            x for name, layout in self.parameters.items() for x in trees.flatten(layout, given[name], name)
        ]
        self._check_ties(arrays)
        return arrays

    @cached_property
    def _extents(self) -> list[tuple[int, Spec, int, str]]:
        specs = enumerate(trees.specs(self.parameters))
        return [(i, spec, axis, extent.name) for i, spec in specs for axis, extent in spec.extents]

    def _check_ties(self, arrays: Sequence[mx.array]) -> None:
        first: dict[str, tuple[int, Spec]] = {}
        for i, spec, axis, name in self._extents:
            size, other = first.setdefault(name, (arrays[i].shape[axis], spec))
            if size != arrays[i].shape[axis]:
                raise ValueError(
                    f"{name!r} must be one size, but is {size} in {other.name} and "
                    f"{arrays[i].shape[axis]} in {spec.name}"
                )

    def unflatten(self, outputs: Sequence[mx.array]) -> Any:
        if self.labels:
            return (*labelled(outputs[0], self.labels), *outputs[1:])
        return trees.unflatten(self.result, iter(outputs))

    def to_json(self) -> dict[str, Any]:
        parameters = {name: trees.to_json(layout) for name, layout in self.parameters.items()}
        entry = {
            "parameters": parameters,
            "positional": self.positional,
            "result": trees.to_json(self.result),
        }
        return entry | ({"labels": list(self.labels)} if self.labels else {})

    @classmethod
    def from_json(cls, entry: Any) -> "Signature":
        parameters = {name: trees.from_json(layout) for name, layout in dict(entry["parameters"]).items()}
        labels = tuple(label if type(label) is int else str(label) for label in entry.get("labels", ()))
        return cls(parameters, int(entry["positional"]), trees.from_json(entry["result"]), labels)


class Call:
    """An example call, seen as a function from a list of arrays to a list of arrays.

    With `like`, the arrays are in the order of that signature, whose dicts may be ordered otherwise.
    """

    def __init__(self, example: Example, like: Signature | None = None) -> None:
        if not callable(example.fn):
            raise TypeError(f"expected a function or a module, not {type(example.fn).__name__}")
        labels = example.fn.labels if isinstance(example.fn, Classifier) else ()
        example = replace(example, fn=example.fn.fn) if isinstance(example.fn, Classifier) else example
        self._example, self._like = example, like
        arguments, positional = _named_arguments(example)
        self.signature = Signature(trees.layout_of(arguments), positional, labels=labels)
        self._order = self._input_order()
        self.examples = {"the example": self._ordered(self.signature.flatten(example.args, example.kwargs))}
        for i, call in enumerate(example.examples):
            self.examples[f"examples[{i}]"] = self._other(i, call, arguments)

    @property
    def inputs(self) -> list[mx.array]:
        """Those of the first of `examples`, which holds the arrays of each call by its name."""
        return next(iter(self.examples.values()))

    def on(self, examples: dict[str, list[mx.array]]) -> "Call":
        other = copy.copy(self)
        other.examples = examples
        return other

    @property
    def specs(self) -> list[Spec]:
        """Those of the inputs."""
        own = trees.specs(self.signature.parameters)
        return [own[place] for place in self._order]

    @property
    def is_flexible(self) -> bool:
        return any(spec.extents for spec in self.specs)

    def trace(self) -> Graph:
        """The call's graph. From then on, `signature` describes the result too."""
        return trace(self.flat, *self.inputs)

    def run(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        """The function's own results, evaluated."""
        return run_guarded(self.flat, inputs)

    def _input_order(self) -> list[int]:
        """For each input, its place among the function's own."""
        own = self.signature.parameters
        if self._like is None:
            return list(range(len(trees.specs(own))))
        # Positional arguments may have other names there.
        renamed = dict(zip(self._like.parameters, list(own)[: len(self._example.args)], strict=False))
        tree = {name: own[renamed.get(name, name)] for name in self._like.parameters}
        return _places(self._like.parameters, tree, trees.specs(own))

    def _ordered(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        return [arrays[place] for place in self._order]

    def _other(self, number: int, call: Any, arguments: Mapping[str, Any]) -> list[mx.array]:
        if not isinstance(call, Mapping | list | tuple):
            raise TypeError(f"examples[{number}] must be a tuple of arguments, as in examples=[(x,)]")
        args, kwargs = (
            ((), {**arguments, **call}) if isinstance(call, Mapping) else (call, self._example.kwargs)
        )
        try:
            return self._ordered(self.signature.flatten(args, kwargs))
        except (TypeError, ValueError) as error:
            raise type(error)(f"examples[{number}] is unlike the first call: {error}") from None

    def flat(self, *inputs: mx.array) -> list[mx.array]:
        by_place = dict(zip(self._order, inputs, strict=True))
        arguments = trees.unflatten(self.signature.parameters, (by_place[i] for i in sorted(by_place)))
        before = list(map(id, trees.leaves(arguments)))
        args = list(arguments.values())[: len(self._example.args)]
        kwargs = {name: arguments[name] for name in self._example.kwargs}
        result = stand_in_for(self._example.fn)(*args, **kwargs)
        if list(map(id, trees.leaves(arguments))) != before:
            raise NotStatic(
                "The function changes a list or dict that it was given: return the new arrays instead."
            )
        layout = _renamed(trees.layout_of(result, "output"), self._example.output_names)
        if (labels := self.signature.labels) and not (
            isinstance(result, mx.array) and result.size == len(labels)
        ):
            found = layout if isinstance(layout, Spec) else f"a {type(result).__name__}"
            raise ValueError(
                f"a classifier of {len(labels)} labels must return as many probabilities, not {found}"
            )
        self.signature = replace(self.signature, result=layout)
        outputs = list(trees.flatten(layout, result, "the result"))
        if self._like is None:
            return outputs
        try:
            places = _places(self._like.result, layout, trees.specs(layout))
        except ValueError:
            if isinstance(layout, dict) and isinstance(self._like.result, dict):
                raise
            return outputs  # Another kind of tree, such as a list for a dict, can only go by position.
        return [outputs[place] for place in places]


def _places(layout: Any, other: Any, specs: list[Spec]) -> list[int]:
    """For each array of `layout`, the place among `specs` of what the layout `other` has there."""
    places = {spec.name: i for i, spec in enumerate(specs)}
    pairs = trees.paired(layout, other, "the function's result")
    found = [places[x.name] for _, x, _ in pairs if isinstance(x, Spec) and not x.is_empty]
    if len(found) != len(specs):
        raise ValueError("the function's arrays are not nested as the program's are")
    return found


def _named_arguments(example: Example) -> tuple[dict[str, Any], int]:
    """The arguments by name, in the function's order, and how many of them can go by position."""
    try:
        declared = list(inspect.signature(example.fn).parameters.values())
    except (TypeError, ValueError):
        declared = []  # Built-in functions have no signature.
    names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{i}" for i in range(len(names), len(example.args))]
    given = dict(zip(names, example.args, strict=False))
    if repeated := given.keys() & example.kwargs.keys():
        raise TypeError(f"the argument {repeated.pop()!r} is given twice")
    given.update(example.kwargs)
    order = dict.fromkeys([*names, *(p.name for p in declared), *given])
    positional = len(list(takewhile(given.__contains__, names)))
    return {name: given[name] for name in order if name in given}, positional


def _renamed(layout: Any, names: Sequence[str] | None) -> Any:
    if names is None:
        return layout
    arrays = [leaf for leaf in trees.leaves(layout) if isinstance(leaf, Spec)]
    if len(set(names)) != len(names) or len(names) != len(arrays):
        raise ValueError(f"the function returns {len(arrays)} arrays, which cannot be named {list(names)}")
    renamed = {spec: replace(spec, name=name) for spec, name in zip(arrays, names, strict=True)}
    return trees.map_leaves(lambda _, leaf: renamed.get(leaf, leaf), layout)
