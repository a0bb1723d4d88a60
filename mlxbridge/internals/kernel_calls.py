"""From what MLX exports of a user's Metal kernel back to the call that made it."""

import mmap
import re
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxbridge.errors import ConversionError
from mlxbridge.internals.export import export

Attrs = dict[str, Any]

_MATH_MODES = ("safe", "relaxed", "fast")


def call_of(exported: Attrs, array_count: int, init_value: float | None) -> Attrs:
    """The attributes of an exported CustomKernel as arguments of `metal_kernel` and of its call."""
    function = exported["name"]
    before, _, after = exported["source"].partition(f"[[kernel]] void {function}(\n")
    after, _, instance = after.partition(f'\ntemplate [[host_name("{function}")]]')
    # The signature is the lines that end in an attribute.
    signature = re.match(r"(?:.*\]\](?:,|\) \{)\n)+", after)
    assert signature is not None
    buffers = re.findall(r"(const |device (?:atomic)?).* (\w+) \[\[buffer", signature[0])
    inputs = [name for kind, name in buffers if kind == "const "]
    extras = {f"{name}_{extra}" for name in inputs for extra in ("shape", "strides", "ndim")}
    header, _, declared = before.rpartition("template <") if instance else (before, "", "")
    template = _template(declared, instance) if instance else ()
    # MLX appends a word for each template argument and each array.
    suffix = r"(?:_+(?:[a-z]+\d+_t[sc]?|[a-z]+|\w?\d+))" + f"{{{len(template) + array_count}}}$"
    return {
        "name": re.sub(suffix, "", function.removeprefix("custom_kernel_")),
        "input_names": tuple(name for name in inputs if name not in extras),
        "output_names": tuple(name for kind, name in buffers if kind != "const "),
        "source": after[signature.end() :].removesuffix("\n}\n"),
        "header": header,
        "ensure_row_contiguous": exported["row_contiguous"],
        "atomic_outputs": buffers[-1][0].endswith("atomic"),
        "math_mode": _MATH_MODES[exported["options"]],
        "grid": tuple(exported[axis] for axis in "xyz"),
        "threadgroup": tuple(exported[f"group_{axis}"] for axis in "xyz"),
        "template": template,
        "init_value": init_value,
    }


def _template(declared: str, instance: str) -> tuple[tuple[str, bool | int | str], ...]:
    """Template arguments, with each dtype as its name."""

    def parsed(kind: str, text: str) -> bool | int | str:
        if kind == "typename":
            return {"float": "float32"}.get(text, text.removesuffix("_t"))
        return bool(int(text)) if kind == "bool" else int(text)

    parameters = re.findall(r"(int|bool|typename) (\w+)", declared)
    arguments = instance[instance.rindex("<") + 1 : instance.rindex(">")].split(", ")
    return tuple((name, parsed(kind, text)) for (kind, name), text in zip(parameters, arguments, strict=True))


def init_values(kernels: Sequence[Attrs], arrays: Sequence[mx.array]) -> list[float | None]:
    """The `init_value` of each exported kernel behind `arrays`, whose graph must have no placeholders.

    The callback leaves that value out, so it is read from an exported file.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.mlxfn")
        export(str(path), arrays)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            by_launch = {tuple(kernel.values()): kernel for kernel in kernels}
            values = {launch: _init_value(kernel, contents) for launch, kernel in by_launch.items()}
    return [values[tuple(kernel.values())] for kernel in kernels]


def _init_value(kernel: Attrs, contents: mmap.mmap) -> float | None:
    """It follows the kernel's source, a hash, the launch, three flags for each input and one more flag."""
    launch = struct.pack("<6i", *(kernel[f"{part}{axis}"] for part in ("", "group_") for axis in "xyz"))
    start = re.escape(kernel["source"].encode()) + b".{8}" + re.escape(launch)
    flags = 8 + 3 * len(kernel["shape_infos"]) + 1
    found = set(re.findall(start + b".{%d}(?:\\x00|\\x01(.{4}))" % flags, contents, re.DOTALL))
    if len(found) != 1:
        raise ConversionError(f"MLX does not tell which init_value belongs to each call of {kernel['name']}")
    return struct.unpack("<f", *found)[0] if found != {b""} else None
