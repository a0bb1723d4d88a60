"""Every primitive in the installed MLX's headers is lowered, resolved before lowering, or run in MLX."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlxbridge.lowering.table import COMPLEX_RULES, IN_MLX, RULES


def gradient(fn):
    return mx.grad(lambda x: mx.sin(fn(x)).sum())


def attention(x):
    return mx.fast.scaled_dot_product_attention(*[x[None, None]] * 3, scale=0.1, mask="causal")


def doubled_gradient():
    fn = mx.custom_function(lambda x: x * x)
    fn.vjp(lambda x, cotangent, y: 4 * x * cotangent)
    return gradient(fn)


def gated_delta(x):
    q, gate = x.reshape(1, 4, 1, 32) / 8, mx.sigmoid(x[None, :, :1])
    return mx.fast.gated_delta_update(q, q, q, gate, gate)[0]


def cross_entropy(x):
    return mx.fast.cross_entropy(x, mx.array([0, 5, 31, 2]))


def identity(collective):
    """With one process, which is all that a converted program has."""
    return lambda x: collective(x) + 1


# Tracing folds these, or rewrites them as primitives that are in the table. Each has a function of a
# [4, 32] array that makes it, or would on a GPU.
RESOLVED = {
    "AddMM": lambda x: mx.addmm(x[:, :4], x, x.T, 2.0, 0.5),
    "AllGather": identity(mx.distributed.all_gather),
    "AllReduce": identity(mx.distributed.all_sum),
    "Arange": lambda x: x + mx.arange(32),
    "BitwiseInvert": lambda x: ~x.astype(mx.int32),
    "BroadcastAxes": lambda x: mx.compile(lambda x: x[None] @ mx.stack([x.T, x.T]), shapeless=True)(x),
    "Compiled": lambda x: mx.compile(lambda x: mx.exp(x) * x + 1)(x),
    "Contiguous": lambda x: mx.contiguous(x.T),
    "Copy": lambda x: mx.array(x).__copy__() + 1,
    "CrossEntropy": cross_entropy,
    "CrossEntropyVJP": gradient(cross_entropy),
    "CustomTransforms": doubled_gradient(),
    "Depends": lambda x: mx.depends(x + 1, x * 2),
    "ExpandDims": lambda x: x[None],
    "Flatten": lambda x: x.flatten(),
    "Full": lambda x: mx.full((3, 4, 32), x),
    "GatedDeltaUpdate": gated_delta,
    "GatedDeltaUpdateVJP": gradient(gated_delta),
    "LayerNormVJP": gradient(lambda x: mx.fast.layer_norm(x, x[0], x[1], 1e-5)),
    "NumberOfElements": lambda x: mx.compile(lambda x: x.mean(0), shapeless=True)(x),
    "RMSNormVJP": gradient(lambda x: mx.fast.rms_norm(x, x[0], 1e-5)),
    "ReduceScatter": identity(mx.distributed.sum_scatter),
    "RoPE": lambda x: mx.fast.rope(x[None], 16, traditional=True, base=1e6, scale=0.5, offset=3),
    "ScaledDotProductAttention": attention,
    "ScaledDotProductAttentionVJP": gradient(attention),
    "Squeeze": lambda x: x[:1].squeeze(0),
    "StopGradient": lambda x: mx.stop_gradient(x) + 1,
    "Unflatten": lambda x: mx.unflatten(x, 1, (4, 8)),
}


def solvable(x):
    return x @ x.T + mx.eye(4)


STAYS_IN_MLX = {
    "Cholesky": lambda x: mx.linalg.cholesky(solvable(x), stream=mx.cpu),
    "ConvertFP8": lambda x: mx.from_fp8(mx.to_fp8(x), mx.float32),
    "Eig": lambda x: mx.linalg.eigvals(solvable(x), stream=mx.cpu).sum(),
    "Eigh": lambda x: mx.linalg.eigvalsh(solvable(x), stream=mx.cpu),
    "Inverse": lambda x: mx.linalg.inv(solvable(x), stream=mx.cpu),
    "LUF": lambda x: mx.linalg.solve(solvable(x), x, stream=mx.cpu),
    "QQMatmul": lambda x: mx.qqmm(x[:1], *mx.quantize(x, mode="mxfp8"), mode="mxfp8"),
    "QRF": lambda x: mx.linalg.qr(solvable(x), stream=mx.cpu)[1],
    "Quantize": lambda x: mx.dequantize(*mx.quantize(x, 32), 32),
    "RandomBits": lambda x: mx.random.uniform(shape=(3,), key=mx.argsort(x[0])[:2]),
    "SVD": lambda x: mx.linalg.svd(x, compute_uv=False, stream=mx.cpu),
    "SegmentedMM": lambda x: mx.segmented_mm(x, x.T, mx.array([[0, 10], [10, 32]], mx.uint32)),
}
# MLX cannot run these here: two need a second process, which a converted program never has, and one a GPU.
NO_EXAMPLE = {"Send", "Recv", "GatherQQMM"}
BASE_CLASSES = {"UnaryPrimitive", "Custom", "DistPrimitive"}


def test_every_primitive_is_placed():
    headers = (Path(mx.__file__).parent / "include" / "mlx").rglob("*primitives.h")
    pattern = r"class (?:MLX_API )?(\w+)\s*:\s*public (?:\w*Primitive|Custom)\b"
    found = {name for header in headers for name in re.findall(pattern, header.read_text())} - BASE_CLASSES
    assert len(found) > 120
    placed = {*RULES, *COMPLEX_RULES, *IN_MLX, *RESOLVED, *STAYS_IN_MLX, *NO_EXAMPLE, "Load"}
    assert found - placed == set()
    assert {*RESOLVED, *STAYS_IN_MLX, *NO_EXAMPLE} - found == set()


@pytest.mark.parametrize("name", RESOLVED)
def test_resolved_before_lowering(converted, normal, name):
    converted(RESOLVED[name], normal(4, 32)).check()


def test_a_lazily_loaded_weight_is_a_constant(converted, normal, tmp_path):
    mx.save(tmp_path / "weight.npy", normal(32))
    weight = mx.load(tmp_path / "weight.npy")
    converted(lambda x: x * weight, normal(4, 32)).check()


@pytest.mark.parametrize("name", STAYS_IN_MLX)
def test_runs_in_mlx_and_says_why(converted, normal, name):
    segments = converted(STAYS_IN_MLX[name], normal(4, 32)).check(tolerance=1e-4, native=False).segments
    assert any("Core ML" in segment.why for segment in segments if segment.backend == "mlx")
