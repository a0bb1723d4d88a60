"""Kernels on the CPU and in the emulator as nodes of MLX's graph: transforms, errors and lifetimes."""

import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from msl_snippets import run
from parity import assert_close, on_path

from mlxbridge import KernelError, MLXBridgeError, signal
from mlxbridge.internals import extension, instances, kernel_text, tracers
from mlxbridge.msl import CannotLaunch, node
from mlxbridge.op import recording

SOS = scipy.signal.butter(4, 0.2, output="sos")


@pytest.fixture(params=["cpu", "emulator"])
def host(request):
    with on_path(request.param):
        yield request.param


def quotient(x):
    return run("\nout[i] = 840 / x[i];", x.size, mx.int32, grid=x.size, x=x)


def test_both_kinds_run_under_compile(host):
    compiled = mx.compile(lambda n, x: (quotient(n[::-1]), signal.sosfilt(SOS, x)))
    for seed in range(2):
        random = np.random.default_rng(seed)
        n, x = random.integers(1, 9, 32, np.int32), random.standard_normal((2, 500), np.float32)
        with recording() as ran:
            quotients, filtered = compiled(mx.array(n), mx.array(x))
        assert ran == [("iir", host)] * (seed == 0)
        assert quotients.tolist() == (840 // n[::-1]).tolist()
        assert_close(filtered, scipy.signal.sosfilt(SOS, x), 1e-5)


def test_a_kernel_on_the_cpu_runs_only_when_its_result_is_needed():
    with on_path("cpu"):
        needless = quotient(mx.zeros(32, mx.int32))
        assert quotient(mx.full(32, 7)).sum().item() == 32 * 120
        with pytest.raises(KernelError, match="division by zero"):
            mx.eval(needless)


def test_a_fault_is_raised_at_every_attempt_to_read_the_result(host):
    compiled = mx.compile(quotient)
    unrelated, faulty = mx.arange(5) * 2, compiled(mx.arange(32))
    total = faulty.sum()
    reads = (mx.eval, mx.async_eval, mx.array.tolist, np.array, np.asarray, np.from_dlpack, repr)
    for read in reads * 2:
        for result in (faulty, total):
            with pytest.raises(KernelError, match=r"source line 2: integer division by zero\n +out\[i\]"):
                read(result)
    with pytest.raises(KernelError):
        mx.eval(unrelated, total)
    assert unrelated.tolist() == [0, 2, 4, 6, 8]
    assert compiled(mx.full(32, 2)).tolist() == [420] * 32


def test_a_fault_reaches_its_own_thread_alone(host):
    def work(divisor):
        with on_path(host):
            try:
                return quotient(mx.full(100_000, divisor)).max().item()
            except KernelError:
                return None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [0, 1, 2] * 4)) == [None, 840, 420] * 4


def test_a_bare_kernel_refuses_the_transforms_that_it_has_no_rule_for(host):
    def double(x):
        return run("out[i] = 2 * x[i];", x=x)

    with pytest.raises(KernelError, match=r"'test'.*no derivative"):
        mx.jvp(double, [mx.ones(32)], [mx.ones(32)])
    with pytest.raises(KernelError, match=r"'test'.*no rule for mx\.vmap"):
        mx.vmap(double)(mx.ones((2, 32)))


def test_a_node_outlives_its_kernel_and_inputs(host):
    out = mx.compile(quotient)(mx.array(np.full(64, 3, np.int32))[::2])
    gc.collect()
    mx.clear_cache()
    assert out.tolist() == [280] * 32


def test_inputs_from_other_streams_are_waited_for(host):
    """On a GPU they are not even submitted until the evaluation ends."""
    devices = [mx.cpu, mx.gpu] if mx.is_available(mx.gpu) else [mx.cpu]
    for stream in [*map(mx.new_stream, devices), *map(mx.default_stream, devices)]:
        with mx.stream(stream):
            slow = (mx.ones((32, 400)) @ mx.ones((400, 400))).sum(1) / 40_000
        assert quotient(slow.astype(mx.int32)).tolist() == [210] * 32


