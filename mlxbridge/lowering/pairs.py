"""Complex tensors, which travel as pairs of real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var


@dataclass(frozen=True, eq=False)
class Complex:
    re: Var
    im: Var

    @classmethod
    def real(cls, x: Var) -> "Complex":
        return cls(x, expr.full(x.shape, 0, x.dtype))

    @classmethod
    def constant(cls, values: Any, dtype: str) -> "Complex":
        return cls(expr.constant(np.real(values), dtype), expr.constant(np.imag(values), dtype))

    @classmethod
    def unstacked(cls, x: Var, shape: expr.Shape) -> "Complex":
        """From real and imaginary parts that alternate along the last axis."""
        return cls(
            *(expr.reshape(expr.take_range(x, -1, part, x.shape[-1] // 2, 2), shape) for part in (0, 1))
        )

    @property
    def shape(self) -> expr.Shape:
        return self.re.shape

    @property
    def dtype(self) -> str:
        return self.re.dtype

    def stacked(self) -> Var:
        """With a last axis of two."""
        return expr.concat([expr.reshape(x, (*self.shape, 1)) for x in (self.re, self.im)], -1)

    def conjugate(self) -> "Complex":
        return Complex(self.re, -self.im)

    def __add__(self, other: "Complex | float") -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.re + other.re, self.im + other.im)
        return Complex(self.re + other, self.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Complex | Var | float") -> "Complex":
        if isinstance(other, Complex):
            return bilinear(Var.__mul__, self, other)
        return Complex(self.re * other, self.im * other)


def partwise(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply a function that moves or adds values, to each part if they are complex."""
    if not any(isinstance(x, Complex) for x in args):
        return function(*args, **kwargs)
    re = function(*(x.re if isinstance(x, Complex) else x for x in args), **kwargs)
    im = function(*(x.im if isinstance(x, Complex) else x for x in args), **kwargs)
    return Complex(re, im) if isinstance(re, Var) else list(map(Complex, re, im))


def bilinear(product: Callable[[Var, Var], Var], a: Complex, b: Complex) -> Complex:
    """A product of complex operands, from the same product of real ones."""
    if b.im.scalar == 0:
        return Complex(product(a.re, b.re), product(a.im, b.re))
    if a.im.scalar == 0:
        return Complex(product(a.re, b.re), product(a.re, b.im))
    return Complex(product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re))
