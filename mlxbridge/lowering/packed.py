"""Weights that are held in fewer bits than a float has."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import mlx.core as mx


class Packed(ABC):
    """It stays packed until it is written, so that a model's weights are never all expanded at once."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def arrays(self) -> list[mx.array]: ...

    @abstractmethod
    def reshape(self, shape: tuple[int, ...]) -> "Packed":
        """Change the axes before the last."""

    @abstractmethod
    def dense(self) -> mx.array:
        """The values in float32."""


@dataclass(frozen=True, eq=False)
class Grouped(Packed):
    """One of MLX's quantised formats, which have a scale for each group of weights in a row."""

    words: mx.array
    scales: mx.array
    biases: mx.array | None
    group_size: int
    bits: int
    mode: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.group_size)

    @property
    def arrays(self) -> list[mx.array]:
        return [self.words, self.scales, *([] if self.biases is None else [self.biases])]

    def reshape(self, shape: tuple[int, ...]) -> "Grouped":
        biases = None if self.biases is None else self.biases.reshape(*shape[:-1], -1)
        words, scales = (x.reshape(*shape[:-1], -1) for x in (self.words, self.scales))
        return replace(self, words=words, scales=scales, biases=biases)

    def __getitem__(self, rows: slice) -> "Grouped":
        biases = None if self.biases is None else self.biases[rows]
        return replace(self, words=self.words[rows], scales=self.scales[rows], biases=biases)

    def dense(self) -> mx.array:
        """Free of the rounding that MLX's own dequantisation adds."""
        rows = self.reshape((math.prod(self.shape[:-1]), self.shape[-1]))
        scales, biases = rows.scales, rows.biases
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        values = mx.dequantize(
            rows.words, scales, biases, self.group_size, self.bits, self.mode, dtype=mx.float32
        )
        return values.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Palettized(Packed):
    """Each of the `codes`, a byte here, picks one of the 2^bits values in `table`.

    `error` is what that cost the weight: root mean square, relative to the weight's own.
    """

    codes: mx.array
    table: mx.array
    error: float

    @property
    def bits(self) -> int:
        return self.table.size.bit_length() - 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def arrays(self) -> list[mx.array]:
        return [self.codes, self.table]

    def reshape(self, shape: tuple[int, ...]) -> "Palettized":
        return replace(self, codes=self.codes.reshape(shape))

    def dense(self) -> mx.array:
        return self.table[self.codes]
