"""What verification found."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal

from mlxbridge.files import megabytes

# In the order of how much a report must say about them.
RUNNERS = {
    "mlx": "MLX",
    "coreml": "Core ML",
    "simulator": "the Core ML simulator",
    "coreai": "Core AI",
    "coreai_widened": "Core AI",
}
ReferenceName = Literal["MLX", "its graph in float32"]

# The largest error of a result that is still roughly right.
ROUGHLY = 0.25
_MOST_LISTED = 8


def joint_runner(runners: Iterable[str]) -> str:
    """The one that stands for several segments or functions."""
    return max(runners, key=list(RUNNERS).index, default="mlx")


@dataclass(frozen=True)
class Divergence:
    """The first op whose result in the package is not MLX's. `path` names its module."""

    op: str
    path: str
    error: float

    def __str__(self) -> str:
        place = f" in {self.path}" if self.path else ""
        return f"{self.op}{place}, {_described(self.error)}"


@dataclass(frozen=True)
class Comparison:
    """The program's results on one input, beside a reference.

    Attributes:
        is_probe: Conversion made the input up.
        reference: MLX's own results, or those of the captured graph run in float32. The graph counts only
            where it has been seen to be the function that MLX runs.
        errors: By output.
        is_strict: It is held to the report's tolerance. A probe of a large model, or beside a metric, only
            has to be roughly right, since trained models magnify rounding on inputs unlike their data.
        flips: Choices that fell the other way at a near tie, and that the reference was made to follow.
        problem: Why the results could not be compared, or would overflow on a Neural Engine.
    """

    name: str
    is_probe: bool
    reference: ReferenceName
    errors: dict[str, float]
    is_strict: bool = True
    flips: int = 0
    problem: str | None = None

    @property
    def error(self) -> float:
        return math.inf if self.problem else max(self.errors.values(), default=0.0)


@dataclass(frozen=True)
class Loss:
    """What lossy compression did. `changed` of `rows` have their largest entry, or their label, elsewhere."""

    error: float | None
    changed: int = 0
    rows: int = 0


@dataclass(frozen=True)
class SizesTried:
    """The checks of one function whose sizes vary. Each entry of a list has a size for each of `names`.

    Attributes:
        matched: Where the package's graph is the one that MLX's function gives.
        run: Where the package's results were compared.
        unlike: Where the function gives another graph. There a float32 copy was compared with it.
    """

    names: list[str]
    matched: list[tuple[int, ...]]
    run: list[tuple[int, ...]]
    unlike: list[tuple[int, ...]]

    def __str__(self) -> str:
        text = (
            f"For {' by '.join(self.names)}, the graph matched at {_sizes(self.matched)}, "
            f"and results were compared at {_sizes(self.run)}."
        )
        if self.unlike:
            text += f" The function has another graph at {_sizes(self.unlike)}, where a float32 copy agreed."
        return text


