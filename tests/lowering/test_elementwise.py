"""Real and complex functions against float64 NumPy and SciPy, special values included."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from scipy import special

EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    1e-6,
    -1e-6,
    0.3,
    0.999,
    7.0,
    -30.0,
    80.0,
    1e5,
    -1e20,
]
SPECIALS = np.array([*EDGES, np.inf, -np.inf, np.nan], np.float32)
ORACLES = {
    "erf": special.erf,
    "erfinv": special.erfinv,
    "sigmoid": special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    # MLX's sign of NaN is 0.
    "sign": lambda x: np.nan_to_num(np.sign(x)),
}


def reference(name, *inputs):
    with np.errstate(all="ignore"):
        wide = [x.astype(np.result_type(x, np.float64)) for x in inputs]
        result = (ORACLES.get(name) or getattr(np, name))(*wide)
        return result if result.dtype == bool else result.astype(inputs[0].dtype)


@pytest.mark.parametrize(
    "name",
    """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfinv exp expm1 floor isfinite
    isinf isnan log log10 log1p log2 negative reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan
    tanh""".split(),  # noqa: SIM905
)
def test_function_of_one(converted, name):
    converted(getattr(mx, name), mx.array(SPECIALS)).check(reference(name, SPECIALS), tolerance=0, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    """add arctan2 divide equal greater greater_equal less less_equal logaddexp maximum minimum multiply
    not_equal power subtract""".split(),  # noqa: SIM905
)
def test_function_of_two(converted, name):
    a, b = SPECIALS[:, None], SPECIALS[None]
    converted(getattr(mx, name), mx.array(a), mx.array(b)).check(
        reference(name, a, b), tolerance=0, rtol=1e-5
    )


def test_remainder_is_exact_for_large_quotients(converted):
    a = np.array([1.0, -1.0, 0.3, 6.0, 1e5, -123456.7, 3e9, 0.0, np.inf, np.nan], np.float32)[:, None]
    b = np.array([0.1, -0.1, 2 * np.pi, 3.0, -1.0, 0.0, np.inf, -np.inf], np.float32)
    converted(mx.remainder, mx.array(a), mx.array(b)).check(
        reference("remainder", a, b), tolerance=0, rtol=1e-6
    )


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize(
    ("fn", "x", "expected", "rtol"),
    [
        (nn.softplus, [10.0, 11.0, 20.0], [10, 11, 20], 1e-4),
        (nn.softplus, [-7.0, -9.0], np.logaddexp([-7, -9], 0), 2e-3),
        (mx.logsumexp, [8.0] * 32, 11.466, 1e-3),
        (mx.logsumexp, [-np.inf] * 3, -np.inf, 0),
        (mx.logsumexp, [0.0] * 70_000, np.log(70_000), 1e-3),
        (lambda x: mx.log(mx.softmax(x)), [0.0, -30.0], [0, -30], 1e-4),
        (lambda x: 2**x, [3.0, -1.0], [8, 0.5], 0),
        (lambda x: mx.array([2.0, 2.0]) ** x, [3.0, -1.0], [8, 0.5], 0),
        (lambda x: x**3, [-3.0, 2.0], [-27, 8], 0),
        (lambda x: x // 1, [1.5, -1.5], [1, -2], 0),
        (lambda x: x / 1e9, [3e4], [3e-5], 1e-3),
        (lambda x: 1 / x, [1e-3], [1e3], 1e-3),
        (mx.mean, [30.0] * 100_000, 30, 1e-3),
        (mx.round, [0.5, 1.5, 2.5, -0.5, -1.5], [0, 2, 2, 0, -2], 0),
    ],
)
def test_values_that_converters_get_wrong(converted, fn, x, expected, rtol, precision):
    converted(fn, mx.array(x), precision=precision).check(np.float32(expected), tolerance=0, rtol=rtol)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_a_narrowing_cast_rounds(converted, normal, dtype):
    x = mx.concatenate([normal(2000) * 100, mx.array([1 + 2**-8, 1 + 3 * 2**-8, np.inf, 0])])
    converted(lambda x: x.astype(dtype).astype(mx.float32), x).check(tolerance=0)


@pytest.mark.parametrize(
    "name",
    """abs arccos arcsin arcsinh arctan arctanh conj cos cosh exp log log1p log2 negative rsqrt sign sin sinh
    sqrt square tan tanh""".split(),  # noqa: SIM905
)
def test_complex_function(converted, name):
    parts = [-3.0, -0.7, -1e-3, 0.2, 1.3, 9.0]
    z = np.array([complex(*pair) for pair in itertools.product(parts, parts)], np.complex64)
    expected = reference(name, z)
    converted(getattr(mx, name), mx.array(z)).check(
        expected.real if name == "abs" else expected, 0, rtol=2e-5
    )


def test_complex_magnitudes_and_quotients_do_not_overflow_float16(converted):
    z = mx.array([3000 + 4000j, 1e-3j, -500 + 1j])
    converted(lambda z: [abs(z), 700j / (z + 1), mx.sqrt(z)], z, precision="float16").check(
        None, 0, rtol=4e-3
    )


def test_complex_values_cross_the_boundary_in_both_directions(converted, normal):
    z = normal(2, 1, 3, 2, 2) + 1j * normal(2, 1, 3, 2, 2)
    gradient = mx.grad(lambda z: (z.real**2 + z.imag**2).sum())
    converted(
        lambda z: [mx.conj(z), gradient(z), z**2.5, z.view(mx.float32), z.real.view(mx.complex64)], z
    ).check()


def in_a_trunk(norm, width):
    """Between two layers that change nothing, and so in float16."""
    identity = mx.eye(width)
    return lambda x: norm(x @ identity) @ identity


RMS_ROWS = {
    "one large value": [0.0] * 1023 + [100.0],
    "zeros": [0.0] * 64,
    "near 3000": np.linspace(2900, 3100, 64),
    "ordinary values beside a huge one": [30_000.0, *np.linspace(-2, 2, 575)],
    "as small as epsilon's root": np.linspace(-1e-3, 1e-3, 64),
}


@pytest.mark.parametrize("eps", [1e-5, 1e-6, 1e-20])
@pytest.mark.parametrize("row", RMS_ROWS)
def test_rms_norm_survives_float16(converted, row, eps):
    x = np.array(RMS_ROWS[row])
    norm = converted(
        in_a_trunk(nn.RMSNorm(len(x), eps), len(x)), mx.array(x, mx.float32), precision="float16"
    )
    norm.check(x / np.sqrt(np.mean(x * x) + eps), tolerance=1e-7, rtol=4e-3)
    assert norm.op_types.count("cast") == 2


@pytest.mark.parametrize("eps", [1e-5, 1e-8, 1e-12])
def test_layer_norm_survives_float16(converted, normal, eps):
    x = mx.stack([normal(64) * 3000, mx.full(64, 2.0), normal(64) * 1e-2])
    converted(in_a_trunk(nn.LayerNorm(64, eps), 64), x, precision="float16").check(tolerance=3e-3)


def test_complex_order_reductions_and_scans(converted, normal):
    def everything(z, lib=mx):
        other = z[::-1]
        return [
            *(z == other, z != other, z < other, z >= other, lib.maximum(z, other), lib.minimum(z, other)),
            *(z.sum(0), z.prod(1), z.max(), z.min(0), z.any(), z.cumsum(1), z.cumprod(1), z**3, z @ z.T),
        ]

    z = mx.round(normal(3, 5)) + 1j * mx.round(normal(3, 5))
    converted(everything, z).check(everything(np.asarray(z), np))
    converted(lambda z: mx.cumprod(z, 1, reverse=True, inclusive=False), z).check()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: mx.sort(x + 1j), "complex"),
        (lambda x: (x + 1j).at[mx.array([0, 0])].multiply(2j), "complex"),
        (
            lambda x: (
                x.astype(mx.float64, stream=mx.cpu).sum(stream=mx.cpu).astype(mx.float32, stream=mx.cpu)
            ),
            "float64",
        ),
        (lambda x: x.view(mx.int32), "bits of float32"),
    ],
)
def test_what_core_ml_cannot_express_runs_in_mlx(converted, normal, fn, reason):
    assert reason in converted(fn, normal(6)).check(native=False).segments[0].why
