"""The table itself, and what its rules share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlxbridge.coreai.library import authoring
from mlxbridge.coreai.vocabulary import may_overflow
from mlxbridge.lowering.expr import Var
from mlxbridge.weights.blobs import NUMPY_TYPES

ai = authoring()
# A tensor in the graph that is being written, or a NumPy array, which an op takes as a constant.
Value: TypeAlias = Any
Rule = Callable[..., Value]

OPS: dict[str, Rule] = {}
_LONGEST_VARYING = 1 << 28

add, sub, mul, divide = ai.broadcasting_add, ai.broadcasting_sub, ai.broadcasting_mul, ai.broadcasting_divide
equal, greater, where = ai.broadcasting_equal, ai.broadcasting_greater, ai.broadcasting_where


def writes(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPS.update(dict.fromkeys(ops, rule))
        return rule

    return register


def number(value: float, like: Var) -> np.ndarray:
    return np.array(value, NUMPY_TYPES[like.dtype])


def signed(values: Any) -> Value:
    """A setting, which is a tensor already if it depends on a size that varies."""
    return values if isinstance(values, ai.Value) else np.array(values, np.int32)


def unsigned(values: Any) -> Value:
    return ai.cast(values, np.uint32) if isinstance(values, ai.Value) else np.array(values, np.uint32)


def type_of(shape: Sequence[int | None], dtype: str, name: str | None = None) -> Any:
    return ai.TensorType([-1 if size is None else size for size in shape], NUMPY_TYPES[dtype], name)


def sizes_of(x: Value) -> Value:
    return ai.cast(ai.get_shape(x), np.int32)


def size_of(x: Value, axis: int) -> Value:
    """A number if it is fixed, and else a tensor of no axes."""
    if x.type.shape[axis] >= 0:
        return x.type.shape[axis]
    return ai.shrink_dims(ai.slice_(sizes_of(x), [axis], [axis + 1], [1]), [0])


def rank_of(x: Value) -> int:
    return len(x.type.shape)


def moved(x: Value, source: int, target: int) -> Value:
    order = list(range(rank_of(x)))
    order.insert(target % len(order), order.pop(source))
    return x if order == sorted(order) else ai.transpose(x, unsigned(order))


def fenced(x: Value) -> Value:
    """`x` exactly, from an op that the compiler's rewrites do not see through."""
    return ai.maximum(x, x)


def summed(result: Var, total: Callable[..., Value], terms: Sequence[Value], count: int | None) -> Value:
    """`total(*terms)`, each element of which adds at most `count` numbers to a first.

    The runtime crashes if a running or scattered sum of integers overflows. Sums of their digits cannot.
    """
    bits = max(31 - ((count or _LONGEST_VARYING) + 1).bit_length(), 1)

    def by_digits(terms: Sequence[Value], bits_left: int) -> Value:
        if bits_left <= bits:
            return total(*terms)
        highs = [ai.broadcasting_floor_divide(x, 1 << bits) for x in terms]
        lows = [sub(x, mul(high, 1 << bits)) for x, high in zip(terms, highs, strict=True)]
        return add(total(*lows), mul(by_digits(highs, bits_left - bits), 1 << bits))

    return by_digits(terms, 31) if may_overflow(result) else total(*terms)
