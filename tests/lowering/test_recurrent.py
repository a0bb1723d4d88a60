"""MLX's recurrent layers are a few ops at any length, and give what MLX's own loops give."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_map
from parity import assert_close

import mlxbridge
from mlxbridge.capture import trace, unrolled
from mlxbridge.graph import interpret
from mlxbridge.graph.storage import from_json, to_json

OPS = {nn.GRU: "while_loop", nn.LSTM: "lstm", nn.RNN: "rnn"}
each_layer = pytest.mark.parametrize("kind", OPS, ids=lambda kind: kind.__name__)


def layer_of(kind, inputs=3, size=4, **options):
    """With weights large enough that a gate in the wrong place shows."""
    mx.random.seed(0)
    layer = kind(inputs, size, **options)
    return layer.update(tree_map(lambda w: w * (1 if kind is nn.RNN else 2), layer.parameters()))


def hidden_of(result):
    return result[0] if isinstance(result, tuple) else result


@each_layer
def test_the_program_does_not_grow_with_the_length(converted, normal, kind):
    layer = layer_of(kind)

    def with_last_state(x):
        result = layer(x)
        return [result[0], result[1][:, -1]] if kind is nn.LSTM else [result, result[:, -1]]

    short, long = (converted(with_last_state, normal(2, length, 3)).check() for length in (7, 300))
    assert short.op_types == long.op_types
    assert long.op_types.count(OPS[kind]) == 1 and len(long.ops) < 12


@each_layer
@settings(max_examples=12)
@given(st.lists(st.integers(1, 3), max_size=5), st.integers(1, 5), st.booleans(), st.data())
def test_any_batch_axes_states_and_biases(converted, kind, batch, length, bias, data):
    layer = layer_of(kind, bias=bias)
    shapes = st.sampled_from([None, (*batch, 4)])
    states = [data.draw(shapes) for _ in range(2 if kind is nn.LSTM else 1)]
    inputs = [shape and mx.random.normal(shape) for shape in [(*batch, length, 3), *states]]
    assert (OPS[kind] in converted(layer, *inputs).check().op_types) == (length > 1)


@each_layer
def test_one_sequence_from_a_batch_of_states(converted, normal, kind):
    assert OPS[kind] in converted(layer_of(kind), normal(5, 3), normal(2, 4)).check().op_types


def test_every_cell_of_a_long_lstm(converted, normal):
    assert len(converted(layer_of(nn.LSTM), normal(2, 301, 3), normal(2, 4), normal(2, 4)).check().ops) < 300


@pytest.mark.slow
def test_a_long_gru_is_several_loops(converted, normal):
    assert converted(layer_of(nn.GRU), normal(1025, 3)).check().op_types.count("while_loop") == 2


@pytest.mark.parametrize(("activation", "is_one_op"), [(nn.relu, True), (nn.Tanh(), True), (nn.silu, False)])
def test_an_rnn_with_another_activation(converted, normal, activation, is_one_op):
    result = converted(layer_of(nn.RNN, nonlinearity=activation), normal(2, 5, 3)).check()
    assert ("rnn" in result.op_types) == is_one_op


@each_layer
def test_subclasses(converted, normal, kind):
    class Backwards(kind):
        def __call__(self, x):
            return hidden_of(super().__call__(x=x[:, ::-1], hidden=x[:, 0, :1] * mx.ones(4)))[:, ::-1] * 2

    class Unrelated(kind):
        def __call__(self, x):
            return mx.cumsum(x, axis=1)

    assert OPS[kind] in converted(layer_of(Backwards), normal(2, 5, 3)).check().op_types
    assert OPS[kind] not in converted(layer_of(Unrelated), normal(2, 5, 3)).check().op_types


@each_layer
def test_a_class_that_was_patched_keeps_its_own_equations(converted, normal, monkeypatch, kind):
    real = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, x, *states: real(self, -x, *states))
    converted(layer_of(kind), normal(2, 5, 3)).check()


TRANSFORMS = {
    "grad": lambda loss: mx.grad(loss),
    "value_and_grad": lambda loss: mx.value_and_grad(loss),
    "jvp": lambda loss: lambda x: mx.jvp(loss, [x], [x * x])[1],
    "vmap": lambda loss: mx.vmap(loss),
    "vmap of grad": lambda loss: mx.vmap(mx.grad(loss)),
    "compile": lambda loss: mx.compile(loss),
    "grad of checkpoint": lambda loss: mx.grad(mx.checkpoint(loss)),
}


@each_layer
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transforms(converted, normal, kind, name):
    layer = layer_of(kind)
    loss = TRANSFORMS[name](lambda x: mx.sin(mx.stack(list(layer(x)))).sum())
    converted(loss, normal(2, 3, 3)).check()


@each_layer
def test_a_result_on_constants_may_be_evaluated_and_kept(converted, normal, kind):
    layer, prompt, kept = layer_of(kind), normal(1, 5, 3), []

    def continued(x):
        kept[:] = kept or [hidden_of(layer(prompt))[:, -1]]
        mx.eval(kept)
        return layer(x, kept[0])

    expected = layer(prompt, hidden_of(layer(prompt))[:, -1])
    converted(continued, prompt).check(expected)


@each_layer
@pytest.mark.parametrize(
    "axes", [{1: (1, 40)}, {0: (1, 3)}, {0: (1, 3), 1: (2, 9)}], ids=["length", "batch", "both"]
)
def test_sizes_that_vary(validate, normal, kind, axes):
    layer = layer_of(kind)

    def with_last_state(x):
        result = layer(x)
        return hidden_of(result), (result[1] if kind is nn.LSTM else result)[:, -1]

    program = mlxbridge.convert(
        with_last_state, mlxbridge.Flexible(normal(2, 6, 3), axes), precision="float32"
    )
    validate(program.plan.segments[0].package)
    for end in (0, 1):
        x = normal(*(axes[axis][end] if axis in axes else n for axis, n in enumerate((2, 6, 3))))
        for y, expected in zip(program(x), with_last_state(x), strict=True):
            assert_close(y, expected, 2e-3)


@each_layer
def test_weights_that_are_inputs(converted, normal, kind):
    def run(x, weights):
        layer.update(weights)
        try:
            return layer(x)
        finally:
            layer.update(own)

    layer = layer_of(kind)
    own = layer.parameters()
    converted(run, normal(2, 4, 3), tree_map(mx.sin, own)).check()


@each_layer
def test_a_format_without_the_op_gets_it_unrolled(normal, kind):
    layer, x = layer_of(kind), normal(2, 4, 3)
    graph = unrolled(trace(layer, x), lambda node: True)
    assert kind.__name__ not in {node.op for node in graph.nodes}
    assert_close(interpret(graph, [x])[0], hidden_of(layer(x)), 2e-3)


@each_layer
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_between_float16_layers(kind, dtype):
    model = nn.Sequential(
        nn.Embedding(20, 8), nn.Linear(8, 8), layer_of(kind, 8, 8), hidden_of, nn.Linear(8, 8)
    )
    model.set_dtype(dtype)
    program = mlxbridge.convert(model, mx.random.randint(0, 20, (1, 12)))
    (kept,) = program.report.kept_float32
    assert kept.startswith(kind.__name__) and kept.endswith(" in layers.2")
    assert program.report.float16_share == {nn.GRU: 5 / 8, nn.LSTM: 2 / 10, nn.RNN: 2 / 4}[kind]
    assert mlxbridge.verify(program, model, mx.random.randint(0, 20, (1, 12)))


@each_layer
def test_the_graph_of_an_mlx_segment_is_stored_and_read_back(normal, kind):
    layer, x, arrays = layer_of(kind), normal(2, 4, 3), {}
    graph = from_json(json.loads(json.dumps(to_json(trace(layer, x), arrays))), arrays)
    assert kind.__name__ in {node.op for node in graph.nodes}
    assert_close(interpret(graph, [x])[0], hidden_of(layer(x)), 2e-3)


@each_layer
def test_beside_an_mlx_segment(normal, tmp_path, kind):
    layer, x = layer_of(kind), normal(4, 3)

    def invert(x):
        return mx.linalg.inv(hidden_of(layer(x)) + 3 * mx.eye(4), stream=mx.cpu)

    mlxbridge.convert(invert, x, precision="float32").save(tmp_path / "hybrid.mlxbridge")
    program = mlxbridge.load(tmp_path / "hybrid.mlxbridge")
    assert [segment.backend for segment in program.plan.segments] == ["coreml", "mlx"]
    assert_close(program(2 * x), np.asarray(invert(2 * x)), 2e-3)
