import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity import Case, assert_close, on_path, parity, wide

import mlxbridge
from mlxbridge import ops
from mlxbridge.common import tables
from mlxbridge.common.sums import long_sum
from mlxbridge.reference import ops as reference

RNG = np.random.default_rng(0)
EAGER = ("portable", "cpu", "emulator", "cuda", "metal")


def noise(*shape):
    return RNG.standard_normal(shape)


def norm_case(*shape):
    z = noise(*shape) + 1j * noise(*shape)
    return Case(f"norm {shape}", ops.complex_norm_sq, reference.complex_norm_sq, (z,), ["complex_norm_sq"])


def resize_case(shape, size, dtype=mx.float32):
    return Case(
        f"interpolate {shape} to {size}",
        lambda x: ops.interpolate1d(x, size),
        lambda x: reference.interpolate1d(x, size),
        (noise(*shape),),
        ["sparse_map"],
        dtype,
    )


def codebook_case(shape, codes, metric, dtype=mx.float32):
    return Case(
        f"codebook {metric} {shape} in {codes}",
        lambda x, c: ops.vector_quantize(x, c, metric)[1],
        lambda x, c: reference.vector_quantize(x, c, metric)[1],
        (noise(*shape), noise(codes, shape[-1])),
        ["nearest_code"],
        dtype,
    )


SCALES = np.array([0.125, 0.25, 0.5])
CASES = [
    norm_case(),
    norm_case(7),
    norm_case(3, 700),
    resize_case((1,), 7),
    resize_case((8,), 1),
    resize_case((3, 3, 70), 333),
    resize_case((2, 333), 70, mx.bfloat16),
    codebook_case((1,), 7, "l2"),
    codebook_case((3, 7, 5), 300, "l2"),
    codebook_case((9, 8), 40, "cosine", mx.float16),
    Case(
        "quantize per channel",
        lambda x: ops.fake_quantize(x, SCALES, bits=4, axis=1),
        lambda x: reference.fake_quantize(x, SCALES, bits=4, axis=1),
        (noise(2, 3, 500),),
        ["fake_quantize"],
        grad=(),
    ),
    Case(
        "quantize with its own scales",
        lambda x: ops.fake_quantize(x, bits=3, axis=-1),
        lambda x: reference.fake_quantize(x, bits=3, axis=-1),
        (noise(5, 7),),
        ["fake_quantize"],
        grad=(),
    ),
    Case(
        "quantize ties",
        lambda x: ops.fake_quantize(x, 0.5),
        lambda x: np.array([0.5, -0.5, 1.5, -1.5, 0, 63.5]),
        (np.array([0.25, -0.25, 1.25, -1.25, 0.2, 99]),),
        ["fake_quantize"],
        mx.bfloat16,
        grad=(),
    ),
]


@parity(CASES)
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("path", EAGER)
def test_quantize_edge_values(path):
    x = np.array([0.49999997, np.nan, np.inf, -np.inf, 3e38, 2.5, 0, 0], np.float32)
    with on_path(path):
        assert_close(ops.fake_quantize(x, 1.0), [0, np.nan, 127, -127, 127, 3, 0, 0], 0)
        assert_close(ops.fake_quantize(np.zeros(8)), np.zeros(8), 0)


@pytest.mark.parametrize("path", EAGER)
def test_straight_through_gradients(path):
    x = mx.array([-9.0, -3.0, 0.25, 1.75, 3.25, 0, 0, 0])

    def gradients(scale, ste):
        return mx.grad(lambda x, s: ops.fake_quantize(x, s, 3, ste=ste).sum(), argnums=(0, 1))(x, scale)

    with on_path(path):
        assert_close(gradients(mx.array(1.0), "identity")[0], np.ones(8), 0)
        to_x, to_scale = gradients(mx.array(1.0), "clipped")
        assert_close(to_x, [0, 1, 1, 1, 0, 1, 1, 1], 0)
        assert to_scale.item() == -3 + 0 - 0.25 + 0.25 + 3
        assert_close(mx.grad(lambda x: ops.fake_quantize(x, ste="clipped").sum())(x), np.ones(8), 0)


@pytest.mark.parametrize("path", EAGER)
def test_codebook_ties_offsets_and_nan(path):
    codebook = RNG.integers(0, 3, (300, 3)) + 30000.0
    x = RNG.integers(0, 5, (21, 3)) / 2 + 30000
    with on_path(path):
        indices, _ = ops.vector_quantize(x, codebook)
        assert indices.dtype == mx.int32
        assert indices.tolist() == reference.vector_quantize(x, codebook)[0].tolist()
        codebook[0] = x[0] = np.nan
        assert ops.vector_quantize(x, codebook)[0].tolist() == [
            0,
            *reference.vector_quantize(x[1:], codebook[1:])[0] + 1,
        ]


