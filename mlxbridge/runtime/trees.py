"""Nested arguments and results. A layout is a tree with each array replaced by its `Spec`."""

import copy
import re
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from anyascii import anyascii

from mlxbridge.arrays import dtype_name, dtype_named
from mlxbridge.errors import ConversionError
from mlxbridge.formats import fits
from mlxbridge.graph.storage import shape_from
from mlxbridge.pixels import is_picture, pixels_of
from mlxbridge.runtime.wrappers import Extent, Flexible, Image

_PLAIN = (type(None), bool, int, float, str)
_ARRAYS = (mx.array, np.ndarray, np.generic)


@dataclass(frozen=True)
class Spec:
    """An array's name, shape and dtype. Only another tool's package leaves the last two open, as None.

    Attributes:
        shape: A size that varies is None.
        extents: For an input, each such axis with the sizes that it may have.
        is_image: It is [1, height, width, channels] of whole numbers from 0 to 255.
    """

    name: str
    shape: tuple[Any, ...] | None
    dtype: mx.Dtype | None
    extents: tuple[tuple[int, Extent], ...] = ()
    is_image: bool = False

    @property
    def is_empty(self) -> bool:
        return self.shape is not None and 0 in self.shape

    @property
    def _sizes(self) -> str:
        extents = dict(self.extents)
        return ", ".join(str(extents.get(i, "?") if n is None else n) for i, n in enumerate(self.shape or ()))

    def __str__(self) -> str:
        kind = "image" if self.is_image else "array" if self.dtype is None else dtype_name(self.dtype)
        return kind if kind == "array" else f"{kind}[{self._sizes}]"

    def accept(self, given: Any) -> mx.array:
        """`given` as the array that this describes. NumPy and Python numbers take on its dtype."""
        given = given.example if isinstance(given, Flexible) else given
        given = given.array if isinstance(given, Image) else given
        if self.is_image:
            given = mx.array(pixels_of(given, self.name, (self.shape or [None])[-1]))
        if not isinstance(given, (*_ARRAYS, bool, int, float, complex)):
            raise TypeError(f"{self.name} must be an array, {self}, not {type(given).__name__}")
        array = given if isinstance(given, mx.array) else self._from_host(_host(given, self.name))
        if not self._fits(tuple(array.shape)):
            wanted = f"({self._sizes})" if None in (self.shape or ()) else self.shape
            raise ValueError(f"{self.name} must have shape {wanted}, not {tuple(array.shape)}")
        if self.dtype is not None and array.dtype != self.dtype:
            raise TypeError(f"{self.name} must be {dtype_name(self.dtype)}, not {dtype_name(array.dtype)}")
        return array

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return fits(shape, self.shape) and all(shape[axis] in extent for axis, extent in self.extents)

    def _from_host(self, host: np.ndarray) -> mx.array:
        array = mx.array(host)
        if self.dtype is None:
            return array
        if mx.issubdtype(self.dtype, mx.inexact) and (host.dtype.kind != "c" or self.dtype == mx.complex64):
            return mx.array(host, self.dtype)
        if host.dtype.kind in "iu" and np.array_equal(array.astype(self.dtype), host):
            return array.astype(self.dtype)
        return array


def _host(numbers: Any, name: str) -> np.ndarray:
    """MLX takes neither reversed views nor the other byte order."""
    host = np.asarray(numbers)
    if host.dtype.kind not in "biufc" or host.real.itemsize > 8:
        raise TypeError(f"{name} must hold numbers of up to 64 bits, not {host.dtype}")
    return host.astype(host.dtype.newbyteorder("="), order="C", copy=False)


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, dict) and not isinstance(tree, nn.Module):
        return list(tree.items())
    if (names := _field_names(tree)) is not None:
        return [(name, getattr(tree, name)) for name in names]
    return list(enumerate(tree)) if isinstance(tree, list | tuple) else None


def _field_names(tree: Any) -> list[str] | None:
    """Those of a named tuple or a dataclass."""
    if is_dataclass(tree) and not isinstance(tree, Spec | type):
        return [field.name for field in fields(tree)]
    return list(tree._fields) if isinstance(tree, tuple) and hasattr(tree, "_fields") else None


def _rebuilt(like: Any, items: list[Any]) -> Any:
    names = _field_names(like)
    if isinstance(like, dict):
        return dict(zip(like, items, strict=True))
    if names is None:
        return tuple(items) if isinstance(like, tuple) else items
    if isinstance(like, tuple):
        return type(like)(*items)
    # A copy, since a dataclass may be frozen, or check its fields when it is made.
    record = copy.copy(like)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def map_leaves(fn: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """The tree of `fn(name, leaf)`, where a name is a path such as "cache_0_keys"."""
    children = _children(tree)
    if children is None:
        return fn(name, tree)
    return _rebuilt(tree, [map_leaves(fn, child, f"{name}_{key}".lstrip("_")) for key, child in children])


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), tree)
    return found


def specs(layout: Any) -> list[Spec]:
    """The arrays that hold data. Empty ones exist only in the layout."""
    return [leaf for leaf in leaves(layout) if isinstance(leaf, Spec) and not leaf.is_empty]


