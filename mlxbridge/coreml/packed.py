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
        tables = (
            [rows.scales]
            if rows.biases is None
            else [x.astype(mx.float32) for x in (rows.scales, rows.biases)]
        )
        values = mx.dequantize(
            rows.words, *tables, group_size=self.group_size, bits=self.bits, mode=self.mode, dtype=mx.float32
        )
        return values.reshape(self.shape)
