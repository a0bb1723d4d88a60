"""Saving loses nothing, and loading a bad file gives one clear line."""

import ctypes
import errno
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import mlxbridge
from mlxbridge import MLXBridgeError
from mlxbridge.coreml.reader import read_package
from mlxbridge.coreml.tools import import_coremltools
from mlxbridge.runtime import Example, convert_functions
from mlxbridge.runtime.bundle import atomic

A = mx.random.normal((40, 40), key=mx.random.key(0)) / 8


def hybrid(x):
    return mx.linalg.solve(x @ A + 4 * mx.eye(40), A, stream=mx.cpu) @ A


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    mlxbridge.convert(hybrid, A, precision="float32").save(folder / "m.mlxbridge")
    mlxbridge.convert(lambda x: x @ A, A, precision="float32").save(folder / "m.mlpackage")
    return folder


@pytest.fixture(params=["m.mlpackage", "m.mlxbridge"])
def either(request, saved, tmp_path):
    return shutil.copytree(saved / request.param, tmp_path / request.param)


@pytest.fixture
def bundle(saved, tmp_path):
    return shutil.copytree(saved / "m.mlxbridge", tmp_path / "m.mlxbridge")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_refused(path, message):
    with pytest.raises(MLXBridgeError, match=message) as caught:
        mlxbridge.load(path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_save_replaces_an_earlier_one(either, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_swapped", lambda *_: False)
    before = mlxbridge.load(either)
    expected = before(A)
    mlxbridge.convert(mx.negative, mx.ones(2)).save(either)
    assert mlxbridge.load(either)(mx.ones(2)).tolist() == [-1, -1]
    assert mx.array_equal(before(A), expected)
    assert list(either.parent.iterdir()) == [either]


def test_a_mac_swaps_with_its_own_call(either, monkeypatch):
    def renamex_np(first, second, flags):
        calls.append((Path(first.decode()).name, second, flags))
        return -1  # as on a file system that cannot swap

    calls, program = [], mlxbridge.convert(mx.negative, mx.ones(2))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(renamex_np=renamex_np))
        program.save(either)
    assert calls == [(either.name, bytes(either), 0x2)]
    assert mlxbridge.load(either)(mx.ones(2)).tolist() == [-1, -1]


def test_ctrl_c_between_two_renames_leaves_the_earlier_save(either, monkeypatch):
    def interrupted(source, destination):
        rename(source, destination)
        if source == either:
            raise KeyboardInterrupt

    before, program, rename = contents(either.parent), mlxbridge.convert(mx.negative, A), Path.rename
    monkeypatch.setattr(atomic, "_swapped", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        program.save(either)
    assert contents(either.parent) == before


def test_a_save_holds_the_programs_own_functions_and_metadata(either):
    x = mx.array([2.0, 3.0])
    examples = {"negated": Example(mx.negative, [x]), "squared": Example(mx.square, [x])}
    convert_functions(examples, metadata={"old": "note"}).save(either)
    program = mlxbridge.load(either, function="squared")
    program.metadata = {"new": "note"}
    program.save(either.with_name("one.mlpackage"))
    loaded = mlxbridge.load(either.with_name("one.mlpackage"))
    assert (loaded(x).tolist(), loaded.metadata) == ([4, 9], {"new": "note"})
    assert read_package(either.with_name("one.mlpackage")).default_function == "squared"


def test_a_saved_package_is_the_one_that_was_verified(tmp_path):
    program = mlxbridge.convert(lambda x: x @ A, A, metadata={"b": "1", "a": "2"})
    program.save(tmp_path / "m.mlpackage")
    places = program.plan.segments[0].package, tmp_path / "m.mlpackage"
    verified, saved = (import_coremltools().utils.load_spec(str(place)) for place in places)
    assert verified.mlProgram == saved.mlProgram and verified.description.input == saved.description.input
    assert len({next(place.rglob("weight.bin")).read_bytes() for place in places}) == 1


def test_a_loaded_program_saves_again_under_any_name(either):
    copy = either.parent / "my modèles" / f"été 1{either.suffix}"
    program = mlxbridge.load(either)
    program.save(copy)
    program.save(either)
    assert mx.array_equal(mlxbridge.load(copy)(A), mlxbridge.load(either)(A))


def test_a_loaded_program_whose_files_were_replaced_does_not_save_the_new_ones(either):
    program = mlxbridge.load(either)
    mlxbridge.convert(mx.negative, A).save(either)
    with pytest.raises(MLXBridgeError, match="has changed since"):
        program.save(either.with_stem("copy"))


def test_a_program_whose_temporary_files_were_cleaned_away_does_not_save(either):
    before, program = contents(either), mlxbridge.convert(lambda x: x @ A, A, verify=False)
    next(program.plan.segments[0].package.rglob("weight.bin")).unlink()
    with pytest.raises(MLXBridgeError, match="has changed since"):
        program.save(either)
    assert contents(either) == before


def test_a_write_that_fails_part_way_leaves_the_earlier_save(bundle):
    """The limit on a file's size stops a package, the arrays and the manifest in turn."""
    table = mx.ones((40, 400))
    program = mlxbridge.convert(lambda x: mx.linalg.solve(x @ A + 4 * mx.eye(40), table, stream=mx.cpu), A)
    program.metadata["note"] = "n" * 100_000
    before, limits = contents(bundle.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (1000, 30_000, 90_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot save .*File too large"):
                program.save(bundle)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(bundle.parent) == before


def test_a_full_disk_leaves_the_earlier_save(either, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, program = contents(either.parent), mlxbridge.convert(mx.negative, A)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"cannot save .*No space left"):
        program.save(either)
    assert contents(either.parent) == before


def test_a_killed_save_leaves_the_earlier_one(bundle):
    script = (
        "import os, sys, mlxbridge; program = mlxbridge.load(sys.argv[1]); "
        "os.fsync = lambda _: os.kill(os.getpid(), 9); program.save(sys.argv[1])"
    )
    before = contents(bundle)
    assert subprocess.run([sys.executable, "-c", script, bundle], check=False).returncode == -signal.SIGKILL
    assert contents(bundle) == before


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to(path.parents[2])])
def test_a_save_never_deletes_a_users_files(either, is_ours, make):
    if not is_ours:
        shutil.rmtree(either)
    (either / "Data").mkdir(parents=True, exist_ok=True)
    make(either / "Data" / "mine")
    before = contents(either)
    with pytest.raises(MLXBridgeError, match="did not write"):
        mlxbridge.convert(mx.negative, A).save(either)
    assert contents(either) == before and (either / "Data" / "mine").exists()


def test_temporary_packages_last_as_long_as_their_functions():
    function = mlxbridge.convert(mx.negative, A)["main"]
    package = function.plan.segments[0].package
    assert function(A).shape == A.shape
    del function
    assert not package.parent.exists()


def test_a_save_needs_a_known_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"\.mlpackage or \.mlxbridge"):
        mlxbridge.convert(mx.negative, A).save(tmp_path)


def test_each_truncated_or_missing_file_is_refused(either):
    for file, data in contents(either).items():
        file.write_bytes(data[: len(data) // 2])
        assert_refused(either, "cannot|not a")
        file.unlink()
        assert_refused(either, "missing|has no")
        file.write_bytes(data)


def test_other_things_are_refused(tmp_path):
    assert_refused(tmp_path / "m.mlpackage", "does not exist")
    (tmp_path / "m.mlpackage").write_text("text")
    assert_refused(tmp_path / "m.mlpackage", "is a file")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert_refused(tmp_path, "not written by mlxbridge")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "needs a newer mlxbridge"),
        ('"segment0.mlpackage"', '"../m.mlpackage"', "outside the bundle"),
        ('"segment0.mlpackage"', '"/m.mlpackage"', "outside the bundle"),
        ('"op": "Host"', '"op": "save"', "not an op"),
        ('"name": "solve"', '"name": "save"', "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(bundle, old, new, message):
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    assert_refused(bundle, message)


def test_a_package_linked_from_outside_is_refused(bundle):
    (bundle / "segment0.mlpackage").rename(bundle.parent / "elsewhere")
    (bundle / "segment0.mlpackage").symlink_to(bundle.parent / "elsewhere")
    assert_refused(bundle, "outside the bundle")


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def test_a_fuzzed_manifest_runs_or_gives_a_clear_error(bundle):
    original, rng, refused = (bundle / "manifest.json").read_text(), random.Random(0), 0
    for _ in range(400):
        manifest = json.loads(original)
        holder, key = rng.choice(list(places(manifest)))
        holder[key] = rng.choice([None, -1, 0, 7, 2**70, 1.5, "", "x\0", [], [[]], {}, True])
        if rng.random() < 0.2:
            del holder[key]
        (bundle / "manifest.json").write_text(json.dumps(manifest))
        try:
            program = mlxbridge.load(bundle)
            mx.eval(program.plan.run([mx.ones(spec.shape, spec.dtype) for spec in program.inputs]))
        except MLXBridgeError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 250


def test_fuzzed_files_run_or_give_a_clear_error(either):
    files, rng, refused = sorted(contents(either).items()), random.Random(0), 0
    for _ in range(300):
        file, data = rng.choice(files)
        at = rng.randrange(min(len(data), 2000))
        damage = rng.choice([b"\n", b"[" * 5000, *(rng.randbytes(1) for _ in range(6))])
        file.write_bytes(data[:at] + damage + data[at + 1 :])
        try:
            program = mlxbridge.load(either)
            mx.eval(program.plan.run([mx.ones(spec.shape, spec.dtype) for spec in program.inputs]))
        except MLXBridgeError as error:
            refused += 1
            assert "\n" not in str(error)
        file.write_bytes(data)
    assert refused > 100


def test_endless_nesting_is_refused(either):
    for file in either.rglob("*.json"):
        data = file.read_bytes()
        file.write_text("[" * 100_000)
        assert_refused(either, "damaged")
        file.write_bytes(data)


@pytest.mark.filterwarnings("ignore")
def test_another_tools_package_is_a_function_and_is_never_replaced(tmp_path):
    ct = import_coremltools()
    mb = ct.converters.mil.Builder

    @mb.program(input_specs=[mb.TensorSpec((2, 3)), mb.TensorSpec((3,))], opset_version=ct.target.iOS17)
    def source(x, y):
        return mb.relu(x=mb.add(x=x, y=y)), mb.reduce_sum(x=x, axes=[1])

    path = tmp_path / "other.mlpackage"
    ct.convert(source, minimum_deployment_target=ct.target.iOS17, skip_model_load=True).save(str(path))
    x, y = np.arange(6.0).reshape(2, 3), np.array([-4.0, 0.0, 1.0])
    rectified, total = mlxbridge.load(path)(mx.array(x), y=mx.array(y).astype(mx.bfloat16))
    assert (rectified.tolist(), total.tolist()) == (np.maximum(x + y, 0).tolist(), [3, 12])
    with pytest.raises(MLXBridgeError, match="did not write"):
        mlxbridge.convert(mx.negative, A).save(path)
