"""Each fault that a Mac would refuse, or leave undefined, planted in a kernel."""

import mlx.core as mx
import numpy as np
import pytest
from msl_snippets import run
from parity import on_path

import mlxbridge
from mlxbridge import KernelError
from mlxbridge.msl import toolchain

LARGE, SMALL = mx.ones(8), mx.ones(7)
SHARED = "threadgroup float s[64]; uint t = thread_index_in_threadgroup;\n"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.fixture(autouse=True)
def emulator():
    with mlxbridge.backend("emulator"):
        yield


def faults(table):
    rows = [pytest.param(*row, id=name) for name, row in table.items()]
    return pytest.mark.parametrize(("source", "arguments", "message"), rows)


@pytest.mark.skipif(toolchain.address_space_checker() is None, reason="needs clang")
@faults(
    {
        "small input": (
            "\nconst device float* p = x; out[i] = *p;",
            {"x": SMALL},
            "source line 2.*const constant float",
        ),
        "large input": ("constant float* p = x; out[i] = *p;", {"x": LARGE}, "type .device float const"),
        "cast": ("out[i] = ((const device float4*)x)->x;", {"x": SMALL}, "address spaces"),
        "thread to device": ("float v = 1; device float* p = &v; out[i] = *p;", {}, "device float"),
        "device to thread": ("thread float* p = out; p[i] = 1;", {}, "device float"),
        "threadgroup to device": (SHARED + "device float* p = s;", {}, "threadgroup"),
        "helper": (
            "out[i] = first(x);",
            {"x": SMALL, "header": "float first(const device float* p) { return *p; }\n"},
            "source line 1.*first",
        ),
    }
)
def test_address_space_mismatch(source, arguments, message):
    with pytest.raises(KernelError, match=message):
        run(source, **arguments)


def test_the_same_pointer_is_fine_from_eight_elements():
    assert run("const device float* p = x; out[i] = *p;", x=LARGE).sum().item() == 32


@pytest.mark.parametrize("path", ["cpu", "emulator", "cuda"])
@faults(
    {
        "double": ("\n\ndouble d = 1; out[i] = d;", {}, "source line 3: Metal has no double\n +double d = 1"),
        "double in the header": (
            "",
            {"header": "\ninline double one() { return 1; }\n"},
            "header line 2.*double",
        ),
        "float to bfloat": (
            "\nout[i] = 1.0f * i;",
            {"dtype": mx.bfloat16},
            "source line 2.*explicit cast to bfloat",
        ),
        "no address space": ("float v = 0; float* p = &v;", {}, "needs an address space"),
        "global": ("", {"header": "\nconstexpr int N = 4;\n"}, "header line 2.*must be `constant`"),
        "static member": (
            "",
            {"header": "struct S { static constexpr int N = 4; };\n"},
            "must be `constant`",
        ),
        "threadgroup in a helper": (
            "",
            {"header": "void f() { threadgroup float s[4]; }\n"},
            "own body only",
        ),
        "mixed types": ("\nout[i] = min(i, 3);", {}, "source line 2.*ambiguous call in Metal"),
        "write to an input": ("x[0] = 1;", {"x": LARGE}, "read-only|modifiable"),
        "variable length array": (
            "float v[i + 1]; out[i] = sizeof(v);",
            {},
            "variable.length array|not a constant|constant value",
        ),
        "unsupported": ("\nsampler s;", {}, "source line 2.*sampler"),
        "32 buffers": ("out[i] = x0_shape[0];", {f"x{k}": LARGE for k in range(30)}, "32 buffers"),
        "1025 threads": ("", {"group": (41, 5, 5)}, "1025 threads"),
        "header without a newline": ("", {"header": "// helpers"}, "header line 1.*newline"),
    }
)
def test_refused_on_every_target(source, arguments, message, path):
    with on_path(path), pytest.raises(KernelError, match=message):
        run(source, **arguments)


def test_the_c_library_is_not_in_scope():
    with pytest.raises(KernelError, match="erf"):
        run("out[i] = erf(1.0);")


