"""An mlx-lm model as a function of fixed shapes, which is given its cache and returns what is new in it.

Entries are named `keys_i` and `values_i`, of shape [1, heads, slots, size], where the token at position p
lives in slot p mod slots; and `state_i_j`, which is replaced whole.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.cache import Entries, LayerCache
from mlxbridge.coreml.neural_engine import ALIGNMENT
from mlxbridge.errors import ConversionError
from mlxbridge.lm.loading import mlx_lm_module

Cache = dict[str, mx.array]


def is_state(name: str) -> bool:
    return name.startswith("state_")


def full_slots(context: int) -> int:
    """Those of a layer that sees the whole context, which are also the width of its attention."""
    return _aligned(context)


def _aligned(width: int) -> int:
    return ceil_div(width, ALIGNMENT) * ALIGNMENT


class _Window(LayerCache):
    """A ring is read whole, so masked zeros bring the width of its attention up to an aligned one."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Entries:
        self.keys, self.values = (_padded(x, 2) for x in super().update_and_fetch(keys, values))
        return self.keys_and_values()

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        return _padded(super().make_mask(count, return_array, window_size), 1)


def _padded(x: mx.array, axis: int) -> mx.array:
    shape = list(x.shape)
    shape[axis] = _aligned(shape[axis]) - shape[axis]
    return mx.concatenate([x, mx.zeros(shape, x.dtype)], axis) if shape[axis] else x


def _replace_each(caches: list[Any], replace: Callable[[int, Any], Any]) -> list[Any]:
    """mlx-lm's caches with `replace(number, cache)` for each, those in a layer's own list too."""
    kinds, numbers = mlx_lm_module("models.cache"), itertools.count()
    return [
        kinds.CacheList(*(replace(next(numbers), part) for part in cache.caches))
        if type(cache) is kinds.CacheList
        else replace(next(numbers), cache)
        for cache in caches
    ]


def mlx_lm_cache(model: Any) -> list[Any]:
    return mlx_lm_module("models.cache").make_prompt_cache(model)


def _entries(number: int, cache: Any, context: int) -> Iterator[tuple[str, mx.array]]:
    """Zeros shaped for one of mlx-lm's caches, which has seen a token."""
    kinds = mlx_lm_module("models.cache")
    if type(cache) is kinds.ArraysCache:
        held = enumerate(cache.cache)
        yield from ((f"state_{number}_{i}", mx.zeros(x.shape, x.dtype)) for i, x in held if x is not None)
    elif type(cache) in (kinds.KVCache, kinds.RotatingKVCache) and not getattr(cache, "keep", 0):
        window = getattr(cache, "max_size", context)
        # The new token comes on top of a ring, and is itself part of the window.
        slots = _aligned(window) - 1 if window < context else full_slots(context)
        for name, x in (("keys", cache.keys), ("values", cache.values)):
            if x is not None:
                yield f"{name}_{number}", mx.zeros((*x.shape[:2], slots, x.shape[3]), x.dtype)
    elif cache is not None:
        raise ConversionError(f"this model's {type(cache).__name__} has no fixed-size form: use --seq-len")


def empty_cache(model: Any, context: int) -> Cache:
    caches, entries = mlx_lm_cache(model), Cache()
    model(mx.zeros((1, 1), mx.int32), cache=caches)  # never evaluated: it only shows the shapes
    _replace_each(caches, lambda number, cache: entries.update(_entries(number, cache, context)))
    return entries


def step(model: Any, input_ids: mx.array, position: mx.array, cache: Cache) -> tuple[mx.array, Cache]:
    """The logits for tokens that start at `position`, and the new entries in the order of `cache`."""
    used: dict[int, Any] = {}

    def filled(number: int, fresh: Any) -> Any:
        if f"keys_{number}" in cache:
            keys, values = cache[f"keys_{number}"], cache[f"values_{number}"]
            if keys.shape[2] % ALIGNMENT:
                fresh = _Window(keys, values, position[0], fresh.max_size)
            else:
                fresh = LayerCache(keys, values, position[0])
        elif hasattr(fresh, "cache"):
            fresh.cache = [cache.get(f"state_{number}_{i}") for i in range(len(fresh.cache))]
        used[number] = fresh
        return fresh

    logits = model(input_ids, cache=_replace_each(mlx_lm_cache(model), filled))
    new = Cache()
    for number, after in used.items():
        if isinstance(after, LayerCache):
            new[f"keys_{number}"], new[f"values_{number}"] = after.new
        else:
            new |= {f"state_{number}_{i}": x for i, x in enumerate(getattr(after, "cache", ()))}
    return logits, {name: new[name] for name in cache}
