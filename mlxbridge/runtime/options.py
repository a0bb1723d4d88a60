"""The options of conversion, and their checks."""

from collections.abc import Callable
from typing import Any, Literal, get_args

Precision = Literal["float16", "float32"]
# The user's own error, from the program's result and MLX's.
Metric = Callable[[Any, Any], float | Any]
Progress = Callable[[str], object]

# The largest error that verification accepts by default.
TOLERANCES = {"float16": 1e-2, "float32": 1e-3}
# A later verification, on other inputs, may find this many times the loss that was measured.
LOSS_MARGIN = 2.5


def check_option(name: str, value: object, literal: Any) -> None:
    allowed = get_args(literal)
    if not isinstance(value, str) or value not in allowed:
        listed = ", ".join(f'"{option}"' for option in allowed[:-1])
        raise ValueError(f'{name} must be {listed}{" or " if listed else ""}"{allowed[-1]}", not {value!r}')
