"""`metal_kernel`: the arguments and call of `mx.fast.metal_kernel`, on any machine."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import index
from typing import Any

import mlx.core as mx

from mlxbridge.errors import KernelError
from mlxbridge.internals.patching import Replacement, patch
from mlxbridge.msl.build import Build, Size3
from mlxbridge.msl.cuda import CudaBuild
from mlxbridge.msl.generated import (
    Definition,
    InputKind,
    Template,
    TemplateValue,
    generate,
    kind_of,
)
from mlxbridge.msl.host import emulator_build, scheduled_build
from mlxbridge.msl.target import GPU, Target, choose_target, memory_bytes

_MAX_THREADS_PER_GROUP = 1024
_BUILDS: dict[Target, Callable[..., Build]] = {
    "cuda": CudaBuild,
    "cpu": scheduled_build,
    "emulator": emulator_build,
}

_tracing = ContextVar("tracing kernels", default=False)


@contextmanager
def tracing_kernels() -> Iterator[None]:
    """In this thread, a call makes MLX's own node for a Metal kernel, which export records on any machine."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


class MetalKernel:
    """What `metal_kernel` returns: a kernel that is compiled at its first call on each target."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._native = definition.without_printf().native()
        self._build = lru_cache(maxsize=256)(self._compile)

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | complex],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, TemplateValue]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: mx.Stream | mx.Device | mx.DeviceType | None = None,
    ) -> list[mx.array]:
        """Add a launch to MLX's graph.

        Args:
            inputs: An array or a number for each input name.
            output_shapes: A shape for each output name.
            output_dtypes: A dtype for each.
            grid: The number of threads, not of groups, along three axes.
            threadgroup: The threads in a group, at most 1024. Groups at the grid's far edges may be partial.
            template: Pairs of a name and a dtype, int or bool. Each set of values is compiled once.
            init_value: What every output holds before the kernel runs. Without it, that is undefined.
            verbose: Print the whole source that a Mac would compile.
            stream: Where to run; by default on MLX's default device.

        Returns:
            The outputs, in the order of their names.
        """
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        grid, threadgroup = _size3(grid, "grid", 0), _size3(threadgroup, "threadgroup", 1)
        with nullcontext() if stream is None else mx.stream(stream):
            target = choose_target()
            if target == "metal" or _tracing.get():
                # On the GPU's default stream, which `stream` has just set if it is one of the GPU's.
                return self._native(
                    inputs=arrays,
                    output_shapes=output_shapes,
                    output_dtypes=output_dtypes,
                    grid=grid,
                    threadgroup=threadgroup,
                    template=template,
                    init_value=init_value,
                    verbose=verbose,
                )
            self._check(output_shapes, threadgroup)
            # The types keep True and 1 apart, which are equal as keys.
            typed: Any = tuple((name, type(value), value) for name, value in template or ())
            text, build = self._build(target, tuple(map(kind_of, arrays)), tuple(output_dtypes), typed)
            if verbose:
                print(f"Generated source code for `{self.definition.name}`:\n```\n{text}\n```")
            if 0 in grid:
                return [
                    mx.full(s, init_value or 0, t) for s, t in zip(output_shapes, output_dtypes, strict=True)
                ]
            clamped = min(threadgroup[0], grid[0]), min(threadgroup[1], grid[1]), min(threadgroup[2], grid[2])
            return build(arrays, output_shapes, grid, clamped, init_value)

    def _check(self, output_shapes: Sequence[Sequence[int]], threadgroup: Size3) -> None:
        name, outputs = self.definition.name, len(self.definition.output_names)
        if len(output_shapes) != outputs:
            raise ValueError(
                f"kernel {name!r} has {outputs} outputs, but got {len(output_shapes)} output_shapes"
            )
        if (threads := math.prod(threadgroup)) > _MAX_THREADS_PER_GROUP:
            raise KernelError(
                f"kernel {name!r}: {threads} threads in a group; Metal allows {_MAX_THREADS_PER_GROUP}"
            )

    def _compile(
        self,
        target: Target,
        inputs: tuple[InputKind, ...],
        output_dtypes: tuple[mx.Dtype, ...],
        typed: tuple[tuple[str, type, TemplateValue], ...],
    ) -> tuple[str, Build]:
        template: Template = tuple((name, value) for name, _, value in typed)
        generated = generate(self.definition, inputs, output_dtypes, template)
        return generated.text, _BUILDS[target](generated, output_dtypes)


def _size3(values: Sequence[int], what: str, least: int) -> Size3:
    if len(values) != 3 or not all(least <= index(value) < 2**31 for value in values):
        raise ValueError(f"{what} must be three integers from {least} to 2**31 - 1, got {values}")
    return index(values[0]), index(values[1]), index(values[2])


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: dict[str, str] | None = None,
) -> MetalKernel:
    """Make a kernel from Metal source that also runs on CUDA, on the CPU and in the emulator.

    The arguments, and those of the kernel's call, are `mx.fast.metal_kernel`'s. What differs: the kernel
    runs on the device of the call's `stream`, or else on MLX's default device, even if that is the CPU;
    off a Mac, its faults raise `KernelError` with the line of the source; and it may call `printf`.

    Args:
        name: Letters, digits and underscores.
        input_names: What the source calls the inputs. It may also use NAME_shape, NAME_strides and NAME_ndim.
        output_names: What it calls the outputs.
        source: The kernel's body. The signature is generated, with the thread attributes that it mentions.
        header: Helpers and constants to go before the kernel. End it with a newline.
        ensure_row_contiguous: Copy each input that is not row-contiguous before the kernel reads it.
        atomic_outputs: Give the outputs the type `device atomic<T>*`.
        compile_options: Such as `{"math_mode": "fast"}`. Metal alone receives them.

    Returns:
        The kernel. Call it with keyword arguments, for a list of its outputs.

    Example:
        >>> import mlx.core as mx
        >>> source = "uint i = thread_position_in_grid.x; y[i] = x[i] * x[i];"
        >>> square = metal_kernel("square", ["x"], ["y"], source)
        >>> (y,) = square(
        ...     inputs=[mx.array([1, 2, 3])],
        ...     output_shapes=[(3,)],
        ...     output_dtypes=[mx.int32],
        ...     grid=(3, 1, 1),
        ...     threadgroup=(3, 1, 1),
        ... )
        >>> y.tolist()
        [1, 4, 9]
    """
    names = tuple(input_names), tuple(output_names)
    return MetalKernel(
        Definition(name, *names, source, header, ensure_row_contiguous, atomic_outputs, compile_options)
    )


def patch_metal_kernel(*, cpu_as_gpu: bool = True) -> AbstractContextManager[object]:
    """Make other libraries' Metal kernels run on this machine, in every thread.

    `mx.fast.metal_kernel` becomes `metal_kernel`, and `mx.metal.is_available()` true. Libraries make their
    kernels on import, so call this first.

    Args:
        cpu_as_gpu: On a machine without a GPU, also make `mx.gpu` another name for `mx.cpu`. Many libraries
            use their kernels only if `mx.default_device() == mx.gpu`.

    Returns:
        A context manager that undoes the patch on exit. Without a `with`, the patch stays.

    Example:
        >>> import mlx.core as mx
        >>> with patch_metal_kernel():
        ...     mx.metal.is_available() and mx.default_device() == mx.gpu
        True
    """
    replacements = [
        Replacement(mx.fast, "metal_kernel", metal_kernel),
        Replacement(mx.metal, "is_available", lambda: True),
    ]
    if GPU != "metal":
        replacements.append(Replacement(mx, "device_info", partial(_as_on_a_mac, mx.device_info)))
    if GPU is None and cpu_as_gpu:
        replacements.append(Replacement(mx, "gpu", mx.cpu))
    return patch(replacements)


def _as_on_a_mac(device_info: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """With the sizes that a library which has found Metal goes on to read."""
    info = device_info(*args, **kwargs)
    sizes = ("memory_size", "max_recommended_working_set_size", "max_buffer_length")
    return dict.fromkeys(sizes, memory_bytes(info)) | info
