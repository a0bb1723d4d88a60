"""The MSL that real kernels use, against NumPy, on every target."""

import ctypes

import mlx.core as mx
import numpy as np
import pytest
from msl_snippets import columns, run
from parity import wide

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 0.9, (2, 32)).astype(np.float32)
LANE = np.arange(32)


def check(table, rtol=3e-6, **arguments):
    for expression, values in columns(list(table), **arguments).items():
        np.testing.assert_allclose(values, table[expression], rtol=rtol, atol=rtol, err_msg=expression)


def test_maths(target):
    names = "sin cos tan sinh cosh tanh exp exp2 log log2 log10 sqrt floor ceil trunc rint fabs"
    table = {f"metal::{name}(x)": getattr(np, name)(X) for name in names.split()}
    table |= {f"a{name}(x)": getattr(np, f"arc{name}")(X) for name in ("sin", "cos", "tan", "sinh", "tanh")}
    table |= {
        "precise::rsqrt(x) + metal::fast::log(y)": X**-0.5 + np.log(Y),
        "fast::exp(-20 * x) * precise::exp(20 * x)": 1,
        "fast::exp(-INFINITY * x) + isinf(fast::exp(1000 * x)) + isnan(fast::exp(NAN * x))": 2,
        "pow(x, 2) + powr(x, y) + exp10(x)": X**2 + X**Y + 10**X,
        "atan2(x, -y) + fmod(x, 0.25) + fract(-x)": np.arctan2(X, -Y) + X % 0.25 + 1 - X,
        "fma(x, y, 1.0) + mix(x, y, 0.25) + step(x, y)": X * Y + 1 + X + (Y - X) / 4 + (Y >= X),
        "clamp(x, 0.3, 0.6) + saturate(3 * x) + sign(x - y)": X.clip(0.3, 0.6)
        + (3 * X).clip(0, 1)
        + np.sign(X - Y),
        "smoothstep(0.0, 1.0, x)": X * X * (3 - 2 * X),
        "round(i - 16.5)": np.trunc(LANE - 16.5) + np.sign(LANE - 16.5),
        "sinpi(i * 0.5) + 2 * cospi(9 * x)": np.sin(np.pi * LANE / 2) + 2 * np.cos(np.pi * np.float64(9 * X)),
        "max(x, NAN) + fmin(NAN, y) + select(x, y, i > 9) + copysign(x, -y)": Y + np.where(LANE > 9, Y, X),
        "log1p(x * 1e-9) * 1e9 + ceildiv(i, 5) + M_PI_F": X + -(-LANE // 5) + np.pi,
        "popcount(i) + 10 * clz(i + 1) + abs(-int(i))": np.bitwise_count(LANE)
        + 10 * (31 - np.log2(LANE + 1) // 1)
        + LANE,
        "ctz(i) + (reverse_bits(i) >> 27) + extract_bits(i, 1, 2) + mulhi(i << 27, 64u)": [
            (32 if i == 0 else (i & -i).bit_length() - 1) + int(f"{i:05b}"[::-1], 2) + (i >> 1 & 3) + 2 * i
            for i in range(32)
        ],
        "as_type<uint>(x) >> 16": X.view(np.uint32) >> 16,
        "sizeof(0.5) + sizeof(1.0h) + sizeof(float3) + sizeof(packed_float3)": 4 + 2 + 16 + 12,
        "(Limits<float>::max == INFINITY) + Limits<short>::max + Limits<half>::finite_min": 1 + 32767 - 65504,
        "numeric_limits<int>::min() + numeric_limits<uchar>::max() * 256": -(2**31) + 255 * 256,
    }
    check(table, 1e-5, prelude="float x = xs[i], y = ys[i];", xs=X, ys=Y)


def test_vectors(target):
    prelude = """
        float4 v = float4(xs[i], float2(1, 2), i), ones = 1;
        float3 u = v.wzx; u.xy += v.yz; u.b *= 2;
        Pair pair{v.xy, 7};
        uint2 at = thread_position_in_grid.xy;
        complex64_t z = complex64_t(v.x, 2) * complex64_t(0, 1) / complex64_t(2, 0);"""
    table = {
        "dot(v, ones) + (2 * v - ones / 4)[3]": X + 3 + LANE + 2 * LANE - 0.25,
        "u.x + 100 * u.y + u.z": LANE + 1 + 400 + 2 * X,
        "length(v.yz) + exp(v).x + max(v, 1.5).y": 5**0.5 + np.exp(X) + 1.5,
        "any(v > 9) + 2 * all(v < 9) + select(ones, v, v > 4).w": (LANE > 9)
        + 2 * (LANE < 9)
        + np.where(LANE > 4, LANE, 1),
        "float4(half4(v)).w + (int4(v) << 1).w + at.x + (i % 2 ? v : ones * 0).z": 4 * LANE + 2 * (LANE % 2),
        "pair.xz.y + pair.rgb + scaled(xs + i) + TABLE[i % 3]": 8 + 3 * X + 2 ** (LANE % 3),
        "((const device packed_float2*)xs)[i / 2].y": X[LANE // 2 * 2 + 1],
        "z.real + 10 * z.imag + cross(float3(1, 0, 0), float3(0, 1, 0)).z": 5 * X,
    }
    header = """
        #include <metal_stdlib>
        using namespace metal;
        constant float TABLE[] = {1, 2, 4};
        constexpr constant float GAIN = 3.0;
        struct Pair { float2 xz; int rgb; };
        inline void scale(thread float& x) { x *= GAIN; }
        template <typename T> METAL_FUNC float scaled(device const T* p) { float x = *p; scale(x); return x; }
    """.rstrip(" ")
    check(table, prelude=prelude, header=header, xs=X)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_short_floats_round_as_mlx_does(dtype, target):
    every = mx.arange(2**16).astype(mx.uint16).view(dtype)
    # Every value, every tie between two neighbours, and values on both sides of each tie.
    exact = every.astype(mx.float32)
    ties = exact[:-1] / 2 + exact[1:] / 2
    floats = mx.concatenate(
        [exact, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), mx.array([65520.0, 1e9, 1e-9, 0])]
    )
    floats = mx.where(mx.abs(floats) < 2**-126, 0, floats)  # GPUs may flush these
    source = "out[i] = float(T(x[i]));"
    out = run(source, floats.size, grid=floats.size, group=256, x=floats, call={"template": [("T", dtype)]})
    np.testing.assert_array_equal(wide(out), wide(floats.astype(dtype)))


def test_short_float_arithmetic(target):
    h, b = X.astype(np.float16), wide(mx.array(X).astype(mx.bfloat16))
    prelude = (
        "half h = xs[i], sum = 0; sum += h; bfloat b = bfloat(xs[i]), zero = 0; constexpr half two = 2.0h;"
    )
    table = {
        "h * h + sum / two": h * h + h / np.float16(2),
        "h * 3.0f": h.astype(np.float32) * 3,
        "b * b + zero": wide(mx.array(X).astype(mx.bfloat16) ** 2),
        "sizeof(h * 2) + sizeof(b * 2.0f) + sizeof(exp(b)) + sizeof(1.0bf)": 10,
        "(i < 9 ? h : -1e30) + (i > 9 ? 0.0 : b) + (i ? b : 0)": np.where(LANE < 9, np.float64(h), -1e30)
        + b * (LANE <= 9)
        + b * (LANE > 0),
        "i % 2 ? i >> 1 : i << 1": np.where(LANE % 2, LANE >> 1, LANE << 1),
        "max(h, half(0.5)) + int(h * 8) + (-h < 0)": (np.maximum(h, 0.5) + np.floor(h * 8)) + np.float16(1),
    }
    check(table, prelude=prelude, xs=X)


def test_simd_functions(target):
    table = {
        "simd_sum(x)": X.sum(),
        "simd_product(1 + x / 9)": np.prod(1 + X / 9),
        "simd_min(x) + 9 * simd_max(x)": X.min() + 9 * X.max(),
        "simd_or(i) + simd_and(i | 4) + simd_xor(i + 1)": 31 + 4 + 32,
        "simd_prefix_inclusive_sum(x)": X.cumsum(),
        "simd_prefix_exclusive_sum(i)": LANE.cumsum() - LANE,
        "simd_prefix_exclusive_product(1 + x / 9)": np.cumprod(1 + X / 9) / (1 + X / 9),
        "simd_shuffle(x, 31 - i) + simd_broadcast(i, 5) + simd_broadcast_first(x)": X[::-1] + 5 + X[0],
        "simd_shuffle_down(i, 3)": np.where(LANE < 29, LANE + 3, LANE),
        "simd_shuffle_up(i, 3)": np.where(LANE < 3, LANE, LANE - 3),
        "simd_shuffle_xor(float2(x, i), 5).y": LANE ^ 5,
        "simd_shuffle_rotate_up(i, 3) + 100 * simd_shuffle_rotate_down(i, 1)": (LANE - 3) % 32
        + 100 * ((LANE + 1) % 32),
        "simd_shuffle_and_fill_down(i, i + 32, 2)": LANE + 2,
        "simd_shuffle_and_fill_up(int(i), int(i) - 32, 2)": LANE - 2,
        "simd_sum(half(i))": 496,
        "quad_sum(i) + quad_broadcast(i, 1)": 20 * (LANE // 4) + 7,
        "simd_any(i == 7) + 2 * simd_all(i < 31) + 4 * simd_is_first()": 1 + 4 * (LANE == 0),
        "ulong(simd_vote::vote_t(simd_ballot(i < 5)))": 31,
    }
    check(table, prelude="float x = xs[i];", xs=X)


def test_only_the_lanes_that_reach_a_simd_function_take_part(target):
    source = """
        if (i >= 40) return;
        uint lane = thread_index_in_simdgroup, total = 0;
        if (lane % 2) total = count(); else total = 100 * count();
        for (uint turn = 0; turn < 3; ++turn) {
            if (lane % 3 == turn) total += 1000 * simd_max(turn);
        }
        for (uint turn = 0; turn < lane / 16; ++turn) total += 10000 * simd_sum(1u);
        out[i] = total + 1000000 * count();"""
    out = run(
        source, 40, mx.uint32, grid=45, group=64, header="inline uint count() { return simd_sum(1u); }\n"
    )
    i = np.arange(40)
    lane, active = i % 32, np.where(i < 32, 32, 8)
    expected = (
        active // 2 * np.where(lane % 2, 1, 100) + 1000 * (lane % 3) + 160000 * (lane // 16) + 10**6 * active
    )
    np.testing.assert_array_equal(np.array(out), expected)


def test_threadgroup_memory_and_barriers(target):
    source = """
        threadgroup float tile[2][256], total;
        threadgroup atomic_uint arrivals;
        uint t = thread_index_in_threadgroup;
        threadgroup float* sums = tile[1];
        sums[t] = x[i];
        if (t == 0) atomic_store_explicit(&arrivals, 0, memory_order_relaxed);
        for (uint step = 128; step; step /= 2) {
            threadgroup_barrier(mem_flags::mem_threadgroup);
            if (t < step) sums[t] += sums[t + step];
        }
        atomic_fetch_add_explicit(&arrivals, 1, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        total = sums[0];  // every thread stores the same value
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (t == 9) out[i / 256] = total / atomic_load_explicit(&arrivals, memory_order_relaxed);"""
    x = RNG.random((300, 256), np.float32)
    np.testing.assert_allclose(np.array(run(source, 300, grid=x.size, group=256, x=x)), x.mean(1), rtol=1e-6)


def test_atomic_outputs(target):
    options, x = {"atomic_outputs": True}, RNG.integers(0, 7, 100_000).astype(np.int32)
    arguments = {"grid": x.size, "group": 256, "options": options, "x": x}
    add = "atomic_fetch_add_explicit(&out[x[i]], 0.5, memory_order_relaxed);"
    np.testing.assert_array_equal(run(add, 7, call={"init_value": 2}, **arguments), np.bincount(x) / 2 + 2)
    source = """
        atomic_fetch_max_explicit(out, x[i], memory_order_relaxed);
        atomic_fetch_or_explicit(out + 1, 1 << x[i], memory_order_relaxed);
        int seen = 0;
        while (i < 99 && !atomic_compare_exchange_weak_explicit(
            out + 2, &seen, seen + 2, memory_order_relaxed, memory_order_relaxed)) {}"""
    assert run(source, 3, mx.int32, call={"init_value": 0}, **arguments).tolist() == [6, 127, 198]


def test_helpers_as_headers_really_write_them(target):
    header = """
        #define TWICE(x) (2 * (x))
        template <const int N = 2> int times(int x) { return N * x; }
        template <typename T> T first(const device T* p) { return p[0]; }
        template <typename T> T first(constant T* p) { return p[0]; }
        namespace tools {
        inline void increase(thread int& n) { n += 2; }
        struct Counter {
            static constant constexpr int STEP = 3;
            const int limit = 9;
            int count;
            Counter(int start) thread : count(start) {}
            void bump() { increase(count); }
            int lanes() const thread { if (count % 2) return simd_sum(1); return 0; }
        };
        }
        inline void fill(threadgroup float values[32], uint i) { values[i] = i; }
    """.rstrip(" ")
    prelude = """
        alignas(16) threadgroup float values[32];
        fill(values, i);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        float a = 0, b = 0;
        (i < 4 ? a : b) = 1;
        tools::Counter counter(i);
        counter.bump();"""
    table = {
        "TWICE(first(xs)) + first(small)": 2 * X[0] + Y[0],
        "counter.lanes() + simd_sum(100) + tools::Counter::STEP + counter.limit": 16 * (LANE % 2) + 3212,
        "values[31 - i] + a + times(i)": 31 + LANE + (LANE < 4),
    }
    check(table, prelude=prelude, header=header, xs=X, small=Y[:3])


def test_small_matrices(target):
    prelude = """
        const device float4* columns = (const device float4*)xs;
        float4x4 a(columns[0], columns[1], columns[2], columns[3]);
        float2x3 tall = float2x3(1, 2, 3, 4, 5, xs[i]);
        float3x2 flat = transpose(tall);
        float3x3 b = tall * flat + float3x3(2.0);
        b[2][0] = 1;
        b *= 0.5;
        b -= -b / 2;
        threadgroup half2x2 shared[32];
        shared[i] = half2x2(float2x2(float2(1, 2), float2(3, i)));"""
    header = "constant float2x2 TURN = {{0, 1}, {-1, 0}};\n"
    a = X[:16].reshape(4, 4).T.astype(np.float64)
    tall = np.array([[[1, 4], [2, 5], [3, x]] for x in X], np.float64)
    b = tall @ tall.swapaxes(1, 2) + 2 * np.eye(3)
    b[:, 0, 2] = 1
    table = {
        "100 * determinant(a)": 100 * np.linalg.det(a),
        "determinant(b)": np.linalg.det(0.75 * b),
        "(a * a)[i % 4][i / 8]": (a @ a)[LANE // 8, LANE % 4],
        "(tall * float2(1, 10)).z + (float3(1, 10, 100) * tall).y": 3 + 10 * X + 54 + 100 * X,
        "(2 * TURN * float2(i, 1)).y + determinant(shared[i]) + shared[i][1].x": 3 * LANE - 3,
        "sizeof(float3x3) + sizeof(half4x2)": 48 + 16,
    }
    check(table, 1e-4, prelude=prelude, header=header, xs=X)


def test_printf(target, capfd):
    source = """
        out[i] = i;
        if (i == 3)
            printf("%s %u: %.2f %.1f %.1f %ld\\n", "thread", i, 0.25, half(1.5), bfloat(2), -1l << 40);"""
    assert run(source).sum().item() == 496
    mx.synchronize()
    ctypes.CDLL(None).fflush(None)
    # Metal has no printf, so there the call is left out.
    assert capfd.readouterr().out == ("" if target == "metal" else f"thread 3: 0.25 1.5 2.0 {-(2**40)}\n")
