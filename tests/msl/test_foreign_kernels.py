"""Every Metal kernel in six installed packages, unmodified, against a plain form of what it computes."""

import ast
import importlib
import importlib.util
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

import mlx.core as mx
import pytest
from foreign_kernels import ROWS
from mlx.utils import tree_flatten
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge.msl import MetalKernel

MODULES = sorted({row.module for row in ROWS})
PACKAGES = sorted({module.partition(".")[0] for module in MODULES})
# Their __init__ files import servers and codecs that no kernel needs, and that are not installed.
WITHOUT_INIT = ("mlx_audio", "mlx_lm", "mlx_vlm", "rwkv_metal")
# These make the kernels of other modules, which have rows.
SHARED_MAKERS = ("mlx_recurrence._chassis", "mlx_recurrence.legacy._utils")
IMPORTED = {"on a Mac": {}, "plain": {}}


@cache
def home(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed: `make test` installs it")
    return Path(spec.origin).parent


def kernel_lines(path):
    """Where a file calls `metal_kernel`."""
    calls = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call)]
    return {call.lineno for call in calls if ast.unparse(call.func).rpartition(".")[2] == "metal_kernel"}


def take_out_packages():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}


@contextmanager
def imported(name, copy):
    """The module from one of two copies of its package, which decide on import what to use."""
    package, *parts = name.split(".")
    folder, outside = home(package), take_out_packages()
    sys.modules.update(IMPORTED[copy])
    try:
        for depth in range(len(parts) if package in WITHOUT_INIT else 0):
            parent = ModuleType(".".join([package, *parts[:depth]]))
            parent.__path__ = [str(folder.joinpath(*parts[:depth]))]
            sys.modules.setdefault(parent.__name__, parent)
        yield importlib.import_module(name)
    finally:
        IMPORTED[copy] = take_out_packages()
        sys.modules.update(outside)


@pytest.fixture
def launched(monkeypatch):
    """The file and line that made each kernel which has been called."""
    places, make, call = set(), MetalKernel.__init__, MetalKernel.__call__

    def making(kernel, definition):
        caller = sys._getframe(2)
        kernel.place = caller.f_code.co_filename, caller.f_lineno
        make(kernel, definition)

    def calling(kernel, **arguments):
        places.add(kernel.place)
        return call(kernel, **arguments)

    monkeypatch.setattr(MetalKernel, "__init__", making)
    monkeypatch.setattr(MetalKernel, "__call__", calling)
    mx.disable_compile()  # or a function would keep the kernels of the first path that it met
    with mx.config.scoped_update(MLX_ENABLE_TF32=0):  # for the products around the kernels
        yield places
    mx.enable_compile()


def arrays_in(tree):
    return [wide(mx.array(x)) for _, x in tree_flatten(tree)]


def check(row, path):
    # Some kernels are kept for Apple's later GPUs.
    recent = mock.patch.object(mx, "device_info", lambda *_: {"architecture": "applegpu_g16s"})
    with on_path(path), mlxbridge.patch_metal_kernel(), recent, imported(row.module, "on a Mac") as module:
        if row.fault and path == "emulator":
            with pytest.raises(mlxbridge.KernelError, match=row.fault):
                row.run(module)
            return
        results = arrays_in(row.run(module))
    no_metal = mock.patch.object(mx.metal, "is_available", lambda: False)
    with mx.stream(mx.cpu), no_metal, imported(row.module, "plain") as module:
        expected = arrays_in((row.plain or row.run)(module))
    for i, (result, reference) in enumerate(zip(results, expected, strict=True)):
        assert_close(result, reference, row.tolerance, f"result {i}")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["emulator", "cuda", "metal"])
@pytest.mark.parametrize("module", MODULES)
def test_kernels_match_their_plain_forms(module, path, launched):
    for row in ROWS:
        if row.module == module and (path == "emulator" or row.right_on_a_gpu or not row.fault):
            check(row, path)
    package, *parts = module.split(".")
    file = home(package).joinpath(*parts).with_suffix(".py")
    assert launched
    assert kernel_lines(file) <= {line for name, line in launched if name == str(file)}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_file_that_makes_a_kernel_has_a_row(package):
    files = [path for path in home(package).rglob("*.py") if b"metal_kernel(" in path.read_bytes()]
    names = [path.relative_to(home(package).parent).with_suffix("") for path in files if kernel_lines(path)]
    assert names
    assert {".".join(name.parts) for name in names} <= {*MODULES, *SHARED_MAKERS}
