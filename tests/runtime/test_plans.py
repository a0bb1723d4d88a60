from functools import partial

import mlx.core as mx
import pytest

import mlxbridge
from mlxbridge import ConversionError

A, B, FRESH = mx.random.normal((3, 16, 16), key=mx.random.key(0)) / 4
VOLUME = mx.random.normal((1, 4, 5, 5, 2), key=mx.random.key(1))
FILTERS = mx.random.normal((3, 2, 2, 2, 2), key=mx.random.key(2))


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The reference is plain MLX, whose float32 matrix products a GPU may round."""
    with mx.stream(mx.cpu):
        yield


def solve(a, b):
    return mx.linalg.solve(a + 4 * mx.eye(16), b, stream=mx.cpu)


def doubled(x):
    kernel = mlxbridge.metal_kernel(
        "double", ["x"], ["y"], "uint i = thread_position_in_grid.x; y[i] = 2 * x[i];"
    )
    launch = {"grid": (x.size, 1, 1), "threadgroup": (32, 1, 1)}
    return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch)[0]


PLANS = {
    "neighbours of a solve": (lambda x: mx.tanh(solve(x @ A, x) @ B), "coreml mlx coreml"),
    "neighbours of a kernel": (lambda x: doubled(x @ A) @ B, "coreml mlx coreml"),
    "parallel branches": (lambda x: solve(x @ A, x) @ A + solve(x @ B, x) @ B, "coreml mlx coreml"),
    "work that can wait": (lambda x: x @ A + mx.linalg.qr(x, stream=mx.cpu)[1], "mlx coreml"),
    "a small island": (lambda x: solve(mx.sin(solve(x @ A, x)), x) @ B, "coreml mlx coreml"),
    "constant and passed outputs": (lambda x: mx.stack([solve(x, x) @ A, x, B]), "mlx coreml"),
    "solve itself": (partial(mx.linalg.solve, B, stream=mx.cpu), "mlx"),
    "a constant solve": (lambda x: x @ solve(A, B), "coreml"),
}


@pytest.mark.parametrize("name", PLANS)
def test_plan(name, tmp_path):
    fn, backends = PLANS[name]
    mlxbridge.convert(fn, A, precision="float32").save(tmp_path / "m.mlxbridge")
    program = mlxbridge.load(tmp_path / "m.mlxbridge", allow_kernels=True)
    assert [segment.backend for segment in program.plan.segments] == backends.split()
    assert mx.allclose(program(FRESH), fn(FRESH), atol=1e-5)


def test_a_hybrid_function_returns_constants_inputs_and_repeats():
    def fn(x):
        y = solve(x, x) @ A
        return y, x, B, y, mx.ones((64, 64))

    results = mlxbridge.convert(fn, A, precision="float32")(FRESH)
    assert all(mx.allclose(y, e, atol=1e-5) for y, e in zip(results, fn(FRESH), strict=True))


@pytest.mark.parametrize("convolve", [mx.conv3d, mx.conv_transpose3d])
def test_a_convolution_needs_constant_weights(convolve):
    assert not mlxbridge.convert(lambda x: convolve(x, FILTERS), VOLUME).plan.is_hybrid
    (segment,) = mlxbridge.convert(convolve, VOLUME, FILTERS).plan.segments
    assert (segment.backend, segment.ops) == ("mlx", ["Convolution"])


def test_a_hybrid_plan_says_why_and_is_no_package(tmp_path):
    program = mlxbridge.convert(lambda x: mx.linalg.qr(mx.sin(solve(x @ A, x)), stream=mx.cpu)[1], A)
    why = program.plan.segments[1].why
    assert "solve" in why and "QRF" in why and "too little work" in why
    with pytest.raises(ConversionError, match=r"solve.*QRF.*m\.mlxbridge"):
        program.save(tmp_path / "m.mlpackage")
    assert not list(tmp_path.iterdir())


def test_a_stored_kernel_needs_consent(tmp_path):
    mlxbridge.convert(doubled, A).save(tmp_path / "m.mlxbridge")
    with pytest.raises(mlxbridge.MLXBridgeError, match=r"holds code.*double.*allow_kernels"):
        mlxbridge.load(tmp_path / "m.mlxbridge")


def test_a_function_without_inputs_stays_in_mlx():
    program = mlxbridge.convert(lambda: A + 1)
    assert program.plan.is_hybrid
    assert mx.array_equal(program(), A + 1)


def test_a_solve_inside_a_partial_is_refused_with_the_remedy():
    solve = partial(mx.linalg.solve, stream=mx.cpu)
    with pytest.raises(mlxbridge.ConversionError, match="call that directly"):
        mlxbridge.convert(lambda a: solve(a, a), mx.eye(4))
