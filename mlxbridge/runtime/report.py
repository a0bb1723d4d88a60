"""What verification found."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

# The largest error that verification accepts, as a share of an output's peak.
TOLERANCES = {"float16": 1e-2, "float32": 1e-3}


@dataclass(frozen=True)
class Divergence:
    """The first op whose result in the package is not MLX's. `path` names its module."""

    op: str
    path: str
    error: float

    def __str__(self) -> str:
        place = f" in {self.path}" if self.path else ""
        return f"{self.op}{place}, {describe_error(self.error)}"


@dataclass(frozen=True)
class Report:
    """A program's results beside MLX's. An error is the largest difference as a share of the output's peak.

    Attributes:
        errors: By output. Infinite for a wrong integer, or for NaN or infinity in the wrong place.
        runner: "coreml", "simulator", or "mlx" for a plan without a Core ML segment.
        size: Bytes in the program's packages.
        kept_float32: The ops of a float16 program that run in float32.
        problem: Why the results could not be compared, or would overflow on a Neural Engine, if so.
    """

    errors: dict[str, float]
    tolerance: float
    runner: str
    size: int
    kept_float32: list[str]
    first_divergence: Divergence | None = None
    problem: str | None = None

    @property
    def error(self) -> float:
        return float("inf") if self.problem else max(self.errors.values(), default=0.0)

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Fit for strict JSON: an infinite error is None."""
        return _finite({"ok": self.ok, "error": self.error, **asdict(self)})

    def __str__(self) -> str:
        runner = {"coreml": "Core ML", "simulator": "the Core ML simulator", "mlx": "MLX"}[self.runner]
        worst = max(self.errors, key=self.errors.__getitem__, default="the result")
        finding = self.problem or f"{worst} is {describe_error(self.error)} (tolerance {self.tolerance:.2g})"
        text = f"Run by {runner}, the program {'agrees' if self.ok else 'disagrees'} with MLX: {finding}."
        if self.first_divergence:
            text += f" The first op to diverge is {self.first_divergence}."
        if kept := [op if n == 1 else f"{op} ({n} times)" for op, n in Counter(self.kept_float32).items()]:
            more = f" and {len(kept) - 8} more" if len(kept) > 8 else ""
            text += f" Kept in float32: {', '.join(kept[:8])}{more}."
        return text


def describe_error(error: float) -> str:
    if error == float("inf"):
        return "wrong (a different integer, an overflow or NaN)"
    return f"off by {error:.2g} of its peak"


def _finite(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _finite(value) for key, value in tree.items()}
    return None if tree == float("inf") else tree
