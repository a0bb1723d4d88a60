"""A package names a node's result after the node, so that verification can find it again."""

import re

from mlxbridge.lowering import Origin

_NAME = re.compile(r"n(\d+)(?:e(m?\d+))?(?:_\d+)*")


def name_of(origin: Origin | None) -> str:
    if origin is None:
        return "t"
    scale = f"e{origin.exponent}".replace("-", "m") if origin.exponent else ""
    return f"n{origin.node}{scale}"


def origin_of(name: str) -> Origin | None:
    found = _NAME.fullmatch(name)
    return Origin(int(found[1]), int((found[2] or "0").replace("m", "-"))) if found else None
