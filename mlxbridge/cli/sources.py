"""Turns `file.py:factory` and .mlxfn files into functions with example inputs."""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.arrays import dtype_named
from mlxbridge.errors import MLXBridgeError
from mlxbridge.runtime import Example, Flexible


def is_function(source: str) -> bool:
    return re.search(r"(\.mlxfn|\.py|\.py:\w*)$", source) is not None


def load_examples(
    source: str, inputs: Sequence[Sequence[str]], trusted: bool, seed: int = 0
) -> dict[str, Example]:
    """By function name. `inputs`, a list for each size, take the place of the source's own."""
    random = np.random.default_rng(seed)
    found = (
        _from_export(Path(source).expanduser(), random, trusted)
        if source.endswith(".mlxfn")
        else _from_factory(source)
    )
    if inputs:
        fn = next(iter(found.values())).fn
        return _named([Example(fn, _inputs(size, random)) for size in inputs])
    if any(not example.args and not example.kwargs for example in found.values()):
        raise MLXBridgeError(f"{source} gives no example inputs: return them too, or pass --inputs")
    return found


def _named(examples: Sequence[Example]) -> dict[str, Example]:
    return {"main": examples[0]} if len(examples) == 1 else {f"size_{i}": x for i, x in enumerate(examples)}


def with_more_calls(examples: dict[str, Example], calls: Sequence[Sequence[str]]) -> dict[str, Example]:
    """Each call goes to the function whose shapes it has, or else to the first, which will refuse it."""
    random = np.random.default_rng(2)
    examples = dict(examples)
    for call in calls:
        arrays = [_input(text, random) for text in call]
        fitting = (n for n, x in examples.items() if list(map(np.shape, x.args)) == [a.shape for a in arrays])
        name = next(fitting, next(iter(examples)))
        examples[name] = replace(examples[name], examples=[*examples[name].examples, arrays])
    return examples


def _from_factory(source: str) -> dict[str, Example]:
    with _no_exit(source):
        made = load_attribute(source)()
    match made:
        case Example() as example:
            return _named([example])
        case _ if callable(made):
            return _named([Example(made)])
        case dict(made) if made and all(isinstance(x, Example) for x in made.values()):
            return made
        case (fn, tuple(args) | list(args)) if callable(fn):
            return _named([Example(fn, args)])
        case (fn, *args) if callable(fn):
            return _named([Example(fn, args)])
    raise MLXBridgeError(f"{source} must return a function or module, alone or with its example inputs")


def load_attribute(source: str) -> Any:
    """The function that `file.py:name` names."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise MLXBridgeError(f"name the function in the file, as in {source.rstrip(':')}:build")
    with _no_exit(source):
        found = getattr(_import(Path(file).expanduser()), name, None)
    if not callable(found):
        raise MLXBridgeError(f"{file} has no function {name!r}")
    return found


@contextmanager
def _no_exit(source: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:  # its status may be 0, which would pass for ours
        file = source.rpartition(":")[0]
        raise MLXBridgeError(f"{file} called sys.exit({stop.code!r}) before it gave a model") from stop


def _import(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location("mlxbridge_source", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise MLXBridgeError(f"{file} does not exist")
    sys.path.insert(0, str(file.resolve().parent))  # as when the file is run
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_export(file: Path, random: np.random.Generator, trusted: bool) -> dict[str, Example]:
    if not file.is_file():
        raise MLXBridgeError(f"{file} does not exist")
    if not trusted and b"CustomKernel" in file.read_bytes():
        raise MLXBridgeError(
            f"{file} holds a custom kernel, which is code: to run it, pass --trust-remote-code"
        )
    try:
        fn: Any = mx.import_function(str(file))
    except (RuntimeError, ValueError, MemoryError) as error:
        raise MLXBridgeError(f"{file} is not a function that this MLX can import: {error}") from error
    examples = []
    for signature in _signatures(fn):
        listed = re.findall(r'^\s+(?:\d+|"(.*)"): \(([\d,]*)\) (\w+)$', signature, re.MULTILINE)
        arrays = [(name, _input(f"{shape}:{dtype}", random)) for name, shape, dtype in listed]
        examples.append(
            Example(fn, [x for name, x in arrays if not name], {name: x for name, x in arrays if name})
        )
    return _named(examples or [Example(fn)])


def _signatures(fn: Callable[..., Any]) -> list[str]:
    """MLX tells an imported function's inputs only in the error for a call that does not fit."""
    try:
        fn()
    except ValueError as error:
        return str(error).partition("Called with")[0].split("Function with")[1:]
    return []


def _inputs(texts: Sequence[str], random: np.random.Generator) -> list[mx.array | Flexible]:
    """Inputs that have the same range on the same axis have one size there."""
    inputs: list[mx.array | Flexible] = []
    names: dict[tuple[int, ...], str] = {}
    for text in texts:
        found = re.fullmatch(r"([\d:x,]*\d)(:[a-z]\w*)?", text)
        parts = re.split("[x,]", found[1]) if found else []
        ranges = {
            i: (i, int(m[1]), int(m[2]))
            for i, n in enumerate(parts)
            if (m := re.fullmatch(r"(\d+):(\d+)", n))
        }
        sizes = {}
        for axis, key in ranges.items():
            _, least, most = key
            # A power of two suits whatever strides the function has.
            usual = 1 << max((most // 4).bit_length() - 1, (least - 1).bit_length())
            parts[axis] = str(usual if usual <= most else least)
            sizes[axis] = (
                least,
                most,
                names.setdefault(key, f"axis {axis}" + "'" * sum(k[0] == axis for k in names)),
            )
        x = _input("x".join(parts) + (found[2] or "") if found else text, random)
        inputs.append(Flexible(x, sizes) if sizes else x)
    return inputs


def _input(text: str, random: np.random.Generator) -> mx.array:
    """Floats are standard normal. Integers are 0 or 1, since they may be indices."""
    if text.endswith(".npy"):
        return _read_array(Path(text).expanduser())
    sizes, _, name = text.partition(":")
    if not re.fullmatch(r"(\d+([x,]\d+)*)?", sizes):
        raise ValueError(
            f"{text!r} is neither an .npy file nor a shape such as 1x3x224, 1x16:int32 or 1x1:480000"
        )
    shape, dtype = tuple(map(int, re.findall(r"\d+", sizes))), dtype_named(name or "float32")
    if not mx.issubdtype(dtype, mx.inexact):
        return mx.array(random.integers(2, size=shape)).astype(dtype)
    real, imaginary = random.standard_normal((2, *shape), np.float32)
    return mx.array(np.asarray(real + 1j * imaginary if dtype == mx.complex64 else real)).astype(dtype)


def _read_array(file: Path) -> mx.array:
    try:
        with file.open("rb") as opened:
            host = np.lib.format.read_array(opened)
    except ValueError as error:
        raise MLXBridgeError(f"{file} is not a whole .npy file of numbers: {error}") from error
    if host.dtype.kind not in "biufc":
        raise MLXBridgeError(f"{file} must hold numbers, not {host.dtype}")
    return mx.array(host.astype(host.dtype.newbyteorder("=")))