def layout_of(tree: Any, name: str = "") -> Any:
    taken: set[str] = set()

    def describe(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Flexible):
            return _with_extents(describe(path, leaf.example), leaf.extents)
        if isinstance(leaf, Image):
            return Spec(_fresh_identifier(path, taken), tuple(leaf.array.shape), mx.float32, is_image=True)
        if is_picture(leaf):
            raise ConversionError(f"{path} is a Pillow image: wrap it in mlxbridge.Image")
        if isinstance(leaf, _ARRAYS):
            array = leaf if isinstance(leaf, mx.array) else mx.array(_host(leaf, path))
            return Spec(_fresh_identifier(path, taken), tuple(array.shape), array.dtype)
        if not isinstance(leaf, _PLAIN):
            raise ConversionError(
                f"{path} is a {type(leaf).__name__}, but a program's arguments and results are arrays, "
                "Python numbers, strings and None, in lists, tuples, dicts and dataclasses"
            )
        return leaf

    return map_leaves(describe, tree, name)


def _with_extents(spec: Spec, extents: dict[int, Extent]) -> Spec:
    named = [(i, replace(e, name=e.name or f"{spec.name}.shape[{i}]")) for i, e in sorted(extents.items())]
    shape = tuple(None if axis in extents else size for axis, size in enumerate(spec.shape or ()))
    return replace(spec, shape=shape, extents=tuple(named))


def _fresh_identifier(wish: str, taken: set[str]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", anyascii(wish), flags=re.ASCII)
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def flatten(layout: Any, tree: Any, name: str) -> Iterator[mx.array]:
    """The arrays of `tree` that hold data, in the layout's order, if `tree` fits the layout."""
    for expected, given, place in paired(layout, tree, name):
        if isinstance(expected, Spec):
            array = expected.accept(given)
            yield from () if expected.is_empty else (array,)
        elif type(given) is not type(expected) or repr(given) != repr(expected):
            raise ValueError(
                f"{place} was fixed at {expected!r} by conversion, and cannot be {given!r}: "
                "to vary a number, convert with it as an mx.array"
            )


def paired(layout: Any, tree: Any, name: str) -> Iterator[tuple[Any, Any, str]]:
    """Each leaf of the layout, what `tree` has in its place, and that place. Keys and fields go by name."""
    expected = _children(layout)
    if expected is None:
        yield layout, tree, name
        return
    if isinstance(layout, dict):
        if not isinstance(tree, dict) or tree.keys() != layout.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(layout)}")
        items = [tree[key] for key in layout]
    else:
        items = _in_order(expected, tree, name)
    for (key, child), item in zip(expected, items, strict=True):
        yield from paired(child, item, f"{name}[{key!r}]")


def _in_order(expected: list[tuple[Any, Any]], tree: Any, name: str) -> list[Any]:
    given = _children(tree)
    if given is None or isinstance(tree, dict) or len(given) != len(expected):
        raise ValueError(f"{name} must be a list or tuple of {len(expected)}")
    keys, by_key = [key for key, _ in expected], dict(given)
    if by_key.keys() == set(keys):
        return [by_key[key] for key in keys]
    if any(key in keys and key != place for key, place in zip(by_key, keys, strict=True)):
        raise ValueError(f"{name} must have the fields {keys}, not {list(by_key)}")
    return list(by_key.values())


def unflatten(layout: Any, arrays: Iterator[mx.array]) -> Any:
    def fill(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Spec):
            return leaf
        return mx.zeros([n or 0 for n in leaf.shape or ()], leaf.dtype) if leaf.is_empty else next(arrays)

    return map_leaves(fill, layout)


def to_json(layout: Any) -> Any:
    if isinstance(layout, Spec):
        assert layout.shape is not None and layout.dtype is not None
        entry = {"array": layout.name, "shape": list(layout.shape), "dtype": dtype_name(layout.dtype)}
        extents = {str(axis): asdict(extent) for axis, extent in layout.extents}
        return entry | ({"sizes": extents} if extents else {}) | ({"image": True} if layout.is_image else {})
    children = _children(layout)
    if children is None:
        return layout
    if isinstance(layout, dict):
        return {"dict": [[to_json(key), to_json(child)] for key, child in children]}
    items = [to_json(child) for _, child in children]
    if (names := _field_names(layout)) is not None:
        return {"tuple": items, "type": type(layout).__name__, "fields": names}
    return {"tuple": items} if isinstance(layout, tuple) else items


def from_json(entry: Any) -> Any:
    if isinstance(entry, list):
        return list(map(from_json, entry))
    if not isinstance(entry, dict):
        return entry
    if "array" in entry:
        return _spec_from(entry)
    if "dict" in entry:
        return {from_json(key): from_json(child) for key, child in entry["dict"]}
    items = tuple(map(from_json, entry["tuple"]))
    # namedtuple refuses any name that is not a plain identifier.
    return namedtuple(entry["type"], entry["fields"], rename=True)(*items) if "fields" in entry else items


def _spec_from(entry: dict[str, Any]) -> Spec:
    shape_from(
        [1 if size is None else size for size in entry["shape"]] if type(entry["shape"]) is list else None
    )
    extents = tuple(
        (
            range(len(entry["shape"]))[int(axis)],
            Extent(str(e["name"]), int(e["least"]), int(e["most"]), max(int(e["step"]), 1)),
        )
        for axis, e in entry.get("sizes", {}).items()
    )
    shape, dtype = tuple(entry["shape"]), dtype_named(entry["dtype"])
    return Spec(str(entry["array"]), shape, dtype, extents, bool(entry.get("image")))
