"""`Kernel`: how mlxbridge's own ops launch the bodies in custom_kernels/."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import mlx.core as mx

from mlxbridge.msl.build import Build, Size3
from mlxbridge.msl.cuda import CudaBuild
from mlxbridge.msl.generated import Definition, Launcher, Template, TemplateValue, generate, kind_of
from mlxbridge.msl.host import emulator_build, one_lane_build
from mlxbridge.msl.target import Target
from mlxbridge.msl.toolchain import SOURCES, CannotLaunch, required_compiler

MAX_SPECIALISATIONS = 32
SIMD_WIDTH = 32
MAX_THREADS = 256  # Metal's own limit depends on the chip and the kernel's registers

_COMMON = "common/common.h"
_INCLUDE = re.compile(r'^#include "([\w/]+\.h)"$', re.MULTILINE)


class Kernel:
    """The body in custom_kernels/PATH.metal, after common/common.h and the headers that it includes.

    A body also sees the constants THREADS (per group) and LANES (per SIMD group). On the CPU both are 1,
    so that loops which stride by them become plain loops. All lanes must reach SIMD functions together.
    """

    def __init__(self, path: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.path = path
        self.name = path.rpartition("/")[2]
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._builds: dict[object, Build] = {}
        self._specialised: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()

    @cached_property
    def definition(self) -> Definition:
        headers: dict[str, str] = {}

        def read(name: str) -> str:
            text = (SOURCES / name).read_text(encoding="utf-8")
            for included in _INCLUDE.findall(text):
                headers[included] = headers.get(included) or read(included)
            return _INCLUDE.sub("", text)

        headers[_COMMON] = read(_COMMON)
        source = read(f"{self.path}.metal")
        return Definition(self.name, self.inputs, self.outputs, source, "".join(headers.values()))

    def __call__(
        self,
        target: Target,
        inputs: Sequence[mx.array | float],
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
        *,
        groups: Size3,
        threads: int,
        template: Mapping[str, TemplateValue] | None = None,
        sizes: Mapping[str, int] | None = None,
        init_value: float | None = None,
    ) -> list[mx.array]:
        """Launch `groups` threadgroups of `threads` threads.

        `template` takes values from a small family. `sizes` are constants too for the first
        MAX_SPECIALISATIONS sets of them, and 0 for later ones, which the body must read from a shape.
        """
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        shapes, dtypes = zip(*outputs, strict=True)
        if target == "cpu":
            threads = 1
        grid = groups[0] * threads, groups[1], groups[2]
        if not (min(grid) > 0 and max(grid) < 2**31):
            raise CannotLaunch(f"kernel {self.name!r} cannot take a grid of {grid}")
        constants = (*(template.items() if template else ()), *(self._bounded(sizes) if sizes else ()))
        # Only Metal's address spaces tell small inputs from large ones.
        kinds = (
            tuple(map(kind_of, arrays))
            if target == "emulator"
            else tuple([(x.dtype, not x.ndim) for x in arrays])
        )
        key = target, threads, constants, kinds, dtypes
        build = self._builds.get(key)
        if build is None:
            build = self._builds[key] = self._compile(target, arrays, dtypes, threads, constants)
        return build(arrays, shapes, grid, (threads, 1, 1), init_value)

    def _bounded(self, sizes: Mapping[str, int]) -> Template:
        values = tuple(sizes.values())
        if values not in self._specialised:
            with self._lock:
                if len(self._specialised) >= MAX_SPECIALISATIONS or max(values) >= 2**31:
                    return tuple(dict.fromkeys(sizes, 0).items())
                self._specialised.add(values)
        return tuple(sizes.items())

    def _compile(
        self,
        target: Target,
        arrays: Sequence[mx.array],
        dtypes: Sequence[mx.Dtype],
        threads: int,
        constants: Template,
    ) -> Build:
        if target != "cpu" and (threads % SIMD_WIDTH or threads > MAX_THREADS):
            raise ValueError(
                f"a group must be whole SIMD groups, of at most {MAX_THREADS} threads; got {threads}"
            )
        template = (*constants, ("THREADS", threads), ("LANES", min(threads, SIMD_WIDTH)))
        if target == "metal":
            return partial(
                _launch_on_metal, self.definition.without_printf().native(), list(template), list(dtypes)
            )
        if target != "cuda":
            required_compiler()  # before the work of generating, which every call would repeat
        generated = generate(self.definition, [kind_of(x) for x in arrays], dtypes, template)
        if target == "cuda":
            return CudaBuild(generated, dtypes, converged=True)
        return (one_lane_build if target == "cpu" else emulator_build)(generated, dtypes)


def _launch_on_metal(
    native: Launcher,
    template: list[tuple[str, TemplateValue]],
    output_dtypes: list[mx.Dtype],
    inputs: Sequence[mx.array],
    output_shapes: Sequence[Sequence[int]],
    grid: Size3,
    threadgroup: Size3,
    init_value: float | None,
) -> list[mx.array]:
    return native(
        inputs=list(inputs),
        output_shapes=list(output_shapes),
        output_dtypes=output_dtypes,
        grid=grid,
        threadgroup=threadgroup,
        template=template,
        init_value=init_value,
    )
