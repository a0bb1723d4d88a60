"""How weights are stored: once, quantised as MLX has them, or compressed."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

FORMATS = [("affine", bits, 64) for bits in (2, 3, 4, 6, 8)] + [
    ("mxfp4", 4, 32),
    ("mxfp8", 8, 32),
    ("nvfp4", 4, 16),
]


def tied_model(normal, **quantization):
    embedding = nn.Embedding(96, 128)
    embedding.weight = normal(96, 128)
    embedding = embedding.to_quantized(**quantization) if quantization else embedding
    return lambda ids: embedding.as_linear(embedding(ids).astype(mx.float32))


def weight_seen_by_coremltools(result):
    """Decoded by Apple's reader and Apple's definition of the op."""
    (linear,) = result.rebuilt[0].functions["main"].find_ops(op_type="linear")
    return linear.weight.op.materialized_val_inference()


@pytest.mark.parametrize(("mode", "bits", "group_size"), FORMATS)
def test_quantised_weights_keep_their_size_on_request(converted, normal, mode, bits, group_size):
    model = tied_model(normal, mode=mode, bits=bits, group_size=group_size)
    result = converted(model, mx.array([[3, 95, 0]]), compression="keep").check()
    (report,) = result.program.weights
    assert report.stored_bytes < 96 * 128 * ((4 if bits <= 4 else 8) + 64 / group_size) / 8 + 1500
    assert report.dense_bytes == pytest.approx(96 * 128 * 4, rel=0.02)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_coremltools_decodes_kept_weights_as_mlx_does(converted, normal, bits):
    packed = mx.quantize(normal(16, 128), bits=bits)
    result = converted(
        lambda x: mx.quantized_matmul(x, *packed, bits=bits), normal(2, 128), compression="keep"
    )
    np.testing.assert_allclose(
        weight_seen_by_coremltools(result), mx.dequantize(*packed, bits=bits), atol=1e-5
    )


def test_quantised_weights_are_expanded_for_the_neural_engine_by_default(converted, normal):
    result = converted(tied_model(normal, bits=4), mx.array([[3, 95]]), precision="float16").check(
        tolerance=3e-3
    )
    assert not [op for op in result.op_types if op.startswith("constexpr")]
    assert result.program.weights[0].stored_bytes == (96 * 128 + 96) * 2


@pytest.mark.parametrize("value", [0.75, 1e-3, 0.0])
def test_groups_of_equal_values_survive_float16(converted, normal, value):
    packed = mx.quantize(mx.concatenate([mx.full((2, 64), value), normal(2, 64) * 1e-3]))
    layer = converted(
        lambda x: mx.quantized_matmul(x, *packed), normal(3, 64), precision="float16", compression="keep"
    )
    layer.check(tolerance=3e-3)


@pytest.mark.parametrize(("compression", "worst"), [("int8", 0.01), ("palette6", 0.03)])
def test_a_large_weight_is_compressed_in_pieces(converted, normal, compression, worst):
    weight = normal(2101, 501)
    result = converted(lambda i: weight[i], mx.arange(2101), compression=compression)
    assert np.linalg.norm(result() - weight) / np.linalg.norm(weight) < worst


@pytest.mark.parametrize("compression", [None, "keep"])
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("tokens", [1, 5])
def test_quantised_experts(converted, normal, compression, transpose, tokens):
    packed = mx.quantize(normal(3, 64, 64))

    def products(x, chosen):
        gathered = mx.gather_qmm(x, *packed, rhs_indices=chosen, transpose=transpose)
        return [gathered, mx.quantized_matmul(x[:, None], *packed, transpose=transpose)]

    converted(products, normal(tokens, 2, 64), mx.arange(tokens) % 3, compression=compression).check()


@pytest.mark.parametrize("compression", [None, "keep"])
def test_a_quantised_matrix_that_is_not_transposed(converted, normal, compression):
    packed = mx.quantize(normal(64, 128), bits=8)
    converted(
        lambda x: mx.quantized_matmul(x, *packed, transpose=False, bits=8),
        normal(3, 64),
        compression=compression,
    ).check()


def test_equal_masks_are_written_once(converted, normal):
    def layers(x):
        for _ in range(4):
            x = mx.where(mx.array(np.tri(64, dtype=bool)), x, x.T * 2)
        return x

    result = converted(layers, normal(64, 64)).check()
    assert len({op.input("cond") for op in result.ops if op.type == "select"}) == 1


def test_weights_quantised_at_run_time_stay_in_mlx(converted, normal):
    converted(lambda x: mx.quantized_matmul(x, *mx.quantize(x)), normal(2, 64)).check(native=False)


@pytest.mark.parametrize(
    ("compression", "bits", "worst"),
    [("int8", 8, 0.01), ("palette8", 8, 0.01), ("palette6", 6, 0.03), ("palette4", 4, 0.11)],
)
def test_compression_reports_its_size_and_error(converted, normal, capfd, compression, bits, worst):
    weight = normal(63, 65)
    result = converted(lambda x: x @ weight.T, mx.eye(65), precision="float16", compression=compression)
    error = np.linalg.norm(result().T - weight) / np.linalg.norm(weight)
    (report,) = result.program.weights
    assert error < worst
    assert report.error == pytest.approx(error, rel=0.02)
    assert report.stored_bytes < weight.size * bits / 8 + 800
    assert report.dense_bytes == pytest.approx(weight.size * 2, rel=0.04)
    scales = [op.constant("y").reshape(-1, 1) for op in result.ops if op.type == "mul"] or [1]
    np.testing.assert_allclose(weight_seen_by_coremltools(result) * scales[0], result().T, atol=4e-3)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("compression", ["int8", "palette8"])
def test_compression_copes_with_zeros_and_infinities(converted, normal, compression):
    zeros, table = mx.zeros((64, 64)), mx.where(mx.eye(64), -mx.inf, normal(64, 64))
    pruned = normal(64, 64) * (mx.arange(64) % 2)[:, None]
    layers = converted(
        lambda x, i: [x @ zeros, x @ pruned.T, table[i]],
        normal(2, 64),
        mx.array([3]),
        compression=compression,
    )
    layers.check(tolerance=2e-2)


def test_compression_leaves_fourier_tables_alone(converted, normal):
    converted(mx.fft.rfft, normal(400), compression="palette4").check()


def test_an_unknown_compression_is_refused(converted, normal):
    with pytest.raises(ValueError, match="compression must be"):
        converted(mx.exp, normal(2), compression="int3")


def test_bfloat16_weights_convert_exactly(converted, normal):
    weight = normal(300, 300).astype(mx.bfloat16)
    converted(lambda x: x @ weight, mx.eye(300, dtype=mx.bfloat16)).check(weight, tolerance=0)
