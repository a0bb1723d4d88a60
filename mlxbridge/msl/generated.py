"""The exact MSL that MLX generates for a kernel call, which is what every other target compiles."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast

import mlx.core as mx

from mlxbridge.errors import KernelError
from mlxbridge.internals.kernel_text import SMALLEST_DEVICE_INPUT, kernel_text, native_metal_kernel

Launcher = Callable[..., list[mx.array]]
TemplateValue = bool | int | mx.Dtype
Template = tuple[tuple[str, TemplateValue], ...]
# All that MLX's signature depends on: an input's dtype, and whether it is 0-d, small or large.
InputKind = tuple[mx.Dtype, tuple[int, ...]]

_METAL_BUFFER_SLOTS = 31
_PARAMETER = re.compile(r"(\w+) \[\[(buffer\(\d+\)|\w+)\]\]")
_INSTANTIATION = re.compile(r"\ntemplate \[\[host_name\(.*\) (\w+<.*>);\n$")


def kind_of(x: mx.array) -> InputKind:
    return x.dtype, (SMALLEST_DEVICE_INPUT,) if x.size >= SMALLEST_DEVICE_INPUT else (1,) if x.ndim else ()


@dataclass(frozen=True)
class Definition:
    """The arguments of `mx.fast.metal_kernel`."""

    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str
    header: str = ""
    ensure_row_contiguous: bool = True
    atomic_outputs: bool = False
    compile_options: dict[str, str] | None = field(default=None, hash=False)

    def native(self) -> Launcher:
        return cast(Launcher, native_metal_kernel(**vars(self)))

    def without_printf(self) -> "Definition":
        """For Metal, which has none."""
        if not re.search(r"\bprintf\s*\(", self.header + self.source):
            return self
        return replace(self, header=f"#define printf(...) ((void)0)\n{self.header}")


@dataclass(frozen=True)
class Parameter:
    """A parameter of the generated function. `array` counts inputs, then outputs."""

    name: str
    role: Literal["pointer", "scalar", "shape", "strides", "ndim", "attribute"]
    array: int = -1


@dataclass(frozen=True)
class Generated:
    definition: Definition
    text: str  # header, signature and body
    function: str  # its name, with template arguments
    parameters: tuple[Parameter, ...]
    type_names: frozenset[str]  # template parameters that are dtypes

    def error(self, message: str, line: int = 0) -> KernelError:
        """An error that quotes a line of `text`, numbered as in the user's header or source."""
        header, source = self.definition.header, self.definition.source
        lines = self.text.split("\n")
        if not 0 < line <= len(lines):
            return KernelError(f"kernel {self.definition.name!r}: {message}")
        before_source = self.text.count("\n", 0, len(self.text) - len(source) - len("\n}\n"))
        if line > before_source:
            place = f"source line {line - before_source}"
        elif header and line <= header.rstrip("\n").count("\n") + 1:
            place = f"header line {line}"
        else:
            place = "the signature that MLX generates"
        return KernelError(
            f"kernel {self.definition.name!r}, {place}: {message}\n    {lines[line - 1].strip()}"
        )


def generate(
    definition: Definition, inputs: Sequence[InputKind], output_dtypes: Sequence[mx.Dtype], template: Template
) -> Generated:
    """What a Mac would compile for a call with such inputs, outputs and template values."""
    if not re.fullmatch(r"\w*", definition.name, re.ASCII):
        raise KernelError(
            f"kernel {definition.name!r}: Metal needs a name of letters, digits and underscores"
        )
    native = definition.native()

    def launch() -> list[mx.array]:
        return native(
            inputs=[mx.zeros(shape, dtype, stream=mx.cpu) for dtype, shape in inputs],
            output_shapes=[(1,)] * len(output_dtypes),
            output_dtypes=list(output_dtypes),
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            template=list(template),
        )

    text = kernel_text(launch)
    signature = text[len(definition.header) : text.rindex(definition.source + "\n}\n")]
    function = signature.split("[[kernel]] void ")[1].split("(")[0]
    if template and (instantiation := _INSTANTIATION.search(text)):
        text, function = text[: instantiation.start()], instantiation[1]
    generated = Generated(
        definition,
        text,
        function,
        _parameters(signature, definition, inputs),
        frozenset(name for name, value in template if isinstance(value, mx.Dtype)),
    )
    _check_signature(generated, signature)
    return generated


def _parameters(signature: str, definition: Definition, inputs: Sequence[InputKind]) -> tuple[Parameter, ...]:
    arrays = (*definition.input_names, *definition.output_names)
    parameters, current = [], -1
    for name, binding in _PARAMETER.findall(signature):
        if not binding.startswith("buffer"):
            parameters.append(Parameter(name, "attribute"))
        elif name in arrays[current + 1 : current + 2]:
            current += 1
            is_scalar = current < len(inputs) and not inputs[current][1]
            parameters.append(Parameter(name, "scalar" if is_scalar else "pointer", current))
        else:
            parameters.append(Parameter(name, name.rsplit("_", 1)[1], current))
    return tuple(parameters)


def _check_signature(generated: Generated, signature: str) -> None:
    """Refuse what MLX generates without complaint but Metal then rejects."""
    buffers = sum(parameter.role != "attribute" for parameter in generated.parameters)
    if buffers > _METAL_BUFFER_SLOTS:
        raise generated.error(
            f"{buffers} buffers, counting each _shape, _strides and _ndim; Metal allows {_METAL_BUFFER_SLOTS}"
        )
    header = generated.definition.header
    if re.search(r"//|^\s*#", header.rsplit("\n", 1)[-1]):
        raise generated.error(
            "MLX pastes the kernel onto this line: end it with a newline", header.count("\n") + 1
        )
    if signature.count(") {\n") > 1:
        raise generated.error(
            "MLX writes a malformed signature for several outputs with a _shape, _strides or _ndim "
            "and no thread attribute: mention one, such as thread_position_in_grid"
        )
