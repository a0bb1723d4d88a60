"""Compiles CUDA with the NVRTC library that MLX links.

`mx.fast.cuda_kernel` would do it too, but spends seconds on MLX's own headers, again in every process.
"""

import ctypes
import re
from functools import cache
from pathlib import Path

import mlx.core as mx
from mlx.core import device_info  # the real one, whatever a library is later told

from mlxbridge.msl import cache as disk
from mlxbridge.msl import toolchain
from mlxbridge.msl.generated import Generated


@cache
def library() -> ctypes.CDLL:
    """A handle to MLX finds symbols in the libraries that it depends on."""
    return ctypes.CDLL(mx.__file__)


def architecture() -> str:
    return str(device_info(mx.Device(mx.gpu))["architecture"])


def compile_cuda(source: str, kernel: Generated) -> bytes:
    """Machine code for the GPU, from the cache if it is there."""
    nvrtc, major, minor = library(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    options = ["--device-as-default-execution-space", "--std=c++17", f"--gpu-architecture={architecture()}"]
    key = repr((source, options, major.value, minor.value, toolchain.headers_digest(toolchain.DIALECT)))

    def build(path: Path) -> None:
        path.write_bytes(_run(source, [*options, f"-I{toolchain.DIALECT}"], kernel))

    return disk.fetch(disk.digest(key.encode()), build).read_bytes()


def _run(source: str, options: list[str], kernel: Generated) -> bytes:
    nvrtc, program = library(), ctypes.c_void_p()

    def result(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        arguments = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), arguments):
            log = result("ProgramLog").decode(errors="replace")
            # Put places in the host compilers' form.
            log = re.sub(r"^(\S+)\((\d+)\): ", r"\1:\2:1: ", log, flags=re.MULTILINE)
            raise toolchain.first_error(re.sub(r"at line (\d+) of (\S+)", r"\n\2:\1:1: note", log), kernel)
        return result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
