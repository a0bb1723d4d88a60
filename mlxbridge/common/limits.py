"""How large an argument may make a job. Each limit grows with the signal, so a long one is never refused."""

from math import prod
from operator import index

MAX_POINTS, POINTS_PER_SAMPLE = 1 << 24, 4
MAX_LENGTH, MAX_VALUES, GROWTH = 1 << 28, 1 << 32, 64
_LONGEST_AXIS = 2**31 - 1  # MLX's own limit


def positive(value: int, name: str) -> int:
    if index(value) < 1:
        raise ValueError(f"{name} must be positive, got {value}")
    return index(value)


def at_most(value: int, name: str, limit: int) -> int:
    if value > limit:
        raise ValueError(f"{name} is {value:,}, past the limit of {limit:,}")
    return value


def checked_points(points: int, name: str, samples: int = 0) -> int:
    """The size of a transform, a window or a hop, for a signal of `samples`."""
    limit = min(max(MAX_POINTS, POINTS_PER_SAMPLE * samples), _LONGEST_AXIS)
    return at_most(positive(points, name), name, limit)


def check_length(cause: str, length: int, given: tuple[int, ...]) -> None:
    """Refuse to give `length` samples for each row of an array whose shape is `given`, with time last."""
    limit = min(max(MAX_LENGTH, GROWTH * given[-1]), _LONGEST_AXIS)
    at_most(length, f"the length that {cause} asks for", limit)
    check_values(cause, prod(given[:-1]) * length, prod(given))


def check_values(cause: str, values: int, given: int = 0) -> None:
    at_most(values, f"the number of values that {cause} asks for", max(MAX_VALUES, GROWTH * given))
