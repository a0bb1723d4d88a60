"""`simdgroup_matrix` against NumPy, as the specification describes it and as MLX's own kernels use it."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from msl_snippets import run
from parity import assert_close, on_path, wide

from mlxbridge import KernelError
from mlxbridge.msl import Definition, Kernel, toolchain

RNG = np.random.default_rng(0)

EVERY_FUNCTION = """
    threadgroup T staged[8 * 12];
    simdgroup_matrix<T, 8, 8> a, b, product;
    simdgroup_float8x8 sum = make_filled_simdgroup_matrix<float, 8>(0.5f);
    simdgroup_load(a, x);
    simdgroup_load(b, x, 20, ulong2(3, 1), true);
    simdgroup_multiply(product, a, b);
    simdgroup_store(product, staged, 12, ulong2(4, 0), true);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_load(product, staged + 4, 12);
    simdgroup_multiply_accumulate(sum, product, a * simdgroup_matrix<T, 8, 8>(2), sum);
    simdgroup_store(sum, out);
"""


def expected_of_every_function(x):
    a, b = x.ravel()[:64].reshape(8, 8), x[1:9, 3:11].T
    return (a @ b).T @ (2 * a) + 0.5


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_every_function(dtype, target):
    x = RNG.integers(-3, 4, (9, 20))  # so that every dtype is exact
    out = run(EVERY_FUNCTION, (8, 8), x=mx.array(x).astype(dtype), call={"template": [("T", dtype)]})
    np.testing.assert_array_equal(out, expected_of_every_function(x))


def test_one_lane_holds_a_whole_matrix():
    kernel = Kernel("matrices", ["x"], ["out"])
    kernel.definition = Definition("matrices", ("x",), ("out",), EVERY_FUNCTION)
    x = RNG.standard_normal((9, 20), np.float32)
    launch = {"groups": (1, 1, 1), "threads": 32, "template": {"T": mx.float32}}
    with on_path("cpu"):
        (out,) = kernel("cpu", [mx.array(x)], [((8, 8), mx.float32)], **launch)
    assert_close(out, expected_of_every_function(np.float64(x)), 1e-6)


def steel_header(name, seen):
    """One of the headers that MLX ships, with those that it includes."""
    if name in seen:
        return ""
    seen.add(name)
    text = (Path(mx.__file__).parent / "include" / name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.*)"', lambda found: steel_header(found[1], seen), text) + "\n"


def test_mlxs_own_matrix_product(target):
    """Steel reads and writes `thread_elements()` by its own map of lanes, which must be ours."""
    source = """
        using Gemm = mlx::steel::GEMMKernel<T, T, 32, 32, 16, 2, 2, false, true, false, false>;
        threadgroup T left[Gemm::tgp_mem_size_a], right[Gemm::tgp_mem_size_b];
        Gemm::run(a, b, out, &PARAMS, left, right,
                  thread_index_in_simdgroup, simdgroup_index_in_threadgroup,
                  threadgroup_position_in_grid, thread_position_in_threadgroup);
        const short2 at = mlx::steel::BaseMMAFrag<T, 8, 8>::get_coord(thread_index_in_simdgroup);
        simdgroup_matrix<T, 8, 8> loaded;
        simdgroup_load(loaded, a, 37);
        if (thread_position_in_grid.y == 0 && i < 32) {
            for (int k = 0; k < 2; ++k) out[(45 + at.y) * 50 + at.x + k] = loaded.thread_elements()[k];
        }"""
    rows, columns, depth = 45, 50, 37
    a, b = (mx.array(RNG.standard_normal((n, depth), np.float32)) for n in (rows, columns))
    header = steel_header("mlx/backend/metal/kernels/steel/gemm/gemm.h", set())
    fields = f"{rows}, {columns}, {depth}, {depth}, {depth}, {columns}, 2, 2, 0, 0, 0, 0, {depth // 16}, 1"
    header += f"constant mlx::steel::GEMMParams PARAMS = {{{fields}}};\n"
    call = {"template": [("T", mx.float32)]}
    out = run(source, (rows + 8, columns), grid=(256, 2, 1), group=128, header=header, call=call, a=a, b=b)
    assert_close(out[:rows], wide(a) @ wide(b).T, 1e-6)
    np.testing.assert_array_equal(out[rows:, :8], a[:8, :8])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("if (i < 16)\nsimdgroup_load(m, x);", "source line 2.*only some lanes"),
        ("simdgroup_load(m, x, 9); simdgroup_store(m, out);", "out-of-bounds read.*'x'"),
        ("simdgroup_store(m, s); out[i] = s[i];", "missing barrier"),
        ("simdgroup_half8x8 h; simdgroup_load(h, x);", "simdgroup_load"),
        ("simdgroup_matrix<float, 16, 16> large;", "8 x 8"),
        ("float2 mine = m.thread_elements();", "conversion"),
        pytest.param(
            "float mine[64]; simdgroup_store(m, mine);",
            "simdgroup_store",
            marks=pytest.mark.skipif(toolchain.address_space_checker() is None, reason="needs clang"),
        ),
    ],
)
def test_faults(source, message):
    with on_path("emulator"), pytest.raises(KernelError, match=message):
        run("threadgroup float s[64]; simdgroup_float8x8 m(1); " + source, 64, x=mx.ones(64)).tolist()
