"""Damaged saves, other processes, and the saves of earlier releases."""

import copy
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge import MLXBridgeError
from mlxbridge.lm.session import Session
from mlxbridge.runtime.bundle import manifest

A = mx.random.normal((40, 40), key=mx.random.key(0)) / 8
SAVES = sorted((Path(__file__).parent / "saves").iterdir())


def hybrid(x, weight=A):
    return mx.linalg.solve(x @ weight + 4 * mx.eye(40), A, stream=mx.cpu) @ A


@pytest.fixture(params=[".mlpackage", ".mlxbridge"])
def saved(request, tmp_path):
    fn = hybrid if request.param == ".mlxbridge" else lambda x: x @ A
    mlxbridge.convert(fn, A, precision="float32").save(tmp_path / f"m{request.param}")
    return tmp_path / f"m{request.param}", fn


def test_one_flipped_bit_is_refused(saved):
    file = next(saved[0].rglob("weight.bin"))
    data = bytearray(file.read_bytes())
    data[500] ^= 1
    file.write_bytes(data)
    with pytest.raises(MLXBridgeError, match=r"weight\.bin is truncated or damaged"):
        mlxbridge.load(saved[0])


@pytest.mark.parametrize(
    "other", [lambda x: hybrid(x, -A), lambda x: hybrid(mx.sin(x))], ids=["weights", "ops"]
)
def test_a_segment_from_another_save_is_refused(tmp_path, other):
    for name, fn in (("a", hybrid), ("b", other)):
        mlxbridge.convert(fn, A, precision="float32").save(tmp_path / f"{name}.mlxbridge")
    first = (tmp_path / f"{name}.mlxbridge/segment0.mlpackage" for name in "ba")
    shutil.copytree(*first, dirs_exist_ok=True)
    with pytest.raises(MLXBridgeError, match="from another save"):
        mlxbridge.load(tmp_path / "a.mlxbridge")


def test_a_program_saved_over_its_source_saves_again(saved):
    path, fn = saved
    program = mlxbridge.load(path)
    for target in (path, path, path.with_stem("other")):
        program.save(target)
        assert mx.allclose(mlxbridge.load(target)(-A), fn(-A), atol=1e-5)


def test_two_first_saves_to_one_path_both_succeed(tmp_path, monkeypatch):
    programs = [mlxbridge.convert(fn, A) for fn in (mx.sin, mx.cos)]
    both, rename = Barrier(2, timeout=30), Path.rename
    monkeypatch.setattr(Path, "rename", lambda *paths: (both.wait(), rename(*paths)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda program: program.save(tmp_path / "m.mlpackage"), programs))
    assert mlxbridge.load(tmp_path / "m.mlpackage")(0 * A).sum().item() in (0, 1600)


def test_a_deep_copy_outlives_the_original(saved):
    path, fn = saved
    program = mlxbridge.convert(fn, A, precision="float32", metadata={"a": "1"})
    twin = copy.deepcopy(program)
    twin.metadata["a"] = "2"
    assert program.metadata == {"a": "1"}
    del program
    twin.save(path)
    assert mx.allclose(mlxbridge.load(path)(-A), fn(-A), atol=1e-5)


def python(script, folder):
    prelude = "import os, sys, mlx.core as mx, mlxbridge; program = mlxbridge.convert(mx.exp, mx.ones(2))\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + script]
    return subprocess.run(command, env={**os.environ, "TMPDIR": str(folder)}, cwd=folder.parent, timeout=120)


def test_temporary_packages_outlive_a_forked_child_and_not_a_killed_process(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    assert python("os.kill(os.getpid(), 9)", temporary).returncode == -9
    assert list(temporary.rglob("*.mlpackage"))
    forking = """
import atexit
if not os.fork():
    del program
    atexit._run_exitfuncs()
    os._exit(0)
os.wait()
program.save("m.mlpackage")
"""
    assert python(forking, temporary).returncode == 0
    assert mlxbridge.load(tmp_path / "m.mlpackage")(mx.zeros(2)).tolist() == [1, 1]
    assert not list(temporary.iterdir())


def test_a_sweep_spares_a_living_process(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    other = "import mlx.core as mx, mlxbridge; mlxbridge.convert(mx.exp, mx.ones(2))"
    script = (
        f"import subprocess; subprocess.run([sys.executable, '-c', {other!r}]); program.save('m.mlpackage')"
    )
    assert python(script, temporary).returncode == 0


@pytest.mark.parametrize("index", [10**9, -41, 40])
def test_an_index_out_of_range_is_an_error_in_an_mlx_segment(index):
    program = mlxbridge.convert(
        lambda x, i: mx.linalg.inv(x + mx.eye(40), stream=mx.cpu)[i], A, mx.array([1])
    )
    assert [segment.backend for segment in program.plan.segments] == ["mlx"]
    with pytest.raises(MLXBridgeError, match=f"index {index} is out of bounds"):
        program(A, mx.array([index]))


def waves(*shape):
    return mx.array(np.sin(np.arange(np.prod(shape))).reshape(shape), mx.float32)


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("folder", SAVES, ids=lambda folder: folder.name)
def test_saves_of_every_format_version_give_their_results(folder, resaved, tmp_path):
    """results.json holds what the release that wrote them got from them."""

    def load(name):
        if resaved:
            mlxbridge.load(folder / name).save(tmp_path / name)
        return mlxbridge.load((tmp_path if resaved else folder) / name)

    expected = json.loads((folder / "results.json").read_text())
    dense = load("dense.mlpackage")
    assert dense.metadata == {"author": "é"} and list(dense.functions) == ["batch_1", "batch_3"]
    results = dense(waves(1, 48))
    np.testing.assert_allclose(results["y"], expected["dense"]["y"], atol=2e-3)
    assert results["best"].tolist() == expected["dense"]["best"]
    compressed = load("int8.mlpackage")
    np.testing.assert_allclose(compressed(waves(3, 48))[0], expected["int8"], atol=2e-3)
    assert compressed["main"].is_lossy and not dense["batch_1"].is_lossy
    np.testing.assert_allclose(load("hybrid.mlxbridge")(waves(6, 6)), expected["hybrid"], atol=1e-6)
    assert list(Session.of(load("chat.mlpackage")).generate([5, 6, 7, 8, 9, 10])) == expected["chat"]
    if folder.name != "version1":
        np.testing.assert_allclose(load("flexible.mlpackage")(waves(11, 48)), expected["flexible"], atol=2e-3)
        label, chances = load("classifier.mlpackage")(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
        assert [label, pytest.approx(chances, abs=2e-3)] == expected["classifier"]


def test_this_format_version_has_saves():
    assert [folder.name for folder in SAVES] == [f"version{n + 1}" for n in range(manifest.VERSION)]
