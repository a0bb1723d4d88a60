import mlx.core as mx
import numpy as np
import pytest
from parity import Case, assert_close, on_path, parity, wide

from mlxbridge.common.matmul import exact_matmul

RNG = np.random.default_rng(0)
SHAPES = [((3, 64, 96), (96, 32)), ((64, 96), (2, 96, 32)), ((2, 1, 64, 96), (3, 96, 32))]
CASES = [
    Case(f"{a} by {b}", exact_matmul, np.matmul, (RNG.normal(size=a), RNG.normal(size=b)), tolerance=3e-6)
    for a, b in SHAPES
]


@parity(CASES, ("cpu", "cuda", "metal"))
def test_parity(case, path):
    case.check(path)


@pytest.mark.parametrize("path", ["cpu", "cuda", "metal"])
def test_vmap_and_jvp(path):
    a, b = mx.array(RNG.normal(size=(2, 3, 64, 64)), mx.float32)
    with on_path(path):
        assert_close(mx.vmap(exact_matmul, in_axes=(None, 0))(a[0], b), wide(a)[0] @ wide(b), 3e-6)
        assert_close(mx.jvp(lambda x: exact_matmul(x, b), [b], [a])[1][0], wide(a) @ wide(b), 3e-6)