@dataclass(frozen=True)
class Report:
    """A program's results beside MLX's. It is true if they are within the tolerance on all that was compared.

    An error is the largest difference in an output, as a share of its peak. Where a few elements dwarf the
    rest, the rest are measured against their own size. A wrong integer, NaN or infinity is an infinite error.

    Attributes:
        comparisons: One for each example and each probe.
        runner: "coreml", "simulator" or "coreai"; "coreai_widened" if Core AI ran a copy with float32 sums in
            its attention; or "mlx" for a plan without a package.
        size: Bytes in the program's packages.
        kept_float32: The ops of a float16 program that run in float32, each with its module.
        skipped: By name, why an input was left out of the comparisons.
        has_metric: The examples' errors are those of the user's metric.
        float16_share, neural_engine_share: Of the multiplications in products; None without any. The second
            is an estimate, which is made only for Core ML.
        crossings: The most changes between float16 and float32 on the way from an input to an output.
        choices: The argmaxes, top-ks, thresholds and sharp softmaxes that can fall the other way at a tie.
        limits: By input, the range outside which a call is refused.
        loss: What lossy compression did, if there was any.
        compute_units: The hardware that gave the results.
        ranges: By name, each size that varies, as "least:most" or "least:most:step".
        sizes: Which of those sizes conversion checked.
        notes: Anything else that the reader should know.
    """

    comparisons: list[Comparison]
    tolerance: float
    runner: str
    size: int
    kept_float32: list[str]
    skipped: dict[str, str] = field(default_factory=dict)
    has_metric: bool = False
    first_divergence: Divergence | None = None
    precision: str | None = None
    float16_share: float | None = None
    neural_engine_share: float | None = None
    crossings: int = 0
    choices: list[str] = field(default_factory=list)
    limits: dict[str, str] = field(default_factory=dict)
    loss: Loss | None = None
    compute_units: str | None = None
    ranges: dict[str, str] = field(default_factory=dict)
    sizes: list[SizesTried] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def _deciding(self) -> list[Comparison]:
        return [c for c in self.comparisons if c.is_strict or c.error > ROUGHLY]

    @property
    def worst(self) -> Comparison | None:
        return max(self._deciding, key=lambda comparison: comparison.error, default=None)

    @property
    def errors(self) -> dict[str, float]:
        """By output, the largest over all inputs."""
        found: dict[str, float] = {}
        for comparison in self._deciding:
            found |= {name: max(error, found.get(name, 0.0)) for name, error in comparison.errors.items()}
        return found

    @property
    def problem(self) -> str | None:
        """Why the results could not be compared, or would overflow on a Neural Engine, if so."""
        if self.worst is None:
            return f"nothing was compared, as {next(iter(self.skipped.values()))}"
        return self.worst.problem

    @property
    def error(self) -> float:
        return math.inf if self.worst is None else self.worst.error

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance and all(c.is_strict for c in self._deciding)

    @property
    def float32_by_module(self) -> dict[str, int]:
        """How many ops run in float32. Numbered siblings count together, as "layers.*.norm"."""
        paths = (op.partition(" in ")[2] for op in self.kept_float32)
        return dict(Counter(".".join("*" if p.isdigit() else p for p in path.split(".")) for path in paths))

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Fit for strict JSON: an infinite error is None."""
        derived = ("ok", "error", "errors", "problem", "float32_by_module")
        return _finite({**{name: getattr(self, name) for name in derived}, **asdict(self)})

    def __str__(self) -> str:
        return "\n".join([self.verdict, *self._evidence(), *self._placement(), *self.notes])

    @property
    def verdict(self) -> str:
        """The first line of the report."""
        units = f" with {self.compute_units}" if self.compute_units else ""
        opening = f"Run by {RUNNERS[self.runner]}{self._arithmetic}{units},"
        if self.worst is None:
            return f"{opening} {self.problem}."
        errors = self.worst.errors
        output = max(errors, key=errors.__getitem__, default="the result")
        measured = f"{output} is {_described(self.error)}"
        measured = (
            f"the metric is {self.error:.2g}" if self.has_metric and output.endswith("metric") else measured
        )
        finding = self.problem or f"{measured} (tolerance {self.tolerance:.2g})"
        if not self.ok:
            relation = "disagrees with"
        else:
            relation = "has compressed weights, and differs from" if self.loss else "agrees with"
        examples = {c.reference for c in self.comparisons if not c.is_probe}
        reference = (
            "MLX" if examples == {"MLX"} else "its graph in float32, which is the function that MLX runs"
        )
        text = f"{opening} the program {relation} {reference}: {finding}."
        if self.loss and self.loss.rows:
            text += f" {self.loss.changed} of {self.loss.rows} labels (the largest entry of a row) changed."
        return (
            f"{text} The first op to diverge is {self.first_divergence}." if self.first_divergence else text
        )

    @property
    def _arithmetic(self) -> str:
        """Core AI does not always run a program in the precision that it is saved in."""
        if self.runner == "coreai_widened":
            return " in float16, but for float32 sums in attention,"
        if self.runner != "coreai" or self.precision is None:
            return ""
        return " in float16" if self.float16_share else " in float32"

    def _evidence(self) -> Iterator[str]:
        if self.runner == "coreai_widened":
            yield (
                "What ran is a copy, since this runtime's float16 products of two variables are 300 times "
                "slower. The saved file, which has them in float16, was compiled but not run."
            )
        probes = [c for c in self.comparisons if c.is_probe]
        if count := len(self.comparisons) - len(probes):
            text = f"Compared on {_counted(count, 'example')}"
            text += f" and {_counted(len(probes), 'probe')} ({_listed(_families(probes))})" if probes else ""
            if self.worst and len(self._deciding) > 1:
                text += f"; the worst is {self.worst.name}"
            yield f"{text}."
        yield from map(str, self.sizes)
        if stand_ins := sum(c.reference != "MLX" for c in probes):
            yield f"The reference for {stand_ins} of the probes was its graph in float32."
        if loose := [c for c in probes if not c.is_strict]:
            worst = max(loose, key=lambda comparison: comparison.error)
            yield f"Probes were held to {ROUGHLY}; the worst is {worst.name}, {_described(worst.error)}."
        if self.comparisons:
            yield from (f"Not compared: {name}, as {why}." for name, why in self.skipped.items())
        if self.loss and self.loss.error is None:
            yield "The loss of its compression was never measured, so the tolerance is loose."
        yield from (f"A call is refused unless {name} has {limits}." for name, limits in self.limits.items())
        if self.choices:
            flips = sum(c.flips for c in self.comparisons)
            seen = f", as {flips} did here" if flips else ""
            yield (
                f"It makes choices that can fall the other way at a near tie{seen}: "
                f"{_listed(list(dict.fromkeys(self.choices)))}."
            )

    def _placement(self) -> Iterator[str]:
        text = f"Its size is {megabytes(self.size)}."
        if self.precision == "float32":
            text += " It is all float32, which the Neural Engine does not run."
        elif self.float16_share:
            text += f" Of its multiplications {self.float16_share:.1%} are in float16"
            if self.neural_engine_share is not None:
                text += f", and {self.neural_engine_share:.1%} are expected on the Neural Engine"
            text += f"; values cross between float16 and float32 at most {_counted(self.crossings, 'time')}."
        elif self.precision and self.size:
            text += " No learnt layer in it suits float16, so it is all float32, and off the Neural Engine."
        yield text
        if self.ranges:
            ranges = ", ".join(f"{name} {extent}" for name, extent in self.ranges.items())
            place = " Core ML runs such a package off the Neural Engine; fixed sizes stay on it."
            yield f"Its sizes vary ({ranges})." + ("" if self.runner.startswith("coreai") else place)
        if self.kept_float32 and self.float16_share:
            modules = Counter(self.float32_by_module).most_common()
            places = [f"{count} {f'in {path}' if path else 'outside any module'}" for path, count in modules]
            yield f"Ops in float32: {_listed(places)}."


def _described(error: float) -> str:
    if error == math.inf:
        return "wrong (a different integer, an overflow or NaN)"
    return f"off by {error:.2g} of its size"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _families(probes: list[Comparison]) -> list[str]:
    """Probes that differ only in a number, as the rungs of a ladder do, are counted together."""
    families: dict[str, list[str]] = {}
    for probe in probes:
        families.setdefault(re.sub(r"[\d.]+(e[-+]\d+)?", "", probe.name), []).append(probe.name)
    return [
        names[0] if len(names) == 1 else f'{len(names)} like "{names[-1]}"' for names in families.values()
    ]


def _sizes(points: list[tuple[int, ...]]) -> str:
    """Sizes that follow one another are given as one run. The last is always shown."""
    runs = [list(run) for _, run in groupby(enumerate(points), lambda p: (p[1][:-1], p[1][-1] - p[0]))]
    names = ["x".join(map(str, run[0][1])) + (f"-{run[-1][1][-1]}" if len(run) > 1 else "") for run in runs]
    names = [*names[: 2 * _MOST_LISTED], "...", names[-1]] if len(names) > 3 * _MOST_LISTED else names
    return f"{_counted(len(points), 'size')} ({', '.join(names)})"


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _finite(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _finite(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return list(map(_finite, tree))
    return None if tree == math.inf else tree
