"""Fits palettes to a function's weights, so that its results on real inputs change as little as they can.

One pass finds how much each weight matters (`sensitivity`), which decides its bits. A second collects each
layer's inputs (`inputs`), to which its palette is then fitted (`fitting`).
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from mlxbridge.graph import Graph
from mlxbridge.weights.calibration.fitting import Feedback, exact, fitted
from mlxbridge.weights.calibration.inputs import Moments, has_moments
from mlxbridge.weights.calibration.sensitivity import Sensitivity, sensitivities, values_of
from mlxbridge.weights.layers import Layer, Weight
from mlxbridge.weights.palettes import Palette

__all__ = ["Sample", "calibrated", "uncalibrated"]

# The widths that a weight can be given, and how many times smaller its squared error is with the next.
_WIDTHS, _GAIN = (4, 6, 8), 14
# All calls go through a layer together, so their number is bounded by the elements of its input.
_MOST_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Sample:
    """A function, and calls of it.

    Attributes:
        layers: Those whose weights to fit, each with the blocks in which its weight is stored.
    """

    graph: Graph
    layers: Mapping[Layer, Sequence[Weight]]
    calls: Sequence[Sequence[mx.array]]


@dataclass(eq=False)
class _Shared:
    """A weight in blocks, and what the layers that read it add up to."""

    blocks: Sequence[Weight]
    readers: dict[Layer, Sensitivity] = field(default_factory=dict)

    def importances(self) -> list[np.ndarray]:
        """For each block, its rows' shares in the whole weight's effect."""
        rows = sum(s.rows / s.rows.sum() * (s.energies.sum() or 1e-30) for s in self.readers.values())
        ends = np.cumsum([block.size // block.shape[-1] for block in self.blocks])
        return np.split(rows / np.sum(rows), ends[:-1])

    def harms(self) -> Iterator[tuple[Weight, float]]:
        """What the outputs would suffer if a block's rows were each off by as much as their own size."""
        energy = sum(s.energies.sum() for s in self.readers.values())
        for block, importance in zip(self.blocks, self.importances(), strict=True):
            matrix = _matrix(block)
            yield block, float(np.nan_to_num(energy * importance @ np.square(matrix).mean(1), posinf=0))


def uncalibrated(weights: Collection[Weight], bits: int) -> dict[bytes, Palette]:
    """Fitted to the weights alone."""
    palettes = {weight.key: _palette(weight, bits, None, None) for weight in weights}
    return {key: palette for key, palette in palettes.items() if palette}


def calibrated(
    samples: Sequence[Sample], bits: int, spare_bits: float, progress: Callable[[str], object]
) -> dict[bytes, Palette]:
    """Weights get `bits`, and those that matter most share `spare_bits` more for each weight.

    No two samples should have a weight in common.
    """
    samples = [replace(sample, calls=_affordable(sample)) for sample in samples]
    progress("Measuring what each weight matters")
    with mx.stream(mx.cpu), np.errstate(all="ignore"):
        weights = [_shared(sample) for sample in samples]
        widths = _widths(
            dict(pair for own in weights for shared in own for pair in shared.harms()), bits, spare_bits
        )
        progress("Fitting palettes")
        palettes = {}
        for sample, own in zip(samples, weights, strict=True):
            for shared, moments in _with_moments(sample, own):
                feedback = None if moments is None else Feedback.of(moments)
                for block, importance in zip(shared.blocks, shared.importances(), strict=True):
                    palettes[block.key] = _palette(block, widths[block], importance, feedback)
    return {key: palette for key, palette in palettes.items() if palette}


def _affordable(sample: Sample) -> Sequence[Sequence[mx.array]]:
    largest = max(layer.input.size for layer in sample.layers)
    count = min(len(sample.calls), max(1, _MOST_ELEMENTS // largest))
    return [sample.calls[i * len(sample.calls) // count] for i in range(count)]


def _shared(sample: Sample) -> list[_Shared]:
    found: dict[tuple[bytes, ...], _Shared] = {}
    for layer, sensitivity in sensitivities(sample.graph, list(sample.layers), sample.calls).items():
        blocks = sample.layers[layer]
        shared = found.setdefault(tuple(block.key for block in blocks), _Shared(blocks))
        shared.readers[layer] = sensitivity
    return list(found.values())


def _widths(harms: Mapping[Weight, float], bits: int, spare_bits: float) -> dict[Weight, int]:
    """Spare bits go where each spares the most harm."""
    widths = dict.fromkeys(harms, bits)
    spare = spare_bits * sum(weight.size for weight in harms)
    steps = [(weight, step) for weight in harms for step in range(_WIDTHS.index(bits), len(_WIDTHS) - 1)]
    for weight, step in sorted(steps, key=lambda pair: -harms[pair[0]] / pair[0].size / _GAIN ** pair[1]):
        cost = (_WIDTHS[step + 1] - _WIDTHS[step]) * weight.size
        if widths[weight] == _WIDTHS[step] and cost <= spare:
            widths[weight] = _WIDTHS[step + 1]
            spare -= cost
    return widths


def _with_moments(sample: Sample, weights: Sequence[_Shared]) -> Iterator[tuple[_Shared, np.ndarray | None]]:
    """Each weight as soon as its last layer has its input, so that few of these matrices exist at once."""
    waiting = {
        shared: [layer for layer in shared.readers if not layer.is_lookup and has_moments(layer)]
        for shared in weights
    }
    yield from ((shared, None) for shared, layers in waiting.items() if not layers)
    readers: dict[object, list[tuple[Layer, _Shared]]] = {}
    for shared, layers in waiting.items():
        for layer in layers:
            readers.setdefault(layer.input, []).append((layer, shared))
    inputs = [layer.input for layers in waiting.values() for layer in layers]
    graph = replace(sample.graph, outputs=inputs).pruned()
    sums: dict[_Shared, Moments] = {}
    for results in zip(*(values_of(graph, call) for call in sample.calls), strict=True):
        for layer, shared in readers.get(results[0][0], ()):
            if shared not in sums:
                sums[shared] = Moments(layer.weight.shape[-1])
            for (_, x), row_weights in zip(results, shared.readers[layer].calls, strict=True):
                sums[shared].add(layer, x, row_weights)
            waiting[shared].remove(layer)
            if not waiting[shared]:
                for lookup in (s for reader, s in shared.readers.items() if reader.is_lookup):
                    sums[shared].add_diagonal(lookup.energies)
                yield shared, sums.pop(shared).damped()


def _matrix(weight: Weight) -> np.ndarray:
    return np.ascontiguousarray(weight.values()).reshape(-1, weight.shape[-1])


def _palette(
    weight: Weight, bits: int, importance: np.ndarray | None, feedback: Feedback | None
) -> Palette | None:
    """None for a table that holds infinities or NaNs, which no scale survives."""
    matrix = _matrix(weight)
    if not np.isfinite(matrix).all():
        return None
    importance = np.ones(len(matrix)) if importance is None else importance
    return exact(matrix, bits) or fitted(matrix, bits, importance, feedback)
