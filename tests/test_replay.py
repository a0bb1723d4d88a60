"""A repeated call is replayed without its Python, and nobody can tell."""

import gc
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from parity import assert_close, wide

from mlxbridge import features, signal
from mlxbridge.arrays import as_list
from mlxbridge.common import tables
from mlxbridge.internals.tracers import has_values
from mlxbridge.msl import CannotLaunch, node
from mlxbridge.msl.replay import replayed
from mlxbridge.op import Op, recording
from mlxbridge.selftest.case import narrow, normal
from mlxbridge.selftest.rows import ROWS

X, Y = (narrow(normal(2, 300, seed=seed)) for seed in range(2))


@pytest.fixture(autouse=True)
def _library():
    node.load_library()


def counted(function):
    calls = []

    def counting(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    return replayed(counting), calls


def test_python_runs_twice_for_each_kind_of_call():
    scaled, calls = counted(lambda x, by=1: (x * by, x.T))
    for turn in range(4):
        for x in (mx.full((2, 3), turn), mx.full((3, 2), turn), mx.full((2, 3), float(turn))):
            for by in (2, 2.0, 3):
                product, transposed = scaled(x, by=by)
                assert mx.array_equal(product, x * by) and product.dtype == (x * by).dtype
                assert mx.array_equal(transposed, x.T)
    assert len(calls) == 2 * 9


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_row_and_its_gradient_replay_on_other_values(row):
    case = row.case()

    def results(arrays):
        outputs = as_list(case.function(*arrays))
        return [*outputs, *mx.vjp(case.function, arrays, outputs)[1]]

    expected = [wide(y) for y in results(case.arrays())]
    for _ in range(2):
        results([x * 0.99 for x in case.arrays()])
    for result, wanted in zip(results(case.arrays()), expected, strict=True):
        assert_close(result, wanted, 1e-6)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_mapping_a_row_leaves_its_tape_as_it_was(row):
    case = row.case()
    first, *others = case.arrays()
    expected = wide(as_list(case.function(first, *others))[0])
    for _ in range(4):
        mapped = mx.vmap(lambda x: as_list(case.function(x, *others))[0])(mx.stack([first / 2, first]))
    assert_close(mapped[1], expected, 1e-4)


def test_a_filter_that_is_edited_in_place_is_another():
    sos = scipy.signal.butter(2, 0.2, output="sos")
    for _ in range(3):
        signal.sosfilt(sos, X)
    sos[0, :3] *= 2
    assert_close(signal.sosfilt(sos, X), scipy.signal.sosfilt(sos, wide(X)), 1e-5)


def test_one_array_given_twice_is_not_two():
    assert [signal.csd(X, y)[1].dtype for y in [X] * 3 + [Y] * 3] == [mx.float32] * 3 + [mx.complex64] * 3


def test_values_are_checked_every_time():
    sos = mx.array([[1.0, 0, 0, 1, -0.5, 0]])
    for _ in range(3):
        signal.sosfilt(sos, X)
    with pytest.raises(ValueError, match="must not be zero"):
        signal.sosfilt(0 * sos, X)


def test_a_function_that_reads_values_always_runs():
    sign = replayed(lambda x: x if has_values(total := x.sum()) and total.item() > 0 else -x)
    assert [sign(mx.array([value])).item() for value in (1, 2, 3, -4)] == [1, 2, 3, 4]


def test_each_call_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            features.mel_spectrogram(X, 16000, 64, 32, 60)
    assert len(caught) == 4


def test_a_result_can_be_updated_in_place():
    for _ in range(4):
        frequencies, _ = signal.welch(X)
        assert frequencies[0] == 0
        frequencies += 1


def test_the_paths_are_recorded_though_python_does_not_run():
    def kernel(target, x):
        if x.dtype == mx.float16:
            raise CannotLaunch("float32 only")
        return (-x,)

    negate = Op("negate", lambda x: (-x,), kernel, replay=True)
    with recording() as ran:
        for x in (X, X.astype(mx.float16)) * 3:
            negate(x)
    assert [path == "portable" for _, path in ran] == [False, True] * 3


def test_each_thread_stays_on_its_own_stream():
    def detrended():
        return [wide(signal.detrend(X)) for _ in range(3)][-1]

    mx.eval(X)
    here = detrended()
    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(detrended).result(), here)


def test_a_tape_keeps_neither_inputs_nor_large_tables():
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    shifted = replayed(lambda x: x + mx.array(np.ones(x.size, np.float32)))
    for _ in range(3):
        mx.eval(shifted(mx.array(np.zeros(1 << 20, np.float32))))
    mx.synchronize()
    assert mx.get_active_memory() - before < 1 << 20


def test_a_large_cached_table_is_replayed_and_freed_with_the_cache(monkeypatch):
    ramp = tables.cached(lambda size: mx.array(np.arange(size, dtype=np.float32)))
    shifted, calls = counted(lambda x: x + ramp(1 << 20))
    for i in range(4):
        assert shifted(mx.array(i))[-1].item() == i + (1 << 20) - 1
    assert len(calls) == 2
    mx.synchronize()
    before = mx.get_active_memory()
    monkeypatch.setattr(tables, "BUDGET_BYTES", 0)
    ramp(1)
    gc.collect()
    assert before - mx.get_active_memory() >= 4 << 20


def test_a_process_with_tapes_exits_cleanly():
    code = """
import mlx.core as mx
from mlxbridge import signal
for _ in range(3):
    mx.eval(mx.grad(lambda x: signal.detrend(x).sum())(mx.ones(9)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
