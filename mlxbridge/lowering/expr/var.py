"""A tensor, with the op that makes it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from mlxbridge.lowering import expr
from mlxbridge.lowering.packed import Packed

Shape: TypeAlias = tuple[int, ...]
Bounds: TypeAlias = tuple[int, int]
Operand: TypeAlias = "Var | float"

MAX_RANK = 5
INT32: Bounds = (-(2**31), 2**31 - 1)

_serials = itertools.count()


@dataclass(eq=False, slots=True, repr=False)
class Var:
    """Only what a function's outputs reach is written, so a rule may build more than it needs.

    Attributes:
        op: A MIL op, "const" or "input".
        dtype: "fp16", "fp32", "int32" or "bool".
        inputs: The op's tensors, by parameter name.
        params: The op's settings, by parameter name. A float has the op's own dtype.
        bounds: The least and greatest value of an integer, as if nothing overflowed.
        data: A constant's values. They keep their own dtype until they are written.
        is_weight: The constant is a layer's weight, which may be compressed.
        is_settled: The transpose is to run here, and not move past its reader.
        serial: Greater than that of every operand.
    """

    op: str
    shape: Shape
    dtype: str
    inputs: dict[str, "Var | tuple[Var, ...]"] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    bounds: Bounds = INT32
    data: mx.array | Packed | None = None
    is_weight: bool = False
    is_settled: bool = False
    serial: int = field(default_factory=_serials.__next__, init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in ("fp16", "fp32")

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def x(self) -> "Var":
        """The op's main operand."""
        x = self.inputs["x"]
        assert isinstance(x, Var)
        return x

    @property
    def unrepeated(self) -> "Var":
        """What this is a broadcast of, or else itself."""
        return self.x if self.op == "tile" else self

    @property
    def scalar(self) -> Any:
        """The number in a constant that holds or repeats just one, or else None."""
        x = self.unrepeated
        return x.data.item() if isinstance(x.data, mx.array) and x.size == 1 else None

    def is_all(self, value: float) -> bool:
        """Whether this is a constant that holds nothing but `value`."""
        data = self.unrepeated.data
        return isinstance(data, mx.array) and bool(mx.all(data == value))

    def operands(self) -> Iterator["Var"]:
        for given in self.inputs.values():
            yield from given if isinstance(given, tuple) else (given,)

    def __add__(self, other: Operand) -> "Var":
        return expr.apply("add", self, other)

    def __sub__(self, other: Operand) -> "Var":
        return expr.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Var":
        return expr.apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Var":
        return expr.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Var":
        return expr.apply("real_div", self, other)

    def __rtruediv__(self, other: float) -> "Var":
        return expr.apply("real_div", other, self)

    def __floordiv__(self, other: Operand) -> "Var":
        return expr.apply("floor_div", self, other)

    def __neg__(self) -> "Var":
        return self * -1

    def __abs__(self) -> "Var":
        return expr.apply("abs", self)

    def __lt__(self, other: Operand) -> "Var":
        return expr.apply("less", self, other)

    def __le__(self, other: Operand) -> "Var":
        return expr.apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Var":
        return expr.apply("greater", self, other)

    def __ge__(self, other: Operand) -> "Var":
        return expr.apply("greater_equal", self, other)

    def equals(self, other: Operand) -> "Var":
        return expr.apply("equal", self, other)

    def differs(self, other: Operand) -> "Var":
        return expr.apply("not_equal", self, other)

    def __and__(self, other: "Var") -> "Var":
        return expr.apply("logical_and", self, other)

    def __or__(self, other: "Var") -> "Var":
        return expr.apply("logical_or", self, other)

    def __xor__(self, other: "Var") -> "Var":
        return expr.apply("logical_xor", self, other)

    def __invert__(self) -> "Var":
        return expr.apply("logical_not", self)


def constant(data: Any, dtype: str) -> Var:
    """A constant from an MLX array, which is not copied, or from host numbers."""
    if not isinstance(data, mx.array):
        data = mx.array(np.asarray(data, {"int32": np.int64, "bool": bool}.get(dtype, np.float32)))
    bounds = INT32
    if dtype == "int32" and data.size:
        host = np.asarray(data)
        bounds = int(host.min()), int(host.max())
    return Var("const", tuple(data.shape), dtype, bounds=bounds, data=data)


def full(shape: Shape, value: float, dtype: str) -> Var:
    return expr.broadcast(constant(value, dtype), shape)


def iota(count: int, trailing: int = 0) -> Var:
    """0, 1, ... along an axis that has `trailing` axes after it."""
    return constant(np.arange(count).reshape(count, *(1,) * trailing), "int32")


def reached(outputs: Iterable[Var], through: Callable[[Var], bool] = lambda _: True) -> list[Var]:
    """What the outputs need, as far back as variables pass `through`, in the order in which it was made."""
    found = set(filter(through, outputs))
    pending = list(found)
    while pending:
        fresh = set(filter(through, pending.pop().operands())) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda x: x.serial)
