"""Compilation is bounded, and its cache is safe."""

import os
import subprocess
import sys

import mlx.core as mx
import pytest
from msl_snippets import run
from parity import on_path

from mlxbridge import KernelError
from mlxbridge.msl import Definition, Kernel, builtin, cache, toolchain

PROGRAM = """
import mlx.core as mx, mlxbridge
kernel = mlxbridge.metal_kernel("k", [], ["out"], "out[0] = 42;")
one = (1, 1, 1)
launch = dict(inputs=[], output_shapes=[one], output_dtypes=[mx.int32], grid=one, threadgroup=one)
print(kernel(**launch, stream=mx.cpu)[0].item())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXBRIDGE_CACHE", str(tmp_path / "mon caché"))
    with on_path("cpu"):
        yield tmp_path / "mon caché" / "kernels"


def run_processes(count):
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE) for _ in range(count)
    ]
    return [process.communicate()[0].strip() for process in processes]


@pytest.mark.slow
def test_concurrent_processes_then_a_corrupt_entry(folder):
    assert run_processes(3) == [b"42"] * 3
    assert folder.stat().st_mode & 0o777 == 0o700
    entries = list(folder.iterdir())
    assert {entry.suffix for entry in entries} == {".bin"}
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:5000])
    assert run_processes(1) == [b"42"]


def test_an_entry_is_keyed_on_source_compiler_and_processor(folder, monkeypatch):
    def entries_after(source):
        toolchain.build_host_library(source, ())
        return len(list(folder.iterdir()))

    assert [entries_after(source) for source in ("int a;", "int a;", "int b;")] == [1, 1, 2]
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    assert entries_after("int a;") == 3
    monkeypatch.setenv("CXX", "c++ -DANOTHER")
    assert entries_after("int a;") == 4


def test_a_folder_that_others_can_write_is_refused(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.raises(KernelError, match="must belong to this user alone"):
        run("out[i] = 1;")


def test_a_home_that_cannot_be_written_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("MLXBRIDGE_CACHE", os.path.join(os.devnull, "cache"))
    assert cache.fetch("key", lambda path: path.write_bytes(b"built")).read_bytes() == b"built"


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(KernelError):
        toolchain.build_host_library("not C++", ())
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 8)
    for age in range(30):
        os.utime(cache.fetch(f"key{age}", lambda path: path.write_bytes(b"built")), (age, age))
        cache.fetch("key0", lambda path: pytest.fail("an entry in use was dropped"))
    assert len(list(folder.iterdir())) <= 8


def test_kernels_with_one_name_keep_their_own_tables():
    header = "inline float at(uint i) {{ static constant float t[] = {{{0}, {0}}}; return t[i % 2]; }}\n"
    with on_path("cpu"):
        assert [run("out[i] = at(i);", header=header.format(n))[0].item() for n in (1, 2)] == [1, 2]


def test_sizes_specialise_a_bounded_number_of_times(monkeypatch):
    assert builtin.MAX_SPECIALISATIONS == 32
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 2)
    kernel = Kernel("sized", ["x"], ["out"])
    kernel.definition = Definition("sized", ("x",), ("out",), "out[0] = N; out[1] = N ? N : x_shape[0];")
    results = [
        kernel("cpu", [mx.ones(n)], [((2,), mx.int32)], groups=(1, 1, 1), threads=32, sizes={"N": n})[
            0
        ].tolist()
        for n in (10, 11, 12, 13, 10)
    ]
    assert results == [[10, 10], [11, 11], [0, 12], [0, 13], [10, 10]]
    assert len(kernel._builds) == 3
