import numpy as np
import pytest
from mil_programs import ct, edit, mb, saved, types

from mlxbridge.coreml.rules import check_package
from mlxbridge.errors import ConversionError

ONES = np.ones((2, 2, 3), np.float32)
INTEGERS, HALVES = ((2, 2, 8), types.int32), ((2, 2, 8), types.fp16)


def narrowed_gather(x):
    return mb.cast(x=mb.gather(x=mb.cast(x=x, dtype="int16"), indices=[0]), dtype="int32")


def lopsided_transposed_convolution(x):
    return mb.conv_transpose(x=x, weight=ONES, pad_type="custom", pad=[0, 1], output_shape=[2, 2, 9])


PLANTED = {
    "last two axes only": lambda x: mb.pad(x=x, pad=[1, 1, 0, 0, 0, 0], mode="replicate"),
    "wider than its axis": lambda x: mb.pad(x=x, pad=[8, 0], mode="reflect"),
    "empty axis": lambda x: mb.slice_by_size(x=x, begin=[0, 0, 0], size=[2, 2, 0]),
    "integer linear": (lambda x: mb.linear(x=x, weight=np.ones((2, 8), np.int32)), INTEGERS),
    "weight that is not constant": lambda x: mb.conv(x=x, weight=x),
    "grouped and dilated": lambda x: mb.conv(
        x=mb.tile(x=x, reps=[1, 2, 1]), weight=ONES, groups=2, dilations=[2]
    ),
    "wrong averages": lambda x: mb.avg_pool(
        x=x, kernel_sizes=[7], strides=[4], pad_type="custom", pad=[3, 3]
    ),
    "uneven padding": lopsided_transposed_convolution,
    "one-dimensional operand": lambda x: mb.matmul(x=np.ones(2, np.float32), y=x),
    "longer than 1": lambda x: mb.squeeze(x=x, axes=[0]),
    "base of 2": lambda x: mb.pow(x=2.0, y=x),
    "division by 1": lambda x: mb.floor_div(x=x, y=1.0),
    "above about 10.4": lambda x: mb.softplus(x=x),
    "subtract the maximum": lambda x: mb.reduce_log_sum_exp(x=x, axes=[2]),
    "logarithm is infinite": (lambda x: mb.log(x=mb.softmax(x=x)), HALVES),
    "fused op": lambda x: mb.scaled_dot_product_attention(query=x, key=x, value=x),
    "mask is infinite": (lambda x: mb.softmax(x=mb.add(x=x, y=np.float16([0] + [-np.inf] * 7))), HALVES),
    "negative indices": lambda x: mb.gather(x=x, indices=[-1]),
    "narrowed to int16": (narrowed_gather, INTEGERS),
    "name of its own": lambda x: x,
}


@pytest.mark.parametrize("reason", PLANTED)
def test_a_fault_that_coremltools_builds_is_caught(tmp_path, reason):
    build, spec = PLANTED[reason] if isinstance(PLANTED[reason], tuple) else (PLANTED[reason], (2, 2, 8))
    with pytest.raises(ConversionError, match=reason):
        check_package(saved(tmp_path / "m.mlpackage", build, spec))


def add_axes(_, block):
    for _ in range(3):
        block.operations[0].outputs[0].type.tensorType.dimensions.add().constant.size = 1


def rename(_, block):
    block.operations[0].outputs[0].name = block.operations[-1].inputs["x"].arguments[0].name = "state"


def scalar_input(model, _):
    model.mlProgram.functions["main"].inputs[0].type.tensorType.ClearField("dimensions")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_axes, "rank above 5"),
        (rename, "'state' is not a name"),
        (scalar_input, "cannot be a scalar"),
        (lambda _, block: block.operations[-1].inputs.pop("epsilon"), "leaves out epsilon"),
        (lambda model, _: model.description.ClearField("output"), "at least one input and one output"),
    ],
)
def test_a_fault_that_coremltools_would_not_write_is_caught(tmp_path, change, reason):
    package = saved(tmp_path / "m.mlpackage", lambda x: mb.inverse(x=mb.abs(x=x)), (2, 2, 8))
    check_package(package)
    with pytest.raises(ConversionError, match=reason):
        check_package(edit(package, change))


def test_a_constant_may_not_be_written_into_a_state(tmp_path):
    specs = [mb.TensorSpec((2,), types.fp16), mb.StateTensorSpec((2,), types.fp16)]

    @mb.program(input_specs=specs, opset_version=ct.target.iOS18)
    def program(x, memory):
        return mb.add(x=x, y=mb.coreml_update_state(state=memory, value=np.zeros(2, np.float16)))

    ct.convert(program, minimum_deployment_target=ct.target.iOS18).save(str(tmp_path / "m.mlpackage"))
    with pytest.raises(ConversionError, match="constant into a state"):
        check_package(tmp_path / "m.mlpackage")


def test_each_broken_rule_is_listed_once(tmp_path):
    package = saved(
        tmp_path / "m.mlpackage", lambda x: mb.pow(x=2.0, y=mb.softplus(x=mb.softplus(x=x))), (4,)
    )
    with pytest.raises(ConversionError, match=r"softplus .*\(and 1 more\); pow "):
        check_package(package)


def test_the_safe_neighbours_of_the_faults_pass(tmp_path):
    def build(x):
        x = mb.conv(x=mb.pad(x=x, pad=[7, 0], mode="reflect"), weight=ONES)
        x = mb.softmax(x=mb.add(x=mb.pow(x=x, y=2.0), y=-1e4))
        return mb.gather(x=mb.floor_div(x=x, y=2.0), indices=[1])

    assert check_package(saved(tmp_path / "m.mlpackage", build, (2, 2, 8))) is None
