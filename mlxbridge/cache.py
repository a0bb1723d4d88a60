"""A key-value cache of fixed size, which a converted decoder takes as an ordinary argument.

The function reads the cache and returns only the new entries, and the caller stores them. Core ML's own
state would spare that copy, but it has often failed on the Neural Engine, as have writes at run-time offsets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.arrays import alias

__all__ = ["Entries", "KVCache", "LayerCache"]


class Entries(NamedTuple):
    """One layer's keys and values for some tokens, each [batch, heads, tokens, size]."""

    keys: mx.array
    values: mx.array


class LayerCache:
    """One attention layer's part of a cache, for one call. It can stand in for mlx-lm's `KVCache`.

    Attention is always as wide as the cache: the new tokens take the place of the last slots, which are empty
    while they still fit. A sliding window is a ring with no empty slots, so there they come on top.

    Args:
        keys, values: [batch, heads, slots, size]. The token at position p is in slot p mod slots.
        offset: How many tokens came before this call; a scalar array.
        window: How many tokens a sliding window sees, with the token itself. At most one more than the slots.

    Attributes:
        new: After `update_and_fetch`, the entries for the function to return, in the cache's dtype.
    """

    new: Entries

    def __init__(self, keys: mx.array, values: mx.array, offset: mx.array, window: int | None = None) -> None:
        self.keys = keys
        self.values = values
        self.offset = offset
        self._stored = Entries(keys, values)
        self._slots = keys.shape[2]
        self._window = window

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Entries:
        """The stored keys and values followed by the new ones, in the new ones' dtype."""
        pairs = list(zip(self._stored, (keys, values), strict=True))
        for stored, new in pairs:
            _check_fit(stored, new)
        past = self._past(keys.shape[2])
        self.new = Entries(*(new.astype(stored.dtype) for stored, new in pairs))
        self.keys, self.values = (
            mx.concatenate([stored[:, :, :past].astype(new.dtype), new], axis=2) for stored, new in pairs
        )
        return self.keys_and_values()

    def keys_and_values(self) -> Entries:
        """What `update_and_fetch` gave, for layers that share it."""
        return Entries(self.keys, self.values)

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        """[count, width], true where one of `count` new tokens sees an entry; the arguments are mlx-lm's.

        A float16 package adds it to the scores, which suits the Neural Engine best.
        """
        slots, steps = mx.arange(self._past(count)), mx.arange(count)
        sees_stored = mx.broadcast_to(slots < self.offset, (count, slots.size))
        sees_new = steps[:, None] >= steps
        if window := window_size or self._window:
            # How many tokens ago each entry was written, as seen from the first new token.
            ages = (self.offset + (self._slots - 1 - slots)) % self._slots + 1
            sees_stored &= ages + steps[:, None] < window
            sees_new &= steps[:, None] - steps < window
        # Joined last, so that conversion finds a constant in which each token sees itself.
        return mx.concatenate([sees_stored, sees_new], axis=1)

    def _past(self, count: int) -> int:
        """The slots that attention reads beside `count` new tokens."""
        if self._window:
            return self._slots
        if count > self._slots:
            raise ValueError(f"{count} tokens do not fit a cache of {self._slots} slots")
        return self._slots - count


