"""`doctor --benchmark`: some of our kernels beside the same maths in plain MLX, and beside mlx-lm."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge import ssm
from mlxbridge.accuracy import error_of, on_host
from mlxbridge.arrays import as_list
from mlxbridge.msl import backend
from mlxbridge.op import recording
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import OURS
from mlxbridge.selftest.rows.ssm import update_inputs

Function = Callable[..., Any]

BESIDE_PLAIN_MLX = (
    "ssm.ssm_step",
    "ssm.ssm_scan",
    "ssm.selective_scan",
    "signal.sosfilt",
    "signal.resample_poly",
    "features.mel_spectrogram",
)
BESIDE_MLX_LM = {"one token": 1, "512 tokens": 512}
HEADING = f"{'':<50}{'ms':>9}{'peer ms':>10}{'speed-up':>10}  peer"

_NO_MLX_LM = "mlx-lm is not installed"
_TOLERANCE = 5e-3  # a GPU may round the factors of a peer's matrix products
_SECONDS = 0.15  # for each timing


@dataclass(frozen=True)
class Timing:
    """The best time of a call that is waited for. Where nothing was timed, `problem` says why."""

    name: str
    peer: str
    milliseconds: float | None = None
    peer_milliseconds: float | None = None
    problem: str | None = None

    @property
    def failed(self) -> bool:
        return self.problem not in (None, _NO_MLX_LM)

    def __str__(self) -> str:
        if not self.milliseconds or not self.peer_milliseconds:
            return f"{self.name:<50}not timed: {self.problem}"
        times = f"{self.milliseconds:>9.3f}{self.peer_milliseconds:>10.3f}"
        return f"{self.name:<50}{times}{self.peer_milliseconds / self.milliseconds:>9.1f}x  {self.peer}"


def timings() -> Iterator[Timing]:
    """On MLX's default device, at sizes that are the same on every machine."""
    for function in BESIDE_PLAIN_MLX:
        row = next(row for row in ROWS if row.function == function)
        with mx.stream(mx.cpu):  # a GPU's large inputs would not fit a small Mac
            inputs = row.inputs("large")
        ours = partial(row.call, OURS)
        yield _contest(row.name, inputs, ours, "plain MLX", partial(_in_plain_mlx, ours))
    for label, length in BESIDE_MLX_LM.items():
        name = f"ssm.ssm_update, {label}"
        if find_spec("mlx_lm") is None:
            yield Timing(name, "mlx-lm", problem=_NO_MLX_LM)
        else:
            yield _contest(name, update_inputs(1, length, 24), ssm.ssm_update, "mlx-lm", _mlx_lm_update)


def _in_plain_mlx(function: Function, *arrays: mx.array) -> Any:
    with backend("portable"):
        return function(*arrays)


def _mlx_lm_update(*arrays: mx.array) -> Any:
    return import_module("mlx_lm.models.ssm").ssm_update(*arrays)


def _contest(name: str, inputs: Sequence[np.ndarray], ours: Function, peer: str, theirs: Function) -> Timing:
    arrays = [mx.array(x) for x in inputs]
    try:
        with recording() as ran:
            results = as_list(ours(*arrays))
        if all(path == "portable" for _, path in ran):
            return Timing(name, peer, problem="no kernel could launch")
        pairs = zip(results, as_list(theirs(*arrays)), strict=True)
        error = max(error_of(on_host(mx.array(a)), on_host(mx.array(b))) for a, b in pairs)
        if not error <= _TOLERANCE:
            return Timing(name, peer, problem=f"it differs from {peer} by {error:.0e} of the peak")
        return Timing(name, peer, _milliseconds(ours, arrays), _milliseconds(theirs, arrays))
    except Exception as failure:  # whatever went wrong is the finding
        return Timing(name, peer, problem=" ".join(f"{type(failure).__name__}: {failure}".split())[:600])


def _milliseconds(function: Function, arrays: Sequence[mx.array]) -> float:
    """As it is or under `mx.compile`, whichever is quicker."""
    times = []
    for call in (function, mx.compile(lambda *arrays: function(*arrays))):
        mx.eval(call(*arrays))
        end = time.perf_counter() + _SECONDS
        while (start := time.perf_counter()) < end:
            mx.eval(call(*arrays))
            times.append(time.perf_counter() - start)
    return 1000 * min(times)
