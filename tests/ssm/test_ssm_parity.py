"""Values and gradients of every state-space function against float64, on every path."""

from functools import partial

import mlx.core as mx
import numpy as np
import ssm.samples as samples
from parity import PATHS, Case, parity

from mlxbridge import ssm
from mlxbridge.reference import ssm as reference

BF16, F16 = mx.bfloat16, mx.float16
GPUS = ["cuda", "metal"]
# A float32 state is only as exact as the factors that NVIDIA's tensor cores were given.
IN_BFLOAT16_PRODUCTS = {"dtype": BF16, "tolerance": 1e-2, "paths": GPUS}
UNEMULATED = [path for path in PATHS if path != "emulator"]


def case(function, name, inputs, dtype=mx.float32, op=None, options=None, **more):
    ours, oracle = (partial(getattr(home, function), **options or {}) for home in (ssm, reference))
    if function not in ("linear_scan", "causal_conv1d"):
        more["out_dtypes"] = [dtype, mx.float32]
    return Case(f"{function} {name}", ours, oracle, inputs, [op or function], dtype, **more)


def maker(function, make_inputs):
    """Makes cases from a name, the batch shape, the length and the function's other sizes."""

    def make(name, batch, length, *sizes, mask=False, **more):
        inputs = make_inputs(batch, length, *sizes)
        return case(
            function, name, (*inputs, samples.random_mask(*batch, length)) if mask else inputs, **more
        )

    return make


scan = maker("ssm_scan", samples.scan_inputs)
selective = maker("selective_scan", samples.selective_inputs)
delta = maker("gated_delta_scan", samples.delta_inputs)
rwkv7 = maker("rwkv7_scan", samples.rwkv7_inputs)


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
    scan("five segments, masked", (2,), 263, 4, 5, 2, 7, mask=True, paths=UNEMULATED),
    scan("several blocks of rows and of keys", (), 70, 1, 67, None, 65),
    scan("one value", (), 1, 1, 1, 1, 1, dtype=F16, paths=UNEMULATED),
    scan("two teams of heads", (1, 1), 7, 8, 8, 1, 8, dtype=BF16),
    scan("usual sizes", (2,), 1200, 2, 64, 1, 128, paths=GPUS),
    case("ssm_update", "prefill", samples.update_inputs(1, 90, 1, 5, 1, 7), op="ssm_scan", paths=UNEMULATED),
    case("ssm_update", "decode", samples.update_inputs(2, 1, 4, 5, 2, 7), op="ssm_update_step"),
    delta("a gate per channel, masked", (2,), 70, 2, 4, 37, 21, True, mask=True),
    delta("three tokens, two batch axes", (2, 1), 3, 1, 3, 7, 5, dtype=BF16),
    delta("one value", (), 1, 1, 1, 1, 1, True, dtype=F16, paths=UNEMULATED),
    delta("usual sizes", (1,), 150, 16, 16, 128, 128, **IN_BFLOAT16_PRODUCTS),
    delta("usual sizes, a gate per channel", (1,), 150, 2, 2, 128, 128, True, **IN_BFLOAT16_PRODUCTS),
    delta("the largest keys", (1,), 70, 1, 1, 512, 8, True, paths=GPUS),
    rwkv7("three tokens, masked", (2,), 3, 2, 7, 5, mask=True, dtype=BF16),
    rwkv7("usual sizes", (1,), 200, 2, 64, 64, **IN_BFLOAT16_PRODUCTS),
    selective("three chunks, masked", (2,), 70, 37, 5, mask=True),
    selective("usual sizes", (1,), 70, 256, 16, paths=["cpu", *GPUS]),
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
def test_parity(case, path, specialised_builds):
    case.check(path)