def test_outputs_are_freed():
    x = mx.ones((8, 50_000))
    with on_path("cpu"):
        mx.eval(signal.sosfilt(SOS, x[:, ::-1]))
        mx.synchronize()
        before = mx.get_active_memory()
        for _ in range(20):
            mx.async_eval(signal.sosfilt(SOS, x[:, ::-1]))
        mx.synchronize()
    assert mx.get_active_memory() - before < x.nbytes


@pytest.mark.parametrize("shape", [(-1,), (2**31,), (2**30,) * 3])
def test_an_impossible_shape_is_refused(shape, host):
    with pytest.raises(ValueError, match="output_shapes"):
        run("", shape)


PROCESS = """
import atexit, os, threading
import mlx.core as mx, scipy.signal
from mlxbridge import signal

def filtered():
    with mx.stream(mx.new_stream(mx.cpu)):
        return signal.sosfilt(scipy.signal.butter(4, 0.2, output="sos"), mx.ones((8, 200_000)))

def report(where):
    print(where, round(filtered()[7, -1].item(), 3), flush=True)

mx.set_default_device(mx.cpu)
report("first")
"""


def printed_by(program, **arguments):
    command = [sys.executable, "-c", PROCESS + program]
    return subprocess.check_output(command, text=True, timeout=120, **arguments).splitlines()


def test_fork_and_exit():
    """MLX's own streams do not survive a fork, so the child makes a new one."""
    program = """
if not mx.is_available(mx.gpu) and os.fork() == 0:
    mx.set_default_stream(mx.new_stream(mx.cpu))
    report("child")
    os._exit(0)
mx.is_available(mx.gpu) or os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), report("last thread"))).start()
atexit.register(lambda: (report("at exit"), mx.async_eval(filtered())))
"""
    places = ["first", *["child"] * (not mx.is_available(mx.gpu)), "last thread", "at exit"]
    assert printed_by(program) == [f"{place} 1.0" for place in places]


def test_threads_with_the_small_stacks_of_macos():
    program = """
from mlxbridge.msl import Definition, Kernel
kernel = Kernel("deep", ["x"], ["out"])
body = "volatile float a[200000]; for (int i = 0; i < 200000; ++i) a[i] = x; out[0] = a[0] + a[199999];"
kernel.definition = Definition("deep", ("x",), ("out",), body)
print(kernel("cpu", [2.0], [((), mx.float32)], groups=(1, 1, 1), threads=32)[0].item())
"""
    # glibc gives a new thread as much stack as the main one may have.
    limit = (512 << 10, resource.getrlimit(resource.RLIMIT_STACK)[1])
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_STACK, limit)}
    assert printed_by(program, **small, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) == [
        "first 1.0",
        "4.0",
    ]


def test_without_mlxs_headers_a_kernel_cannot_launch(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "INCLUDE", tmp_path)
    with pytest.raises(CannotLaunch, match="headers"):
        node.load_library.__wrapped__()


def test_node_address_follows_updates_in_place():
    x = mx.ones(3)
    kept = x.astype(x.dtype)
    assert instances.node_address(x) == instances.node_address(kept)
    x[0] = 2
    assert instances.node_address(x) != instances.node_address(kept)


def refuse_in_other_words(*_):
    raise ValueError("cannot evaluate a tracer")


def export_in_another_order(callback, *_):
    callback({"name": "CustomKernel", "arguments": ["source", "name"]})


@pytest.mark.parametrize(
    ("check", "change", "named"),
    [
        (instances._check_layout, (instances, "_stated_offset", lambda x: 4096), "keeps its C.. array"),
        (instances._check_layout, (instances, "_pointer_at", lambda *_: 0), "keeps its C.. array"),
        (tracers._check_errors, (mx, "eval", refuse_in_other_words), "refuses to evaluate"),
        (tracers._check_errors, (mx, "async_eval", lambda _: None), "refuses to evaluate"),
        (kernel_text._check_text, (mx, "export_function", export_in_another_order), "generates and exports"),
        (node._check_tracing, (mx, "vmap", lambda f: f), "counts as a tracer"),
        (node._check_nodes, (mx, "vjp", refuse_in_other_words), "adds a node"),
    ],
)
def test_a_change_in_mlx_is_named(check, change, named, monkeypatch):
    monkeypatch.setattr(*change)
    check.cache_clear()
    with pytest.raises(MLXBridgeError, match=f"has changed.*{named}"):
        check()
