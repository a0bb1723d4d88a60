"""An MLX array keeps its gradient wherever it appears in an argument, or the call raises."""

import inspect
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from parity import assert_close, wide

from mlxbridge import features, signal, streaming
from mlxbridge.arrays import as_list
from mlxbridge.selftest.case import normal
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import OURS

WINDOW = scipy.signal.get_window("hamming", 512)
SEGMENTS = {"window": WINDOW, "nperseg": 512, "noverlap": 300, "nfft": 512}
FRAMES = {"window": WINDOW[56:-56], "win_length": 400, "floor": 1e-3}
# Values for the parameters that a function's row leaves at None or at a name.
MORE = {
    "ops.fake_quantize": {"scale": np.array([0.3, 0.4]), "axis": 0},
    "signal.sosfilt": {"zi": normal(4, 1, 2)},
    "signal.sosfilt, 4 learnt sections": {"zi": normal(4, 2, 2)},
    "signal.sosfilt_varying": {"zi": normal(4, 2, 2)},
    "signal.lfilter": {"zi": normal(2, 4)},
    "signal.sosfiltfilt": {"padlen": 20},
    "signal.filtfilt": {"padlen": 20, "irlen": 50},
    "signal.resample_poly": {"window": WINDOW, "cval": 0.0},
    "signal.decimate": {"n": 4},
    "signal.resample": {"t": np.arange(4100.0), "window": normal(4100)},
    "signal.fftconvolve": {"axes": [1]},
    "signal.oaconvolve": {"axes": [1]},
    "signal.savgol_filter": {"deriv": 1, "mode": "constant"},
    "signal.periodogram": {"window": normal(4100), "nfft": 4100},
    "signal.hilbert": {"N": 4100},
    **{f"signal.{name}": SEGMENTS for name in ("stft", "istft", "spectrogram", "welch", "csd", "coherence")},
    "features.spectrogram": FRAMES | {"log": True},
    "features.mel_spectrogram": FRAMES | {"log": True, "fmax": 7000.0},
    "features.mfcc": FRAMES | {"fmax": 7000.0},
    "ssm.ssm_update": {"time_step_limit": (0.015, 0.022)},
    "ssm.linear_scan": {"initial": normal(2)},
    "ssm.selective_scan": {"d": normal(40)},
    "ssm.causal_conv1d": {"state": normal(2, 3, 40)},
}
# The result is constant in these, but for jumps.
FLAT = {
    "ops.fft_butterfly_stage": ("gate", "rev"),
    "ops.vector_quantize": ("x",),
}


def call_of(row):
    """The row's function, and every argument of its call by name."""
    package, name = row.function.split(".")
    function = getattr(getattr(OURS, package), name)
    calls = []

    def spy(*args, **kwargs):
        calls.append(inspect.signature(function).bind(*args, **kwargs))
        return function(*args, **kwargs)

    library = SimpleNamespace(fixed=OURS.fixed, **{package: SimpleNamespace(**{name: spy})})
    row.call(library, *row.inputs("check"))
    calls[0].apply_defaults()
    arguments = calls[0].arguments | MORE.get(row.name, MORE.get(row.function, {}))
    if "state" in arguments and arguments["state"] is None:
        arguments["state"] = wide(function(**arguments)[-1])
    return function, arguments


def nested(x, kind):
    """A small array as its scalars, and a large one as its rows or its first few elements and the rest."""
    if x.ndim == 0:
        return x
    if x.size <= 32:
        return kind(nested(part, kind) for part in x)
    return kind(x) if x.ndim > 1 else kind([x[0], *mx.stop_gradient(x[1:]).tolist()])


def gradient_of(function, arguments, name, wrap):
    def loss(value):
        results = as_list(function(**arguments | {name: wrap(value)}))
        return sum((y * mx.cos(mx.arange(y.size)).reshape(y.shape)).real.sum() for y in results)

    value = np.asarray(arguments[name])
    return wide(mx.grad(loss)(mx.array(value.astype(np.complex64 if np.iscomplexobj(value) else np.float32))))


def is_numeric(value):
    return value is not None and np.asarray(value).dtype.kind in "ifc"


