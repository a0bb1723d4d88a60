"""What mlxbridge itself adds to a converted program: for a token, for a call of `compile`, and at loading.

The calls go through the macOS runner and coremltools, to a stand-in for Core ML that answers at once.
"""

import os
import platform
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from bench_conversion import CONVERT, MODEL, run
from harness import checked_error, measure, print_table

import mlxbridge
from mlxbridge.files import digest, files_in
from mlxbridge.lm.session import Session

FAKE_MAC = runpy.run_path(str(Path(__file__).parents[2] / "tests/fake_mac.py"))


class Instant(FAKE_MAC["ModelProxy"]):
    """Gives its first results again."""

    results = None

    def predict(self, data, state):
        self.results = self.results or super().predict(data, state)
        return self.results


def token(package: Path) -> float:
    session = Session.of(mlxbridge.load(package))
    tokens = session.generate([1])
    return measure(lambda: next(tokens))


def compiled_call() -> float:
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))), mx.ones((1, 8))
    fast = mlxbridge.compile(model, precision="float32")
    checked_error(fast(x), model(x), 1e-4)
    return measure(lambda: mx.eval(fast(x)))


def digests_share(package: Path) -> float:
    """Of the time from a process's start to its first token, in the simulator."""
    start, _, _ = min(
        run("-m", "mlxbridge", "generate", package, "Hello", "--raw", "--max-tokens", 1) for _ in range(3)
    )
    return measure(lambda: list(map(digest, files_in(package)))) / 1e3 / start


def main() -> None:
    if sys.platform != "linux":
        return print("This stands in for Core ML, so it is for Linux.")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        package = Path(folder, "chat.mlpackage")
        run(CONVERT, MODEL, "--no-verify", "-o", package)
        share = digests_share(package)
        patch.setattr(platform, "system", lambda: "Darwin")
        patch.setattr(platform, "mac_ver", lambda: ("15.3.1", ("", "", ""), "arm64"))
        patch.setitem(os.environ, "HOME", folder)
        FAKE_MAC["install"](patch, Instant)
        rows = [
            ["A token of SmolLM2-135M, with a context of 1,024", f"{token(package):.2f} ms", "1 ms"],
            ["A call of `mlxbridge.compile`, with 400 weights", f"{compiled_call():.2f} ms", "1 ms"],
            ["The digests, in SmolLM2's start", f"{share:.1%}", "10%"],
        ]
    print_table("The host's share", ["Work", "Measured", "Target"], rows)


if __name__ == "__main__":
    main()
