import threading
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD

import mlxbridge
from mlxbridge import ConversionError
from mlxbridge.capture import trace
from mlxbridge.graph import interpret
from mlxbridge.op import Op

invert = mx.bitwise_invert
normal = mx.random.normal  # as if imported by name
X, FRESH = mx.random.normal((2, 4, 64), key=mx.random.key(0))


def ops(fn, *inputs):
    return [node.label for node in trace(fn, *inputs or (X,)).nodes]


def assert_same(fn):
    assert mx.allclose(interpret(trace(fn, X), [FRESH])[0], fn(FRESH), atol=1e-5)


@mx.custom_function
def rounded(x):
    return mx.round(x)


@rounded.vjp
def _(x, cotangent, output):
    return cotangent * (3 + x)


@rounded.jvp
def _(x, tangent):
    return 5 * tangent


@mx.custom_function
def ranked(x, gain, power, shift):
    return x * gain + shift, x**power, x.argmax()


@ranked.vjp
def _(primals, cotangents, outputs, shift):
    return cotangents[0] * outputs[1] + cotangents[1], (cotangents[0] * shift).sum(0), None


def with_rule(body):
    custom = mx.custom_function(body)
    custom.vjp(lambda x, cotangent, output: cotangent)
    return custom


def bent(x):
    return mx.sin(mx.fast.rms_norm(x, None, 1e-5)).sum()


