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
from mlxbridge.msl import backend, choose_target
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
# Fusing matters most to a single step. For the others, building fused kernels takes long on CUDA.
_COMPILED = ("ssm.ssm_step",)
HEADING = f"{'':<50}{'ms':>9}{'peer ms':>10}{'speed-up':>10}  peer"

_NO_MLX_LM = "mlx-lm is not installed"
_TOLERANCE = 5e-3  # a GPU may round the factors of a peer's matrix products
_SECONDS = 0.3  # for each timing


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


@dataclass(frozen=True)
class Contest:
    name: str
    inputs: Callable[[], Sequence[np.ndarray]]
    ours: Function
    peer: str
    theirs: Function


def contests() -> Iterator[Contest]:
    """At sizes that are the same on every machine."""
    rows = {row.function: row for row in reversed(ROWS)}  # the first of each function
    for function in BESIDE_PLAIN_MLX:
        row = rows[function]
        ours: Function = partial(row.call, OURS)
        plain: Function = partial(_in_plain_mlx, ours)
        if function in _COMPILED:
            ours, plain = mx.compile(ours), mx.compile(plain)
        yield Contest(row.name, partial(row.inputs, "large"), ours, "plain MLX", plain)
    for label, length in (("one token", 1), ("512 tokens", 512)):
        inputs = partial(update_inputs, 1, length, 24)
        yield Contest(f"ssm.ssm_update, {label}", inputs, ssm.ssm_update, "mlx-lm", _mlx_lm_update)
    delta = rows["ssm.gated_delta_scan"]
    yield Contest(delta.name, partial(delta.inputs, "large"), ssm.gated_delta_scan, "mlx-lm", _mlx_lm_delta)


def timings() -> Iterator[Timing]:
    """On MLX's default device."""
    for contest in contests():
        try:
            yield _timing(contest)
        except Exception as failure:  # whatever went wrong is the finding
            problem = " ".join(f"{type(failure).__name__}: {failure}".split())[:600]
            yield Timing(contest.name, contest.peer, problem=problem)


def _in_plain_mlx(function: Function, *arrays: mx.array) -> Any:
    with backend("portable"):
        return function(*arrays)


def _mlx_lm_update(*arrays: mx.array) -> Any:
    return import_module("mlx_lm.models.ssm").ssm_update(*arrays)


def _mlx_lm_delta(*arrays: mx.array) -> Any:
    module = import_module("mlx_lm.models.gated_delta")
    return (module.gated_delta_kernel if choose_target() == "metal" else module.gated_delta_ops)(*arrays)


def _timing(contest: Contest) -> Timing:
    timing = partial(Timing, contest.name, contest.peer)
    if contest.peer == "mlx-lm" and find_spec("mlx_lm") is None:
        return timing(problem=_NO_MLX_LM)
    with mx.stream(mx.cpu):  # the rows' sizes for a GPU would not fit a small Mac
        arrays = [mx.array(x) for x in contest.inputs()]
    with recording() as ran:
        results = as_list(contest.ours(*arrays))
    if all(path == "portable" for _, path in ran):
        return timing(problem="no kernel could launch")
    pairs = zip(results, as_list(contest.theirs(*arrays)), strict=True)
    error = max(error_of(on_host(ours), on_host(theirs)) for ours, theirs in pairs)
    if not error <= _TOLERANCE:
        return timing(problem=f"it differs from {contest.peer} by {error:.0e} of the peak")
    return timing(_milliseconds(contest.ours, arrays), _milliseconds(contest.theirs, arrays))


def _milliseconds(function: Function, arrays: Sequence[mx.array]) -> float:
    times = []
    end = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end:
        mx.eval(function(*arrays))
        times.append(time.perf_counter() - start)
    return 1000 * min(times)
