"""MLX's transforms of an op on a kernel, against the same transforms of plain MLX."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from mlx.utils import tree_flatten
from parity import assert_close, on_path, wide

import mlxbridge
from mlxbridge import features, signal
from mlxbridge.msl import Definition, Kernel
from mlxbridge.op import Op, recording
from mlxbridge.ops import fft_butterfly_stage
from mlxbridge.ssm import ssm_step

RNG = np.random.default_rng(0)
PRODUCT = Kernel("product", ["u", "v"], ["out"])
PRODUCT.definition = Definition(
    "product",
    ("u", "v"),
    ("out",),
    "uint i = thread_position_in_grid.x; if (i < u_shape[0]) out[i] = u[i] * v[i];",
)


def normal(*shape):
    return mx.array(RNG.standard_normal(shape, np.float32))


def product(target, u, v):
    (out,) = PRODUCT(target, [u.flatten(), v], [(u.shape, u.dtype)], groups=(u.size, 1, 1), threads=32)
    return out


def square_times(absent, x, y):
    return (x * x * y,)


def square_times_backward(target, operands, cotangents, outputs):
    _, x, y = operands
    both = product(target, cotangents[0], x)
    return None, 2 * product(target, both, y), product(target, both, x)


# An op with a backward kernel, and an operand that is None.
SQUARE_TIMES = Op(
    "square_times",
    square_times,
    lambda target, _, x, y: (product(target, product(target, x, x), y),),
    square_times_backward,
)


def plain_step(x, a, b, c, dt, state):
    drive = (dt[..., None] * x)[..., None, :] * b[..., None, :, None]
    state = mx.exp(a * dt)[..., None, None] * state + drive
    return (c[..., None, :, None] * state).sum(-2), state


def plain_last_stage(z, gate, rev, re, im):
    u, v = mx.split(z.reshape(len(z), -1, 2), 2, axis=1)
    t = mx.stack([re * v[..., 0] - im * v[..., 1], re * v[..., 1] + im * v[..., 0]], axis=-1)
    return (mx.concatenate([u + t, u - t], axis=1).reshape(z.shape),)


def plain_detrend(x):
    ramp = mx.linspace(-1, 1, x.shape[-1])
    return x - x.mean(-1, keepdims=True) - (x * ramp).sum(-1, keepdims=True) * ramp / (ramp @ ramp)


def plain_envelope(x):
    gains = mx.array([1.0] + [2] * (x.shape[-1] // 2 - 1) + [1])
    z = mx.fft.ifft(mx.fft.rfft(x) * gains, x.shape[-1])
    return mx.sqrt(z.real**2 + z.imag**2)  # on CUDA, mx.compile cannot build mx.abs(z)


def plain_convolve(x, taps):
    return mx.fft.irfft(mx.fft.rfft(x, 4096) * mx.fft.rfft(taps, 4096))[:, : x.shape[1] + taps.size - 1]


TAPS = RNG.standard_normal((1, 200), np.float32) / 20

FUNCTIONS = {
    # The offset keeps the envelope from zero, where its curvature has no bound.
    "detrend, envelope": (
        lambda x, y: (features.envelope(signal.detrend(x * y) + 4),),
        lambda x, y: (plain_envelope(plain_detrend(x * y) + 4),),
        [normal(3, 20), normal(20)],
    ),
    "fftconvolve": (
        lambda x, taps: tuple(signal.fftconvolve(x, h) for h in (taps, TAPS)),
        lambda x, taps: tuple(plain_convolve(x, h) for h in (taps, mx.array(TAPS))),
        [normal(2, 1900), normal(1, 200) / 20],
    ),
    "square_times": (partial(SQUARE_TIMES, None), partial(square_times, None), [normal(3, 5), normal(3, 5)]),
    "ssm_step": (
        ssm_step,
        plain_step,
        [normal(2, 4, 3), normal(4), normal(2, 5), normal(2, 5), normal(2, 4) / 4, normal(2, 4, 5, 3)],
    ),
    "fft_butterfly_stage": (
        lambda z, re, im: (fft_butterfly_stage(z, mx.ones(8), mx.zeros(8), re, im, 3),),
        lambda z, re, im: plain_last_stage(z, None, None, re, im),
        [normal(3, 32), normal(8), normal(8)],
    ),
}


def gradient(f, argnums=0):
    return mx.grad(lambda *args: sum(mx.sin(y).sum() for y in f(*args)), argnums)


def mapped(f, args, positions, axis):
    stacked = [mx.stack([x, x / 2, -x], axis) if i in positions else x for i, x in enumerate(args)]
    return mx.vmap(f, tuple(axis if i in positions else None for i in range(len(args))))(*stacked)


TRANSFORMS = {
    "compile": lambda f, args: mx.compile(f)(*args),
    "grad": lambda f, args: gradient(f, tuple(range(len(args))))(*args),
    "jvp": lambda f, args: mx.jvp(lambda x: list(f(args[0], x, *args[2:])), [args[1]], [args[1] + 1])[1],
    "second derivative": lambda f, args: gradient(lambda *a: (gradient(f)(*a),), (0, 1))(*args),
    "vmap of the first": lambda f, args: mapped(f, args, [0], 1),
    "vmap of all": lambda f, args: mapped(f, args, range(len(args)), 0),
    "vmap of grad": lambda f, args: mapped(gradient(f), args, [0], 0),
    "grad of vmap": lambda f, args: gradient(lambda *a: mapped(f, a, [0], 0))(*args),
    "compile of grad": lambda f, args: mx.compile(gradient(f))(*args),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_transform(name, transform, target):
    ours, plain, args = FUNCTIONS[name]
    results, expected = (tree_flatten(TRANSFORMS[transform](f, args)) for f in (ours, plain))
    for (_, result), (_, reference) in zip(results, expected, strict=True):
        assert_close(result, wide(reference), 2e-5)


ORDER = np.array([3, 0, 0, 4, 2])
RESAMPLING = mx.array(scipy.signal.resample_poly(np.eye(12), 3, 2, axis=1), mx.float32)

# No backward kernel, and a portable form that gathers: MLX has no jvp for the gradient's scatter.
SHUFFLED = Op(
    "shuffled",
    lambda x, y: ((x + y)[:, mx.array(ORDER)] * x,),
    lambda target, x, y: (product(target, (x + y)[:, mx.array(ORDER)], x),),
)

# The plain forms multiply elementwise, since a GPU may round a matrix product.
PAIRED = {
    "resample_poly": (
        lambda x, y: [signal.resample_poly(x * y, 3, 2, axis=1)],
        lambda x, y: [((x * y)[..., None] * RESAMPLING).sum(-2)],
        [normal(2, 12), normal(2, 12)],
    ),
    "no backward kernel": (
        lambda x, y: list(SHUFFLED(x, y)),
        lambda x, y: [mx.stack([(x + y)[:, i] for i in ORDER.tolist()], 1) * x],
        [normal(3, 5), normal(3, 5)],
    ),
    "backward kernel": (
        lambda x, y: list(SQUARE_TIMES(None, x, y)),
        lambda x, y: [x * x * y],
        [normal(3, 5), normal(3, 5)],
    ),
}

# Each takes a function from arrays to a list of arrays, and gives another.
WRAPPERS = {
    "grad": lambda f: lambda *a: list(mx.grad(lambda *a: sum((y * y).sum() for y in f(*a)), (0, 1))(*a)),
    "vjp": lambda f: lambda *a: mx.vjp(f, a, [mx.ones(y.shape) for y in f(*a)])[1],
    "jvp": lambda f: lambda *a: mx.jvp(f, a, a[::-1])[1],
    "vmap": lambda f: lambda x, y: [z[1] for z in mx.vmap(f, (1, None))(mx.stack([y, x], 1), y)],
    "compile": mx.compile,
    "checkpoint": mx.checkpoint,
}


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("name", PAIRED)
def test_every_pair_of_transforms_composes(name, outer, target):
    ours, plain, args = PAIRED[name]
    for inner in WRAPPERS:
        results, expected = (WRAPPERS[outer](WRAPPERS[inner](f))(*args) for f in (ours, plain))
        for result, reference in zip(results, expected, strict=True):
            assert_close(result, wide(reference), 2e-5, f"{outer} of {inner}")


def test_a_gradient_that_two_operands_share_has_second_derivatives(target):
    def second(f):
        return mx.grad(lambda x: sum(map(mx.sum, gradient(f, (0, 1))(x, 2 * x))))(mx.arange(9.0))

    def squared_sum(x, y):
        return (mx.square(x + y),)

    squared = Op(
        "squared_sum",
        squared_sum,
        lambda target, x, y: (product(target, x + y, x + y),),
        lambda target, operands, cotangents, _: [2 * product(target, sum(operands), cotangents[0])] * 2,
    )
    assert_close(second(squared), wide(second(squared_sum)), 1e-5)


def test_the_backward_kernel_runs(target):
    with recording() as ran:
        gradient(partial(SQUARE_TIMES, None))(normal(9), normal(9))
    assert ran == [("square_times", target), ("square_times.backward", target)]


def test_vmap_over_a_batch_operand_ends_on_the_kernel(target):
    ours, _, args = FUNCTIONS["ssm_step"]
    with recording() as ran:
        mapped(ours, args, [0, 5], 0)
    assert ran[-1] == ("ssm_step", target)


def test_an_update_in_place_never_reaches_the_operand(target):
    unchanged = Op("unchanged", lambda x: (x,), lambda _, x: (x,))
    x = SQUARE_TIMES(None, mx.ones(9), mx.ones(9))[0]
    (y,) = unchanged(x)
    y += 1
    assert (x.tolist(), y.tolist()) == ([1] * 9, [2] * 9)


def test_the_backend_is_per_thread():
    def path():
        with recording() as ran:
            SQUARE_TIMES(None, mx.ones(9), mx.ones(9))
        return ran[0][1]

    with mlxbridge.backend("portable"), ThreadPoolExecutor(1) as pool:
        assert path() == "portable"
        assert pool.submit(path).result() != "portable"
    with pytest.raises(ValueError, match="auto, portable, emulator"), mlxbridge.backend("metal"):
        pass


def test_with_no_compiler_ops_take_their_portable_form(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with on_path("cpu"), recording() as ran:
        y, _ = ssm_step(
            np.ones((1, 1)), [-1], np.ones(77), np.ones(77), [1], np.zeros((1, 77, 1), np.float16)
        )
    assert (y.item(), ran) == (77, [("ssm_step", "portable")])


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, mlxbridge; print(*{'coremltools', 'scipy', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