TRANSFORMED = {
    "grad": mx.grad(bent),
    "second grad": mx.grad(lambda x: mx.grad(bent)(x).square().sum()),
    "jvp": lambda x: mx.jvp(bent, [x], [x * x])[1][0],
    "grad of logcumsumexp": mx.grad(lambda x: mx.sin(x.logcumsumexp(1, reverse=True)).sum()),
    "mapped logcumsumexp": mx.vmap(lambda x: mx.logcumsumexp(x, inclusive=False)),
    "vmap": mx.vmap(bent),
    "compile": mx.compile(bent),
    "compile of constants": lambda x: x + nn.softplus(X),
    "checkpoint": mx.checkpoint(bent),
    "grad of checkpoint": mx.grad(mx.checkpoint(bent)),
    "custom function": rounded,
    "custom gradient": mx.grad(lambda x: mx.sin(rounded(x)).sum()),
    "custom gradient of a weight": lambda x: mx.grad(lambda w: (x @ rounded(w).T).square().mean())(X),
    "chained custom gradients": mx.grad(
        lambda x: (rounded(rounded(x) * x) * rounded(X) * rounded(x[0, 0])).mean()
    ),
    "custom gradient beside pooling": mx.grad(
        lambda x: nn.MaxPool1d(3, 2)(rounded(x[..., None]) + X[0, 0]).sum()
    ),
    "custom gradient of several arrays": mx.grad(lambda x: mx.sin(ranked(x, x[0], 2.0, shift=X)[0]).sum()),
    "second custom gradient": mx.grad(lambda x: mx.grad(lambda y: rounded(y).sum())(x).square().sum()),
    "closure of a custom function": mx.grad(lambda x: (x * with_rule(lambda y: x * y)(X)).sum()),
    "custom jvp": lambda x: mx.jvp(rounded, [x], [x])[1][0],
    "mapped custom gradient": mx.vmap(mx.grad(lambda x: mx.sin(rounded(x)).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformed_functions(name):
    assert_same(TRANSFORMED[name])


def test_layers_are_recognised_with_their_paths():
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Sequential(nn.RMSNorm(8, 0.25), nn.LayerNorm(8)))
    nodes = trace(model, X.reshape(2, 2, 64)).nodes
    assert list(map(str, nodes)) == [
        "Linear in layers.0",
        "Maximum in layers.1",
        "RMSNorm in layers.2.layers.0",
        "LayerNorm in layers.2.layers.1",
    ]
    assert nodes[2].attrs == {"eps": 0.25}


def test_a_product_that_is_also_returned_keeps_its_bias_apart():
    assert ops(lambda x: [(y := x @ X.T), y + X[0, :4]]) == ["Linear", "Add"]


def test_quantised_embedding_is_a_lookup_in_a_table():
    assert ops(nn.QuantizedEmbedding(10, 64), mx.array([1, 2])) == ["Dequantize", "Gather", "Reshape"]


def test_an_op_marks_its_own_arithmetic_only():
    decay = Op("decay", lambda x: (mx.exp(x),), float32=True)
    nodes = trace(lambda x: mx.cos(decay(mx.sin(x))[0]), X).nodes
    assert [(str(node), node.float32) for node in nodes] == [
        ("Sin", False),
        ("Exp in decay", True),
        ("Cos", False),
    ]
    nodes = trace(lambda x: mx.cos(mx.vmap(lambda row: decay(row)[0])(mx.sin(x))), X).nodes
    assert [node.float32 for node in nodes] == [False, True, False]


def test_a_function_imported_by_name():
    assert ops(lambda x: invert(x.astype(mx.int32))) == ["AsType", "BitwiseBinary(xor)"]
    assert invert is mx.bitwise_invert


def test_weights_that_are_only_cast_up_stay_narrow():
    layer = nn.Linear(64, 64)
    layer.set_dtype(mx.bfloat16)
    mx.eval(layer.parameters())
    layer.set_dtype(mx.float32)
    weight = trace(layer, X).nodes[0].inputs[1]
    assert (weight.dtype, weight.data.dtype) == (mx.float32, mx.bfloat16)
    assert_same(layer)


def attention_block(fast, x):
    x = fast.layer_norm(fast.rms_norm(x, None, 0.1), X[0], None, 0.2).reshape(1, 2, 2, 64)
    x = fast.rope(x, 32, traditional=True, base=1e6, scale=0.5, offset=3)
    x = fast.rope(x, 64, traditional=False, base=None, scale=1.0, offset=0, freqs=X[1, :32].abs() + 1)
    x = fast.scaled_dot_product_attention(x, x[:, :1], x[:, 1:], scale=0.3, mask="causal")
    return fast.scaled_dot_product_attention(x, x, x, scale=0.2, mask=X[:2, :2] > 0, sinks=X[2, :2])


def test_every_device_gives_the_same_graph():
    traced = ops(partial(attention_block, mx.fast))
    with mx.stream(mx.cpu):
        assert ops(partial(attention_block, mx.fast)) == traced
    assert traced[:2] == ["RMSNorm", "LayerNorm"]


def test_ops_that_stay_fused_on_a_gpu_are_decomposed():
    """A function from mx.import_function has them, as does one that holds MLX's own functions."""
    fn = partial(attention_block, SimpleNamespace(**vars(mx.fast)))
    assert not {"RoPE", "ScaledDotProductAttention"} & set(ops(fn))
    assert_same(fn)


def test_lazy_constants(tmp_path):
    mx.save(tmp_path / "w.npy", X)
    loaded, drawn = mx.load(tmp_path / "w.npy"), mx.random.normal((64,))
    assert_same(lambda x: x * drawn)
    assert_same(lambda x: x * loaded)


def test_in_place_arithmetic_on_an_input():
    def fn(x):
        x += 1
        return x * x

    assert mx.allclose(interpret(trace(fn, X), [FRESH])[0], (FRESH + 1) ** 2)


def test_imported_function(tmp_path):
    mx.eval(X)
    mx.export_function(str(tmp_path / "f.mlxfn"), lambda x: mx.mean(x, 0) @ X.T, FRESH, shapeless=True)
    imported = mx.import_function(str(tmp_path / "f.mlxfn"))
    assert mx.allclose(interpret(trace(imported, X), [FRESH])[0], FRESH.mean(0) @ X.T, atol=1e-5)


@pytest.mark.parametrize("make", [mx.fast.metal_kernel, mlxbridge.metal_kernel])
def test_a_kernel_keeps_its_template_header_and_init_value(make):
    source = "uint i = thread_position_in_grid.x;\nout[i] = twice(T(a[i])) + N + a_shape[0] + F;"
    kernel = make(
        "my_kernel", ["a"], ["out"], source, "template <typename U> U twice(U v) { return 2 * v; }\n"
    )

    def fn(x):
        launch = {"grid": (3, 1, 1), "threadgroup": (3, 1, 1), "init_value": 7.0}
        template = [("T", mx.float32), ("N", 5), ("F", True)]
        return kernel(inputs=[x], output_shapes=[(4,)], output_dtypes=[x.dtype], template=template, **launch)

    graph = trace(fn, X)
    assert str(graph.nodes[0]) == "CustomKernel(my_kernel)"
    assert mx.allclose(interpret(graph, [FRESH])[0], mx.concatenate([2 * FRESH[0, :3] + 10, mx.array([7.0])]))


def test_kernels_as_a_custom_function_and_its_gradient():
    def scaled(x, factor):
        source = f"uint i = thread_position_in_grid.x; y[i] = {factor} * x[i];"
        launch = {"grid": (x.size, 1, 1), "threadgroup": (32, 1, 1)}
        kernel = mlxbridge.metal_kernel("scale", ["x"], ["y"], source)
        return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch)[0]

    doubled = mx.custom_function(lambda x: scaled(x, 2))
    doubled.vjp(lambda x, cotangent, output: scaled(cotangent, 3))
    graph = trace(mx.grad(lambda x: mx.sin(doubled(x)).sum()), X)
    assert mx.allclose(interpret(graph, [FRESH])[0], 3 * mx.cos(2 * FRESH), atol=1e-5)


def test_a_gradient_stays_one_beside_a_function_that_was_imported_by_name():
    running_total = mx.logcumsumexp

    def fn(x):
        return running_total(x, -1) + mx.grad(lambda x: mx.sin(x).sum())(x)

    assert mx.allclose(interpret(trace(fn, X), [FRESH])[0], fn(FRESH), atol=1e-5)


def test_control_flow_on_data_is_refused_with_its_line():
    with pytest.raises(ConversionError, match=r"test_capture.py:\d+.*control flow"):
        trace(lambda x: x if x.sum() > 0 else -x, X)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x + mx.random.normal(x.shape), r"draws random numbers at \S+test_capture.py:\d+, "),
        (lambda x: x + normal(x.shape), r"draws random numbers at \S+test_capture.py:\d+, "),
        (lambda x: x + mx.array(np.random.default_rng().random(64)), "differs from call to call"),
        (nn.Sequential(nn.Dropout(0.5)), r"dropout.py:\d+, in layers.0, .*training mode: call \.eval\(\)"),
    ],
)
def test_random_draws_are_refused(fn, message):
    with pytest.raises(ConversionError, match=message):
        trace(fn, X)


