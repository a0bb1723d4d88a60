"""Users' Metal kernels: from the text that MLX generates back to the call that made it, and its replay."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import dtype_named
from mlxbridge.graph.ir import Node
from mlxbridge.msl import MetalKernel, metal_kernel

_MATH_MODES = ("safe", "relaxed", "fast")


def call_of(node: Node, init_value: float | None) -> dict[str, Any]:
    """The attributes of an exported CustomKernel as arguments of `metal_kernel` and of its call."""
    exported = node.attrs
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
    suffix = (
        r"(?:_+(?:[a-z]+\d+_t[sc]?|[a-z]+|\w?\d+))"
        + f"{{{len(template) + len(node.inputs) + len(node.outputs)}}}$"
    )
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


def run_kernel(
    node: Node,
    *arrays: mx.array,
    grid: Sequence[int],
    threadgroup: Sequence[int],
    template: Sequence[tuple[str, Any]],
    init_value: float | None,
    **definition: Any,
) -> list[mx.array]:
    return _kernel(**definition)(
        inputs=arrays,
        output_shapes=[y.shape for y in node.outputs],
        output_dtypes=[y.dtype for y in node.outputs],
        grid=grid,
        threadgroup=threadgroup,
        template=[(name, dtype_named(x) if isinstance(x, str) else x) for name, x in template],
        init_value=init_value,
    )


@lru_cache(maxsize=256)
def _kernel(math_mode: str, **definition: Any) -> MetalKernel:
    return metal_kernel(**definition, compile_options={"math_mode": math_mode})
