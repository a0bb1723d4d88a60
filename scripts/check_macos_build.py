"""Compile all the C++ that mlxbridge builds on a user's machine for arm64 macOS, against Apple's headers.

The compiler is Zig's clang (`pip install ziglang`). Nothing is linked or run.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import mlx.core as mx

import mlxbridge
from mlxbridge.arrays import as_list
from mlxbridge.msl import CORES, toolchain
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import OURS, Row

ZIG = (sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", "-g0")

# A thread on its own, and threads that work together.
USERS_KERNELS = (
    'float2x2 m(x[0]); printf("%s", ""); y[0] = determinant(m) + 7 / int(x[1]);',
    "threadgroup float s[64]; simdgroup_float8x8 m(2); simdgroup_store(m * m, s); y[0] = simd_sum(x[0]);",
)


def first_output(row: Row, others: list[mx.array], x: mx.array) -> mx.array:
    return as_list(row.call(OURS, x, *others))[0]


def launch_everything() -> None:
    for row in ROWS:
        arrays = [mx.array(x) for x in row.inputs("check")]
        call = partial(first_output, row, arrays[1:])
        mx.vjp(call, arrays[:1], [call(arrays[0])])
    for backend in ("auto", "emulator"):
        for i, source in enumerate(USERS_KERNELS):
            kernel = mlxbridge.metal_kernel(f"{backend}_{i}", ["x"], ["y"], source)
            threads = {"grid": (32, 1, 1), "threadgroup": (32, 1, 1)}
            with mlxbridge.backend(backend):
                kernel(inputs=[mx.ones(8)], output_shapes=[(1,)], output_dtypes=[mx.float32], **threads)


def builds() -> dict[str, tuple[str, list[str]]]:
    """The source and flags of each library, and of one build of each kernel."""
    with mx.stream(mx.cpu), mock.patch.object(toolchain, "_build", wraps=toolchain._build) as spy:
        launch_everything()
    found = {}
    for source, flags, _, _, *kernel in (call.args for call in spy.call_args_list):
        name = kernel[0].definition.name if kernel else source.split('"')[1]
        found[name] = source, ["-mcpu=apple_m1" if flag == toolchain.NATIVE else flag for flag in flags]
    return found


def errors(source: str, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "source.cpp")
        file.write_text(source, encoding="utf-8")
        command = [*ZIG, "-iquote", toolchain.DIALECT, *flags, "-c", file, "-o", file.with_suffix(".o")]
        done = subprocess.run(command, capture_output=True, text=True)
    return (done.stderr or "the compiler failed") if done.returncode else ""


def main() -> None:
    found = builds()
    with ThreadPoolExecutor(CORES) as pool:
        logs = dict(zip(found, pool.map(lambda build: errors(*build), found.values()), strict=True))
    if failures := [f"{name}:\n{log}" for name, log in logs.items() if log]:
        sys.exit("\n".join(failures))
    print(f"{len(found)} builds compile for arm64 macOS: {', '.join(found)}")


if __name__ == "__main__":
    main()