def check_every_parameter(function, arguments, flat=()):
    function(**arguments)
    for name in (name for name, value in arguments.items() if is_numeric(value) and name not in flat):
        gradients = []
        for wrap in (lambda x: x, partial(nested, kind=list), partial(nested, kind=tuple)):
            try:
                gradients.append(gradient_of(function, arguments, name, wrap).ravel())
            except (TypeError, ValueError):
                continue
            assert gradients[-1].any(), f"{name} has a gradient of zero"
            assert gradients[-1][0] == pytest.approx(gradients[0][0], abs=1e-4 * np.abs(gradients[0]).max())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_parameter(row):
    function, arguments = call_of(row)
    if not row.function.startswith("ssm."):
        assert not [name for name, value in arguments.items() if value is None], "give it a value in MORE"
    check_every_parameter(function, arguments, FLAT.get(row.function, ()))


def test_every_parameter_of_the_mel_filters():
    check_every_parameter(
        features.mel_filters, {"sample_rate": 8e3, "n_fft": 64, "n_mels": 4, "fmin": 9, "fmax": 3e3}
    )


STAGES = {
    "sosfilt": {"sos": scipy.signal.butter(2, 0.2, output="sos"), "zi": normal(1, 2)},
    "lfilter": {"b": normal(3), "a": [2.0], "zi": normal(2)},
    "resample_poly": {"up": 2, "down": 4, "window": normal(9)},
    "stft": SEGMENTS,
    "istft": SEGMENTS,
    "spectrogram": FRAMES | {"n_fft": 400, "hop_length": 53, "log": True},
    "mel_spectrogram": FRAMES
    | {"sample_rate": 8e3, "n_fft": 400, "hop_length": 53, "n_mels": 9, "fmax": 3e3, "log": True},
}


@pytest.mark.parametrize("name", sorted(set(streaming.__all__) - {"Stage", "State", "chain"}))
def test_every_parameter_of_a_stage(name):
    make = getattr(streaming, name)
    given = inspect.signature(make).bind(**STAGES[name])
    given.apply_defaults()
    x = normal(257, 3) if name == "istft" else normal(636)
    state = make(**given.arguments).init()

    def run(chunk, first, **arguments):
        stage = make(**arguments)
        y, later = stage(chunk, [first, *state[1:]])
        return y, stage.flush(later)

    check_every_parameter(run, given.arguments | {"chunk": x, "first": normal(*state[0].shape)})


def test_scalars_in_a_list_get_the_slopes_of_scipys_functions():
    x, point = normal(50), np.array([0.3, 0.2, 0.1, -0.5, 0.2])

    def loss(module, b0, b1, b2, a1, a2):
        filtered = module.sosfilt([[b0, b1, b2, 1, a1, a2]], x)
        return (module.convolve(filtered, [b0, 1 - 2 * b0, b0]) ** 2).sum()

    steps = 1e-6 * np.eye(5)
    expected = [
        (loss(scipy.signal, *point + step) - loss(scipy.signal, *point - step)) / 2e-6 for step in steps
    ]
    assert_close(mx.grad(lambda p: loss(signal, *p))(mx.array(point)), expected, 1e-5)


@pytest.mark.parametrize("transform", [mx.grad, mx.compile, lambda f: lambda x: mx.vmap(f)(x[None])])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("fmax", lambda v: features.mel_spectrogram(mx.ones(99), 16, 16, 8, 2, fmax=v)),
        ("window", lambda v: signal.welch(mx.ones(99), window=("kaiser", v), nperseg=9)[1]),
        ("bands", lambda v: features.band_power(mx.ones(99), 16, [(1, v)])),
    ],
)
def test_a_parameter_that_the_host_reads_is_named(name, call, transform):
    assert_close(call(mx.array(7.0)), wide(call(7.0)), 0)
    with pytest.raises(TypeError, match=f"{name} is read on the host"):
        transform(lambda v: call(v).sum())(mx.array(7.0))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_no_result_is_float64(row):
    function, arguments = call_of(row)
    as_float64 = {
        name: mx.array(value.astype(np.float64), mx.float64)
        for name, value in arguments.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    assert mx.float64 not in [y.dtype for y in as_list(function(**arguments | as_float64))]
