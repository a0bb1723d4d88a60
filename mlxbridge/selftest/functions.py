"""Calls that between them launch every kernel. The tests run each on every path: a new op needs one row."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import scipy.signal

from mlxbridge import ops, signal, ssm
from mlxbridge.op import recording
from mlxbridge.reference import ops as ops_oracles
from mlxbridge.reference import ssm as ssm_oracles
from mlxbridge.selftest.case import Case, gradient_misses, largest_error, narrow, normal, wide


def cases() -> list[Case]:
    def named(
        ours: Any, oracles: Any, name: str, *inputs: np.ndarray, smooth: bool = True, **options: Any
    ) -> Case:
        function, oracle = (partial(getattr(home, name), **options) for home in (ours, oracles))
        return Case(name, function, oracle, inputs, smooth)

    def like_scipy(name: str, call: Any, *inputs: np.ndarray, note: str = "") -> Case:
        function, oracle = (partial(call, getattr(home, name)) for home in (signal, scipy.signal))
        return Case(name + note, function, oracle, inputs)

    def butterflies(home: Any) -> Any:
        gate = np.arange(24.0) % 5  # not among the inputs, since it has no gradient
        return lambda z, *twiddles: home.fft_butterfly_stage(z, gate, gate % 2, *twiddles, stage=2)

    recurrence, small_op = partial(named, ssm, ssm_oracles), partial(named, ops, ops_oracles)
    x, (b, c) = normal(2, 1, 4, 24), normal(2, 2, 1, 2, 20)
    a, dt = -np.abs(normal(4)), np.abs(normal(2, 1, 4)) / 9
    token, state = (x, a, b, c, -a, dt, a / 2), normal(2, 4, 24, 20)
    channels, decay = normal(2, 150, 40), -np.abs(normal(40, 16))
    sound, sos = normal(2, 40_000), scipy.signal.butter(6, 0.1, output="sos")
    clip, spectrum = sound[:, :4096], scipy.signal.stft(sound[:, :4096])[2]
    stage_inputs = normal(5, 96), *normal(2, 24)
    return [
        recurrence("ssm_step", x[:, 0], a, b[:, 0], c[:, 0], dt[:, 0], state.swapaxes(2, 3)),
        recurrence("ssm_update", *token, state),
        # Long enough for a GPU to take its chunks in parallel.
        recurrence("ssm_scan", normal(434, 4, 24), a, *normal(2, 434, 2, 20), np.abs(normal(434, 4)) / 9),
        recurrence("selective_scan", channels, np.abs(channels) / 9, decay, *normal(2, 2, 150, 16)),
        recurrence("linear_scan", np.tanh(sound[::-1]), sound),
        recurrence("causal_conv1d", channels, normal(40, 4), normal(40), activation="silu"),
        like_scipy("sosfilt", lambda f, x: f(sos, x), sound[0]),
        like_scipy("resample_poly", lambda f, x: f(x, 160, 441, axis=-1), sound),
        like_scipy("fftconvolve", lambda f, x, h: f(x, h), clip, normal(1, 2500)),
        like_scipy("welch", lambda f, x: f(x)[1], sound),
        like_scipy("csd", lambda f, x, y: f(x, y)[1], clip, clip[::-1]),
        like_scipy("stft", lambda f, x: f(x, nperseg=400)[2], clip),
        like_scipy("istft", lambda f, z: f(z)[1], spectrum),
        like_scipy("hilbert", lambda f, x: f(x), clip),
        like_scipy("resample", lambda f, x: f(x, 3000, axis=-1), sound),
        like_scipy("resample", lambda f, x: f(x, 3001, axis=-1), clip, note=" to an odd length"),
        like_scipy("detrend", lambda f, x: f(x), sound),
        Case("fft_butterfly_stage", butterflies(ops), butterflies(ops_oracles), stage_inputs),
        small_op("vector_quantize", normal(50, 12), normal(9, 12), smooth=False),
        small_op("fake_quantize", clip, scale=1 / 16, smooth=False),
        small_op("interpolate1d", clip, size=777),
        small_op("complex_norm_sq", spectrum),
    ]


def check(case: Case, dtype: mx.Dtype) -> tuple[float, str]:
    """The largest error in the values and gradients, and where the function ran."""
    inputs = [narrow(x, dtype) for x in case.inputs]
    with recording() as ran:
        errors = [largest_error(case.function(*inputs), case.oracle(*map(wide, inputs)))]
        if case.differentiable:
            misses = gradient_misses(case.function, case.oracle, inputs, range(len(inputs)))
            errors += [miss / (3 * np.linalg.norm(wide(grad))) for _, grad, miss in misses]
    return float(np.max(errors)), ", ".join(sorted({path for _, path in ran} - {"portable"})) or "plain MLX"
