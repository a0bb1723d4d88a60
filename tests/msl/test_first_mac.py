"""What a new Mac does differently, imitated. scripts/check_macos_build.py compiles against its headers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msl_snippets import run
from parity import on_path

import mlxbridge
from mlxbridge import KernelError, ssm
from mlxbridge.msl import toolchain
from mlxbridge.op import recording

ROOT = Path(__file__).parents[2]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_our_headers_cannot_replace_the_systems():
    """libc++ finds the C library's headers by the ordinary search, which begins with -I's folders."""
    source = """
        #include "place.h"
        #if __has_include(<place.h>) || __has_include(<unset_locals.h>)
        #error
        #endif
    """
    assert toolchain.build_host_library(source, ["-std=c++17"]).exists()


ZEROING_MAKECONTEXT = """
#include <dlfcn.h>
#include <string.h>
#include <ucontext.h>
extern "C" __attribute__((visibility("default")))
void makecontext(ucontext_t* c, void (*f)(), int, ...) noexcept {
  memset(c->uc_stack.ss_sp, 0, c->uc_stack.ss_size);
  ((decltype(&makecontext))dlsym(RTLD_NEXT, "makecontext"))(c, f, 0);
}
"""
THOUSAND_FIBERS = """
import mlx.core as mx, mlxbridge
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
kernel = mlxbridge.metal_kernel("k", [], ["y"], "float deep[3000] = {1}; y[0] = simd_sum(deep[0]);")
threads = {"grid": (1024, 1, 1), "threadgroup": (1024, 1, 1)}
with mlxbridge.backend("emulator"):
    before = resident()
    (y,) = kernel(inputs=[], output_shapes=[()], output_dtypes=[mx.float32], **threads)
print(y.item(), resident() - before < 500e6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="replaces a function of glibc")
def test_a_makecontext_that_zeroes_its_stack():
    """That must touch no guard page, nor make a gigabyte of stacks resident."""
    preload = {"LD_PRELOAD": str(toolchain.build_host_library(ZEROING_MAKECONTEXT, ["-std=c++17"]))}
    output = subprocess.check_output([sys.executable, "-c", THOUSAND_FIBERS], env=os.environ | preload)
    assert output.split() == [b"32.0", b"True"]


@pytest.fixture(
    params=[
        "xcode-select: note: No developer tools were found",
        "xcrun: error: invalid active developer path",
        None,
    ]
)
def stubs(request, tmp_path, monkeypatch):
    """A Mac without the Command Line Tools. Where it can be asked with xcode-select, no stub may be run."""
    for name in ("c++", "clang", "clang++"):
        script(tmp_path / name, f"echo {request.param or 'a dialogue opened'} >&2; exit 1")
    if request.param is None:
        script(tmp_path / "xcode-select", "exit 2")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CXX", raising=False)
    for remembered in (toolchain._identify, toolchain.address_space_checker):
        remembered.cache_clear()
        request.addfinalizer(remembered.cache_clear)


def test_apples_stub_is_no_compiler(stubs):
    status = mlxbridge.status()
    assert (status["C++ compiler"].state, status["Emulator"].state, status.broken) == ("absent", "absent", ())
    assert "install" in status["C++ compiler"].detail
    with on_path("cpu"), recording() as ran:
        state = np.zeros((1, 79, 1), np.float16)  # a size that no other test has compiled
        y, _ = ssm.ssm_step(np.ones((1, 1)), [-1], np.ones(79), np.ones(79), [1], state)
        with pytest.raises(KernelError, match=r"needs a C\+\+ compiler.*install"):
            run("out[i] = 1;")
    assert (y.item(), {path for _, path in ran}) == (79, {"portable"})


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile in a folder of its own, where every Python on the PATH is too old."""
    if shutil.which("make") is None:
        pytest.skip("no make")
    for name in ("Makefile", "pyproject.toml", "scripts/find_python.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "bin").mkdir()
    for name in ("python3", *(f"python3.{minor}" for minor in range(9, 20))):
        too_old = "import sys; sys.version_info = 3, 9; exec(sys.argv[-1])"
        script(tmp_path / "bin" / name, f'exec "{sys.executable}" -c "{too_old}" "$@"')
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHON"))}
    variables = inherited | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", ".venv/pyvenv.cfg"]
    return lambda: subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


def test_make_says_how_to_get_a_python(make, tmp_path):
    done = make()
    assert done.returncode and "Python 3.11 to 3.13" in done.stderr and "brew install" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_make_finds_a_supported_python_and_replaces_a_bad_venv(make, tmp_path):
    script(tmp_path / "bin/python3.12", f'exec "{sys.executable}" "$@"')
    venv = tmp_path / ".venv"
    (venv / "bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (venv / "bin" / name).symlink_to(tmp_path / "bin/python3")
    for name in ("pyvenv.cfg", ".installed-dev"):
        (venv / name).touch()
    assert make().returncode == 0
    assert subprocess.check_output([venv / "bin/pip", "--version"]).startswith(b"pip ")
    assert not (venv / ".installed-dev").exists()
    (venv / ".installed-dev").touch()
    assert make().returncode == 0 and (venv / ".installed-dev").exists()
