"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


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
    parser.add_argument(
        "--inputs",
        nargs="+",
        action="append",
        default=[],
        metavar="INPUT",
        help="a function's example inputs, each an .npy file or a shape such as 1x3x224 or 1x16:int32; "
        "repeat the option for several sizes",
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