class Counter(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.total, self.step = mx.ones(()), step

    def __call__(self, x):
        self.total += self.step(x)
        return x * self.total


@pytest.mark.parametrize("step", [mx.sum, lambda x: 1])
def test_changing_state_is_refused(step):
    counter = Counter(step)
    with pytest.raises(ConversionError, match=r"overwrites Counter\.total"):
        trace(counter, X)
    assert counter.total.item() >= 1


def test_batch_norm_in_training_is_refused_and_keeps_its_statistics():
    norm = nn.BatchNorm(64)
    with pytest.raises(ConversionError, match=r"running_mean.*training mode"):
        trace(norm, X)
    assert not norm.running_mean.any()
    assert_same(norm.eval())


def test_a_module_that_is_updated_from_inputs_keeps_its_weights():
    layer = nn.Linear(64, 4, bias=False)
    before = layer.weight.tolist()
    assert ops(lambda w, x: layer.update({"weight": w})(x), X, FRESH) == ["Transpose", "Matmul"]
    assert layer.weight.tolist() == before


def test_a_training_step_is_refused_and_leaves_the_weights():
    layer, optimiser = nn.Linear(64, 4), SGD(0.1)
    before = layer.weight.tolist()

    def step(x):
        loss, gradients = nn.value_and_grad(layer, lambda: layer(x).sum())()
        optimiser.update(layer, gradients)
        return loss

    with pytest.raises(ConversionError, match=r"overwrites Linear\.weight"):
        trace(step, X)
    assert layer.weight.tolist() == before


def test_paths_start_at_the_model_of_which_a_function_calls_parts():
    model = nn.Sequential(nn.Sequential(nn.Linear(64, 4)), nn.Linear(4, 2), nn.Linear(2, 2))

    def apply(layer, x):
        return layer(x)

    graph = trace(lambda x: apply(model.layers[1], model.layers[0](x)), X)
    assert [node.path for node in graph.nodes] == ["layers.0.layers.0", "layers.1"]
    assert [node.path for node in trace(model.layers[0], X).nodes] == ["layers.0"]


def test_paths_from_a_method_and_from_separate_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(64, 64)

        def encode(self, x):
            return self.encoder(x)

    model, head = Model(), nn.Sequential(nn.Tanh())
    assert [node.path for node in trace(lambda x: head(model.encode(x)), X).nodes] == [
        "encoder",
        "Sequential.layers.0",
    ]


def test_gradients_of_a_modules_parameters():
    model = nn.Sequential(nn.Linear(64, 4), nn.LayerNorm(4))
    step = nn.value_and_grad(model, lambda x: model(x)[:, 0].sum())
    assert_same(lambda x: step(x)[1]["layers"][0]["weight"])


def test_tracing_does_not_disturb_another_thread_and_leaves_mlx_as_it_was():
    real, seen = mx.linalg.solve, []

    def elsewhere():
        seen.append(mx.linalg.solve(2 * mx.eye(2), mx.ones(2), stream=mx.cpu).tolist())
        seen.append(mx.grad(lambda x: rounded(x).sum())(mx.ones(1)).tolist())

    def fn(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return -x

    assert ops(fn) == ["Negative"]
    assert seen[:2] == [[0.5, 0.5], [4.0]]
    assert mx.linalg.solve is real