def test_what_mlx_generates_wrongly_is_refused():
    launch = {"inputs": [LARGE], "grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
    with pytest.raises(KernelError, match="malformed signature"):
        kernel = mlxbridge.metal_kernel("k", ["x"], ["a", "b"], "a[0] = b[0] = x_shape[0];")
        kernel(**launch, output_shapes=[(1,)] * 2, output_dtypes=[mx.float32] * 2)
    with pytest.raises(KernelError, match="letters, digits and underscores"):
        mlxbridge.metal_kernel("a-b", ["x"], ["a"], "")(
            **launch, output_shapes=[(1,)], output_dtypes=[mx.float32]
        )


@faults(
    {
        "threadgroup memory": (
            "threadgroup float a[8192]; threadgroup bool b;",
            {},
            "'b' takes.*32769 bytes",
        ),
        "barrier after a return": (
            f"if (i > 40) return;\n{BARRIER}",
            {},
            "source line 2.*only some threads.*returned",
        ),
        "barrier in a branch": (
            f"if (i < 32) {BARRIER}\nelse {BARRIER}",
            {},
            "only some threads.*another barrier",
        ),
        "read after write": (SHARED + "s[t] = t; out[i] = s[63 - t];", {}, "missing barrier.*'s'"),
        "within a SIMD group": (SHARED + "s[t] = t; out[i] = s[t ^ 1];", {}, "missing barrier"),
        "write after read": (
            SHARED + f"s[t] = t; {BARRIER} out[i] = s[0]; if (t == 63) s[0] = 1;",
            {},
            "overwrites",
        ),
        "write after write": (
            SHARED + f"s[0] = t; {BARRIER} out[i] = s[0];",
            {},
            "missing barrier.*overwrites",
        ),
        "barrier without a fence": (
            SHARED + "s[t] = t; threadgroup_barrier(mem_flags::mem_none); out[i] = s[63 - t];",
            {},
            "no mem_threadgroup barrier",
        ),
        "SIMD barrier across groups": (
            SHARED + "s[t] = t; simdgroup_barrier(mem_flags::mem_threadgroup); out[i] = s[63 - t];",
            {},
            "missing barrier",
        ),
        "between threadgroups": ("out[i % 32] = i;", {"group": 32}, "data race.*another threadgroup"),
        "write past the end": (
            "out[i + 1] = 1;",
            {},
            r"out-of-bounds write by thread \(63, 0, 0\): element 64.*'out'",
        ),
        "write before the start": ("out[int(i) - 1] = 1;", {}, "out-of-bounds write.*element -1"),
        "write far away": ("out[size_t(i + 1) << 36] = 1;", {}, "out-of-bounds write"),
        "vector write": ("((device float4*)out)[i] = float4(i);", {}, "out-of-bounds write"),
        "atomic write": (
            "atomic_store_explicit(out + 64, 1, memory_order_relaxed);",
            {"options": {"atomic_outputs": True}},
            "out-of-bounds write",
        ),
        "threadgroup write": (SHARED + "threadgroup float* p = s; p[t + 1] = 1;", {}, "out-of-bounds"),
        "thread array write": (
            "float v[4] = {};\nv[i] = 1; out[i] = v[0];",
            {},
            "source line 2: out-of-bounds",
        ),
        "read past the end": ("out[i] = x[i];", {"x": LARGE}, "out-of-bounds read.*element 8.*'x'"),
        "write through a cast": ("((device float*)x)[0] = i;", {"x": LARGE}, "'x', which is an input"),
        "uninitialised sum": (
            "\nfloat other = 1, sum;\nfor (int k = 0; k < 8; ++k) sum += x[k]; out[i] = sum * other;",
            {"x": LARGE},
            "source line 2: 'sum' is uninitialised",
        ),
        "uninitialised element": (
            "float harmless; if (i % 32 == 0) harmless = 2;\nhalf2 v[2][2]; v[0][0] = v[0][1] = v[1][0] = 1;"
            "out[i] = simd_broadcast_first(harmless) + min(v[i % 2][1].y, half(3));",
            {},
            "source line 2: 'v' is uninitialised",
        ),
        "uninitialised index in a helper": (
            "out[i] = x[pick(i)];",
            {"x": LARGE, "header": "\nint pick(uint i) { int k; if (i < 60) k = 1; return k; }\n"},
            "header line 2: 'k' is uninitialised",
        ),
        "division by zero": ("\nout[i] = 1 / i;", {}, "source line 2: integer division by zero"),
    }
)
@pytest.mark.parametrize("compiler", ["clang++", "g++"])
def test_fault_while_running(source, arguments, message, compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    if toolchain.host_compiler() is None:
        pytest.skip(f"no {compiler}")
    with pytest.raises(KernelError, match=message):
        run(source, 64, **({"grid": 64, "group": 64} | arguments))


def test_at_the_limits_and_after_a_fault_kernels_run():
    with pytest.raises(KernelError, match="only some threads"):
        run(f"if (i) {BARRIER}")
    source = """
        threadgroup float s[8192];
        s[i * 8] = i;
        simdgroup_barrier(mem_flags::mem_threadgroup);
        out[i] = s[(i ^ 1) * 8];"""
    out = run(source, 1024, grid=1024, group=1024, **{f"x{k}": LARGE for k in range(30)})
    np.testing.assert_array_equal(out, np.arange(1024) ^ 1)


def test_an_uninitialised_value_that_does_not_matter_is_no_fault(capfd):
    source = """
        struct Counter { int count = 5; float unused; };
        Counter counter;
        float first, cosine, sine = sincos(0.0f, cosine);
        if (i == 0) first = 7;
        float4 part;
        part.xy = float2(1, 2);
        const float4 copy = part;
        if (i == 0) printf("once\\n");
        out[i] = simd_broadcast_first(first) + copy.y + cosine + sine + counter.count;"""
    assert run(source).tolist() == [15] * 32
    assert capfd.readouterr().out == "once\n"


def test_locals_that_cannot_be_watched_still_work():
    source = """
        float a;
        a = 1;
        decltype(a) copy = a;
        copy += 1;
        switch (i % 2) {
            case 0: a += 10; float passed_over; passed_over = 0; break;
            case 1: a += 20;
        }
        out[i] = a + copy;"""
    assert run(source).tolist() == [13, 23] * 16


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_unwritten_values_are_nan(dtype):
    source = "threadgroup T s[2]; if (i == 0) out[i] = 1; if (i == 1) out[i] = s[1];"
    out = run(source, 3, dtype, call={"template": [("T", dtype)]})
    assert mx.isnan(out).tolist() == [False, True, True]


def test_without_clang_it_says_which_check_is_off(monkeypatch):
    monkeypatch.setattr(toolchain, "address_space_checker", lambda: None)
    with pytest.warns(UserWarning, match="does not check address spaces"):
        assert run("const device float* p = x; out[i] = *p;", x=SMALL).sum().item() == 32
