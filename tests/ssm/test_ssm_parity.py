"""Values and gradients of every state-space function against float64, on every path."""

from functools import partial

import mlx.core as mx
import numpy as np
import ssm.samples as samples
from parity import PATHS, Case, parity

from mlxbridge import ssm
from mlxbridge.reference import ssm as reference

BF16, F16 = mx.bfloat16, mx.float16
UNEMULATED = [path for path in PATHS if path != "emulator"]


def case(function, name, inputs, dtype=mx.float32, op=None, options=None, **more):
    ours, oracle = (partial(getattr(home, function), **options or {}) for home in (ssm, reference))
    if function.endswith(("ssm_scan", "update", "selective_scan")):
        more["out_dtypes"] = [dtype, mx.float32]
    return Case(f"{function} {name}", ours, oracle, inputs, [op or function], dtype, **more)


def scan(name, *sizes, mask=False, **more):
    inputs = samples.scan_inputs(*sizes)
    return case(
        "ssm_scan", name, (*inputs, samples.random_mask(*sizes[0], sizes[1])) if mask else inputs, **more
    )


def selective(name, *sizes, mask=False, **more):
    inputs = samples.selective_inputs(*sizes)
    if mask:
        inputs = (*inputs, samples.random_mask(*sizes[0], sizes[1]))
    return case("selective_scan", name, inputs, **more)


def linear(name, a_shape, b_shape, axis, reverse=False, turning=False, **more):
    start = np.delete(np.broadcast_shapes(a_shape, b_shape), axis)
    a, b, initial, angle, imaginary = samples.normal(a_shape, b_shape, start, a_shape, b_shape)
    a = np.tanh(a + 2)
    if turning:
        a, b, initial = a * np.exp(1j * angle), b + 1j * imaginary, initial * (1 - 2j)
    return case("linear_scan", name, (a, b, initial), options={"axis": axis, "reverse": reverse}, **more)


def conv(name, *sizes, activation="silu", **more):
    return case(
        "causal_conv1d", name, samples.conv_inputs(*sizes), options={"activation": activation}, **more
    )


CASES = [
    scan("three chunks, masked", (2,), 263, 4, 5, 2, 7, mask=True, paths=UNEMULATED),
    scan("several tiles", (), 130, 1, 67, None, 65),
    scan("one value", (1,), 1, 1, 1, 1, 1, dtype=F16),
    scan("two teams of heads", (1, 1), 7, 9, 8, 1, 8, dtype=BF16),
    case("ssm_update", "prefill", samples.update_inputs(1, 390, 1, 5, 1, 7), op="ssm_scan"),
    case("ssm_update", "decode", samples.update_inputs(2, 1, 4, 5, 2, 7), op="ssm_step"),
    selective("three chunks, masked", (2,), 70, 37, 5, mask=True),
    selective("one value", (), 1, 1, 1),
    selective("two blocks", (1,), 7, 131, 8, dtype=BF16),
    selective("float16", (1, 2), 8, 7, 1, dtype=F16),
    linear("channels last", (2, 300, 37), (2, 300, 37), 1),
    linear("time last, reverse", (3, 2100), (3, 2100), -1, reverse=True),
    linear("complex, constant factor", (5,), (2, 63, 5), 1, turning=True),
    linear("short rows", (37, 1), (37, 63), 1),
    case("linear_scan", "from zero", samples.normal((2, 7), (2, 7))),
    linear("one value", (1,), (1,), 0, dtype=F16),
    linear("bfloat16", (7, 1), (7, 8), 0, dtype=BF16),
    conv("awkward", (2,), 37, 131, 4),
    conv("one channel", (1, 1), 8, 1, 2, activation=None, dtype=F16),
    conv("shorter than its state", (), 1, 7, 8, dtype=BF16),
]


@parity(CASES)
def test_parity(case, path, generic_builds):
    case.check(path)


# The training example covers the Mamba-2 scan's specialised builds on the CPU.
@parity(
    [
        scan("usual sizes", (2,), 1200, 2, 64, 1, 128, paths=["cuda", "metal"]),
        selective("usual sizes", (1,), 70, 256, 16, paths=["cpu", "cuda", "metal"]),
    ]
)
def test_builds_for_fixed_sizes(case, path):
    case.check(path)
