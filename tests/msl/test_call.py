"""The arguments and call of `mx.fast.metal_kernel`."""

import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msl_snippets import run
from parity import on_path, wide

import mlxbridge
from mlxbridge import KernelError

GEOMETRY = mlxbridge.metal_kernel(
    "geometry",
    [],
    ["out"],
    """
    uint3 at = thread_position_in_grid, all = threads_per_grid;
    device uint* row = out + 14 * ((at.z * all.y + at.y) * all.x + at.x);
    uint3 triples[] = {threadgroup_position_in_grid, thread_position_in_threadgroup, threads_per_threadgroup};
    for (int k = 0; k < 9; ++k) row[k] = triples[k / 3][k % 3];
    row[9] = thread_index_in_threadgroup;
    row[10] = simdgroup_index_in_threadgroup * threads_per_simdgroup + thread_index_in_simdgroup;
    row[11] = simdgroups_per_threadgroup;
    row[12] = threadgroups_per_grid.y;
    row[13] = simd_sum(1u);
    """,
)
SCALE = mlxbridge.metal_kernel("scale", ["x"], ["y"], "uint i = thread_position_in_grid.x; y[i] = x[i] * K;")


def scale(x, factor=2, **arguments):
    launch = {"grid": (x.size, 1, 1), "threadgroup": (32, 1, 1), "template": [("K", factor)]} | arguments
    return SCALE(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch)[0]


def expected_geometry(grid, group):
    group, rows = np.minimum(group, grid), []
    for position in itertools.product(*map(range, grid[::-1])):
        which, within = np.divmod(position[::-1], group)
        extent = np.minimum(group, grid - which * group)
        index, size = np.ravel_multi_index(within[::-1], extent[::-1]), extent.prod()
        lanes = min(32, size - index // 32 * 32)
        rows.append([*which, *within, *extent, index, index, -(-size // 32), -(-grid[1] // group[1]), lanes])
    return rows


def test_thread_attributes_with_partial_groups(target):
    @settings(max_examples=12)
    @given(
        st.tuples(st.integers(1, 40), *[st.integers(1, 6)] * 2),
        st.tuples(st.integers(1, 16), *[st.integers(1, 4)] * 2),
    )
    def check(grid, group):
        shape = (int(np.prod(grid)), 14)
        (out,) = GEOMETRY(
            inputs=[], output_shapes=[shape], output_dtypes=[mx.uint32], grid=grid, threadgroup=group
        )
        assert out.tolist() == expected_geometry(grid, group)

    check()


def test_more_groups_along_y_than_cuda_has(target):
    out = run(
        "out[thread_position_in_grid.y] = thread_position_in_grid.y;", 70_000, grid=(1, 70_000, 1), group=1
    )
    np.testing.assert_array_equal(out, np.arange(70_000))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_strided_inputs(dtype, target):
    base = mx.arange(120).reshape(4, 5, 6).astype(dtype)
    source = "out[i] = x[elem_to_loc(int64_t(i), x_shape, x_strides, x_ndim)];"
    for x in (base.transpose(2, 0, 1), base[::-1, 1:, ::2], mx.broadcast_to(base[1, 2], (3, 2, 6))):
        for contiguous in (False, True):
            options = {"ensure_row_contiguous": contiguous}
            np.testing.assert_array_equal(run(source, x.shape, grid=x.size, options=options, x=x), wide(x))


def test_scalars_small_inputs_and_templates(target):
    source = "out[i] = FLIP ? T(small[i % 7] * n + real + flag[i % 2] + N + z.imag) : T(0);"
    inputs = {"small": mx.arange(7), "n": 3, "real": 0.5, "flag": mx.array([True, False]), "z": 2j}
    template = [("T", mx.float16), ("N", -4), ("FLIP", True)]
    out = run(source, dtype=mx.float16, call={"template": template}, **inputs)
    i = np.arange(32)
    assert (out.dtype, out.tolist()) == (mx.float16, (i % 7 * 3 + 0.5 + (1 - i % 2) - 2).tolist())


@pytest.mark.parametrize(
    ("dtype", "size"), [(mx.bfloat16, 5), (mx.int64, 50_000), (mx.complex64, 5), (mx.bool_, 5)]
)
def test_init_value(dtype, size, target):
    out = run("out[0] = out[1];", size, dtype, grid=1, call={"init_value": 3})
    assert mx.array_equal(out, mx.full(size, 3, dtype))


def test_verbose_prints_the_msl_that_a_mac_gets(capsys):
    with on_path("cpu"):
        scale(mx.ones(3), verbose=True)
    assert "const constant float* x [[buffer(0)]]" in capsys.readouterr().out


@pytest.mark.parametrize("stream", [mx.cpu, mx.default_stream(mx.cpu)])
def test_stream_chooses_the_device(stream):
    assert scale(mx.ones(3), stream=stream).tolist() == [2, 2, 2]


def test_empty_grid(target):
    assert scale(mx.ones(0)).shape == (0,)


def test_signature_is_mlxs():
    parameters = list(inspect.signature(mlxbridge.metal_kernel).parameters)
    declared = mx.fast.metal_kernel.__doc__.splitlines()[0]
    assert parameters == [
        part.split(":")[0].split("(")[-1].strip() for part in declared.split(",") if ":" in part
    ]


def test_patch_swaps_it_in_and_back():
    before = mx.fast.metal_kernel, mx.metal.is_available
    with mlxbridge.patch_metal_kernel():
        assert mx.metal.is_available()
        kernel = mx.fast.metal_kernel("seven", [], ["out"], "out[0] = 7;")
    assert (mx.fast.metal_kernel, mx.metal.is_available) == before
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
    assert kernel(inputs=[], output_shapes=[(1,)], output_dtypes=[mx.int32], **launch)[0].item() == 7


def test_a_library_that_asks_for_the_gpu_gets_its_kernels():
    """mlx-lm also reads a Mac's memory limits once it has found Metal."""
    from mlx_lm.generate import wired_limit

    gpu = mx.gpu
    with mlxbridge.patch_metal_kernel(), wired_limit(mx.ones(1)), mx.stream(mx.new_stream(mx.gpu)):
        assert mx.default_device() == mx.gpu
        assert scale(mx.abs(mx.ones(3), stream=mx.gpu), stream=mx.gpu).tolist() == [2, 2, 2]
    with mlxbridge.patch_metal_kernel(cpu_as_gpu=False):
        assert mx.gpu is gpu
    assert mx.gpu is gpu


def test_a_bare_kernel_has_no_gradient_but_can_be_given_one(target):
    with pytest.raises((KernelError, ValueError), match=r"no derivative|Not implemented"):
        mx.grad(lambda x: scale(x).sum())(mx.ones(3))
    doubled = mx.custom_function(scale)
    doubled.vjp(lambda x, cotangent, y: scale(cotangent))
    assert mx.grad(lambda x: doubled(x).sum())(mx.ones(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": (1, 1)}, "grid must be three"),
        ({"threadgroup": (0, 1, 1)}, "threadgroup must"),
        ({"factor": 0.5}, "template"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        scale(mx.ones(3), **arguments)


def test_calls_from_many_threads(target):
    def work(seed):
        with on_path(target):
            sizes = np.random.default_rng(seed).integers(8, 50_000, 10).tolist()
            return all(
                mx.array_equal(scale(mx.arange(n), 5 + seed % 2), mx.arange(n) * (5 + seed % 2))
                for n in sizes
            )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
