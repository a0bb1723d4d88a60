"""Calls for mypy to judge. Nothing runs them."""

from typing import assert_type

import mlx.core as mx
import numpy as np

import mlxbridge
from mlxbridge import features, ops, signal, ssm, streaming

Pair = tuple[mx.array, mx.array]


def right(x: mx.array, sos: np.ndarray) -> None:
    assert_type(signal.sosfilt(sos, x), mx.array)
    assert_type(signal.sosfilt(sos, x, zi=x), Pair)
    assert_type(signal.lfilter([1], [1, 0.5], x, 0), mx.array)
    assert_type(signal.lfilter([1], [1, 0.5], x, 0, [0]), Pair)
    assert_type(signal.resample(x, 9, window=("kaiser", 5)), mx.array)
    assert_type(signal.resample(x, 9, t=x), Pair)
    assert_type(signal.welch(x, detrend=False, average="median"), Pair)
    assert_type(signal.stft(x, boundary="even")[2], mx.array)
    assert_type(signal.resample_poly(x, 2, 3, padtype="median"), mx.array)
    assert_type(features.spectrogram(x, 400, 160, power=None), mx.array)
    assert_type(features.fbank(x, window_type="hamming"), mx.array)
    assert_type(signal.sosfilt_varying(x, x, zi=x), Pair)
    stage = streaming.chain(streaming.sosfilt(sos), mx.abs, streaming.resample_poly(25, 36))
    assert_type(stage(x, stage.init((2,))), tuple[mx.array, streaming.State])
    assert_type(ops.vector_quantize(x, x, "cosine"), Pair)
    assert_type(mlxbridge.convert(mx.exp, x, precision="float32", examples=[(x,)]), mlxbridge.Program)
    assert_type(mlxbridge.compile(mx.exp)(x), mx.array)


def wrong(x: mx.array, sos: np.ndarray) -> None:
    signal.sosfilt(sos, x, zi=x).reshape(-1)  # type: ignore[attr-defined]
    signal.sosfiltfilt(sos, x, padtype="zeros")  # type: ignore[arg-type]
    signal.convolve(x, x, "Full")  # type: ignore[arg-type]
    signal.welch(x, scaling="psd")  # type: ignore[arg-type]
    signal.savgol_filter(x, 5, 2, mode="reflect")  # type: ignore[arg-type]
    features.mel_spectrogram(x, 16000, 400, 160, 80, log="dB")  # type: ignore[arg-type]
    features.mel_spectrogram(x, 16000, 400.0, 160, 80)  # type: ignore[arg-type]
    streaming.stft(boundary="reflect")  # type: ignore[arg-type]
    ssm.causal_conv1d(x, x, activation="relu")  # type: ignore[arg-type]
    ops.interpolate1d(x, 9, "cubic")  # type: ignore[arg-type]
    ops.fake_quantize(x, step=0.5)  # type: ignore[call-arg]
    mlxbridge.convert(mx.exp, x, precision="fp16")  # type: ignore[arg-type]
    mlxbridge.load("m.mlpackage", compute_units="ane")  # type: ignore[arg-type]
