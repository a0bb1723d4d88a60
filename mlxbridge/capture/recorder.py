"""Notes taken while a function is traced: which module made what, and which results are one larger op.

A note only keeps hold of arrays, which capture exports beside the function's results. The traced graph
is untouched, so `mx.grad` and `mx.vmap` work on it as ever.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxbridge.arrays import alias
from mlxbridge.graph.ir import Node, Value


@dataclass
class Scope:
    path: str = ""
    float32: bool = False
    # A transform makes new nodes from those inside it, so it takes on their need for float32.
    is_transform: bool = False


class _Region(NamedTuple):
    op: str
    attrs: dict[str, Any]
    inputs: slice
    outputs: slice


@dataclass
class Recorder:
    arrays: list[mx.array] = field(default_factory=list)
    # The places that drew from MLX's global random state.
    draws: list[str] = field(default_factory=list)
    # A recurrent layer's loop is slow to trace, but a transform fails without it.
    may_skip_loops: bool = False
    skipped_loop: bool = False
    _scopes: list[Scope] = field(default_factory=lambda: [Scope()])
    _closed: Scope = field(default_factory=Scope)
    # For each kept array, the scope that was open when it was kept.
    _kept_in: list[Scope] = field(default_factory=list)
    _regions: list[_Region] = field(default_factory=list)

    @property
    def scope(self) -> Scope:
        return self._scopes[-1]

    def keep(self, tree: Any) -> slice:
        """Hold the arrays in `tree`, and return their place among all that are held."""
        start = len(self.arrays)
        for array in arrays_in(tree):
            self.arrays.append(alias(array))
            self._kept_in.append(self.scope)
        return slice(start, len(self.arrays))

    def enter(self, scope: Scope, inputs: Any) -> None:
        self.keep(inputs)
        self._scopes.append(scope)

    def leave(self, outputs: Any) -> None:
        self.keep(outputs)
        self._closed = self._scopes.pop()

    def within(
        self, name: str, inputs: Any, float32: bool = False, is_transform: bool = False
    ) -> AbstractContextManager[list[Any]]:
        """A scope inside the present one. The block appends its results to the list."""
        outer = self.scope
        for scope in self._scopes:
            scope.float32 |= float32 and scope.is_transform
        inner = Scope(f"{outer.path}.{name}".strip("."), float32 or outer.float32, is_transform)
        return self._inside(inner, inputs)

    def resumed(self, float32: bool = False) -> AbstractContextManager[list[Any]]:
        """Likewise, more of the scope that was left last."""
        return self._inside(Scope(self._closed.path, float32 or self._closed.float32), ())

    @contextmanager
    def _inside(self, scope: Scope, inputs: Any) -> Iterator[list[Any]]:
        results = list[Any]()
        self.enter(scope, inputs)
        try:
            yield results
        finally:
            self.leave(results)

    def region(self, op: str, inputs: Any, outputs: Any, **attrs: Any) -> None:
        """Declare that `outputs`, however MLX computed them, are `op` of `inputs`."""
        self._regions.append(_Region(op, attrs, self.keep(inputs), self.keep(outputs)))

    def annotate(self, nodes: Sequence[Node], values: Sequence[Value]) -> None:
        """Apply the notes to the exported `nodes`, given the value of each held array."""
        position = {value: i for i, node in enumerate(nodes) for value in node.outputs}
        done = 0
        for value, scope in zip(values, self._kept_in, strict=True):
            end = position.get(value, -1) + 1
            for node in nodes[done:end]:
                node.path, node.float32 = scope.path, scope.float32
            done = max(done, end)
        for op, attrs, inputs, outputs in self._regions:
            results = tuple(values[outputs])
            # An evaluated result is a constant, with no node to replace.
            if results[0] in position and (node := nodes[position[results[0]]]).outputs == results:
                node.op, node.attrs, node.inputs = op, attrs, tuple(values[inputs])


def arrays_in(tree: Any) -> list[mx.array]:
    """In the order in which MLX's transforms take them, but without the weights of modules."""
    leaves: Any = tree_flatten(tree, is_leaf=lambda x: isinstance(x, nn.Module))
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]
