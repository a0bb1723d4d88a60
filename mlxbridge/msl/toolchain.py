"""The system's C++ compilers: finding them, running them, and reporting their errors in the user's terms."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import TypeVar

from mlxbridge.errors import KernelError
from mlxbridge.msl import cache as disk
from mlxbridge.msl.generated import Generated
from mlxbridge.msl.threads import concurrently

SOURCES = Path(str(resources.files("mlxbridge.custom_kernels")))
DIALECT = SOURCES / "dialect"
HOST = SOURCES / "host"

# The name under which a compiler reports lines of the kernel's own text.
KERNEL_FILE = "msl_kernel"

# Hidden, or the loader would merge the static tables of two kernels that share a name.
_SHARED = ("-shared", "-fPIC", "-fvisibility=hidden", "-fmax-errors=1")
_KERNEL = (
    "-std=c++17",
    "-Werror=vla",
    "-Werror=return-type",
    "-fsigned-char",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-threadsafe-statics",
    "-fno-math-errno",
    "-fno-trapping-math",
)
# Named, so that no sanitizer's runtime comes along. The C++ library would also double the time to link.
_KERNEL_LIBRARIES = (
    "-nodefaultlibs",
    *(["-lSystem"] if sys.platform == "darwin" else ["-lm", "-lc", "-lgcc"]),
)
_AS_OPENCL = ("-cl-std=clc++", "-cl-no-stdinc", "-target", "x86_64-unknown-linux", "-x", "cl")
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
HOW_TO_GET_A_COMPILER = (
    "run `xcode-select --install`"
    if sys.platform == "darwin"
    else "install clang or g++, or name one in $CXX"
)

Library = TypeVar("Library", bound=ctypes.CDLL)


class CannotLaunch(KernelError):
    """The kernel is sound, but cannot run here and now. mlxbridge's own ops then take their portable form."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...] = ()  # that it needs in order to generate right code

    def run(self, arguments: Sequence[str | Path], source: str = "", kernel: Generated | None = None) -> None:
        if log := self.errors(arguments, source):
            raise first_error(log, kernel)

    def errors(self, arguments: Sequence[str | Path], source: str) -> str:
        """What the compiler says if it fails, or else nothing."""
        # Not -I, with which a header of ours would replace the system's of the same name.
        result = subprocess.run(
            [*self.command, *self.flags, "-iquote", DIALECT, *arguments],
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        return (result.stderr or f"it exited with status {result.returncode}") if result.returncode else ""


def first_error(log: str, kernel: Generated | None) -> KernelError:
    error = re.search(r"^(.*?)(?:fatal )?error: (.*)", log, re.MULTILINE)
    if kernel is None or error is None:
        return KernelError(f"the C++ compiler failed: {log.strip()[:2000]}")
    # An error inside a library template comes with the line of the kernel that used it.
    location = rf"^{KERNEL_FILE}:(\d+)"
    line = re.search(location, error[1]) or re.search(location + r":\d+: +(?!warning)", log, re.MULTILINE)
    message = _NOISE.sub("", error[2])
    for spelt, meant in _INTERNAL_NAMES.items():
        message = message.replace(spelt, meant)
    if re.search("BrainFormat|bfloat", log) and re.search(r"convers|convert|operator=|['\"]=", message):
        message += " (Metal needs an explicit cast to bfloat)"
    return kernel.error(message, int(line[1]) if line else 0)


_NOISE = re.compile(r" [({]aka '.*?'[)}]|msl::(detail::|metal::)?| ?__(private|generic|restrict)")
_INTERNAL_NAMES = {
    "Short<BrainFormat>": "bfloat",
    "Short<HalfFormat>": "half",
    "MSL_DEVICE": "device",
    "MSL_THREADGROUP": "threadgroup",
    "__global": "constant",
    "__attribute__((address_space(101)))": "device",
    "__attribute__((address_space(103)))": "threadgroup",
}


# A Mac without the Command Line Tools still has /usr/bin/clang++, which says one of these and fails.
_APPLES_STUB = re.compile("no developer tools were found|invalid active developer path", re.IGNORECASE)


def _lacks_developer_tools(program: Path) -> bool:
    """Asks without running Apple's stub, which would open a dialogue on the user's screen."""
    selector = program.with_name("xcode-select")
    return selector.exists() and subprocess.run([selector, "-p"], capture_output=True).returncode != 0


@cache
def _identify(command: tuple[str, ...]) -> Compiler | None:
    program = shutil.which(command[0]) if command else None
    if program is None or _lacks_developer_tools(Path(program)):
        return None
    result = subprocess.run([*command, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True, text=True)
    if result.returncode and _APPLES_STUB.search(result.stderr):
        return None
    if result.returncode:
        raise KernelError(f"the compiler `{shlex.join(command)}` does not work: {result.stderr.strip()}")
    macros = dict(re.findall(r"#define (\w+) (.*)", result.stdout))
    version = macros.get("__VERSION__", "").strip('"')
    if "__clang__" in macros:
        return Compiler(command, version)
    # GCC 12 gives wrong results when it vectorises interleaved loads under a condition.
    return Compiler(command, f"GCC {version}", ("-fno-tree-loop-if-convert",))


def host_compiler() -> Compiler | None:
    """The compiler that $CXX names; or else clang, which vectorises more; or else the system's own."""
    if named := os.environ.get("CXX"):
        return _identify(tuple(shlex.split(named)))
    return _identify(("clang++",)) or _identify(("c++",))


def required_compiler() -> Compiler:
    compiler = host_compiler()
    if compiler is None:
        raise CannotLaunch(f"running a kernel on the CPU needs a C++ compiler: {HOW_TO_GET_A_COMPILER}")
    return compiler


@cache
def address_space_checker() -> Compiler | None:
    """A clang that can build the dialect with Metal's address spaces."""
    clang = _identify(("clang",))
    if clang is None:
        return None
    try:
        clang.run(["-fsyntax-only", *_AS_OPENCL, "-"], '#include "address_spaces.h"\n')
    except KernelError:
        return None
    return clang


def check_address_spaces(clang: Compiler, source: str, kernel: Generated) -> None:
    arguments = ["-fsyntax-only", *_AS_OPENCL, "-"]
    log = clang.errors(arguments, source)
    if "generic" in log:
        # To clang, what a method reaches through `this` may be in any space. Let `thread` accept that too.
        log = clang.errors(["-DMSL_THREAD=", *arguments], source)
    if log:
        raise first_error(log, kernel)


@cache
def headers_digest(folder: Path) -> str:
    return disk.digest(b"".join(path.read_bytes() for path in sorted(folder.glob("*.h"))))


@cache
def _processor() -> str:
    """What -march=native depends on, for a home folder shared between machines."""
    if platform.system() == "Darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    fields = ("model name", "flags", "Features", "CPU part")
    return "".join(
        sorted({line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(fields)})
    )


def build_kernel(source: str, flags: Sequence[str], kernel: Generated, checked_as: str | None = None) -> Path:
    """A shared library, from the cache if it is there. `checked_as` must pass the address-space check."""
    checker = address_space_checker() if checked_as else None
    check = partial(check_address_spaces, checker, checked_as or "", kernel) if checker else None
    return _build(source, (*_KERNEL, *flags), _KERNEL_LIBRARIES, repr(checker), kernel, check)


def build_host_library(source: str, flags: Sequence[str], libraries: Sequence[str] = ()) -> Path:
    """The same for what runs kernels, in custom_kernels/host."""
    return _build(source, (*flags, "-iquote", str(HOST)), libraries, headers_digest(HOST))


def _build(
    source: str,
    flags: Sequence[str],
    libraries: Sequence[str],
    depends_on: str,
    kernel: Generated | None = None,
    check: Callable[[], None] | None = None,
) -> Path:
    compiler = required_compiler()
    arguments = [*_SHARED, *flags, "-x", "c++", "-", "-x", "none", *libraries]

    def build(library: Path) -> None:
        run = partial(compiler.run, [*arguments, "-o", library], source, kernel)
        if check:
            concurrently(check, run)
        else:
            run()

    key = repr((source, arguments, compiler, depends_on, _processor(), headers_digest(DIALECT)))
    return disk.fetch(disk.digest(key.encode()), build)


def load(path: Path, kind: type[Library]) -> Library:
    """It is never unloaded, since a node of MLX's graph may run its code at any time."""
    try:
        return kind(str(path))
    except OSError as error:
        raise KernelError(f"what the C++ compiler built cannot be loaded: {error}") from None