@dataclass
class KVCache:
    """The keys and values of a decoder's earlier tokens, at shapes that never change.

    Pass it to the function that you convert. There, `layers()` gives each attention layer its part, and
    the function returns their `new` entries. Between calls, `append` stores those. `copy.copy` is a cheap
    snapshot, as for the branches of a search.

    Attributes:
        keys, values: For each layer, [batch, heads, slots, size].
        position: How many tokens it holds; int32, [1].

    Example:
        >>> import mlx.core as mx, mlxbridge
        >>> def attend(x, cache):
        ...     (layer,) = cache.layers()
        ...     keys, values = layer.update_and_fetch(x, x)
        ...     mask = layer.make_mask(1)
        ...     return mx.fast.scaled_dot_product_attention(x, keys, values, scale=1, mask=mask), [layer.new]
        >>> cache = mlxbridge.KVCache.zeros(layers=1, heads=2, slots=32, size=8)
        >>> x = mx.ones((1, 2, 1, 8))
        >>> y, new = mlxbridge.convert(attend, x, cache)(x, cache)
        >>> cache.append(new)
        >>> cache.position.tolist()
        [1]
    """

    keys: list[mx.array]
    values: list[mx.array]
    position: mx.array

    @classmethod
    def zeros(
        cls, *, layers: int, heads: int, slots: int, size: int, batch: int = 1, dtype: mx.Dtype = mx.float16
    ) -> "KVCache":
        """An empty cache.

        Args:
            layers, heads, size: The decoder's layers, their key-value heads, and the size of a head.
            slots: The most tokens that it can hold. The Neural Engine does best with a power of two.
            batch: Sequences that advance together.
            dtype: That of the entries. Float16 passes to the Neural Engine without a conversion.
        """
        for name, count in {
            "layers": layers,
            "heads": heads,
            "slots": slots,
            "size": size,
            "batch": batch,
        }.items():
            if count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        if not mx.issubdtype(dtype, mx.floating):
            raise TypeError(f"a cache holds floats, not {dtype}")
        keys, values = (
            [mx.zeros((batch, heads, slots, size), dtype) for _ in range(layers)] for _ in range(2)
        )
        return cls(keys, values, mx.zeros(1, mx.int32))

    def layers(self) -> list[LayerCache]:
        """Each attention layer's part, for one call of the model. The cache itself is not changed."""
        return [LayerCache(k, v, self.position[0]) for k, v in zip(self.keys, self.values, strict=True)]

    def append(self, new: Sequence[tuple[mx.array, mx.array]], count: int | None = None) -> None:
        """Store the entries that a call returned. After an error the cache is as it was.

        Args:
            new: Each layer's keys and values.
            count: How many of the call's tokens to keep, if the others were padding at the end.

        Raises:
            ValueError: The call's tokens did not fit, so that its results are not valid either; or the
                entries are not finite.
        """
        if len(new) != len(self.keys):
            raise ValueError(f"the cache has {len(self.keys)} layers, but there are entries for {len(new)}")
        for layer, (keys, values) in enumerate(new):
            _check_fit(self.keys[layer], keys)
            _check_fit(self.values[layer], values)
        start, slots, length = int(self.position[0]), self.keys[0].shape[2], new[0][0].shape[2]
        count = length if count is None else count
        if not 0 <= count <= length:
            raise ValueError(f"count must be from 0 to the call's {length} tokens, not {count}")
        if start + length > slots:
            raise ValueError(f"the cache holds {start} tokens in {slots} slots, so {length} more do not fit")
        self.keys, self.values = (
            [
                _written(stored, start, entries[side][:, :, :count])
                for stored, entries in zip(arrays, new, strict=True)
            ]
            for side, arrays in enumerate((self.keys, self.values))
        )
        self.position = self.position + count
        mx.eval(self.keys, self.values, self.position)


def _written(stored: mx.array, start: int, new: mx.array) -> mx.array:
    """Another array, so that copies of the cache are left alone. MLX reuses the memory if there are none."""
    new = new.astype(stored.dtype)
    if not np.isfinite(on_host(new)).all():
        raise ValueError("the new entries are not finite: if they overflowed, use a float32 cache")
    stored = alias(stored)
    stored[:, :, start : start + new.shape[2]] = new
    return stored


def _check_fit(stored: mx.array, new: mx.array) -> None:
    batch, heads, _, size = stored.shape
    if (*new.shape[:2], *new.shape[3:]) != (batch, heads, size):
        raise ValueError(f"new entries must have shape ({batch}, {heads}, tokens, {size}), not {new.shape}")
