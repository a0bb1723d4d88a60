"""A layer's input as the rows that its weight multiplies, and the second moments of those."""

import itertools

import mlx.core as mx
import numpy as np

from mlxbridge.graph import Node
from mlxbridge.weights.layers import Layer

# The moments of a layer with more inputs would take over a gigabyte.
_MOST_COLUMNS = 1 << 14
_LEAST_DAMPING = 0.05


def is_plain_convolution(node: Node) -> bool:
    """Whether it is its weight times patches of its input."""
    attrs = node.attrs
    if node.op != "Convolution" or attrs["flip"] or min(attrs["padding_lo"] + attrs["padding_hi"]) < 0:
        return False
    return attrs["groups"] == 1 == max(attrs["input_dilation"])


def patches(node: Node, x: mx.array) -> mx.array:
    """[batch, *places, taps × channels], for a plain convolution."""
    attrs = node.attrs
    padded = mx.pad(x, [(0, 0), *zip(attrs["padding_lo"], attrs["padding_hi"], strict=True), (0, 0)])
    axes = node.inputs[1].shape[1:-1], attrs["kernel_dilation"], attrs["strides"], node.output.shape[1:-1]
    taps = [
        [slice(tap * gap, tap * gap + (places - 1) * stride + 1, stride) for tap in range(size)]
        for size, gap, stride, places in zip(*axes, strict=True)
    ]
    return mx.concatenate([padded[(slice(None), *tap)] for tap in itertools.product(*taps)], axis=-1)


def has_moments(layer: Layer) -> bool:
    node = layer.node
    return (node.op != "Convolution" or is_plain_convolution(node)) and layer.weight.shape[
        -1
    ] <= _MOST_COLUMNS


class Moments:
    """Σ w xᵀx over the rows x that a weight multiplies, each with a weight w."""

    def __init__(self, columns: int) -> None:
        self._sum = np.zeros((columns, columns), np.float32, order="F")
        self._weights = np.zeros(2)

    def add(self, layer: Layer, x: mx.array, weights: np.ndarray) -> None:
        """`weights` has one for each row of the layer's result. Experts have more of those than of inputs."""
        from scipy.linalg.blas import ssyrk

        x = x.astype(mx.float32)
        rows = np.asarray(patches(layer.node, x) if layer.node.op == "Convolution" else x)
        rows = rows.reshape(-1, rows.shape[-1])
        if len(weights) != len(rows):
            weights = np.full(len(rows), weights.sum() / len(rows), np.float32)
        ssyrk(1.0, (rows * np.sqrt(weights)[:, None]).T, beta=1.0, c=self._sum, overwrite_c=True)
        self._weights += weights.sum(dtype=np.float64), np.square(weights, dtype=np.float64).sum()

    def add_diagonal(self, energies: np.ndarray) -> None:
        self._sum[np.diag_indices(len(energies))] += energies

    def damped(self) -> np.ndarray | None:
        """Shrunk towards white noise, the more so the fewer the rows, lest the fit suit those rows alone.

        None if the rows were all zero, or not finite.
        """
        energies = np.diag(self._sum).astype(np.float64)
        if not np.isfinite(self._sum).all() or not energies.any():
            return None
        rows = self._weights[0] ** 2 / self._weights[1] if self._weights[1] else len(energies)
        damping = _LEAST_DAMPING + len(energies) / rows
        # A few channels of a transformer have a million times the energy of the rest.
        ordinary = np.minimum(energies, np.quantile(energies[energies > 0], 0.9)).mean()
        moments = self._sum + self._sum.T
        moments[np.diag_indices(len(energies))] = energies + damping * (energies + ordinary) / 2
        moments /= ordinary
        return moments
