"""A weight in one of MLX's quantised formats."""

import math
from dataclasses import dataclass, replace

import mlx.core as mx


@dataclass(frozen=True, eq=False)
class Packed:
    """It stays packed until it is written, so that a model's weights are never all expanded at once."""

    words: mx.array
    scales: mx.array
    biases: mx.array | None
    group_size: int
    bits: int
    mode: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.group_size)

    def reshape(self, shape: tuple[int, ...]) -> "Packed":
        """Change the axes before the last."""
        biases = None if self.biases is None else self.biases.reshape(*shape[:-1], -1)
        words, scales = (x.reshape(*shape[:-1], -1) for x in (self.words, self.scales))
        return replace(self, words=words, scales=scales, biases=biases)

    def dense(self) -> mx.array:
        """The values in float32, free of the rounding that MLX's own dequantisation adds."""
        rows = self.reshape((math.prod(self.shape[:-1]), self.shape[-1]))
        scales, biases = rows.scales, rows.biases
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        values = mx.dequantize(
            rows.words, scales, biases, self.group_size, self.bits, self.mode, dtype=mx.float32
        )
        return values.reshape(self.shape)

    @property
    def arrays(self) -> list[mx.array]:
        return [self.words, self.scales, *([] if self.biases is None else [self.biases])]
