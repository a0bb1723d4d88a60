import ast
import re
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from mil_programs import ct, edit, mb, saved, types

import mlxbridge.coreml.simulator
from mlxbridge.coreml.simulator import Simulator
from mlxbridge.errors import PackageError


@pytest.mark.skipif(find_spec("torch") is None, reason="Apple's tests import PyTorch")
@pytest.mark.slow
def test_a_sample_of_apples_op_tests_passes():
    script = Path(__file__).parents[2] / "scripts" / "check_simulator.py"
    done = subprocess.run([sys.executable, script, "--sample", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 200


def test_it_shares_no_code_with_the_lowering():
    for file in Path(mlxbridge.coreml.simulator.__file__).parent.glob("*.py"):
        modules = [n.module for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
        for module in (name for name in modules if name.startswith("mlx")):
            assert re.match(r"mlxbridge\.(errors|coreml\.(simulator|reader|stored))", module), file


def test_float16_rounds_and_overflows_after_every_op(tmp_path):
    def build(x):
        square = mb.square(x=x, name="square")
        return mb.sqrt(x=square, name="root"), mb.sub(x=mb.add(x=x, y=np.float16(1)), y=x, name="one")

    seen = {}
    model = Simulator(saved(tmp_path / "m.mlpackage", build, ((3,), types.fp16)))
    results = model.predict({"x": [3, 300, 2048]}, lambda op, name, value: seen.update({name: value}))
    assert results["root"].dtype == np.float16
    assert results["root"].tolist() == [3, np.inf, np.inf]
    assert results["one"].tolist() == [1, 1, 0]
    assert seen["square"].tolist() == [9, np.inf, np.inf]


def test_integers_wrap_and_divide_exactly(tmp_path):
    def build(x):
        return mb.mul(x=x, y=4, name="product"), mb.floor_div(x=x, y=3, name="third")

    results = Simulator(saved(tmp_path / "m.mlpackage", build, ((2,), types.int32))).predict(
        {"x": [2**31 - 1, -1]}
    )
    assert results["product"].tolist() == [-4, -4]
    assert results["third"].tolist() == [715827882, -1]


def test_a_long_chain_needs_memory_for_only_a_few_values(tmp_path):
    def build(x):
        for _ in range(200):
            x = mb.add(x=x, y=1.0)
        return x

    model, x = Simulator(saved(tmp_path / "m.mlpackage", build, (1 << 18,))), np.zeros(1 << 18, np.float32)
    tracemalloc.start()
    (result,) = model.predict({"x": x}).values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 200).all()
    assert peak < 5 * x.nbytes


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_that_core_ml_leaves_undefined_is_an_error(tmp_path, index):
    def build(x, i):
        return mb.gather_along_axis(x=x, indices=i, name="picked")

    model = Simulator(saved(tmp_path / "m.mlpackage", build, (4,), ((1,), types.int32)))
    with pytest.raises(PackageError, match=f"'picked'.*index {index} is out of bounds"):
        model.predict({"x": np.ones(4), "i": [index]})


def test_a_result_must_have_its_declared_shape(tmp_path):
    def misdeclare(_, block):
        block.operations[0].outputs[0].type.tensorType.dimensions[0].constant.size = 5

    package = edit(saved(tmp_path / "m.mlpackage", lambda x: mb.relu(x=mb.abs(x=x)), (4,)), misdeclare)
    with pytest.raises(PackageError, match=r"shape \(4,\), but the package declares \(5,\)"):
        Simulator(package).predict({"x": np.ones(4)})


def test_unknown_ops_are_named_before_anything_runs(tmp_path):
    package = saved(tmp_path / "m.mlpackage", lambda x: mb.random_categorical(x=x), (2, 4))
    with pytest.raises(PackageError, match=r"cannot run these ops.*random_categorical"):
        Simulator(package)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"y": [1, 2]}, ValueError, "takes the inputs"),
        ({"x": [1, 2, 3]}, ValueError, "must have shape"),
        ({"x": [1, 2**31]}, ValueError, "values that int32 cannot"),
        ({"x": [1, 0.5]}, ValueError, "values that int32 cannot"),
        ({"x": [1, 1j]}, TypeError, "real numbers"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(tmp_path, inputs, error, message):
    model = Simulator(saved(tmp_path / "m.mlpackage", lambda x: mb.abs(x=x), ((2,), types.int32)))
    with pytest.raises(error, match=message):
        model.predict(inputs)


def test_each_function_of_a_package_that_coremltools_merged(tmp_path):
    weight = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    merged = ct.utils.MultiFunctionDescriptor()
    for name, rows in (("one", 1), ("three", 3)):
        part = saved(
            tmp_path / f"{name}.mlpackage", lambda x: mb.linear(x=x, weight=weight, name="y"), (rows, 4)
        )
        merged.add_function(str(part), "main", name)
    merged.default_function_name = "three"
    ct.utils.save_multifunction(merged, str(tmp_path / "m.mlpackage"))
    for name, rows in (("one", 1), (None, 3)):
        result = Simulator(tmp_path / "m.mlpackage", name).predict({"x": np.eye(rows, 4)})["y"]
        np.testing.assert_array_equal(result, weight.T[:rows])
    with pytest.raises(PackageError, match="no function 'two', only"):
        Simulator(tmp_path / "m.mlpackage", "two")


@pytest.mark.parametrize("name", ["ceil", "logical_and", "logical_not", "logical_or", "logical_xor"])
def test_ops_that_apples_tests_never_run_match_coremltools_constant_folding(tmp_path, name):
    x, y, folded = np.float32([-1.5, -0.5, 0.5, 2]), np.float32([1, -1, 1, -1]), []

    def apply(x, y):
        operands = {"x": x} if name == "ceil" else {"x": mb.greater(x=x, y=0.0)}
        if name not in ("ceil", "logical_not"):
            operands["y"] = mb.greater(x=y, y=0.0)
        return mb.cast(x=getattr(mb, name)(**operands), dtype="fp32")

    def build(a, b):
        folded.append(apply(x, y).val)
        return apply(a, b)

    (result,) = (
        Simulator(saved(tmp_path / "m.mlpackage", build, (4,), (4,))).predict({"a": x, "b": y}).values()
    )
    np.testing.assert_array_equal(result, folded[0])
