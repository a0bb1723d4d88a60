"""What a caller wraps an example or a function in, to say more about it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.pixels import pixels_of

Label = str | int
# Core ML's sizes are 32-bit integers.
_LONGEST = 2**31 - 1


class Image:
    """An example input that becomes an image feature, which Vision and Xcode's preview can feed.

    The function gets it as float32 of [1, height, width, channels], from 0 to 255, in RGB or in grey. The
    program takes Pillow images, and arrays of pixels, of the example's size.

    Args:
        image: A Pillow image, or pixels of [height, width] or [height, width, 3].

    Example:
        >>> import mlxbridge
        >>> program = mlxbridge.convert(lambda x: x.mean() / 255, mlxbridge.Image(np.zeros((4, 6, 3))))
        >>> program(np.full((4, 6, 3), 255, np.uint8)).item()
        1.0
    """

    def __init__(self, image: Any) -> None:
        self.array = mx.array(pixels_of(image, "the image"))


class Classifier:
    """A function that gives probabilities, with the label of each. It converts to a Core ML classifier.

    Args:
        fn: It returns one array, with a probability for each label.
        labels: Strings or integers. A string that repeats is numbered, as in "crane (2)".

    Called, it returns the likeliest label and a dict of all the probabilities, as its program does.

    Example:
        >>> import mlxbridge
        >>> program = mlxbridge.convert(mlxbridge.Classifier(mx.softmax, ["cat", "dog"]), mx.zeros(2))
        >>> label, probabilities = program(mx.array([0.0, 9.0]))
        >>> label, round(probabilities["dog"], 2)
        ('dog', 1.0)
    """

    def __init__(self, fn: Callable[..., Any], labels: Iterable[Label]) -> None:
        given = [labels] if isinstance(labels, str | Mapping) else list(labels)
        if all(isinstance(label, Integral) for label in given) and len(set(given)) == len(given) > 0:
            self.labels: tuple[Label, ...] = tuple(map(int, given))  # type: ignore[arg-type]
        elif all(isinstance(label, str) for label in given) and len(given) > 1:
            self.labels = _numbered(list(map(str, given)))
        else:
            raise ValueError(
                "labels must be a list of strings, or of distinct integers, in the function's order"
            )
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Label, dict[Label, float]]:
        arrays = [x.array if isinstance(x, Image) else x for x in args]
        return labelled(self.fn(*arrays, **kwargs), self.labels)


def _numbered(labels: Sequence[str]) -> tuple[str, ...]:
    """A dict has room for each label only once."""
    taken, counts, result = set(labels), Counter[str](), []
    for label in labels:
        counts[label] += 1
        name = label
        while counts[label] > 1 and name in taken:
            name = f"{label} ({counts[label]})"
            counts[label] += name in taken
        taken.add(name)
        result.append(name)
    return tuple(result)


def labelled(probabilities: mx.array, labels: Sequence[Label]) -> tuple[Label, dict[Label, float]]:
    host = on_host(probabilities).reshape(-1)
    return labels[int(host.argmax())], dict(zip(labels, host.tolist(), strict=True))


@dataclass(frozen=True)
class Extent:
    """The sizes that an axis may have. Axes with one name have one size."""

    name: str
    least: int
    most: int
    step: int = 1

    @property
    def sizes(self) -> range:
        return range(self.least, self.most + 1, self.step)

    def __contains__(self, size: int) -> bool:
        return self.least <= size <= self.most and size % self.step == 0

    def __str__(self) -> str:
        return f"{self.least}:{self.most}" + (f":{self.step}" if self.step > 1 else "")


class Flexible:
    """An example input whose size may vary, so that one package serves a range of sizes.

    Core ML runs such a package on the CPU or the GPU. Only fixed sizes stay on the Neural Engine.

    Args:
        array: The example, an array or an `Image`. An image's height and width are its axes 1 and 2.
        sizes: By axis, `(least, most)`. A third item, a name, ties axes that always have the same size.

    Example:
        >>> import mlxbridge
        >>> x, weights = (mlxbridge.Flexible(mx.ones(8), {0: (1, 100, "length")}) for _ in range(2))
        >>> program = mlxbridge.convert(lambda x, weights: (x * weights).mean(), x, weights)
        >>> program(mx.full(37, 2.0), mx.ones(37)).item()
        2.0
    """

    def __init__(self, array: Any, sizes: Mapping[int, tuple[int, int] | tuple[int, int, str]]) -> None:
        self.example = array
        shape = array.array.shape if isinstance(array, Image) else np.shape(array)
        if not isinstance(sizes, Mapping) or not sizes:
            raise ValueError(f"sizes must give a range for an axis, as in {{1: (1, 512)}}, not {sizes!r}")
        self.extents: dict[int, Extent] = {}
        for axis, given in sizes.items():
            if not isinstance(axis, Integral) or not -len(shape) <= axis < len(shape):
                raise ValueError(f"an array of shape {shape} has no axis {axis!r}")
            if isinstance(array, Image) and axis % 4 not in (1, 2):
                raise ValueError("only an image's height and width can vary, which are its axes 1 and 2")
            extent = self.extents[axis % len(shape)] = _extent(given)
            if shape[axis] not in extent:
                raise ValueError(
                    f"the example has {shape[axis]} along axis {axis}, which is outside {extent}"
                )


def _extent(given: Any) -> Extent:
    items = list(given) if isinstance(given, list | tuple) else []
    names = [item for item in items if isinstance(item, str)]
    ends = [int(item) for item in items if isinstance(item, Integral)]
    if (
        len(ends) != 2
        or len(names) != len(items) - 2
        or len(names) > 1
        or not 1 <= ends[0] < ends[1] <= _LONGEST
    ):
        raise ValueError(
            f"a range is (least, most) or (least, most, name), with 1 <= least < most, not {given!r}"
        )
    return Extent(names[0] if names else "", ends[0], ends[1])
