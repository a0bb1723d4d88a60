"""Checks a model's config.json, so that a fault in it is named before mlx-lm trips over it."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from mlxbridge.errors import MLXBridgeError

OTHER_MODELS = (
    "for any other model, convert its MLX code with mlxbridge.convert, as examples/sentence_embeddings.py, "
    "examples/photo_classifier.py and examples/whisper.py in mlxbridge's repository do"
)

# Settings that no model's arguments declare, or that only some do.
_COMMON: dict[str, type] = {
    **dict.fromkeys(("bits", "group_size", "n_positions", "vocab_size"), int),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), int),
    **dict.fromkeys(("factor", "high_freq_factor", "low_freq_factor"), float),
    **dict.fromkeys(("quantization", "rope_parameters", "rope_scaling", "text_config"), dict),
}
# mlx-lm declares some of these as integers, although published models give them as floats.
_REAL = re.compile(r"theta|base$|factor|ratio$|scal(e|ar)$|cap$|multiplier|eps")
# Other settings may be null, or a list with one for each layer, whatever mlx-lm declares.
_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size")
_SECTIONS = ("quantization", "rope_parameters", "rope_scaling", "text_config")
_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool, int)),
    int: ("a whole number", (int, bool)),
    float: ("a number", (int, float)),
    str: ("a string", (str,)),
    dict: ("an object", (dict,)),
}


def check_config(config: Mapping[str, Any], arguments: type) -> None:
    """`arguments` is the dataclass into which mlx-lm reads `config`."""
    neighbours = vars(sys.modules.get(arguments.__module__, arguments)).values()
    classes = [x for x in (arguments, *neighbours) if isinstance(x, type) and dataclasses.is_dataclass(x)]
    declared: dict[str, set[Any]] = {}
    for field in (field for cls in classes for field in dataclasses.fields(cls)):
        is_union = get_origin(field.type) in (Union, UnionType)
        declared.setdefault(field.name, set()).update(get_args(field.type) if is_union else [field.type])
    kinds = {name: types.pop() for name, found in declared.items() if len(types := found - {NoneType}) == 1}
    for fault in _faults(config, kinds | _COMMON, ""):
        raise MLXBridgeError(f"in its config.json, {fault}")


def _faults(section: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in section.items():
        kind = float if kinds.get(key) is int and _REAL.search(key) else kinds.get(key)
        is_unset = value is None and key not in _SIZES
        is_by_layer = isinstance(value, list) and key not in _SIZES and key not in _COMMON
        if kind in _KINDS and type(value) not in _KINDS[kind][1] and not (is_unset or is_by_layer):
            yield f'"{prefix}{key}" must be {_KINDS[kind][0]}, not {json.dumps(value)[:40]}'
        elif key in _SECTIONS and isinstance(value, dict):
            yield from _faults(value, kinds, f"{prefix}{key}.")


def positions_of(config: Mapping[str, Any]) -> int | None:
    """The longest text that a model has positions for, where its settings say so."""
    settings = config.get("text_config") or config
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    limit = settings.get("max_position_embeddings") or settings.get("n_positions")
    if not limit or limit < 0:
        return None
    # Some configurations state the length before it is stretched, and some the length after.
    original = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(original * (rope.get("factor") or 1)))
