"""Arguments that several commands share."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

MOST_INPUT_VALUES = 1 << 28


def count_up_to(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.strip().isdecimal() or not float(text):
            raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
        if float(text) > limit:
            raise ArgumentTypeError(f"{text} is past the limit of {limit:,}")
        return int(text)

    return count


def _file_or_shape(text: str) -> str:
    if found := re.fullmatch(r"(\d+(?:[x,:]\d+)*)(:\w*)?", text):
        sizes = [max(float(size.rpartition(":")[2]), 1) for size in re.split("[x,]", found[1])]
        if math.prod(sizes) > MOST_INPUT_VALUES:
            raise ArgumentTypeError(f"the shape {found[1]} is past the limit of {MOST_INPUT_VALUES:,} values")
    return text


def add_inputs(parser: ArgumentParser, name: str, metavar: str, help: str) -> None:
    """An option that gives the arguments of one call, and may be repeated."""
    parser.add_argument(
        name, nargs="+", type=_file_or_shape, action="append", default=[], metavar=metavar, help=help
    )


def lengths_up_to(limit: int) -> Callable[[str], list[int | tuple[int, int]]]:
    """Such as "8,64" or "1:512"."""
    count = count_up_to(limit)

    def length(text: str) -> int | tuple[int, int]:
        least, colon, most = text.partition(":")
        if colon and count(least) >= count(most):
            raise ArgumentTypeError(f"{text!r} is not a range, such as 1:512")
        return (count(least), count(most)) if colon else count(text)

    return lambda text: list(map(length, text.split(",")))


def not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number from zero up")


def refuse(options: Namespace, why: str, *names: str) -> None:
    """Raise if any of these options was given, since it would have no effect."""
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} {why}")


def add_package(parser: ArgumentParser) -> None:
    parser.add_argument(
        "package", type=lambda text: Path(text).expanduser(), help=".mlpackage, .aimodel or .mlxbridge"
    )


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a Hugging Face id, an mlx-lm folder, file.py:factory, or an .mlxfn file"
    )
    add_inputs(
        parser,
        "--inputs",
        "INPUT",
        "a function's example inputs, each an .npy file or a shape such as 1x3x224 or 1x16:int32, in which a "
        "size may be a range, as in 1x1:480000; repeat the option for several fixed sizes",
    )
    parser.add_argument(
        "--adapter-path", metavar="FOLDER", help="a language model's adapter, as mlx_lm.lora saves it"
    )
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the code that a model brings: its Python files, and custom kernels stored with it",
    )


def add_compute_units(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--compute-units",
        choices=("auto", "all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"),
        default="auto",
        help="the hardware that Core ML may use (default: the Neural Engine, the GPU, then the CPU)",
    )