@pytest.mark.parametrize("path", ["portable", "cpu"])
def test_codebook_memory_does_not_grow_as_rows_times_codes(path):
    x, codebook = mx.array(noise(16000, 1), mx.float32), mx.array(noise(4096, 1), mx.float32)
    # On the CPU, since a GPU frees temporaries only after each batch of launches.
    with mx.stream(mx.cpu), on_path(path):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(ops.vector_quantize(x, codebook))
    assert mx.get_peak_memory() - before < 16000 * 4096 * 4 / 3


@given(length=st.integers(1, 40), size=st.integers(1, 40), corners=st.booleans())
def test_interpolation_positions(length, size, corners):
    x = np.random.default_rng(size).standard_normal(length).astype(np.float32)
    for mode in ("linear", "nearest"):
        assert_close(
            ops.interpolate1d(x, size, mode, corners), reference.interpolate1d(x, size, mode, corners), 1e-6
        )


@pytest.mark.parametrize("path", ["portable", "cpu"])
def test_interpolation_of_long_and_spoiled_signals(path):
    x = noise(300_001).astype(np.float32)
    with on_path(path):
        assert_close(ops.interpolate1d(x, 70_001), reference.interpolate1d(x, 70_001), 1e-6)
        assert_close(ops.interpolate1d([1, np.nan, np.inf], 5), [1, np.nan, np.nan, np.nan, np.inf], 0)


def test_vmap_and_compile():
    x, codebook = mx.array(noise(3, 4, 5), mx.float32), mx.array(noise(9, 5), mx.float32)
    for function, expected in [
        (
            lambda x: ops.vector_quantize(x, codebook)[0],
            reference.vector_quantize(wide(x), wide(codebook))[0],
        ),
        (lambda x: ops.fake_quantize(x, 0.25), reference.fake_quantize(wide(x), 0.25)),
        (lambda x: ops.interpolate1d(x, 9), reference.interpolate1d(wide(x), 9)),
        (lambda x: ops.complex_norm_sq(x + 2j * x), 5 * wide(x) ** 2),
    ]:
        assert_close(mx.vmap(function)(x), expected, 1e-6)
        assert_close(mx.compile(function)(x), expected, 1e-6)


def test_the_gradient_of_the_norm_converts():
    z = mx.array(noise(5) + 1j * noise(5), mx.complex64)
    program = mlxbridge.convert(mx.grad(lambda z: ops.complex_norm_sq(z).sum()), z, precision="float32")
    assert [segment.backend for segment in program.plan.segments] == ["coreml"]
    assert_close(program(z), 2 * wide(z), 1e-6)


def test_empty_input():
    assert ops.vector_quantize(np.zeros((0, 3)), np.ones((2, 3)))[1].shape == (0, 3)
    assert ops.fake_quantize(np.zeros((0, 3)), axis=1).shape == (0, 3)
    assert ops.interpolate1d(np.zeros((0, 3)), 5).shape == (0, 5)
    assert ops.complex_norm_sq(np.zeros(0, complex)).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.fake_quantize([1.0], bits=1), "bits"),
        (lambda: ops.fake_quantize([1.0], 0.0), "positive"),
        (lambda: ops.fake_quantize([1.0, 2.0], [1.0, 2.0]), "channel"),
        (lambda: ops.fake_quantize([1.0], ste="soft"), "ste"),
        (lambda: ops.vector_quantize(np.ones(3), np.ones((2, 4))), "width"),
        (lambda: ops.vector_quantize(np.ones(3), np.ones((0, 3))), "non-empty"),
        (lambda: ops.vector_quantize(np.ones(3), np.ones((2, 3)), "l1"), "metric"),
        (lambda: ops.interpolate1d([1.0], 0), "size"),
        (lambda: ops.interpolate1d([], 3), "at least one"),
        (lambda: ops.interpolate1d([1.0], 3, "cubic"), "mode"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_long_sum():
    x = RNG.uniform(100, 101, (300_007, 2)).astype(np.float32)
    assert_close(long_sum(mx.array(x), 0), x.sum(0, dtype=np.float64), 1e-6)


def test_tables_are_built_once_and_bounded_in_bytes():
    built = []

    @tables.cached
    def table(key):
        built.append(key)
        return np.empty(tables.BUDGET_BYTES // 3, np.uint8)

    for key in "ababcab":
        table(key)
    assert "".join(built) == "abcab"
